"""The plan of a twin: how each parameter is widened, and at what size."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch import Tensor

from ..schema.twin import exponent
from ..tolerances import FINEST, HALFWAY, PLAIN, SAME, WHOLE_POWER
from .copies import Copies, InitScale
from .layout import Layouts, Sizes
from .measuring import Graph
from .moments import rounded
from .narrow import Narrow
from .trails import Source
from .twin_run import ObstacleError
from .uses import PlannedUse, plan_uses


class Twin:
    """Made from the narrow run and the untouched wide model, whose graph and values it reads.

    Attributes:
        scales: The power of k that each twin tensor is multiplied by, to have the size of the
            wide model's own init. A tensor that starts at zero has none until its first gradient.
        drawn: That power as measured.
        spectral: By what power a matrix's largest singular value exceeds its twin's.
        doubtful: Tensors whose init looks wrong, but that are too small to be sure.
        restoring: The norms whose input shrinks with width in the untouched models.
        magnified: The added terms that start ever smaller, and whose size a norm restores.
        shifts: What is added to the twin of a parameter that holds a logarithm.
        uncopied: By what power such a parameter's real init is larger in some other way.
    """

    def __init__(
        self,
        narrow: Narrow,
        graph: Graph,
        shapes: dict[str, tuple[int, ...]],
        read: Callable[[str], Tensor],
        k: float,
    ) -> None:
        self.graph, self.k = graph, k
        sizes = _paired_sizes(narrow, graph, shapes, k)
        self.layouts = self._layouts(narrow, sizes)
        self._planned = plan_uses(graph, self.layouts, sizes, k)
        self.uses = list(self._planned.values())
        self.first_use = {use.parameter: use for use in reversed(self.uses)}
        self.copies = {name: self._copies(name, own) for name, own in sizes.items()}
        self.scales: dict[str, float] = {}
        self.drawn: dict[str, InitScale] = {}
        self.spectral: dict[str, float] = {}
        self.shifts: dict[str, float] = {}
        self.uncopied: dict[str, float] = {}
        self.doubtful: set[str] = set()
        self.magnified: set[str] = set()
        self.restoring = [
            site
            for site in graph.norm_rows
            if exponent(graph.norm_input(site), narrow.real.norm_input(site), k)
            < -HALFWAY * (2 if "sqrt" in site.operation else 1)  # A root reads a mean square.
        ]
        for name in shapes:
            self._measure(name, read(name), narrow.drawn[name], name in narrow.biases)

    def _layouts(self, narrow: Narrow, sizes: dict[str, list[Sizes]]) -> Layouts:
        few, many = counts = narrow.real.choices, self.graph.choices
        if few != many and any(len(axes) == 3 and axes[0] == counts for axes in sizes.values()):
            raise ObstacleError("", f"the number of experts grows too, from {few} to {many}")
        return Layouts(narrow.real, self.graph, sizes)

    def _copies(self, name: str, sizes: list[Sizes]) -> Copies:
        if not all(wide for _, wide in sizes):
            return Copies([])
        layouts = self.layouts.of_parameter(name)
        for (few, many), layout in zip(sizes, layouts, strict=True):
            if layout is None:
                reason = f"an axis of {many} cannot be filled with copies of one of {few}"
                raise ObstacleError(name, reason)
        return Copies(list(filter(None, layouts)), self.first_use[name].summed)

    def _measure(self, name: str, wide: Tensor, narrow: Tensor, is_bias: bool) -> None:
        if name in self.graph.nonlinear and not is_bias:
            # In a logarithm, a power of width is a shift. Other changes cannot be copied.
            if (wide == wide.flatten()[0]).all() and (narrow == narrow.flatten()[0]).all():
                self.shifts[name] = float(wide.flatten()[0]) - float(narrow.flatten()[0])
            elif narrow.any():
                power, sampling_error, _ = self.copies[name].scale(wide, narrow, self.k)
                if abs(power) > max(sampling_error, SAME):
                    self.uncopied[name] = power
            self.scales[name], self.drawn[name] = 0.0, InitScale(0.0, 0.0, 0.0)
            return
        if not wide.any() or not narrow.any():
            if wide.any() or (narrow.any() and not is_bias):
                raise ObstacleError(name, "it starts at zero at only one of the two widths")
            return
        copies = self.copies[name]
        drawn = copies.scale(wide, narrow, self.k)
        if (spectral := copies.spectral_scale(wide, narrow, self.k)) is not None:
            # Entries that are not independent, such as tiles, are right if their operator norm is.
            if drawn.power < -HALFWAY and abs(spectral) < SAME:
                drawn = drawn._replace(power=spectral)
            self.spectral[name] = spectral - drawn.power
        allowed = max(drawn.sampling_error, SAME) + self.first_use[name].use.slack / 2
        self.drawn[name] = drawn
        if not is_bias:
            plain = [rounded(drawn.power, 1 / 2)]
            if narrow.ndim < 2 or not copies.axes:
                plain.insert(0, 0.0)
            near = (power for power in plain if abs(power - drawn.power) <= allowed)
            self.scales[name] = next(near, rounded(drawn.power))

    def scaled(self, name: str, narrow: Tensor, scale: float) -> Tensor:
        narrow = narrow + self.shifts[name] if name in self.shifts else narrow
        return narrow * self.k**scale if scale else narrow

    def widened(self, name: str, narrow: Tensor) -> Tensor:
        """What has grown from zero is all update, and has an update's form."""
        copies = self.copies[name]
        return copies.twin(narrow) if name in self.drawn else copies.plain(narrow)

    def use_of(self, source: Source) -> PlannedUse | None:
        """Of a weight made from several parameters, such as a gain and a direction, the first."""
        if not source.weights:
            return None
        applied = source.weights[0]
        alike = (own for key, own in self._planned.items() if key[:-1] == applied[:-1])
        return self._planned.get(applied) or next(alike, self.first_use[applied.parameter])

    def suspects(self, scales: dict[str, float]) -> list[str]:
        """Those whose twin was not scaled up, since their few entries may be large by chance."""
        return [
            name
            for name, (power, sampling_error, _) in self.drawn.items()
            if HALFWAY < power - scales.get(name, 0.0) <= sampling_error
            if not self.first_use[name].use.fan_in
        ]

    def measure_again(self, name: str, wide: list[float], narrow: list[float]) -> None:
        """From the RMS of fresh draws. A model that seeds itself gives only one."""
        power = exponent(math.hypot(*wide), math.hypot(*narrow), self.k)
        sampling_error = self.drawn[name].sampling_error / math.sqrt(len(set(narrow)))
        self.drawn[name] = self.drawn[name]._replace(power=power, sampling_error=sampling_error)

    def init_error(self, name: str, needed: float) -> float:
        """By how much the wide model's own init exceeds this scale, beyond its sampling error."""
        power, sampling_error, _ = self.drawn.get(name, (needed, 0.0, 0.0))
        error, allowed = power - needed, max(sampling_error, SAME)
        if abs(error) <= allowed:
            use = self.first_use[name].use
            if (abs(error) > HALFWAY and use.fan_in) or (error > HALFWAY and use.fan_out):
                self.doubtful.add(name)
            return 0.0
        return next(
            rounded(error, u)
            for u in (1 / 2, 1 / 4, FINEST)
            if abs(rounded(error, u) - error) < max(min(sampling_error, HALFWAY), PLAIN)
        )


def _paired_sizes(
    narrow: Narrow, graph: Graph, shapes: dict[str, tuple[int, ...]], k: float
) -> dict[str, list[Sizes]]:
    """Of each parameter's axes, if the two models are one architecture at two widths."""
    if odd := sorted(shapes.keys() ^ narrow.drawn.keys()):
        raise ObstacleError(odd[0], "only one of the two models has this parameter")
    for name, probability in graph.dropout.items():
        if probability != narrow.real.dropout.get(name, 0.0):
            raise ObstacleError(name, "dropout changes with width")
    sizes = {}
    for name, shape in shapes.items():
        if len(shape) != narrow.drawn[name].ndim:
            raise ObstacleError(name, "its number of axes changes with width")
        sizes[name] = list(zip(narrow.drawn[name].shape, shape, strict=True))
    growth = max((many / few for axes in sizes.values() for few, many in axes if few), default=1)
    if growth < k**WHOLE_POWER:
        raise ObstacleError("", f"its layers grow {growth:.3g} times, and its width {k:.3g} times")
    return sizes
