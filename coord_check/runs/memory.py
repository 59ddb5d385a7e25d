"""Refusing models that cannot fit, before the large ones are built.

The two smallest models train for two steps while torch's profiler lists every allocation. Each
allocation is then grown to the larger sizes, and the list is played back. So activations, the
optimizer's state and an engine's buffers all count, and nothing here needs to know the engine.
"""

from __future__ import annotations

import itertools
import math
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch.nn.parameter import is_lazy

from ..._base.axes import axis_named
from ..._base.sharding import full_shape, full_size
from ..engines.base import (
    Engine,
    ModelFactory,
    Objective,
    OptimizerFactory,
    OtherEngineError,
)
from ..engines.batches import tensors_in
from .driver import Driver
from .listener import Idle, Listener, Training
from .task import Task

_ATTEMPT = "mupcheck step"
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Far more than training needs: bytes for each weight, and for each input value and unit.
_MOST_PER_WEIGHT, _MOST_PER_ACTIVATION = 48, 32


def require_fit(
    engine: Engine,
    models: Mapping[Any, ModelFactory],
    optimizer: OptimizerFactory | None,
    objective: Objective,
    batch: Any,
    *,
    limit: float | None = None,
    axis: str = "width",
    recorded: bool = False,
) -> None:
    """Raise MemoryError if the largest model needs over ``limit`` bytes on a rank's device.

    The error's ``needed`` is the estimate in bytes. Every rank must call this.

    Args:
        limit: By default, all that is free.
        recorded: Count the copies of the weights that a check keeps.
    """
    driver = Driver(engine=engine, optimizer=optimizer, objective=objective, batch=lambda _: batch)
    free = min(engine.gather(_available(engine) if limit is None else limit))
    try:
        if max(engine.gather(_upper_bound(driver, models))) <= free:
            return
    except OtherEngineError:
        if limit is None:
            return
        raise
    ranks = engine.gather(_estimates(models, partial(_rehearse, driver, recorded), axis))
    needed = {size: max(rank[size] for rank in ranks) for size in models}
    if needed[widest := max(models)] <= free:
        return
    largest = max((size for size in models if needed[size] <= free), default=None)
    error = MemoryError(
        f"At {axis} {widest}, weights, activations, gradients and optimizer state need about "
        f"{needed[widest] / 2**30:.3g} GiB, and {free / 2**30:.3g} GiB are available. "
        + (f"The largest {axis} that fits is {largest}." if largest else f"No {axis} given fits.")
        + " A smaller batch, or more accumulation, needs less."
    )
    error.needed = int(needed[widest])  # type: ignore[attr-defined]
    raise error


def _available(engine: Engine) -> float:
    device = engine.device
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limits = [Path(path).read_text().strip() for path in _CGROUP_LIMITS if Path(path).is_file()]
    free = min([psutil.virtual_memory().available, *(int(n) for n in limits if n.isdigit())])
    return free / engine.gather(socket.gethostname()).count(socket.gethostname())


def _upper_bound(driver: Driver, models: Mapping[Any, ModelFactory]) -> float:
    """From the smallest model's shapes alone. It spares a small check the rehearsal."""
    driver.train(models[min(models)], Task(found := _Shapes()))
    inputs = sum(tensor.numel() for tensor in tensors_in(driver.batch(0)))
    ratio = max(models) / min(models)
    weights, units = sum(map(math.prod, found.shapes)), sum(map(sum, found.shapes))
    return _MOST_PER_WEIGHT * weights * ratio**2 + _MOST_PER_ACTIVATION * inputs * units * ratio


class _Shapes(Idle):
    def attached(self, training: Training) -> AbstractContextManager[object]:
        self.shapes = [full_shape(p) for p in training.model.parameters() if not is_lazy(p)]
        return nullcontext()


@dataclass
class _Allocation:
    """``start`` and ``stop`` are places in the order of all allocations and releases."""

    operation: tuple[str, ...]
    size: int
    start: int
    stop: int = -1


def _estimates(
    models: Mapping[Any, ModelFactory],
    rehearse: Callable[[ModelFactory], list[_Allocation]],
    axis: str,
) -> dict[Any, float]:
    low, high = (sorted(models) * 2)[:2]
    small = rehearse(models[low])
    large = small if high == low else rehearse(models[high])
    first, second = (_peak(own, [a.size for a in own]) for own in (small, large))
    if axis_named(axis).adds_blocks or high == low:
        return {
            size: first + (second - first) * (size - low) / (high - low or 1) for size in models
        }
    sizes, ratios = np.array([a.size for a in large]), _ratios(small, large, high / low)
    return {
        width: first
        if width == low
        else _peak(large, sizes * _growth(ratios, high / low, width / high))
        for width in models
    }


def _rehearse(driver: Driver, recorded: bool, model: ModelFactory) -> list[_Allocation]:
    if torch.autograd._profiler_enabled():  # Only one can run, and it is the caller's.
        return []
    device = driver.engine.device
    with _quiet_profiler() as profile:
        driver.train(model, Task(steps := _TwoSteps(device, recorded)))
    roots = profile.kineto_results.experimental_event_tree()
    attempts = [(e.start_time_ns, e.end_time_ns) for e in roots if e.name == _ATTEMPT]
    # How often a step overflows depends on the width, and the two lists must correspond.
    skipped = list(itertools.compress(sorted(attempts), steps.skips))
    allocations, alive = [], {}
    events = sorted(_allocation_events(roots), key=lambda found: found[0])
    for place, (time, operation, event) in enumerate(events):
        is_skipped = event.alloc_size > 0 and any(a <= time <= b for a, b in skipped)
        if is_skipped or event.device.type != device.type:
            continue
        if event.alloc_size > 0:
            alive[event.ptr] = _Allocation(operation, event.alloc_size, place)
            allocations.append(alive[event.ptr])
        elif event.ptr in alive:
            alive.pop(event.ptr).stop = place
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        # A collective's own thread may be the last to hold a buffer, and is not profiled.
        for unseen in (allocation for allocation in allocations if allocation.stop < 0):
            unseen.stop = unseen.start + 1
    return allocations


@contextmanager
def _quiet_profiler() -> Iterator[Any]:
    with ExitStack() as stack:
        if "KINETO_LOG_LEVEL" not in os.environ:  # It would log each start and stop.
            os.environ["KINETO_LOG_LEVEL"] = "6"
            stack.callback(os.environ.pop, "KINETO_LOG_LEVEL")
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            yield profile


class _TwoSteps(Listener):
    """The optimizer's state exists from the second on. ``skips`` says which attempts overflowed."""

    def __init__(self, device: torch.device, recorded: bool) -> None:
        self._device, self.observes = device, recorded
        self.skips: list[bool] = []

    @contextmanager
    def attached(self, training: Training) -> Iterator[None]:
        """A recorder keeps each weight whole as it was at init, and a master's start and change."""
        copies = []
        for parameter in training.model.parameters():
            if self.observes and parameter.requires_grad and not is_lazy(parameter):
                of_master = 0 if training.master(parameter) is None else 8
                size = (parameter.element_size() + of_master) * full_size(parameter)
                copies.append(torch.empty(size, dtype=torch.uint8, device=self._device))
        yield

    @contextmanager
    def step(self, batch: Any = None) -> Iterator[None]:
        self.skips.append(False)
        with torch.profiler.record_function(_ATTEMPT):
            yield
        self.done = self.skips.count(False) == 2

    def skip(self) -> None:
        self.skips[-1] = True


def _allocation_events(
    events: Iterable[Any], inside: tuple[str, ...] = ()
) -> Iterator[tuple[int, tuple[str, ...], Any]]:
    for event in events:
        if hasattr(event.extra_fields, "alloc_size"):
            yield event.start_time_ns, inside, event.extra_fields
        yield from _allocation_events(event.children, (*inside, event.name))


def _ratios(small: list[_Allocation], large: list[_Allocation], step: float) -> np.ndarray:
    """Each of the larger run's allocations, over its counterpart in the smaller run."""
    before, places = defaultdict(list), defaultdict(list)
    for allocation in small:
        before[allocation.operation].append(allocation.size)
    for index, allocation in enumerate(large):
        places[allocation.operation].append(index)
    ratios = np.ones(len(large))
    for operation, own in places.items():
        old, new = np.array(before[operation]), np.array([large[index].size for index in own])
        if len(old) == len(new) and (old <= new).all() and (new <= 1.1 * step**2 * old).all():
            ratios[own] = new / old
        elif len(old):  # Buckets and routed tokens are cut differently, but their sum still grows.
            ratios[own] = new.sum() / old.sum()
    return ratios.clip(1, step**2)


def _growth(ratios: np.ndarray, step: float, further: float) -> np.ndarray:
    """Take each size as a + b * width, or as b * width + c * width**2 if it grew faster."""
    is_fast = ratios > step
    share = (1 - np.where(is_fast, step, 1) / ratios) / (1 - 1 / step)  # That of the higher power.
    return np.where(is_fast, further, 1) * (1 - share + share * further)


def _peak(allocations: list[_Allocation], sizes: Any) -> float:
    changes = np.zeros(2 + max((max(a.start, a.stop) for a in allocations), default=0))
    np.add.at(changes, [a.start for a in allocations], sizes)
    np.subtract.at(changes, [a.stop for a in allocations], sizes)
    return float(changes.cumsum().max())
