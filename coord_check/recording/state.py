"""Where the forward pass stands, and what it looked like before any update."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._base.sharding import is_plain
from ..tracing.graph import Call
from .reductions import SMALL, Pending
from .rows import Collector, Difference, Piece
from .sampling import Sampler, values_of


@dataclass
class _Snapshot:
    """What was taken of a tensor. One serves a product, its layer and each container above it."""

    version: int
    size: Pending | None = None
    sample: Tensor | None = None


class State:
    """What the recorder's passes share.

    Args:
        collector: Where measurements go.
        stack: The modules that are running.
        same_batch: Whether each step repeats the first one's batch, so that tensors can be
            compared with their values at init.
        watching: Whether the run is a long one that is not ours.
    """

    def __init__(
        self, collector: Collector, stack: list[Call], same_batch: bool, watching: bool
    ) -> None:
        self.follows_constants = self._is_tolerant = watching
        self.failure: Exception | None = None
        self.collector = collector
        self.sampler = Sampler(enabled=collector.may_sample)
        self.at_init = True
        self.stack = stack
        self._same_batch = same_batch
        self._micro_batch = 0
        self._counts: Counter[Hashable] = Counter()
        self._initial: dict[Hashable, tuple[tuple[int, ...], Tensor]] = {}
        self._snapshots = WeakIdKeyDictionary()

    def begin_step(self, at_init: bool) -> None:
        self.at_init = at_init
        self._micro_batch = 0
        self.failure = None
        self.collector.clear()

    def fail(self, error: Exception) -> None:
        """In a watched run, stop measuring and let the pass end, as the other ranks' will."""
        if not self._is_tolerant:
            raise error
        self.failure = self.failure or error

    def begin_forward(self) -> None:
        self._micro_batch += 1
        self._counts.clear()

    def count(self, event: Hashable) -> int:
        """How often this has happened before in the current forward pass."""
        self._counts[event] += 1
        return self._counts[event] - 1

    def forget_snapshots(self) -> None:
        """Call it when tensors may have been written to without torch counting a new version."""
        self._snapshots = WeakIdKeyDictionary()

    def size(self, tensor: Tensor) -> Piece:
        """The l1 of the whole tensor."""
        tensor = _reshaped_from(tensor) if tensor.numel() > SMALL else tensor
        snapshot, values, reducer = (
            self._snapshot(tensor),
            values_of(tensor),
            self.collector.reducer,
        )
        if not (count := values.numel()):
            return Piece(0, {})
        if snapshot.size is None:
            has_copy = self._same_batch and count <= SMALL and not self.sampler.count(values)
            snapshot.size = reducer.later(self.sample(tensor)) if has_copy else reducer.now(values)
        return Piece(count, {"l1": [snapshot.size]})

    def magnitude(self, tensor: Tensor) -> Pending | float:
        piece = self.size(tensor)
        return piece.moments["l1"][0] if piece.count else 0.0

    def sample(self, tensor: Tensor) -> Tensor:
        """A copy of the tensor's sample, which nothing may change."""
        snapshot = self._snapshot(tensor)
        if snapshot.sample is None:
            values = values_of(tensor)
            count = self.sampler.count(values)
            snapshot.sample = self.sampler.rows(values, count) if count else values.clone()
        return snapshot.sample

    def change(self, key: Hashable, tensor: Tensor) -> Difference | None:
        """The tensor less its value at init, or None where there is nothing to compare with."""
        if not self._same_batch:
            return None
        key = (self._micro_batch, key)
        if self.at_init:
            self._initial[key] = (tensor.shape, self.sample(tensor))
            return None
        shape, initial = self._initial.get(key, (None, None))
        if initial is None or shape != tensor.shape:  # An expert's tokens vary.
            return None
        sample = self.sample(tensor)
        return Difference((sample, initial), sample.shape, values_of(tensor).numel())

    def _snapshot(self, tensor: Tensor) -> _Snapshot:
        if tensor.is_inference():  # It counts no versions.
            return _Snapshot(0)
        snapshot = self._snapshots.get(tensor)
        if snapshot is None or snapshot.version != tensor._version:
            snapshot = self._snapshots[tensor] = _Snapshot(tensor._version)
        return snapshot


def _reshaped_from(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view with the same entries, as flattened logits are."""
    base = tensor._base
    if base is None or not is_plain(tensor) or not is_plain(base) or base.dtype != tensor.dtype:
        return tensor
    is_whole = base.numel() == tensor.numel() and base.is_contiguous() and tensor.is_contiguous()
    return base if is_whole else tensor
