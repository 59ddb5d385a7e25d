"""The sweep itself: fill the grid, extend it where an optimum lies on its edge, and judge it."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from rich.markup import escape

from .._base.arguments import require_count
from .._base.isolation import isolated
from .._base.progress import with_progress
from .._base.random_state import seeded
from .._base.storage.folders import locked
from .._base.storage.json_files import to_json_value
from ..coord_check.engines import Engine
from ..coord_check.runs.memory import require_fit
from .batches import Feed
from .checkpoints import Checkpoints
from .collecting import collect
from .grid import (
    RUN_AXES,
    SWEEP_AXES,
    Cell,
    Outcome,
    Scale,
    by_label,
    is_number,
    past_edges,
    plain,
    spell,
)
from .meters import Meter
from .options import require_figures, require_key, require_sizes
from .ranks import Sharing, share_out, team_of
from .recipe import Recipe
from .report import SweepReport
from .run_setup import start
from .sweep_folder import SweepFolder
from .tracking import Tracker, require_wandb
from .training import train
from .verdict import TOLERANCE, require_tolerance

Recipes = Callable[..., Recipe]


@isolated()
def sweep(
    recipes: Recipes | Mapping[str, Recipes],
    values: Iterable[Any],
    *,
    key: str = "lr",
    seeds: int = 2,
    axis: str = "width",
    base: float | None = None,
    tolerance: float = TOLERANCE,
    extend: int = 3,
    out: str | PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    figures: Sequence[str] = ("png",),
    wandb: str | None = None,
    threads: int | None = 1,
    progress: bool = True,
    config: Mapping[str, Any] | None = None,
    notes: Mapping[str, Any] | None = None,
    files: Iterable[str | PathLike[str]] = (),
    sizes: Sequence[int] | None = None,
) -> SweepReport:
    """Train a grid of parametrization x size x value x seed, and judge whether the optimum stays.

    Under ``torchrun``, call it on every rank. With a ``TorchEngine`` the ranks share out the grid;
    with an engine that spans them, they train each run together.

    Args:
        recipes: A function from a value to its ``Recipe``, or one for each parametrization by
            name. The first is judged, and the others are shown beside it.
        values: The values to try: numbers, or choices of any kind.
        key: What the values are, for columns and labels.
        seeds: Runs at each size and value. Each seed has its own init and its own batches.
        axis: What the keys of a recipe's ``models`` are: ``"width"``, ``"depth"`` or
            ``"experts"``. Or a size of the run, ``"batch_size"`` or ``"tokens"``, which takes
            ``sizes``.
        base: The size at which one would tune; by default the smallest.
        tolerance: The drift, in octaves, that still counts as staying put.
        extend: How many times the grid may grow by a value past an edge that holds an optimum.
        out: A folder for the report and each finished run. The same call goes on from it.
        checkpoint_every: Steps between a run's checkpoints. By default, one every five minutes.
        figures: The formats of the figures in ``out``. With none, no page is written either.
        wandb: A Weights & Biases ``project`` or ``entity/project`` to log to.
        threads: Torch's threads while training on a CPU; None leaves them alone. Rounding depends
            on their number, and training amplifies it, so a fixed one makes a sweep repeatable.
        progress: Show a progress bar on standard error.
        config: Settings of your own. They are stored, and a resume with others is refused.
        notes: More for the report's config, which a resume may change.
        files: What the runs read, such as the data. A resume after a change to one is refused.
        sizes: The batch sizes or the numbers of tokens. A recipe is then made from a value and one
            of these, and holds a single model.
    """
    require_count("seeds", seeds, 1)
    require_count("extend", extend, 0)
    require_tolerance(tolerance)
    _check_axis(key, axis, sizes)
    _check_options(out, checkpoint_every, wandb)
    require_options(figures, threads)
    grid = _Grid(_named(recipes), by_label(values), key, seeds, base, sizes)
    shown = to_json_value({**(config or {}), **(notes or {})})
    path = None if out is None else Path(out).expanduser()
    team = team_of(grid.engine)
    with team.session(), ExitStack() as held, cpu_threads(threads, team.device):
        if path is not None and team.rank == 0:
            held.enter_context(locked(path, "sweep"))
        settings = {"key": key, "axis": axis, **(config or {})}
        folder = (
            SweepFolder.open(path, "sweep", settings, [*map(Path, files)], team) if path else None
        )
        work = _Work(grid, team, folder, axis, checkpoint_every, progress, shown)
        work.resume(wandb)
        for _ in range(extend + 1):
            cells = grid.cells()
            work.finish(cells)
            runs = {cell: work.runs[cell] for cell in cells}
            report = collect(runs, key, axis, base, tolerance)
            if not grid.extend(report):
                break
        report.config = shown
        if folder is not None and team.rank == 0:
            report.save(folder.path, figures=figures)
            folder.tidy()
    return report


@contextmanager
def cpu_threads(count: int | None, device: torch.device) -> Iterator[None]:
    before = torch.get_num_threads()
    if count is None or count == before or device.type != "cpu":
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class _Grid:
    """The cells to be run. Every recipe is made once at the start, to raise any error then."""

    def __init__(
        self,
        recipes: dict[str, Recipes],
        values: dict[Any, Any],
        key: str,
        seeds: int,
        base: float | None,
        run_sizes: Sequence[int] | None,
    ) -> None:
        self._run_sizes = sorted(run_sizes or ())
        self._recipes, self._given, self._seeds, self.key = recipes, values, seeds, key
        self._last: tuple[Any, Recipe] | None = None
        self._scale = Scale.of(key, list(values))
        self.values = {name: list(self._scale.values) for name in recipes}
        self.sizes: dict[str, list[Any]] = {}
        ranks = set()
        for name, value in itertools.product(recipes, self._scale.values):
            for recipe in self._at_every_size(name, value):
                ranks.add(recipe.engine.world_size)
            sizes = self._run_sizes or sorted(recipe.models)
            if self.sizes.setdefault(name, sizes) != sizes:
                raise ValueError("`models` must hold the same sizes at every value.")
            if base is not None and base not in sizes:
                raise ValueError(f"`base` must be one of the sizes {sizes}, not {base}.")
        if len(ranks) > 1:
            raise ValueError("Either every recipe's engine spans the ranks, or none does.")
        self.engine = recipe.engine

    def recipe(self, name: str, value: Any, size: Any) -> Recipe:
        """Only the last one is kept, since each may hold a copy of the data."""
        arguments = (value, size) if self._run_sizes else (value,)
        if self._last is None or self._last[0] != (name, arguments):
            with seeded(0, torch.device("cpu")):
                recipe = self._recipes[name](self._given.get(value, value), *arguments[1:])
            if not isinstance(recipe, Recipe):
                kind = type(recipe).__name__
                raise TypeError(f"recipes[{name!r}] returned a {kind}, not a Recipe.")
            if self._run_sizes:
                if len(recipe.models) > 1:
                    raise ValueError("With `sizes`, a recipe's `models` must hold a single model.")
                recipe = replace(recipe, models={size: next(iter(recipe.models.values()))})
            self._last = (name, arguments), recipe
        return self._last[1]

    def _at_every_size(self, name: str, value: Any) -> Iterator[Recipe]:
        return (self.recipe(name, value, size) for size in self._run_sizes or [None])  # type: ignore[list-item]

    def cells(self) -> list[Cell]:
        return [
            Cell(name, plain(size), value, seed)
            for name, values in self.values.items()
            for value, size, seed in itertools.product(values, self.sizes[name], range(self._seeds))
        ]

    def extend(self, report: SweepReport) -> bool:
        """Add a value past each edge that holds an optimum. Returns whether any was added."""
        before = sum(map(len, self.values.values()))
        if self._scale.unit == "octaves":
            for name, values in self.values.items():
                edges = [best.edge for best in report.transfers[name].optima]
                more = [v for v in past_edges(self.key, values, edges) if self._accepts(name, v)]
                values[:] = sorted([*values, *more])
        return sum(map(len, self.values.values())) > before

    def _accepts(self, name: str, value: Any) -> bool:
        """A value of our own choosing may be out of a setting's range. Then the grid ends there."""
        try:
            return all(self._at_every_size(name, value))
        except ValueError:
            return False


@dataclass
class _Work:
    """The runs made so far, by any rank and in any earlier call."""

    grid: _Grid
    team: Engine
    folder: SweepFolder | None
    axis: str
    checkpoint_every: int | None
    progress: bool
    config: dict[str, Any]
    tracker: Tracker | None = None
    runs: dict[Cell, Outcome] = field(default_factory=dict)

    @property
    def path(self) -> Path | None:
        return self.folder.path if self.folder else None

    def resume(self, project: str | None) -> None:
        self._pool(self.folder.outcomes() if self.folder else {})
        for name, sizes in self.grid.sizes.items():
            stored = [c for c in self.runs if c.parametrization == name and c.size in sizes]
            in_use = [cell for cell in stored if cell.value in self.grid.values[name]]
            stored = in_use or [cell for cell in stored if is_number(cell.value)]
            stored.sort(key=lambda cell: (cell.size, cell.name))
            # A change in the scaling does not show at the base size.
            for cell in dict.fromkeys(stored[:1] + stored[-1:]):
                self._require_unchanged(cell)
        identity = self.team.gather(self.folder.identity if self.folder else uuid.uuid4().hex[:12])
        if project and self.grid.engine.rank == 0:
            self.tracker = Tracker(project, identity[0], self.path)

    def finish(self, cells: Sequence[Cell]) -> None:
        """Train those of the cells that have no outcome yet."""
        waiting = [cell for cell in cells if cell not in self.runs]
        self._require_fit(waiting)
        if isinstance(self.team, Sharing):
            begun = self.team.gather(self.folder.checkpointed() if self.folder else set())
            waiting = share_out(waiting, begun, self.team.rank)
        show = self.progress and self.team.rank == 0 and bool(waiting)
        made = {}
        for cell in with_progress(waiting, self._describe, show):
            made[cell] = self._train(cell)
            if self.folder:
                self.folder.add(cell, made[cell])
        self._pool(made)

    def _require_fit(self, cells: Sequence[Cell]) -> None:
        """At the highest value, in case that makes the model larger."""
        for name, cell in {cell.parametrization: cell for cell in cells}.items():
            recipe = self.grid.recipe(name, cell.value, cell.size)
            setup = recipe.models, recipe.optimizer, Meter(recipe).objective
            require_fit(recipe.engine, *setup, recipe.engine.draw(Feed(recipe, 0)), axis=self.axis)

    def _pool(self, own: dict[Cell, Outcome]) -> None:
        """Ranks on other machines may have other disks, so each is given what all have."""
        found = {cell: run for part in self.team.gather(own)[::-1] for cell, run in part.items()}
        self.runs |= found
        if self.folder:
            for cell, outcome in found.items():
                self.folder.add(cell, outcome)
        self.team.gather(None)

    def _require_unchanged(self, cell: Cell) -> None:
        """What the code builds may change with no edit to a file, as through an argument."""
        recipe = self.grid.recipe(cell.parametrization, cell.value, cell.size)
        with seeded(cell.seed, recipe.engine.device):
            run, setup = start(recipe, cell, Meter(recipe).objective)
        with closing(run):
            setup.facts = self.team.gather(setup.facts)[0]
            setup.require_as(self.runs[cell].setup, self.path)

    def _train(self, cell: Cell) -> Outcome:
        recipe = self.grid.recipe(cell.parametrization, cell.value, cell.size)
        checkpoints = Checkpoints(self.folder, cell, recipe.engine, self.checkpoint_every)
        if self.tracker is None:
            return train(recipe, cell, checkpoints, lambda row: None)
        place = {self.axis: cell.size, self.grid.key: cell.value, "seed": cell.seed}
        config = {"parametrization": cell.parametrization, **place, "settings": self.config}
        with self.tracker.run(cell, config) as (log, summary):
            outcome = train(recipe, cell, checkpoints, log)
            summary.update({"loss": outcome.loss, "diverged": outcome.diverged_at is not None})
        return outcome

    def _describe(self, cell: Cell) -> str:
        place = f"{self.axis} {spell(cell.size)}, {self.grid.key} {spell(cell.value)}"
        return escape(f"{cell.parametrization}, {place}")


def _named(recipes: Recipes | Mapping[str, Recipes]) -> dict[str, Recipes]:
    named = dict(recipes) if isinstance(recipes, Mapping) else {"model": recipes}
    if not named or not all(isinstance(n, str) and n and callable(f) for n, f in named.items()):
        raise TypeError(
            "`recipes` must be a function from a value to a Recipe, or a dict of such functions "
            'by name: {"mup": lambda lr: Recipe(...)}.'
        )
    return named


def _check_axis(key: str, axis: str, sizes: Sequence[int] | None) -> None:
    if axis not in SWEEP_AXES:
        raise ValueError(f"`axis` must be one of {', '.join(SWEEP_AXES)}, not {axis!r}.")
    require_key(key, axis)
    if (axis in RUN_AXES) != bool(sizes):
        raise ValueError("`sizes` goes with the axes 'batch_size' and 'tokens', which need it.")
    if sizes:
        require_sizes("sizes", sizes)


def _check_options(out: object, checkpoint_every: int | None, wandb: str | None) -> None:
    if checkpoint_every is not None:
        require_count("checkpoint_every", checkpoint_every, 1)
        if out is None:
            raise ValueError("`checkpoint_every` needs `out`, a folder to keep checkpoints in.")
    if wandb is not None:
        require_wandb()


def require_options(figures: Sequence[str], threads: int | None) -> None:
    require_figures(figures)
    if threads is not None:
        require_count("threads", threads, 1)
