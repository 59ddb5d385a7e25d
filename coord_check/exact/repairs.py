"""What must be changed in a twin for its forward pass to be the narrow model's."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from typing import Any

from ..schema.twin import TwinScale
from ..tolerances import SAME
from ..tracing.graph import Site
from .accounting import Accounting, Repair
from .trails import Source
from .twin import Twin
from .uses import PlannedUse

Account = Callable[[dict[str, float], dict[Site, float]], Accounting]
"""Runs the forward pass with these scales of parameters, and these known errors of layers."""


@dataclass
class Repairs:
    """
    Attributes:
        scales: The power of k that each parameter's twin is multiplied by.
        uses: With the errors that these changes stand for.
        unowned: The errors of attentions, and of multipliers that belong to no parameter.
        multipliers: What is done to operations, where rescaling a weight is not enough.
        unexplained: The first module that nothing could repair.
        is_needed: They differ from the model as it is.
    """

    scales: dict[str, float]
    uses: list[PlannedUse]
    unowned: list[TwinScale] = field(default_factory=list)
    multipliers: dict[Site, Repair] = field(default_factory=dict)
    unexplained: str | None = None
    is_needed: bool = False


def find_repairs(
    twin: Twin, stand_ins: Container[str], account: Account, broadcast: Callable[[Any], Any]
) -> Repairs:
    """A second pass, with the weights rescaled, shows what is left for multipliers to do.

    Behind a place that it cannot explain, a pass blames layers that are right, and it charges a
    product's whole error to one factor. The second pass then shows how to correct the remedies.
    """

    def with_remedies() -> tuple[dict[str, float], Accounting]:
        scales = {name: twin.scales.get(name, 0.0) - error for name, error in rescaled.items()}
        return twin.scales | scales, account(twin.scales | scales, known)

    scales, accounting = twin.scales, account(twin.scales, {})
    rescaled, known = broadcast(_remedies(twin, accounting.sources, stand_ins))
    free = rescaled.keys() - twin.drawn.keys()
    if rescaled or known:
        scales, accounting = with_remedies()
        further, _ = _remedies(twin, accounting.sources, stand_ins)
        corrected = _corrected(
            twin, accounting.sources, dict.fromkeys(further, 0.0) | rescaled, known
        )
        if broadcast(accounting.unexplained is None and corrected != (rescaled, known)):
            rescaled, known = broadcast(corrected)
            scales, accounting = with_remedies()
    blamed = [source for source in accounting.sources if abs(source.whole_error) >= SAME]
    blamed, multipliers, unexplained = broadcast(
        (blamed, accounting.repairs, accounting.unexplained)
    )
    sources = {twin.use_of(own) or (own.site.module, own.is_attention): own for own in blamed}
    if torn := [sources[use] for name in free if (use := twin.first_use[name]) in sources]:
        # A zero init fits any one scale, so two readers of its output ask for different ones.
        return Repairs(twin.scales, twin.uses, unexplained=torn[0].site.module)
    uses = []
    for use in twin.uses:
        name = use.parameter
        init = twin.init_error(name, scales[name]) if name in rescaled else 0.0
        left = sources[use].whole_error if use in sources else 0.0
        if left:
            init = left + (0.0 if use is twin.first_use[name] else init)
        uses.append(replace(use, init=init, repaired=left))
    unowned = [_unowned(source) for source in sources.values() if twin.use_of(source) is None]
    is_needed = bool(rescaled.keys() & twin.drawn.keys() or sources)
    return Repairs(
        {name: scales[name] for name in twin.scales},
        uses,
        unowned,
        multipliers,
        unexplained,
        is_needed,
    )


def _remedies(
    twin: Twin, sources: list[Source], stand_ins: Container[str]
) -> tuple[dict[str, float], dict[Site, float]]:
    """The errors to take out of parameters, and those to take out of layers' results.

    A parameter can be rescaled for one use only: the first that shows its scale.
    """
    first = {use.parameter: use for use in reversed(twin.uses) if use.shows_scale}
    rescaled: dict[str, float] = {}
    known: dict[Site, float] = {}
    for source in sources:
        use, error = twin.use_of(source), source.whole_error
        if use is None:
            continue
        name, has_gain = use.parameter, abs(source.gain) >= SAME
        is_free = name in stand_ins and name not in twin.drawn
        is_plain = len(source.weights) == 1 and name not in twin.graph.nonlinear
        is_alone = has_gain or not source.is_summed
        can_rescale = use is first.get(name) and is_plain and (is_free or name in twin.drawn)
        if can_rescale and (is_free or has_gain):
            if abs(error) >= SAME:
                rescaled.setdefault(name, error)
        elif is_alone and abs(error := error - rescaled.get(name, 0.0)) >= SAME:
            known[source.site] = error  # Taken out any later, it would scale the bias too.
    return rescaled, known


def _corrected(
    twin: Twin, sources: list[Source], rescaled: dict[str, float], known: dict[Site, float]
) -> tuple[dict[str, float], dict[Site, float]]:
    """The remedies, with the errors that they have left added to them."""
    rescaled, known, seen = dict(rescaled), dict(known), set[str]()
    for source in sources:
        use = twin.use_of(source)
        if source.site in known:
            known[source.site] = source.whole_error
        elif use and use.shows_scale and use.parameter in rescaled.keys() - seen:
            rescaled[use.parameter] += source.whole_error
            seen.add(use.parameter)
    return (
        {name: error for name, error in rescaled.items() if abs(error) >= SAME},
        {site: error for site, error in known.items() if abs(error) >= SAME},
    )


def _unowned(source: Source) -> TwinScale:
    return TwinScale(
        module=source.site.module, error=source.whole_error, is_attention=source.is_attention
    )
