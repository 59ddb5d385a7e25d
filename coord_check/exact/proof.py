"""The runs of an exact check: which two widths, and whether the twin must be repaired."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ..._base.axes import EXPERTS, Axis
from ..schema.twin import Cause, Obstacle, TwinResult
from .draws import Draw, pooled
from .experts import MoreExperts
from .narrow import Narrow
from .result import result_of
from .twin_run import TwinRun
from .wide import Wide

R = TypeVar("R", bound=TwinRun)
Train = Callable[[Any, R], R]
"""Trains a fresh model of this width for this run, and gives the run back."""

_MORE_SEEDS = range(1, 5)


def prove(
    train: Train[Any],
    widths: Iterable[Any],
    *,
    axis: Axis,
    steps: int,
    most_steps: int,
    most_pairs: int,
    draws_again: bool,
) -> TwinResult:
    """Train the narrowest model, and its twin at the widest width.

    Args:
        steps: The number of updates. There are up to ``most_steps`` while a tensor has yet to move.
        most_pairs: How many pairs of widths to try, while none has a twin.
        draws_again: Settle a doubt about one init by further ones, as no real models will.
    """
    narrow_runs: dict[Any, Narrow] = {}
    failures = []
    for few, many in _pairs(widths)[:most_pairs]:
        if few not in narrow_runs:
            narrow_runs = {few: train(few, Narrow(steps, most_steps))}
        if obstacle := narrow_runs[few].obstacle:
            return TwinResult(widths=(few, many), obstacle=obstacle)
        larger = MoreExperts if axis is EXPERTS else Wide
        wide = _best(train(many, larger(narrow_runs[few], many / few)), partial(train, many))
        if draws_again and not wide.is_off and (wide.suspects or wide.grown):
            _draw_again(wide, train, (few, many))
        outside = wide.head.weight if wide.head else None
        result = replace(result_of(wide, (few, many)), outside=outside)
        if wide.has_stepped or not wide.obstacle or wide.obstacle.cause is not Cause.NO_TWIN:
            return result
        failures.append(result)
    return failures[0] if failures else no_twin("there is only one width", widths)


def no_twin(reason: str, widths: Iterable[Any]) -> TwinResult:
    """The result of an exact check that cannot be begun."""
    return TwinResult(
        widths=(min(widths), max(widths)), obstacle=Obstacle(Cause.NO_TWIN, "", reason)
    )


def _pairs(widths: Iterable[Any]) -> list[tuple[Any, Any]]:
    """The pairs to try. Only some may be in a whole ratio, or have more than one head."""
    pairs = itertools.combinations(sorted(widths), 2)
    return sorted(pairs, key=lambda pair: (bool(pair[1] % pair[0]), pair[0] / pair[1], -pair[1]))


def _draw_again(wide: Wide, train: Train[Draw], widths: tuple[Any, Any]) -> None:
    """Tell growth at init from the chance of one draw."""
    narrow, own = (
        [train(width, Draw(seed, wide.suspects, run.head)) for seed in _MORE_SEEDS]
        for width, run in zip(widths, (wide.narrow, wide), strict=True)
    )
    for graph, draws in ((wide.narrow.real, narrow), (wide.twin.graph, own)):
        graph.sizes = pooled(graph.sizes, draws)
    for name in (n for n in wide.suspects if all(draw.rms[n] for draw in narrow + own)):
        wide.twin.measure_again(name, [d.rms[name] for d in own], [d.rms[name] for d in narrow])


def _best(first: Wide, train: Callable[[Wide], Wide]) -> Wide:
    """The run that accounts best for the model: as it is, or with its forward pass repaired.

    A power of width that one layer adds and the next takes out is no fault, so a twin that matches
    is left alone, unless that power makes a real output grow.
    """
    if first.suggested is None or not first.suggested.is_needed:
        return first
    errors = [(own.use.name, own.init) for own in first.suggested.uses if own.init]
    scales = first.suggested.unowned
    grown = [name for name, error in errors + [(s.module, s.error) for s in scales] if error > 0]
    is_growth = any(name.startswith(tuple(first.grown)) for name in grown)
    # Rounding can hide a wrong attention scale in the gradient of a fused layer.
    is_hidden = not errors and scales and all(scale.is_attention for scale in scales)
    if not (first.is_off or is_growth or is_hidden):
        return first
    second = train(Wide(first.narrow, first.k, first))
    differs = second.obstacle or second.departure
    shrinks_later = any(own.error < 0 and not own.is_attention for own in second.repairs.unowned)
    if first.saturates and (shrinks_later or (differs and not second.faults)):
        return first  # The repairs would only change the order of a cap and a multiplier.
    if first.saturates and (differs or second.repairs.unowned):
        second.departure = first.departure  # The repairs may only have hidden it.
    # The step of a weight that needs another scale means nothing until it has that.
    if first.obstacle or (second.obstacle and any(name in first.wrong_steps for name, _ in errors)):
        return second
    is_better = is_growth or not first.faults or second.faults <= first.faults
    return second if is_better and not second.obstacle else first
