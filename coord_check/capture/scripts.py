"""A check whose runs are launches of an unedited training script."""

from __future__ import annotations

import itertools
import shlex
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..._base.arguments import require_count
from ..._base.axes import axis_named
from ...launch.attempts import Attempt
from ...launch.executor import Executor, Resources
from ...launch.launching import Request, ScriptError
from ...launch.placeholders import fill
from ...launch.protection import Protection
from ...launch.supervisor import remove
from ..diagnosis.waivers import validate_waivers
from ..exact.twin_run import TwinRun
from ..procedure import DEFAULT_STEPS, Procedure
from ..proxies import scale_down
from ..recording.plan import make_plan
from ..recording.recording import Recording
from ..report import Report
from ..runs.listener import Listener
from ..runs.schedule import FOLLOWED_STEPS
from ..runs.task import Task
from ..schema.fixes import Changes
from ..tolerances import LEAST_SIZES, LEAST_SPAN

L = TypeVar("L", bound=Listener)


@dataclass(kw_only=True)
class Script:
    """A training script, which is launched once for each run of a check.

    Attributes:
        command: Its arguments, with placeholders such as ``{width}``.
        folder: Where each launch gets a temporary folder. Ranks on other nodes must see it.
        timeout: The seconds that one launch may take.
        allow: Folders that the script may really change.
        protection: The strongest to try, of ``"overlay"``, ``"landlock"`` and ``"audit"``.
        announce: Gets a line before each launch.
        has_rank_zero: After a check, whether rank 0 was among the processes launched from here.
        changes: After a check with a ``target_width``, what was changed inside the script.
    """

    command: Sequence[str]
    axis: str = "width"
    folder: Path | None = None
    timeout: float = 600.0
    allow: Sequence[str | Path] = ()
    protection: str = "overlay"
    announce: Callable[[str], None] = lambda line: None
    has_rank_zero: bool = True
    changes: Changes | None = field(default=None, init=False)
    most_twins: int = field(default=1, init=False)
    _has_trained: bool = False
    _executor: Executor | None = None
    _numbers: Iterator[int] = field(default_factory=itertools.count)
    _in_force: Protection | None = None
    _size_by_shapes: dict[str, int] = field(default_factory=dict)

    def check(
        self,
        sizes: Sequence[int],
        *,
        method: str = "auto",
        steps: int | None = None,
        seeds: int = 2,
        max_seeds: int = 8,
        waive: Iterable[str] = (),
        target_width: int | None = None,
    ) -> Report:
        """The arguments are those of ``check``, with fewer seeds, as each costs a launch.

        With ``target_width``, the script's fixes are found and applied relative to that width, and
        the report is that of the script with them.
        """
        self._require_worth_launching(sizes, method)
        require_count("steps", DEFAULT_STEPS if steps is None else steps, 2)
        require_count("seeds", seeds, 1)
        require_count("max_seeds", max_seeds, 1)
        options: dict[str, Any] = {"seeds": seeds, "max_seeds": max_seeds, "steps": steps}
        options |= {"method": method, "waive": validate_waivers(waive)}
        procedure = partial(
            Procedure, sizes=sizes, axis=axis_named(self.axis), progress=False, **options
        )
        self._in_force = self.changes = None
        with self._opened():
            if target_width is None:
                report = (made := procedure()).run(self)
                report.config = {"steps": made.steps}
            else:
                report, self.changes = scale_down(procedure, self, target_width)
        report.protection = self._in_force
        subject = {"command": shlex.join(self.command), axis_named(self.axis).key: sorted(sizes)}
        report.config = subject | options | report.config | {"waive": list(options["waive"])}
        return report

    def recording(self, seed: int, steps: int) -> Recording:
        plan = make_plan((), (), (), fix_data=False)
        return Recording(plan, range(steps), seed, evaluates=seed == 0)

    def train(self, size: int, task: Task[L]) -> Task[L]:
        listener, purpose = task.listener, "for the exact check"
        steps = (
            len(listener.batch_numbers) if isinstance(listener, Recording) else 2 * DEFAULT_STEPS
        )
        if isinstance(listener, Recording):
            purpose = f"seed {listener.seed}, {steps} steps"
        if task.fixes and task.fixes.fixes:
            purpose += ", with the fixes"
        self.announce(f"Launching {self.axis} {size}, {purpose}")
        with self._launched(size, task, steps) as attempt:
            # With such a note, it has ended only while its schedule was read.
            if not (left := attempt.names("rest-")):
                if not (self._has_trained and isinstance(listener, TwinRun)):
                    raise ScriptError(attempt.ending.problem)
                # The script itself has been seen to work, and its recorded runs can be judged.
                reason = attempt.ending.problem.partition("\n")[0].rstrip(".")
                listener.give_up(reason[0].lower() + reason[1:])
                return task
            self._require_own_model(size, attempt)
            self._has_trained, self.has_rank_zero = True, "leader" in attempt
            task.listener = _load(attempt.folder / "result")
            task.fixes, lrs = _load(attempt.folder / f"rest-{max(map(int, left))}")
            if task.schedule:
                task.schedule.found = lrs
        return task

    @contextmanager
    def _opened(self) -> Iterator[Executor]:
        """The launches of a check share one executor, and so their caches."""
        if self._executor:
            yield self._executor
            return
        limits: dict[str, Any] = {"allow": self.allow, "protection": self.protection}
        resources = Resources(retries=0, timeout=self.timeout, **limits)
        # Of its own, since the checks on other nodes may share the folder.
        folder = Path(tempfile.mkdtemp(prefix=".mupcheck-launches-", dir=self.folder))
        try:
            with Executor(folder, resources, lasting=False) as self._executor:
                yield self._executor
        finally:
            self._executor = None
            remove(folder)

    @contextmanager
    def _launched(self, size: int, task: Task[Any], steps: int) -> Iterator[Attempt]:
        """The attempt's notes last for the block, since a twin's can be large."""
        with self._opened() as executor:
            values = {self.axis: size, "seed": task.listener.seed, "steps": FOLLOWED_STEPS}
            for argument in self.command:  # A mistake in one is the caller's, and not the script's.
                fill(argument, {**values, "scratch": ""})
            own = executor.folder / str(next(self._numbers))
            own.mkdir()
            torch.save(task, own / "task.pt")
            request = Request(
                command=self.command,
                values=values,
                attach=f"{__package__}.inside:attach",
                settings={"seed": task.listener.seed, "steps": steps, "time": time.time()},
                given={"task.pt": str(own / "task.pt")},
                wanted=("result", "rest-*", "shapes", "leader"),
            )
            attempt = executor.run(own.name, request)
            if latest := attempt.ending.protection:
                self._in_force = self._in_force | latest if self._in_force else latest
            yield attempt
            remove(own)

    def _require_own_model(self, size: int, attempt: Attempt) -> None:
        axis = self.axis
        if (other := self._size_by_shapes.setdefault(attempt.read("shapes"), size)) != size:
            raise ScriptError(
                f"At {axis} {size}, the script built the same model as at {axis} {other}, so it "
                f"ignores the {axis}. Put {{{axis}}} in the argument that sets it, or read "
                f"MUPCHECK_{axis.upper()}.\nCommand: {shlex.join(self.command)}"
            )

    def _require_worth_launching(self, sizes: Sequence[int], method: str) -> None:
        axis = self.axis
        if not self.command:
            raise ValueError(f"Give the command, such as: python train.py --{axis}={{{axis}}}")
        if not self.timeout > 0:
            raise ValueError(f"`timeout` must be a positive number of seconds, not {self.timeout}.")
        for size in sizes:
            require_count(axis, size, 1)
        if len(set(sizes)) < len(sizes):
            raise ValueError(f"Give each {axis} once.")
        if method == "exact" and not axis_named(axis).has_twin:
            raise ValueError(f"There is no exact method along {axis}.")
        if len(sizes) < 2 or (
            method != "exact" and (len(sizes) < LEAST_SIZES or max(sizes) < LEAST_SPAN * min(sizes))
        ):
            raise ValueError(
                f"Give at least three {axis_named(axis).plural} that span 4x or more, or two for "
                "the exact method."
            )


def _load(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=False)
