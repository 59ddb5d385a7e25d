"""Reading each tensor's learning rate through the schedule.

A loop is followed for some tens of steps. Torch's schedulers are then run on with no training.
"""

from __future__ import annotations

import gc
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ..engines.base import PendingUpdate
from ..schema.supplement import Schedule, Track
from ..schema.twin import Pair
from .listener import Listener, Training
from .update_rule import update_rule

FOLLOWED_STEPS = 40
_UNKNOWN_END, _FURTHEST_STEPPED, _FURTHEST = 1_000, 100_000, 1_000_000
_SAMPLES = 100
_LENGTHS = ("T_max", "T_0", "total_steps", "total_iters", "total_size", "milestones", "_milestones")


@dataclass
class LearningRates:
    """Of one run.

    Attributes:
        lrs: By step and name.
        starts: By name, the first step with both a gradient and a learning rate.
    """

    lrs: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    starts: dict[str, int] = field(default_factory=dict)
    rules: dict[str, dict[str, float]] = field(default_factory=dict)
    is_constant: bool = False


def schedule_of(sizes: Pair, narrow: LearningRates, wide: LearningRates) -> Schedule:
    theirs = dict(wide.lrs)
    pairs = [(t, own, theirs[t]) for t, own in narrow.lrs if t in theirs]
    groups = defaultdict(list)
    for name in dict.fromkeys(name for _, own, _ in pairs for name in own):
        lrs = tuple((few.get(name, 0.0), many.get(name, 0.0)) for _, few, many in pairs)
        start = narrow.starts.get(name)
        start = start if start in theirs else None
        groups[lrs, start, tuple(narrow.rules.get(name, {}).items())].append(name)
    tracks = [
        Track(names=tuple(names), lrs=lrs, start=start, rule=dict(rule))
        for (lrs, start, rule), names in groups.items()
    ]
    steps = tuple(t for t, _, _ in pairs)
    return Schedule(sizes=sizes, steps=steps, tracks=tuple(tracks), is_constant=narrow.is_constant)


class ScheduleReader(Listener):
    def __init__(self) -> None:
        self.found = LearningRates()
        self._step: dict[str, float] = {}
        self._attempts = 0

    @contextmanager
    def attached(self, training: Training) -> Iterator[None]:
        self._names: dict[Tensor, list[str]] = defaultdict(list)
        for path, parameter in training.model.named_parameters(remove_duplicate=False):
            if (name := training.name(path)) is not None:
                self._names[parameter].append(name)
        known = training.schedulers
        self.done = known is not None and all(isinstance(own, LRScheduler) for own in known)
        self.found.is_constant = known is not None and not known
        self._schedulers: list[Any] | None = list(known or ()) if self.done else None
        self._written: list[list[float]] = []
        try:
            yield
            self._run_schedulers()
            self.found = _merged(training.gather(self.found))
        finally:
            del self._names, self._schedulers

    @contextmanager
    def step(self, batch: Any = None) -> Iterator[None]:
        self._step = {}
        yield
        if self._step:
            self.found.lrs.append((len(self.found.lrs) + 1, self._step))
        self._attempts += 1
        self.done |= len(self.found.lrs) >= FOLLOWED_STEPS or self._attempts > 3 * FOLLOWED_STEPS

    def observe(self, update: PendingUpdate, built_lr: float | None = None) -> None:
        if not self._step:
            if self._schedulers is None:
                self._schedulers = _schedulers_of(self._names)
            self._written = [list(map(float, own.get_last_lr())) for own in self._schedulers]
        lr = float(update.group.get("lr") or 0.0)
        for name in self._names.get(update.parameter, ()):
            self._step[name] = lr
            if lr and update.gradient is not None and name not in self.found.starts:
                self.found.starts[name] = len(self.found.lrs) + 1
                self.found.rules[name] = update_rule(update)

    def skip(self) -> None:
        self._step = {}

    def _run_schedulers(self) -> None:
        """The loop may put factors of its own on what a scheduler writes, so those are kept."""
        if not self._schedulers or not self.found.lrs:
            return
        last, lrs = self.found.lrs[-1]
        sources = {
            name: (scheduler, index, lrs[name] / written[index] if written[index] else 1.0)
            for scheduler, written in zip(self._schedulers, self._written, strict=True)
            for index, group in enumerate(scheduler.optimizer.param_groups[: len(written)])
            for parameter in group["params"]
            for name in self._names.get(parameter, ())
            if name in lrs
        }
        if not sources:  # They write to flat copies of the parameters.
            return
        # Past its end, a scheduler may raise anything.
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            current = last + 1
            for t in _later_steps(self._schedulers, last):
                _advance(self._schedulers, t - current)
                current = t
                later = {n: float(s.get_last_lr()[i]) * own for n, (s, i, own) in sources.items()}
                self.found.lrs.append((t, lrs | later))


def _schedulers_of(parameters: Any) -> list[Any]:
    """An optimizer has no link to its schedulers. Those inside another are stepped by that one."""
    found = [
        own
        for own in gc.get_objects()
        if issubclass(type(own), LRScheduler) and "_last_lr" in vars(own)
        if not isinstance(own, ReduceLROnPlateau)
        if any(p in parameters for group in own.optimizer.param_groups for p in group["params"])
    ]
    inner = [part for own in found for part in _parts(own)[1:]]
    return [own for own in found if own not in inner]


def _parts(scheduler: Any) -> list[Any]:
    inner = getattr(scheduler, "_schedulers", ())
    return [scheduler, *(part for own in inner for part in _parts(own))]


def _later_steps(schedulers: list[Any], last: int) -> list[int]:
    """Both evenly and geometrically spaced, up to the end that the schedulers state."""
    parts = [part for own in schedulers for part in _parts(own)]
    lengths = [getattr(part, name) for part in parts for name in _LENGTHS if hasattr(part, name)]
    ends = [own if isinstance(own, int | float) else max(own, default=0) for own in lengths]
    end = min(int(sum(ends)) + 1 if ends else _UNKNOWN_END, _FURTHEST_STEPPED)
    if all(isinstance(own, LambdaLR) for own in schedulers):
        end = _FURTHEST
    steps = np.r_[np.geomspace(1, end, _SAMPLES), np.linspace(1, end, _SAMPLES)].round()
    return [int(t) for t in np.unique(steps) if t > last]


def _advance(schedulers: list[Any], steps: int) -> None:
    """A function of the step can jump."""
    if steps and all(isinstance(own, LambdaLR) for own in schedulers):
        for scheduler in schedulers:
            scheduler.last_epoch += steps - 1
        steps = 1
    for _ in range(steps):
        for scheduler in schedulers:
            scheduler.step()


def _merged(ranks: list[LearningRates]) -> LearningRates:
    """A pipeline's ranks each have some of the tensors."""
    first, *others = ranks
    for other in others:
        for (_, own), (_, theirs) in zip(first.lrs, other.lrs, strict=False):
            own |= theirs
        first.starts, first.rules = other.starts | first.starts, other.rules | first.rules
    return first
