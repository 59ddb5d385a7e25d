"""The processes of one job: joining them, exchanging values, and ending all when one fails."""

from __future__ import annotations

import atexit
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import ClassVar, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ..._base.ranks import broadcast, gather
from ...launch.slurm import is_typed_in_step
from .base import Engine
from .plain import choose_device

T = TypeVar("T")

_POLL_SECONDS = 0.05
# Bad input fails on all ranks within this time. Then the connections can stay open.
_TOGETHER_SECONDS = 3.0
# A rank that no exception reaches in this time, because it waits inside a library, is ended.
_GRACE_SECONDS = 20.0
_COULD_NOT_FINISH = 2

# Each launcher's variables for the rank, the number of ranks and the local rank. Innermost first.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
)

_JOINS = itertools.count()
_UNDO = ExitStack()
atexit.register(_UNDO.close)


class RankError(ChildProcessError):
    """Another rank failed. The text is that rank's message."""


class _Place(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int | None = None


def _place() -> _Place:
    """This process's place among those that the launcher started."""
    found = (os.environ.get(names[2]) for names in _LAUNCHERS)
    local_rank = next((int(value) for value in found if value), None)
    for rank, size, _ in _LAUNCHERS:
        # A batch script has its job's number of tasks, though it runs only once.
        is_script = size == "SLURM_NTASKS" and os.environ.get("ENVIRONMENT") == "BATCH"
        is_alone = is_script or (rank == "SLURM_PROCID" and is_typed_in_step())
        if rank in os.environ and size in os.environ and not is_alone:
            return _Place(int(os.environ[rank]), int(os.environ[size]), local_rank)
    return _Place()


def launched_ranks() -> int:
    """How many processes the launcher started, or 1 without a launcher."""
    return _place().size


def _own_device(device: str | torch.device | None) -> torch.device:
    chosen = choose_device(device)
    if chosen.type == "mps" and device in (None, "auto"):
        chosen = torch.device("cpu")
    if chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"Ranks run on 'cpu' or 'cuda', not on {chosen.type!r}.")
    return _own_gpu(chosen) if chosen.type == "cuda" else chosen


def _own_gpu(device: torch.device) -> torch.device:
    if device.index is not None:
        if launched_ranks() > 1:
            raise ValueError(f"Each rank needs a GPU of its own. Use 'cuda', not '{device}'.")
        return device
    index = _place().local_rank
    if index is None or ("LOCAL_RANK" not in os.environ and torch.cuda.device_count() == 1):
        index = torch.cuda.current_device()  # srun --gpus-per-task=1 shows a task only its own.
    if index >= torch.cuda.device_count():
        raise ValueError(
            f"Local rank {index} has no GPU: there are {torch.cuda.device_count()}. "
            "Start fewer ranks, or use the device 'cpu'."
        )
    return torch.device("cuda", index)


@cache
def _launchers_store() -> dist.Store:
    """Ranks can meet at the launcher's address only once, so later groups reuse the meeting."""
    rank, size, _ = _place()
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise ValueError(
            f"This is rank {rank} of {size}, but without {' and '.join(missing)} the ranks cannot "
            "meet. Export MASTER_ADDR (rank 0's host) and MASTER_PORT (a free port) to all of them."
        )
    return next(dist.rendezvous("env://", rank, size))[0]


def _leave() -> None:
    if dist.is_initialized() and _Watch.disconnected is None:
        dist.destroy_process_group()


class RankedEngine(Engine):
    """An engine whose runs span every rank of the job."""

    splits_batch = True

    def __init__(self, device: str | torch.device | None = None) -> None:
        self.device = _own_device(device)
        if dist.is_initialized():
            self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        else:
            self.rank, self.world_size = _place()[:2]

    def join(self) -> ExitStack:
        """Join the launcher's ranks, or form a group of one. An existing group is used as it is.

        Returns what undoes it: at the end of the session, or outside one at the process's exit.
        """
        if self.device.type == "cuda" and torch.cuda.current_device() != self.device.index:
            _UNDO.enter_context(torch.cuda.device(self.device))
        if not dist.is_initialized():
            store = dist.HashStore() if self.world_size == 1 else _launchers_store()
            dist.init_process_group(
                "nccl" if self.device.type == "cuda" else "gloo",
                store=dist.PrefixStore(f"mupcheck/{next(_JOINS)}", store),
                rank=self.rank,
                world_size=self.world_size,
            )
            _UNDO.callback(_leave)
        return _UNDO

    def gather(self, value: T) -> list[T]:
        self.join()
        return gather(value)

    def broadcast(self, value: T) -> T:
        self.join()
        return broadcast(value)

    @contextmanager
    def session(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(_UNDO.push, _UNDO.pop_all())
            stack.callback(_UNDO.close)
            self.join()
            if watches := self.world_size > 1 and not _Watch.is_open:
                stack.enter_context(_Watch())
            yield
            if watches:
                gather(None)  # A rank may yet fail after the last exchange.


class _Watch:
    """Spreads a failure through the group's key-value store, which works when collectives do not.

    The first rank to fail posts its message and cuts its connections. That raises an error in the
    ranks that wait for it, which they replace with the message.
    """

    is_open: ClassVar[bool] = False
    disconnected: ClassVar[str | None] = None
    _numbers: ClassVar[Iterator[int]] = itertools.count()

    def __enter__(self) -> None:
        if _Watch.disconnected is not None:
            raise RankError(f"The ranks are no longer connected. {_Watch.disconnected}")
        # A connection of its own, since the main thread may block the shared one.
        store = dist.distributed_c10d._get_default_store().clone()
        self._store = dist.PrefixStore(f"mupcheck/{next(self._numbers)}", store)
        self._size = dist.get_world_size()
        self._message: str | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()
        _Watch.is_open = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _Watch.is_open = False
        self._closed.set()
        self._thread.join()
        if error is None:
            return
        own = f"Rank {dist.get_rank()} failed. {type(error).__name__}: {error}"
        first = self._message or own
        with suppress(dist.DistError):  # The store goes with its host, if that was killed.
            first = self._store.compare_set("failure", "", own).decode()
            self._store.add("failed", 1)
            if not self._wait(lambda: self._count("failed") == self._size, _TOGETHER_SECONDS):
                self._store.set("disconnected", "")
                _disconnect()
            # The store's host, or a launcher, would end with the first rank that leaves.
            self._wait(lambda: self._count("failed") == self._size, _GRACE_SECONDS + 5)
            if self._store.check(["disconnected"]):
                _Watch.disconnected = first
        if first.partition(" failed. ")[2] != own.partition(" failed. ")[2]:
            raise RankError(first) from error

    def _count(self, key: str) -> int:
        return self._store.add(key, 0)

    @staticmethod
    def _wait(condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _listen(self) -> None:
        with suppress(dist.DistError):
            while not self._store.check(["disconnected"]):
                if self._closed.wait(10 * _POLL_SECONDS):
                    return
            self._message = self._store.get("failure").decode()
        if self._message is None:
            return
        if dist.get_backend() == "nccl":  # It never notices that a peer has gone.
            threading.Thread(target=_disconnect, daemon=True).start()
        if not self._closed.wait(_GRACE_SECONDS):
            print(f"Error: {self._message}", file=sys.stderr, flush=True)
            with suppress(dist.DistError):
                self._store.add("failed", 1)
            os._exit(_COULD_NOT_FINISH)


def _disconnect() -> None:
    """Make every collective with this rank fail, now and from here on."""
    for group in list(dist.distributed_c10d._world.pg_map):
        with suppress(RuntimeError):
            if "nccl" in dist.get_backend(group):
                group.abort()
            if "gloo" in dist.get_backend(group) and group.size() > 1:
                # Gloo cannot abort, but it closes a group's sockets when a receive times out.
                peer = (group.rank() + 1) % group.size()
                group.recv([torch.empty(1)], peer, 2**30).wait(timedelta(milliseconds=1))
