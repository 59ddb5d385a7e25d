"""The wide run: the model is made the narrow one's twin, and must then train exactly like it."""

from __future__ import annotations

import statistics
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from numpy.linalg import norm
from torch import Tensor

from ..._base.names import module_of
from ..._base.sharding import full_shape
from ..diagnosis.twin import jumps
from ..fitting.fit import Array
from ..schema.twin import Cause, Obstacle, exponent
from ..tolerances import FULL, HALF, HALFWAY, PLAIN, RESOLUTION, SAME, UNEVEN_ROWS
from ..tracing.graph import Site
from ..tracing.operations import Operation
from .accounting import Accounting
from .constants import ConstantPlayer, same_buffers
from .details import StepDetails
from .measuring import Graph, GraphBuilder
from .moments import moments, rounded, unlikeness
from .narrow import Narrow
from .rehearsal import Head
from .repairs import Repairs, find_repairs
from .steps import (
    GradientScale,
    as_real,
    epsilon_factor,
    own_decay,
    update_fit,
)
from .terms import magnified_terms, small_terms
from .twin import Twin
from .twin_run import ObstacleError, StepRecord, TwinRun

_UNLIKE = "the {} is not the narrow model's, and no power of width explains it"
_OTHER_BATCHES = (
    "the two models got different inputs at step {}. Draw the batches from a generator of their "
    "own, with a fixed seed"
)
_RANDOM = (
    "a kernel draws random numbers that cannot be switched off. If that is dropout, set it to 0"
)
_MAGNIFIES = (
    "a norm reads a readout's output, whose real init shrinks, and so magnifies SGD's steps"
)


@dataclass
class TensorRecord:
    """What the steps showed of one parameter. Errors are powers of k, by the step's number.

    Attributes:
        epsilon: The error that epsilon would have added; ``epsilon_share``, what it would take.
        clipping: The power by which its gradient was scaled on the way to the optimizer.
        noise: The powers by which it was off while it was small enough to be rounding.
    """

    errors: dict[int, float] = field(default_factory=dict)
    epsilon: dict[int, float] = field(default_factory=dict)
    epsilon_share: dict[int, float] = field(default_factory=dict)
    clipping: dict[int, float] = field(default_factory=dict)
    noise: set[float | None] = field(default_factory=set)
    has_gradient: bool = False
    is_too_small: bool = False
    is_stalled: bool = False
    is_unlike: bool = False
    own_decay: int = 0


class Wide(TwinRun):
    """After each step the weights are made twins again, so that one fault does not spread.

    Args:
        k: The ratio of the widths.
        earlier: A run of the model as it is. This one then has the repairs that it suggests.

    Attributes:
        suggested: Repairs of the forward pass, sought if anything in this run was in doubt.
        departure: A slight difference from the narrow run. It stops no step, but prevents a pass.
        suspects: The parameters whose real init seems to grow, perhaps by chance.
    """

    def __init__(self, narrow: Narrow, k: float, earlier: Wide | None = None) -> None:
        super().__init__()
        self.narrow, self.k = narrow, k
        self.head, self.is_split = (earlier or narrow).head, narrow.is_split
        self.twin: Twin = earlier.twin if earlier else None  # type: ignore[assignment]
        self.repairs = (earlier.suggested if earlier else None) or Repairs({}, [])
        self.suggested: Repairs | None = None
        self.departure: Obstacle | None = None
        self.suspects: list[str] = []
        self.scales: dict[str, float] = {}
        self.tensors: dict[str, TensorRecord] = defaultdict(TensorRecord)
        self.settings: list[dict[str, dict[str, float]]] = []
        self._outside: dict[str, float] = {}
        self._magnifying: Site | None = None
        self._before: dict[str, Tensor] = {}
        self._precision = HALF if narrow.real.is_rounded else FULL

    @property
    def has_stepped(self) -> bool:
        """A whole step was compared."""
        return len(self.settings) > 1

    @property
    def saturates(self) -> bool:
        return self.departure is not None and self.departure.cause is Cause.SATURATION

    @property
    def wrong_steps(self) -> list[str]:
        """The parameters whose first step is off. Later ones also feel what others have done."""
        firsts = {name: next(iter(own.errors.values()), 0) for name, own in self.tensors.items()}
        return [name for name, error in firsts.items() if abs(error) > SAME]

    @property
    def faults(self) -> int:
        inits = sum(use.has_wrong_init for use in self.repairs.uses)
        return inits + len(self.repairs.unowned) + len(self.wrong_steps)

    @property
    def is_off(self) -> bool:
        """In any way, at any step."""
        errors = (error for own in self.tensors.values() for error in own.errors.values())
        is_unlike = self.obstacle or self.departure or any(abs(error) > SAME for error in errors)
        return bool(is_unlike or self.faults)

    @property
    def grown(self) -> list[str]:
        """The modules whose outputs grow in the untouched models."""
        narrow, own = self.narrow.real.sizes, self.twin.graph.sizes
        return jumps({n: exponent(own[n], size, self.k) for n, size in narrow.items() if n in own})

    def _prepare(self) -> None:
        live, narrow = self._live, self.narrow
        narrow.take_own_slices()
        if self.twin is None:
            self.rehearse(builder := GraphBuilder(live.interceptor))
            called = list(live.first_call.module.parameters())
            builder.graph.is_whole = len(called) >= len(live.parameters)
            held = live.parameters.items()
            shapes = {name: full_shape(p) for name, p in held}
            self.twin = twin = self._plan_twin(builder.graph, shapes)
            twin.scales, twin.drawn = self.broadcast((twin.scales, twin.drawn))
            self.repairs = Repairs(self.twin.scales, self.twin.uses)
            self.twin.magnified = self._magnified_terms()
        self.scales = dict(self.repairs.scales)
        same_buffers(live.buffers(), narrow.buffers, self.k)
        self._install(self.narrow.values[0], self.scales)

    def _plan_twin(self, graph: Graph, shapes: dict[str, tuple[int, ...]]) -> Twin:
        return Twin(self.narrow, graph, shapes, self.read, self.k)

    def _magnified_terms(self) -> set[str]:
        if not (small := self.broadcast(small_terms(self.twin, self.narrow.biases))):
            return set()
        for name in small:
            self.write(name, 2 * self.read(name))
        self.rehearse(doubled := GraphBuilder(self._live.interceptor))
        return self.broadcast(magnified_terms(self.twin.graph, doubled.graph).intersection(small))

    def _install(self, values: dict[str, Tensor], scales: dict[str, float]) -> None:
        for name, narrow in values.items():
            self._before[name] = scaled = self.twin.scaled(name, narrow, scales.get(name, 0.0))
            self.write(name, self.twin.widened(name, scaled.to(self._live.device)))
            if self._live.parameters[name].element_size() < narrow.element_size():
                self._before[name] = self.twin.copies[name].effect(self.read(name)).cpu()

    def _account(self, scales: dict[str, float], known: dict[Site, float]) -> Accounting:
        narrow, layouts = self.narrow, self.twin.layouts
        self._install(narrow.values[0] | narrow.stand_ins, scales)
        constants = ConstantPlayer(narrow.constants[0], self.twin.graph, layouts, self.k)
        accounting = Accounting(
            self._live.interceptor,
            narrow.generic,
            layouts,
            constants,
            k=self.k,
            scales=scales,
            free=narrow.stand_ins.keys() - self.twin.drawn.keys(),
            outside=self._outside,
            known=known,
            agree=self.broadcast if self.is_split else lambda own: own,
        )
        self.rehearse(accounting)
        return accounting

    def _reconcile(self) -> None:
        super()._reconcile()
        if self.twin is not None:
            results = (self.tensors, self.departure, self.twin.graph.sizes)
            self.tensors, self.departure, self.twin.graph.sizes = self.broadcast(results)
            self.suspects = self.broadcast(self.twin.suspects(self.scales))

    def _begin_step(self) -> None:
        if self._is_prepared and not self.done:
            constants = self.narrow.constants[len(self.settings) + 1]
            self._player = ConstantPlayer(constants, self.twin.graph, self.twin.layouts, self.k)

    def _run(self, site: Site, operation: Operation) -> Any:
        operation = self._player.play(site, operation)
        if site in self.twin.restoring:  # A twin's readout is aligned, and so does not shrink.
            real, own = self.twin.graph.norm_input(site), moments(operation.tensors[0]).l1
            self._magnifying = site if exponent(real, own, self.k) < -HALFWAY else self._magnifying
        repair = self.repairs.multipliers.get(site)
        return repair.run(operation, self.k) if repair else operation.run()

    def _starts_afresh(self, name: str, record: StepRecord) -> bool:
        return name in self.narrow.steps[len(self.settings)].coarse

    def _narrow_gradient(self, name: str, gradient: Tensor) -> Tensor:
        return self.twin.copies[name].gradient(gradient)

    def _end_step(self, record: StepRecord) -> None:
        self.settings.append(record.settings)
        t, theirs = len(self.settings), self.narrow.steps[len(self.settings) - 1]
        del self._player
        if t == 1 and self.head and not self.repairs.is_needed:
            self._note_head(self.head, record, theirs)
        after = {n: copies.effect(self.read(n)).cpu() for n, copies in self.twin.copies.items()}
        try:
            differences = record.details.differences(theirs.details, self.k)
            self.departure = self.departure or next(differences, None)
            self._compare_forward(record, theirs, t)
            self.departure = self.departure or self._departure(record.details, theirs.details)
            gradients = self._compare_gradients(record, theirs)
            for name, value in after.items():
                update = as_real(value) - as_real(self._before[name])
                if name in theirs.coarse or name not in record.coarse:
                    self._compare_update(name, update, gradients.get(name), t)
            self._note_optimizer(record, theirs, gradients, t)
            differs = self.departure or any(own.is_unlike for own in self.tensors.values())
            if differs and (unfit := self._unfit()):
                raise unfit
        except ObstacleError as error:
            self._stop(error.obstacle)
        self.scales, self.done = self.broadcast(
            (self.scales, self.done or t == len(self.narrow.steps))
        )
        if not self.done:
            self._install(self.narrow.values[t], self.scales)
        elif not self.repairs.is_needed:
            is_suspect = bool(self.is_off or self.grown or self.narrow.real.is_rounded)
            if self.broadcast(is_suspect):
                self._postpone(self._suggest_repairs)

    def _note_head(self, head: Head, record: StepRecord, theirs: StepRecord) -> None:
        """The loop may put a multiplier between the model and its head."""
        own, narrow = (
            step.head_input / (step.outputs[head.source].l1 or 1) if step.outputs else 0.0
            for step in (record, theirs)
        )
        factor = self.broadcast(self.k ** rounded(exponent(own, narrow, self.k), 1 / 2))
        self.head, sizes = replace(head, factor=factor), self.twin.graph.sizes
        sizes |= {n: size * factor for n, size in sizes.items() if module_of(n) == head.name}

    def _suggest_repairs(self) -> None:
        """A fault may hide behind a norm or a zero init, and show only in the steps."""
        narrow, self._outside = self.narrow, self.broadcast(self._outside)
        same_buffers(self._live.buffers(), narrow.buffers, self.k)
        self.suggested = find_repairs(self.twin, narrow.stand_ins, self._account, self.broadcast)
        if self.obstacle and self.suggested.unexplained is not None:
            self.obstacle = self._unlike(self.suggested.unexplained).obstacle

    def _departure(self, own: StepDetails, theirs: StepDetails) -> Obstacle | None:
        powers = (rule.get("gradient_power", 0) for rule in self.settings[-1].values())
        if self._magnifying and round(max(powers, default=0)) == 1:
            return Obstacle(Cause.MISMATCH, self._magnifying.module, _MAGNIFIES)
        is_comparable = self._precision is FULL and self.skipped == self.narrow.skipped
        if is_comparable and own.loss_differs(theirs):
            reason = f"the loss is {own.loss:.6g} in place of {theirs.loss:.6g}"
            return Obstacle(Cause.MISMATCH, "", reason)
        return None

    def _unlike(self, place: str) -> ObstacleError:
        """For an output that is no multiple of the narrow model's."""
        if (module := self.twin.graph.random) is not None:
            return ObstacleError(module, _RANDOM)
        return self._unfit() or ObstacleError(place, _UNLIKE.format("output"))

    def _mismatch(self, name: str) -> ObstacleError:
        """For a gradient that is none."""
        if self.repairs.unexplained is not None:
            return self._unlike(self.repairs.unexplained)
        if not self.twin.graph.is_whole:
            return ObstacleError(
                "", "the loop calls its parts, or its `forward`, and not the model"
            )
        if self.departure:
            return ObstacleError(self.departure.place, self.departure.reason, self.departure.cause)
        return self._unfit() or ObstacleError(name, _UNLIKE.format("gradient"), Cause.MISMATCH)

    def _unfit(self) -> ObstacleError | None:
        """What is known to set copies apart. It explains any difference, which is then no fault."""
        if sizes := self.twin.layouts.rounded:
            few, many = sizes
            return ObstacleError(
                "",
                f"a size goes from {few} to {many}, and a norm or a mean over it needs a whole "
                f"ratio. Widths at which it is {few} and {few * max(round(many / few), 2)} will do",
            )
        if sizes := self.twin.layouts.sliced:
            return ObstacleError("", f"a layer reads a fixed part of an axis of {sizes[0]} units")
        return None

    def _compare_forward(self, record: StepRecord, theirs: StepRecord, t: int) -> None:
        if record.inputs != theirs.inputs:
            raise ObstacleError("", _OTHER_BATCHES.format(t))
        if t > 1 or not record.outputs or not theirs.outputs:
            return
        # A model that returns its loss has no multiplier outside, only a softmax that saturates.
        has_loss = any(not value.shape for value in self.narrow.real.outputs.values())
        if not has_loss:
            for name, signal in record.signals.items():
                power = exponent(signal, theirs.signals.get(name, 0.0), self.k)
                self._outside.setdefault(name, min(rounded(power, 1 / 2), 0.0))
        for name, own in record.outputs.items():
            if unlikeness(own, theirs.outputs.get(name, own)) > self._precision.output:
                raise self._unlike(self.repairs.unexplained or name)

    def _compare_gradients(self, record: StepRecord, theirs: StepRecord) -> dict[str, Array]:
        """Equal gradients prove every path from a parameter to the loss equal, seen or not."""
        narrow = {name: as_real(gradient) for name, gradient in theirs.gradients.items()}
        sizes = GradientScale(list(narrow.values()), self._precision)
        loss_scale = 1.0
        if self.skipped != self.narrow.skipped:
            loss_scale = 2 ** round(exponent(_loss_scale(record), _loss_scale(theirs), 2))
        real = {}
        for name in (n for n in reversed(self.twin.first_use) if n in narrow | record.gradients):
            tensor = self.tensors[name]
            tensor.has_gradient = True
            found = record.gradients.get(name)
            own = 0 * narrow[name] if found is None else as_real(found)
            if name not in narrow or not narrow[name].any():
                if own.any() and not sizes.is_negligible(own):
                    raise self._mismatch(name)
                if own.any():
                    tensor.noise.add(None)
                continue
            ratio, fits = sizes.fit(own / loss_scale, narrow[name])
            needed = _plain(-exponent(ratio, 1.0, self.k))
            is_right = fits and abs(self.scales.get(name, needed) - needed) <= SAME
            is_plain = fits and needed == rounded(needed, 1 / 2)
            is_sure = is_right and (is_plain or name in self.scales)
            if not is_sure and sizes.is_negligible(narrow[name]):
                # One sum's rounding is a multiple of another's, but not by one power at every step.
                tensor.noise.add(needed if is_plain else None)
                is_last = len(self.settings) == len(self.narrow.steps)
                if is_last and is_plain and len(tensor.noise) == 1 and not tensor.errors:
                    raise self._mismatch(name)
            elif is_right:
                self.scales.setdefault(name, needed)
                real[name] = narrow[name]
            else:
                raise self._mismatch(name)
        return real

    def _compare_update(self, name: str, own: Array, gradient: Array | None, t: int) -> None:
        record, before = self.tensors[name], as_real(self.narrow.values[t - 1][name])
        theirs = as_real(self.narrow.values[t][name]) - before
        if gradient is None and record.noise:
            return
        rounding = RESOLUTION * self._resolution(name)
        own = own / self.k ** self.scales.get(name, 0.0)
        if norm(theirs) <= rounding * norm(before[theirs != 0]):
            if not theirs.any() and norm(own) > rounding * norm(before):
                record.is_unlike = True
            record.is_too_small |= bool(theirs.any())
            return
        if not self.settings[-1].get(name, {}).get("lr") and not own.any():
            record.is_stalled = True
            return
        ratio, spread = update_fit(own, theirs, gradient, self._precision)
        # A preconditioner may fill the directions that have no gradient in any way.
        rule = self.settings[-1].get(name, {})
        is_entrywise = "entrywise" in rule or "gradient_power" not in rule
        # A norm's share of the gradient lies along the weight, so on a twin's diagonal alone.
        is_entrywise &= name not in self.twin.graph.normalized
        error, copies = exponent(ratio, 1.0, self.k), self.twin.copies[name]
        is_alike = exponent(spread, 1.0, self.k) <= UNEVEN_ROWS + exponent(
            copies.unevenness, 1, self.k
        )
        if not ratio > 0 or (is_entrywise and not is_alike):
            record.is_unlike = True
        else:
            record.errors[t] = error + rule.get("weight_power", 0.0) * copies.norm_shortfall(self.k)
        is_summed = own.ndim > 1 and self.twin.first_use[name].use.fan_in
        if list(record.errors) == [t] and is_summed and is_entrywise and abs(error) <= SAME:
            record.own_decay = own_decay(own, theirs, before)

    def _resolution(self, name: str) -> float:
        """Of the weights that are stepped. Master weights lie between half precision's values.

        A real wide matrix has a smaller step beside its entries than the narrow one has.
        """
        value = self.narrow.values[-1][name]
        has_moved = value.is_floating_point() and not torch.equal(
            value, self.narrow.values[0][name]
        )
        for dtype in (torch.bfloat16, torch.float16):
            is_stored_so = has_moved or self._live.parameters[name].dtype == dtype
            if is_stored_so and torch.equal(value.to(dtype).to(value.dtype), value):
                return torch.finfo(dtype).eps * self.k ** (self.twin.first_use[name].use.fan_in / 2)
        return torch.finfo(torch.float32).eps

    def _note_optimizer(
        self, record: StepRecord, theirs: StepRecord, gradients: dict[str, Array], t: int
    ) -> None:
        for name in gradients.keys() & record.applied.keys() & theirs.applied.keys():
            if not theirs.applied[name] or not record.applied[name]:
                continue
            copies, ratio = self.twin.copies[name], record.applied[name] / theirs.applied[name]
            expected = self.k ** -self.scales[name] / copies.sharers
            self.tensors[name].clipping[t] = exponent(ratio, expected, self.k)
            if list(self.tensors[name].errors) != [t]:
                continue  # Epsilon is judged at a tensor's first step.
            gradient = gradients[name] * (theirs.applied[name] / abs(gradients[name]).mean())
            narrow = epsilon_factor(gradient, theirs.settings[name].get("eps", 0.0))
            wide = epsilon_factor(gradient * ratio, record.settings[name].get("eps", 0.0))
            self.tensors[name].epsilon[t] = exponent(wide, narrow, self.k)
            self.tensors[name].epsilon_share[t] = 1 - wide


def _plain(power: float) -> float:
    return rounded(power, 0.25) if abs(power - rounded(power, 0.25)) < PLAIN else power


def _loss_scale(record: StepRecord) -> float:
    """By what factor gradients shrink between backpropagation and the optimizer."""
    applied = {n: size for n, size in record.applied.items() if size and n in record.gradients}
    ratios = [float(record.gradients[n].abs().mean()) / size for n, size in applied.items()]
    return statistics.median(ratios or [1.0])
