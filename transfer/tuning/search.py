"""The search itself: check the model, run the trials, and rerun the best on fresh seeds."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ... import coord_check
from ..._base.axes import axis_named
from ..._base.isolation import isolated
from ..._base.progress import with_progress
from ..._base.random_state import seeded
from ..._base.storage.folders import locked
from ..._base.storage.json_files import to_json_value
from ...coord_check import Report
from ...coord_check.engines import Engine
from ..batches import Feed
from ..checkpoints import Checkpoints
from ..grid import Cell, Outcome
from ..meters import Meter
from ..not_passed import CheckNotPassedError
from ..options import require_budget
from ..ranks import Sharing, share_out, team_of
from ..recipe import Recipe
from ..run_setup import start as start_run
from ..sweep_folder import SweepFolder
from ..sweeping import cpu_threads, require_options
from ..training import train
from .report import TuneReport
from .space import Range, Space, as_arguments, as_space, first_values
from .stages import cell_of, require_optuna, rerun, search_versions, vary

if TYPE_CHECKING:
    from .study import Study


class _Pruned(Exception):
    pass


@isolated()
def tune(
    recipe: Callable[..., Recipe],
    space: Mapping[str, Range | Sequence[Any]],
    *,
    start: Mapping[str, Any] | None = None,
    trials: int = 100,
    minutes: float | None = None,
    finalists: int = 4,
    seeds: int = 3,
    size: float | None = None,
    axis: str = "width",
    check: bool | Mapping[str, Any] = True,
    prune: bool = True,
    seed: int = 0,
    out: str | PathLike[str] | None = None,
    figures: Sequence[str] = ("png",),
    threads: int | None = 1,
    progress: bool = True,
    config: Mapping[str, Any] | None = None,
    notes: Mapping[str, Any] | None = None,
    files: Iterable[str | PathLike[str]] = (),
    as_config: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
) -> TuneReport:
    """Search hyperparameters on a narrow proxy with Optuna, once the model has passed its check.

    Under ``torchrun``, call it on every rank. With a ``TorchEngine`` the ranks share out the
    trials through ``out``; with an engine that spans them, they train each trial together.

    Args:
        recipe: Takes one trial's values as keywords, and returns their ``Recipe``. A name
            such as ``lr_factors.input`` arrives as ``lr_factors={"input": value}``.
        space: By name, a range ``(low, high)`` or a list of choices. See ``default_space``.
        start: Values of the first trial, which the winner must beat. The others are the middle of
            their range, or the first choice.
        trials: The budget. A resume may raise it.
        minutes: Begin no further trial after this long.
        finalists: How many of the best trials are run again, beside the start.
        seeds: The fresh seeds of those reruns, whose mean loss picks the winner.
        size: The proxy among the recipe's ``models``, by default the smallest. The check uses all.
        axis: What the keys of ``models`` are: ``"width"`` or ``"depth"``.
        check: Whether to run the coordinate check first, or more arguments for it.
        prune: Stop a trial whose training loss is among the worst.
        seed: Seeds the sampler.
        out: A folder for the report and Optuna's journal. The same call goes on from it.
        figures: The formats of the figure in ``out``. With none, no page is written either.
        threads: Torch's threads while training on a CPU; None leaves them alone.
        progress: Show a progress bar on standard error.
        config: Settings of your own. They are stored, and a resume with others is refused.
        notes: More for the report's config, which a resume may change.
        files: What the runs read, such as the data. A resume after a change to one is refused.
        as_config: Turns the best values into the document that is saved as ``config.yaml``.

    Raises:
        CheckNotPassedError: The check failed or was inconclusive.
    """
    require_optuna()
    from .study import describe, quiet

    require_budget(trials, minutes, finalists, seeds, seed)
    axis = axis_named(axis).name
    require_options(figures, threads)
    space = as_space(space)
    search = _Search(recipe, space, first_values(space, start or {}), size, progress)
    path, team = None if out is None else Path(out).expanduser(), search.team
    with team.session(), ExitStack() as held, cpu_threads(threads, team.device), quiet():
        if path is not None:
            if team.rank == 0:
                held.enter_context(locked(path, "search"))
            settings = {"space": describe(space), axis: search.size, **(config or {})}
            search.folder = SweepFolder.open(path, "search", settings, [*map(Path, files)], team)
        headline = None if check is False else search.check(axis, {} if check is True else check)
        study = search.open_study(seed, prune)
        search.run_trials(study, trials, time.monotonic() + 60 * (minutes or math.inf))
        report = TuneReport(
            space=space,
            trials=search.from_first(study.table),
            reruns=rerun(
                search.finish, search.from_first(lambda: study.finalists(finalists)), seeds
            ),
            size=search.size,
            axis=axis,
            check=headline,
            config=to_json_value({**(config or {}), **(notes or {})}),
            versions=search_versions(),
        )
        report.nearby = vary(search.finish, space, report.best)
        report.tuned_config = as_config(report.best) if as_config and report.best else None
        if path is not None and team.rank == 0:
            report.save(path, figures=figures)
    return report


@dataclass
class _Search:
    """Every rank has one. Where they train together, rank 0 alone speaks to the study."""

    make_recipe: Callable[..., Recipe]
    space: Space
    first: dict[str, Any]
    size: Any
    progress: bool
    folder: SweepFolder | None = None

    def __post_init__(self) -> None:
        for name, values in self.space.items():  # A bad value is better refused now than later.
            for value in (values.low, values.high) if isinstance(values, Range) else values:
                self.recipe(self.first | {name: value})
        recipe = self.recipe(self.first)
        self.size = min(recipe.models) if self.size is None else self.size
        if self.size not in recipe.models:
            raise ValueError(f"`size` must be one of {sorted(recipe.models)}, not {self.size}.")
        self.engine, self.team = recipe.engine, team_of(recipe.engine)
        self.progress = self.progress and self.team.rank == 0

    def recipe(self, values: dict[str, Any]) -> Recipe:
        with seeded(0, torch.device("cpu")):
            recipe = self.make_recipe(**as_arguments(values))
        if not isinstance(recipe, Recipe):
            raise TypeError(f"`recipe` returned a {type(recipe).__name__}, not a Recipe.")
        return recipe

    def from_first(self, make: Callable[[], Any], ranks: Engine | None = None) -> Any:
        """What the first of the ranks makes, on each of them."""
        ranks = ranks or self.team
        return ranks.gather(make() if ranks.rank == 0 else None)[0]

    def check(self, axis: str, options: Mapping[str, Any]) -> str:
        recipe = self.recipe(self.first)
        if len(recipe.models) < 2:
            raise ValueError(
                f"The coordinate check needs a second {axis} in the recipe's `models`. Add one, "
                "or pass check=False."
            )

        def run() -> Report:
            given = {"optimizer": recipe.optimizer, "loss": recipe.loss, "engine": recipe.engine}
            arguments: dict[str, Any] = given | {"progress": self.progress, **options}
            return coord_check.check(recipe.models, Feed(recipe, 0), axis=axis, **arguments)

        report = self.from_first(run) if isinstance(self.team, Sharing) else run()
        if report.verdict != "pass":
            raise CheckNotPassedError(report)
        return report.headline

    def open_study(self, seed: int, prune: bool) -> Study:
        """Rank 0 goes first, to take back the trials of a job that was killed."""
        from .study import JOURNAL, Study

        path = self.folder.path if self.folder and self.engine.rank == 0 else None

        def open_first() -> tuple[Study, list[Any]]:
            outcomes = self.folder.outcomes() if self.folder else {}
            if path and not outcomes:  # The settings were still free to change.
                (path / JOURNAL).unlink(missing_ok=True)
            study = Study(path, self.space, self.first, seed, prune)
            study.release_unfinished()
            tried = [study.values(trial) for trial in study.finished().values()]
            return study, [(v, outcomes[c]) for v in tried if (c := self._cell(v)) in outcomes]

        study, stored = open_first() if self.team.rank == 0 else (None, [])
        for values, outcome in self.team.gather(stored[:1])[0]:
            self._require_unchanged(self.recipe(values), self._cell(values), outcome)
        if isinstance(self.team, Sharing) and not (path and (path / JOURNAL).exists()):
            raise ValueError(
                "The ranks share their trials through the output folder. Give one that is on a "
                "disk that all of them see."
            )
        return study or Study(path, self.space, self.first, seed, prune)

    def _cell(self, values: dict[str, Any], seed: int = 0) -> Cell:
        return cell_of(self.size, values, seed)

    def _require_unchanged(self, recipe: Recipe, cell: Cell, outcome: Outcome) -> None:
        with seeded(cell.seed, self.engine.device):
            run, setup = start_run(recipe, cell, Meter(recipe).objective)
        with closing(run):
            setup.facts = self.team.gather(setup.facts)[0]
            setup.require_as(outcome.setup, self.folder.path if self.folder else None)

    def run_trials(self, study: Study, budget: int, deadline: float) -> None:
        def best_so_far(_: int) -> str:
            losses = [t.value for t in study.finished().values() if t.state.name == "COMPLETE"]
            return f"trials, best loss {min(losses):.4f}" if losses else "trials"  # type: ignore[type-var]

        is_open = True
        for index in with_progress(range(budget), best_so_far, self.progress):
            # Each rank begins a trial whenever it is free, and the bar follows all of them.
            while is_open and not self.from_first(lambda i=index: i < study.begun(), self.engine):  # type: ignore[misc]
                is_open = self._run_trial(study, budget if time.monotonic() < deadline else 1)
        self.team.gather(None)

    def _run_trial(self, study: Study, budget: int) -> bool:
        """Returns whether there was one left to run."""
        trial = study.ask(budget) if self.engine.rank == 0 else None
        values = self.engine.gather(study.values(trial) if trial else None)[0]
        if values is None:
            return False
        recipe, last = self.recipe(values), {"step": 0, "percent": 0}

        def report(row: dict[str, Any]) -> None:
            last["step"], percent = row["step"], 100 * row["step"] // recipe.plan.steps
            if row["split"] != "train" or not last["percent"] < percent < 90:
                return
            last["percent"], is_finite = percent, math.isfinite(row["loss"])
            if trial and is_finite:
                trial.report(row["loss"], percent)
            if self.engine.gather(bool(trial and is_finite and trial.should_prune()))[0]:
                raise _Pruned

        try:
            loss = self._train(recipe, self._cell(values), report).loss
        except _Pruned:
            if trial:
                study.prune(trial, last["step"])
        else:
            if trial:
                study.tell(trial, last["step"], loss)
        return True

    def finish(self, runs: list[tuple[dict[str, Any], int]], title: str) -> list[Outcome]:
        """The outcome at each pair of values and seed, trained unless it is stored."""
        cells = [self._cell(*run) for run in runs]
        values = {cell: run[0] for cell, run in zip(cells, runs, strict=True)}
        found = self.from_first(lambda: self.folder.outcomes() if self.folder else {})
        waiting = [cell for cell in values if cell not in found]
        if isinstance(self.team, Sharing):
            waiting = share_out(waiting, [set()] * self.team.world_size, self.team.rank)
        made = {
            cell: self._train(self.recipe(values[cell]), cell, lambda row: None)
            for cell in with_progress(waiting, lambda _: title, self.progress and bool(waiting))
        }
        for part in self.team.gather(made)[::-1]:
            found |= part
        return [found[cell] for cell in cells]

    def _train(
        self, recipe: Recipe, cell: Cell, report: Callable[[dict[str, Any]], None]
    ) -> Outcome:
        outcome = train(recipe, cell, Checkpoints(None, cell, self.engine, None), report)
        if self.folder and self.engine.rank == 0:
            self.folder.add(cell, outcome)
        return outcome
