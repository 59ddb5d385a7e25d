"""Each use of a parameter: its role, its units, and the step at which to judge it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..._base.names import layer_of
from ..fitting.curves import Curve, Curves, Place
from .readings import Reading, read
from .residuals import Residual, Role, simplest
from .tolerances import ALIGNMENT, GROWTH, HALFWAY, NEAR, ROUNDING, SAME, WHOLE_POWER


@dataclass(eq=False)
class Use:
    """One place where the forward pass applies a parameter."""

    curves: Curves
    place: Place
    siblings: list[Use]
    """The uses of the same module's parameters, this one among them."""
    is_last: bool = False
    """No later layer has an output that grows with width."""
    tied: Use | None = None
    """For a tied readout, the same tensor's use as an embedding."""
    fading: float = 0.0
    """The exponent by which the input shrinks only because earlier biases start ever smaller."""
    gradient_fading: float = 0.0
    transient: str = ""
    """Why the first update says nothing of later ones, if so. The lr is then judged itself."""

    @property
    def name(self) -> str:
        return self.place[0]

    def has(self, quantity: str) -> bool:
        return self.curves.get(quantity, self.place) is not None

    def factor(self, quantity: str) -> Curve:
        return self.curves.factor(quantity, self.place)

    def history(self, quantity: str) -> dict[int, Curve]:
        """A quantity of the parameter itself, by step."""
        return self.curves.series(quantity, (self.name, 0))

    def setting(self, quantity: str) -> Curve | None:
        """The same at the update that is judged, or at the first step if there is none."""
        return self.curves.get(quantity, (self.name, 0), self.t - 1 if self.t else None)

    @cached_property
    def is_matrix(self) -> bool:
        """Not so the gain of a weight-normalised layer, although it is part of a matrix."""
        entries = self.factor("fan_in") * self.factor("fan_out")
        share = self.curves.factor("size", (self.name, 0)) / entries
        return self.has("fan_in") and (self.curves.axis != "width" or share.exponent > -0.5)

    @property
    def matrix(self) -> Use | None:
        """The module's first matrix. A bias has one beside it, and a norm's gain has none."""
        return next((sibling for sibling in self.siblings if sibling.is_matrix), None)

    @cached_property
    def fan_in(self) -> float:
        return self.factor("fan_in").exponent if self.is_matrix else 0.0

    @cached_property
    def fan_out(self) -> float:
        size = self.curves.factor("size", (self.name, 0))
        return (self.factor("fan_out") if self.is_matrix else size).exponent

    @property
    def role(self) -> Role:
        if self.fan_in > HALFWAY and self.fan_out > HALFWAY:
            return Role.HIDDEN
        if self.fan_in > HALFWAY:
            return Role.READOUT if self.is_last or self.has("reaches_output") else Role.INNER
        if self.fan_out > HALFWAY:
            return Role.INPUT if self.is_matrix else Role.VECTOR
        return Role.FIXED

    @property
    def is_bottleneck(self) -> bool:
        """Its output has a fixed size, and does not only steer a gate."""
        return self.role is Role.READOUT or (
            self.role is Role.INNER and not self.has("reaches_gate")
        )

    @cached_property
    def rule(self) -> tuple[bool, float, float]:
        """Whether each entry moves alone, and by what powers of its gradient and its weight."""
        gradient, weight = self.setting("gradient_power"), self.setting("weight_power")
        if gradient and weight:
            return bool(self.history("entrywise")), gradient.at_largest, weight.at_largest
        is_sgd = bool(self.history("momentum"))  # Format 1 has only these signs of SGD and Adam.
        return is_sgd or bool(self.history("eps")), float(is_sgd), 0.0

    @property
    def is_sgd(self) -> bool:
        return self.rule[1] > 0.5

    @cached_property
    def dwarfed_by(self) -> list[Use]:
        """The siblings beside whose gradient this one's could be rounding noise."""
        own, found = self.history("gradient"), []
        for other in self.siblings if own and not self.is_matrix else ():
            theirs = other.history("gradient") or self.curves.series("layer_gradient", other.place)
            ratios = [own[t] / g for t, g in theirs.items() if t in own and g.is_positive]
            if ratios and all(
                np.quantile(r.filled(0).values, 0.75) < 100 * ROUNDING for r in ratios
            ):
                found.append(other)
        return found

    @cached_property
    def t(self) -> int:
        """The step that first shows an update driven by a gradient, not by decay alone; else 0."""
        updates, lrs = self.curves.series("update", self.place), self.history("lr")
        if not (gradients := self.history("gradient")):
            return next((t for t, update in updates.items() if update.is_positive), 0)
        for t, gradient in gradients.items():
            # An expert may go without tokens in some runs, but not in all of one size.
            is_driven = (gradient.values > 0).any(0).all() and (t not in lrs or lrs[t].is_positive)
            if is_driven and t + 1 in updates:
                return t + 1
        return 0

    @cached_property
    def units(self) -> Curve:
        """The multiplier, applied outside the layer, that belongs to it."""
        inner = self.factor("inner_multiplier")
        # At the base width a multiplier is 1, which leaves no trace.
        settled = self.factor("settled_multiplier").filled(1.0) / inner
        if self.has("settled_multiplier") and abs(settled.exponent) > SAME:
            return settled
        return self._share_of(self.factor("multiplier") / inner).tilted(self.unfollowed_multiplier)

    @cached_property
    def unfollowed_multiplier(self) -> float:
        """A readout's multiplier that only the backward signal shows, if it is a whole power."""
        if self.role is not Role.READOUT:
            return 0.0
        if self.curves.first_positive("layer_gradient", self.place):
            signal = self.factor("layer_gradient")
        elif gradient := self.curves.first_positive("gradient", (self.name, 0)):
            signal = gradient[1] / self.factor("layer_input")  # A watched run has only these.
        else:
            return 0.0
        exponent = (signal / self.factor("multiplier")).exponent
        return round(2 * exponent) / 2 if exponent < -WHOLE_POWER else 0.0

    def _share_of(self, scalar: Curve) -> Curve:
        """This layer's part of a scalar that stands between it and the next.

        That is all of it if the layer's output has a fixed size, and otherwise as much as makes the
        output the same size at every width.
        """
        if abs(scalar.exponent) < SAME:
            return self.curves.one
        if self.factor("output_size").exponent <= HALFWAY and not self.has_growing_head:
            return scalar
        update = self.curves.get("update", self.place, self.t)
        output = self.curves.get("layer_output", self.place)
        if (output := output if output and output.is_positive else update) is None:
            return self.curves.one
        if abs((output * scalar).exponent) < min(abs(output.exponent), HALFWAY):
            return scalar
        share = -round(2 * output.exponent) / 2
        fits = update is not None and abs(update.exponent + share) < HALFWAY
        fits = fits and abs(output.exponent + share) < SAME
        return self.curves.one.tilted(share * (fits and 0 < share / scalar.exponent < 1))

    @property
    def multiplier(self) -> float:
        """The exponent of all that multiplies the layer's result."""
        return (self.factor("inner_multiplier") * self.units).exponent

    @cached_property
    def input(self) -> Curve:
        """The size of the layer's input before training changes it, as a wide model has it."""
        return self.factor("layer_input").tilted(-self.fading)

    @property
    def output_growth(self) -> float:
        """The exponent of the layer's output at init, with the multiplier that belongs to it."""
        return (self.factor("layer_output") * self.units).exponent

    @property
    def has_growing_head(self) -> bool:
        """It makes queries or keys, and their size grows with width."""
        return self.factor("head_size").exponent > SAME

    @cached_property
    def init(self) -> Curve | None:
        """The size of the entries at init, with their multipliers; None if they are zero."""
        rms = self.curves.get("init_rms", self.place)
        return rms * self.units if rms and rms.is_positive else None

    @cached_property
    def update(self) -> Curve:
        """The effective update, less the part of its growth that earlier layers' updates cause."""
        update = self.curves.series("update", self.place)[self.t] * self._to_units
        current = self.curves.get("layer_input", self.place, self.t)
        return update * self.input / current if current and current.is_positive else update

    @cached_property
    def travel(self) -> Curve | None:
        """A matrix's mean change over the step that the optimizer's rule gives for it."""
        change, lr = self.curves.get("weight_change", self.place, self.t), self.setting("lr")
        if not (change and lr and self.is_matrix and self.rule[0]) or self.rule[2]:
            return None
        gradient = (self.setting("gradient") or self.curves.one) ** self.rule[1]
        return change * self.gradient_share / (lr * gradient * self.factor("inner_multiplier"))

    @property
    def weight_multiplier(self) -> float:
        """A scalar on the weight itself shows in how far the weight, as it is used, travels."""
        if self.tied:  # Few of its rows may move, but the tensor's other use shows its plain size.
            own, plain = (
                u.factor("init_rms") / u.factor("inner_multiplier") for u in (self, self.tied)
            )
            return simplest((own / plain).exponent, SAME)
        is_plain = self.t and not (self.transient or self.epsilon_share > NEAR)
        exponent = self.travel.exponent if is_plain and self.travel else 0.0
        return simplest(exponent, SAME) if abs(exponent) > ALIGNMENT else 0.0

    def lr_gain(self, multiplier: float) -> Curve | None:
        """The learning rate over the one that the rule, the fans and this multiplier call for."""
        lr, (is_entrywise, gradient_power, weight_power) = self.setting("lr"), self.rule
        if not (is_entrywise and lr and lr.is_positive):
            return None
        weight = round(2 * (self.init.exponent - self.multiplier)) / 2 if self.init else 0.0
        step = gradient_power * (multiplier - self.fan_out) + weight_power * weight
        return lr.tilted(step + multiplier + self.fan_in)

    def as_residual(self) -> Residual:
        """What was observed of this use, with no error yet."""
        lr, built = self.setting("lr"), self.curves.get("built_lr", (self.name, 0))
        return Residual(
            name=self.name,
            role=self.role,
            gradient_power=self.rule[1],
            weight_power=self.rule[2],
            lr=lr.exponent if lr and lr.is_positive else None,
            built_lr=built.exponent if built and built.is_positive else None,
            fan_in=self.fan_in,
            fan_out=self.fan_out,
            tied=self.tied.name if self.tied else None,
        )

    @cached_property
    def aligned_update(self) -> Curve | None:
        """The effective update if the weight's change aligned fully with the input.

        It does once the width exceeds the batch, so this has the exponent that a wide model will
        have. Muon spreads its update over all directions, and never aligns.
        """
        change = self.curves.get("weight_change", self.place, self.t)
        if change is None or not self.is_matrix or not self.rule[0]:
            return None
        # Dead units hold a narrow layer's entries still, but Adam moves none by more than the lr.
        travel = None if self.is_sgd else self.travel
        if travel and 0 < travel.exponent < ALIGNMENT and not (travel.values > 1 + NEAR).any():
            change /= travel
        return change * self._to_units * self.factor("fan_in") * self.input

    @property
    def _to_units(self) -> Curve:
        return (self.units * self.gradient_share).tilted(-self.gradient_fading * self.rule[1])

    @cached_property
    def gradient_share(self) -> Curve:
        """The part of the judged update that is not decay, where decay makes a difference."""
        share = self.curves.get("gradient_share", self.place, self.t)
        return share if share and np.nanmean(np.abs(share.values - 1)) > NEAR else self.curves.one

    @property
    def shrinkage(self) -> Curve | None:
        """Learning rate x decay, where there is decay."""
        lr, decay = self.setting("lr"), self.setting("weight_decay")
        return lr * decay if lr and decay and decay.is_positive else None

    @property
    def epsilon_share(self) -> float:
        """Epsilon over the typical gradient entry, in the widest model."""
        eps, gradient = self.setting("eps"), self.setting("gradient")
        return (eps / gradient).at_largest if eps and gradient else 0.0

    @cached_property
    def later_lr(self) -> Reading | None:
        """A learning rate that scales one way at the update that is judged, and another later."""
        first = self.setting("lr")
        later = [(t, lr) for t, lr in self.history("lr").items() if t >= self.t and lr.is_positive]
        readings = (read(self.name, "lr", t, lr / first, -GROWTH) for t, lr in later if first)
        return next((reading for reading in readings if reading.is_out), None)


def find_uses(curves: Curves) -> list[Use]:
    """The uses in the order of the forward pass, then the parameters that were not seen in use."""
    places = dict.fromkeys(curves.places("fan_out") + curves.places("update"))
    seen = {name for name, _ in places}
    modules: dict[str, list[Use]] = defaultdict(list)
    uses = []
    for place in [*places, *(place for place in curves.places("size") if place[0] not in seen)]:
        uses.append(Use(curves, place, siblings := modules[layer_of(place[0])]))
        siblings.append(uses[-1])
    for use in reversed(uses):
        if use.is_matrix and use.fan_out > HALFWAY:
            break
        use.is_last = True
    # A tied tensor may have two names, but it has one gradient.
    gradients = {use: curves.fingerprint("gradient", (use.name, 0)) for use in uses}
    embeddings = {gradients[use]: use for use in uses if use.role is Role.INPUT}
    for use in uses:
        if use.role is Role.READOUT and curves.first_positive("gradient", (use.name, 0)):
            use.tied = embeddings.get(gradients[use])
    return uses
