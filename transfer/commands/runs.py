"""The runs of one command: launching them, reading their losses, and storing those."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from ..._base.names import abbreviate
from ..._base.storage.fingerprints import fingerprint
from ..._base.storage.folders import locked
from ..._base.storage.json_files import to_json_value
from ...coord_check import Finding
from ...coord_check.schema.fixes import Changes
from ...launch.attempts import Attempt
from ...launch.executor import Executor, Resources
from ...launch.launching import ScriptError
from ..grid import Cell, Outcome, spell
from ..large_run import LargeRun
from ..sweep_folder import SweepFolder
from .command import Command
from .metrics import Point, metric_of
from .progress import Progress

METRIC = "metric"
"""The split of a command's rows in the log."""

_LAUNCHES = "launches"
_MOST_ROWS = 200
_SHOWN_LINES = 10


@dataclass(frozen=True)
class Run:
    """A cell, with the values for its placeholders."""

    cell: Cell
    values: Mapping[str, Any]


class Runs:
    """The runs made so far, in this call or an earlier one.

    Attributes:
        outcomes: The loss of a run that is missing is NaN. Those are not stored.
        digest: Stands for the files that the command names.
        pass_note: The file that says that this code has passed its check.
        changes: What is changed inside each run, if the runs are scaled down from a target.
    """

    def __init__(
        self,
        command: Command,
        axis: str,
        resources: Resources,
        folder: SweepFolder,
        digest: str,
        announce: Callable[[str], None],
    ) -> None:
        self.command, self.axis, self.resources = command, axis, resources
        self.folder, self.digest, self.announce = folder, digest, announce
        self.outcomes = folder.outcomes()
        self.executor = Executor(folder.path / _LAUNCHES, resources, is_final=self._has_diverged)
        self.pass_note = folder.path / "check" / "passed"
        self.changes: Changes | None = None
        self._progress = Progress()
        self._metric = metric_of(command.metric)

    @classmethod
    @contextmanager
    def open(
        cls,
        command: Command,
        axis: str,
        resources: Resources,
        *,
        out: str | PathLike[str],
        kind: str,
        settings: Mapping[str, Any],
        files: Iterable[str | PathLike[str]],
        progress: bool,
    ) -> Iterator[Runs]:
        def announce(line: str) -> None:
            if progress:
                with suppress(OSError):  # A terminal that is gone must not stop the runs.
                    print(line, file=sys.stderr, flush=True)

        sources = [*command.named_files(resources), *map(Path, files)]
        with locked(Path(out).expanduser(), kind) as path:
            settings = {"command": str(command), "metric": command.metric, **settings}
            folder = SweepFolder(path, kind, settings, None, sources)
            runs = cls(command, axis, resources, folder, fingerprint(*sources), announce)
            if runs.outcomes:
                announce(f"{path} holds {len(runs.outcomes)} finished runs already.")
            with runs.executor:
                runs._discard_outdated()
                yield runs
            if (protection := runs.executor.protection()) and protection.refused:
                announce(str(protection))

    def scale_down(self, changes: Changes) -> None:
        """Make these changes inside every run, as they were made inside those that are stored."""
        self.changes = changes
        if any(own.setup["changes"] != self._changes_digest for own in self.outcomes.values()):
            raise ValueError(
                f"The runs in {self.folder.path} were made with other fixes than this check found. "
                "Restore the check's options, or choose another folder."
            )

    @property
    def _changes_digest(self) -> str:
        return fingerprint(to_json_value(self.changes))

    def submit(self, runs: Iterable[Run]) -> None:
        self.executor.submit(
            {
                run.cell.name: self.command.request(
                    self._place(run), run.cell.seed, self.digest, self.changes
                )
                for run in runs
                if run.cell not in self.outcomes
            }
        )

    def finish(self, runs: Sequence[Run], noun: str = "runs") -> list[Outcome]:
        """The outcome of each, which is launched unless it is known."""
        self.submit(runs)
        left = {run.cell.name: run for run in runs if run.cell not in self.outcomes}
        total = len({run.cell for run in runs})
        for attempt in self.executor.as_completed(list(left)):
            result = self.store(left.pop(attempt.name), attempt)
            sizes = [run.cell.size for run in left.values()]
            self.announce_result(result, total - len(left), sizes, noun)
        return [self.outcomes[run.cell] for run in runs]

    def announce_result(self, result: str, done: int, left: Sequence[float], noun: str) -> None:
        at_once = self.resources.jobs or 1
        if self.resources.slurm is not None:  # As many as it runs now, with the one just ended.
            at_once = self.executor.started() + 1
        self.announce(f"{self._progress.line(done, left, at_once, noun)}: {result}")

    def store(self, run: Run, attempt: Attempt) -> str:
        """Take in a job's last attempt. Returns a line about it."""
        outcome = self.outcomes[run.cell] = self.outcome_of(attempt)
        if math.isnan(outcome.loss):
            return f"{self.describe(run)} is missing. See {attempt.folder}"
        self._require_unedited(attempt)
        if self.changes:
            self._require_same_model(run, outcome)
        self.folder.add(run.cell, outcome)
        if math.isinf(outcome.loss):
            return f"{self.describe(run)} diverged"
        self._progress.add(run.cell.size, attempt.ending.seconds)
        return f"{self.describe(run)} has loss {outcome.loss:.5g}"

    def describe(self, run: Run) -> str:
        place = {**self._place(run), "seed": run.cell.seed}
        return ", ".join(f"{name} {spell(value)}" for name, value in place.items())

    def points(self, attempt: Attempt) -> list[Point]:
        """The losses so far. A file that is missing or half written has none."""
        with suppress(OSError, ValueError):
            return self._read(attempt)
        return []

    def outcome_of(self, attempt: Attempt) -> Outcome:
        """Only a loss that is not finite is divergence. A crash says nothing about the value."""
        points = [] if self._is_unscaled(attempt) else self.points(attempt)
        if points and not math.isfinite(points[-1].loss):
            loss = math.inf
        elif points and not attempt.ending.problem:
            loss = points[-1].loss
        else:
            return Outcome(loss=math.nan, log=[], setup={})
        kept = points[:: -math.ceil(len(points) / _MOST_ROWS)][::-1]
        setup: dict[str, Any] = {"points": len(points), "rates": attempt.read("rates")}
        if self.changes:
            setup |= {"changes": self._changes_digest, "model": json.loads(attempt.read("scaled"))}
        return Outcome(
            loss=loss,
            log=[{"step": step, "split": METRIC, "loss": value} for step, value in kept],
            setup=setup,
            diverged_at=points[-1].step if math.isinf(loss) else None,
        )

    def failure(self, attempt: Attempt) -> ScriptError:
        """Why an attempt gave no loss."""
        if problem := attempt.ending.problem:
            return ScriptError(f"{problem}\nLog: {attempt.output}")
        reason = "The metric matches nothing in the script's output."
        if self.command.file:
            reason = f"The script wrote no {self.command.file} with the metric."
        if self._is_unscaled(attempt):
            reason = "The script never trained a model that mupcheck could scale down."
        try:
            self._read(attempt)
        except ValueError as error:
            reason += " " + str(error).replace(str(attempt.collected), "It")
        except OSError:
            reason += f"\n{attempt.ending.protection}"
        lines = attempt.read("output").splitlines()[-_SHOWN_LINES:]
        output = "\n    ".join(["Its last output:", *lines]) if lines else "It printed nothing."
        return ScriptError(
            f"{reason}\nMetric: {self.command.metric}\n{output}\nLog: {attempt.output}"
        )

    def missing_warning(self) -> list[Finding]:
        count = sum(math.isnan(outcome.loss) for outcome in self.outcomes.values())
        finding = Finding(
            kind="missing-runs",
            summary=f"{count} of {len(self.outcomes)} runs gave no loss, and are left out.",
            advice=f"Their logs are in {self.folder.path / _LAUNCHES}. To try those that crashed "
            f"again, allow more retries than {self.resources.retries}.",
        )
        return [finding] if count else []

    def shown(self) -> dict[str, Any]:
        """For the report's config."""
        command, protection = self.command, self.executor.protection()
        return {"command": str(command), "metric": command.metric, "protection": protection}

    def large_run(self, integers: Sequence[str] = ()) -> LargeRun | None:
        """The run that these were scaled down from, if they were."""
        if self.changes is None:
            return None
        return LargeRun(
            width=int(self.changes.base),
            arguments=tuple(self.command.arguments),
            changes=self.changes,
            integers=tuple(integers),
        )

    def discard_unstored(self) -> None:
        """For when the code that they ran is, or will be, no longer the script's."""
        self.pass_note.unlink(missing_ok=True)
        for name in self.executor.names() - set(self.folder.names()):
            self.executor.discard(name)

    def _discard_outdated(self) -> None:
        """The folder vouches only for stored runs. Others may be older than a module they used."""
        for name in self.executor.names() - set(self.folder.names()):
            attempt = self.executor.attempts(name)[-1]
            start = (attempt.folder / "order").stat().st_mtime
            is_outdated = any(file.stat().st_mtime > start for file in _sources(attempt))
            if is_outdated and "discarded" not in attempt:
                self.pass_note.unlink(missing_ok=True)
                self.executor.discard(name)

    def _place(self, run: Run) -> dict[str, Any]:
        return {self.axis: run.cell.size, **run.values}

    def _read(self, attempt: Attempt) -> list[Point]:
        return self._metric.read(attempt.collected if self.command.file else attempt.output)

    def _has_diverged(self, attempt: Attempt) -> bool:
        return math.isinf(self.outcome_of(attempt).loss)

    def _is_unscaled(self, attempt: Attempt) -> bool:
        return self.changes is not None and not attempt.read("scaled")

    def _require_same_model(self, run: Run, outcome: Outcome) -> None:
        """The fixes were proved for one set of parameters, each under one kind of optimizer."""
        own = outcome.setup["model"].items()
        first = next(other.setup["model"] for other in self.outcomes.values() if other.setup)
        if others := sorted({name for name, _ in own ^ first.items()}):
            raise ScriptError(
                f"At {self.describe(run)}, the script has other parameters or optimizers than in "
                f"its first run: {abbreviate(others)}. Their fixes may differ, so leave the value "
                "that changes them out, and run once for each of its choices."
            )

    def _require_unedited(self, attempt: Attempt) -> None:
        """Each run starts the script anew, so an edit in mid-sweep would reach the later ones."""
        if edited := self.folder.add_sources(_sources(attempt)):
            self.discard_unstored()
            raise ValueError(
                f"{edited} was changed while the runs were made. Restore it to go on from the "
                "earlier runs, or choose another folder."
            )


def _sources(attempt: Attempt) -> list[Path]:
    """The user's own modules that the script imported."""
    notes = [attempt.read(f"sources-{pid}") for pid in attempt.names("sources-")]
    return [Path(line) for note in notes for line in note.splitlines() if Path(line).is_file()]
