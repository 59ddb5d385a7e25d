"""``watch``: one width's part of a check, recorded during ordinary training."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from ..._base.arguments import require_count
from ..._base.wrappers import is_deepspeed, is_wrapper
from ..recording.plan import make_plan
from ..recording.statistics import Choices
from .discovery import with_engines
from .limits import require_one_replica
from .loop import Loop
from .run_folder import RunFolder
from .watched_run import WatchedRun


def watch(
    model: nn.Module,
    optimizer: Any,
    folder: str | PathLike[str],
    *,
    width: int | None = None,
    depth: int | None = None,
    seed: int = 0,
    first: int = 4,
    every: int = 100,
    statistics: Choices = (),
    step: int | None = None,
    example: Any = None,
) -> AbstractContextManager[None]:
    """Record the training inside a ``with`` block, and leave it unchanged, bit for bit.

    Once the folder holds several widths, ``mupcheck judge folder`` gives a verdict, and says at
    which step the widths part. With several ranks, enter the block on all of them. Bad arguments
    raise an error on entry. A later failure goes to the logger ``mupcheck``, and training goes on.

    Args:
        model: The model, which may be compiled, sharded with FSDP2 or wrapped in DDP.
        optimizer: Its optimizer, a list of them, or the DeepSpeed engine.
        folder: Shared by the runs of one check. Each writes ``width{W}_seed{S}/data.csv``.
        width: This run's width.
        depth: Give it instead of ``width`` for a check along depth.
        seed: A label that tells runs of one width apart. Nothing is seeded.
        first: Record this many steps at the start. The verdict on each parameter rests on them.
        every: Then record after every so many updates.
        statistics: Further statistics of outputs and updates, as in :func:`check`.
        step: For a resumed run, the number of updates already made. By default it is read from
            the optimizer's state; SGD's has none.
        example: An input of the model, on its device: a tensor, a tuple of arguments or a dict of
            keyword arguments. Activations are then measured on it, and not on each sample's own
            batch. Give it if the model is called inside a compiled function or a CUDA graph.

    Example:
        >>> with watch(model, optimizer, "runs", width=512):  # doctest: +SKIP
        ...     train()
    """
    watcher = Watcher(
        folder, every, first=first, width=width, depth=depth, statistics=statistics, example=example
    )
    return watcher.watching(model, optimizer, seed=seed, step=step)


class Watcher:
    """The options of :func:`watch`, validated. Callbacks, which meet a model later, extend it."""

    def __init__(
        self,
        folder: str | PathLike[str],
        every: int = 100,
        *,
        first: int = 4,
        width: int | None = None,
        depth: int | None = None,
        statistics: Choices = (),
        example: Any = None,
    ) -> None:
        require_count("every", every, 1)
        require_count("first", first, 2)
        if width is not None and depth is not None:
            raise ValueError("Give `width` or `depth`: the one that differs between the runs.")
        self._axis, self._size = ("width", width) if depth is None else ("depth", depth)
        if self._size is not None:
            require_count(self._axis, self._size, 1)
        self._root, self._every, self._first = Path(folder).expanduser(), every, first
        self._plan = make_plan(statistics, (), (), fix_data=False)
        self._example = example
        self._running: ExitStack | None = None

    def __enter__(self) -> Watcher:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self, model: nn.Module, optimizer: Any, *, seed: int, step: int) -> None:
        """Begin to watch, after ending any earlier run."""
        self.stop()
        self._running = ExitStack()
        self._running.enter_context(self.watching(model, optimizer, seed=seed, step=step))

    def stop(self) -> None:
        """Remove every hook."""
        running, self._running = self._running, None
        if running:
            running.close()

    @contextmanager
    def watching(
        self, model: nn.Module, optimizer: Any, *, seed: int, step: int | None
    ) -> Iterator[None]:
        loop = _loop_of(model, optimizer)
        size = self._size or getattr(getattr(loop.model, "config", None), "hidden_size", None)
        if size is None:
            raise ValueError("The model has no config.hidden_size. Give the run's `width`.")
        require_count("seed", seed, 0)
        if step is not None:
            require_count("step", step, 0)
        keys = {self._axis: size, "seed": seed}
        folder = RunFolder(self._root, keys, self._plan.outputs, self._every)
        folder.require_usable()
        run = WatchedRun(loop, self._plan, folder, self._is_due, step, self._example)
        with loop.followed_by(run, wanted=lambda: run.is_sampling, guard=run.guard):
            yield

    def _is_due(self, t: int) -> bool:
        return t <= self._first or (t - 1) % self._every == 0


def _loop_of(model: nn.Module, optimizer: Any) -> Loop:
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be an nn.Module, not {type(model).__name__}.")
    if not all(is_deepspeed(own) or hasattr(own, "param_groups") for own in optimizers):
        raise TypeError("`optimizer` must be an optimizer, a list of them or a DeepSpeed engine.")
    while is_wrapper(model):
        require_one_replica(model)
        model = next(model.children())
    return Loop(model, with_engines(optimizers))
