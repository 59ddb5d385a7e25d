"""A check whose runs are launches of an unedited training script."""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..._base.arguments import require_count
from ..._base.axes import axis_named
from ...launch.launching import Launch, Request, ScriptError, Session
from ...launch.protection import Protection
from ..diagnosis.waivers import validate_waivers
from ..exact.twin_run import TwinRun
from ..procedure import DEFAULT_STEPS, Procedure
from ..recording.plan import make_plan
from ..recording.recording import Recording
from ..report import Report
from ..runs.listener import Listener
from ..runs.schedule import FOLLOWED_STEPS
from ..runs.task import Task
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
    """

    command: Sequence[str]
    axis: str = "width"
    folder: Path | None = None
    timeout: float = 600.0
    allow: Sequence[str | Path] = ()
    protection: str = "overlay"
    announce: Callable[[str], None] = lambda line: None
    has_rank_zero: bool = True
    most_twins: int = field(default=1, init=False)
    _has_trained: bool = False
    _session: Session | None = None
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
    ) -> Report:
        """The arguments are those of ``check``, with fewer seeds, as each costs a launch."""
        self._require_worth_launching(sizes, method)
        require_count("steps", DEFAULT_STEPS if steps is None else steps, 2)
        require_count("seeds", seeds, 1)
        require_count("max_seeds", max_seeds, 1)
        options: dict[str, Any] = {"seeds": seeds, "max_seeds": max_seeds, "steps": steps}
        options |= {"method": method, "waive": validate_waivers(waive)}
        procedure = Procedure(sizes=sizes, axis=axis_named(self.axis), progress=False, **options)
        self._in_force = None
        with self._opened():
            report = procedure.run(self)
        report.protection = self._in_force
        report.config = {"command": shlex.join(self.command), f"{self.axis}s": sorted(sizes)}
        report.config |= options | {"steps": procedure.steps, "waive": list(options["waive"])}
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
        with self._prepared(size, listener.seed, steps) as launch:
            torch.save(task, launch.folder / "task.pt")
            try:
                self._run(launch, size, f"{purpose}, with the fixes" if task.fixes else purpose)
            except ScriptError as error:
                if not (self._has_trained and isinstance(listener, TwinRun)):
                    raise
                # The script itself has been seen to work, and its recorded runs can be judged.
                reason = str(error).partition("\n")[0].rstrip(".")
                listener.give_up(reason[0].lower() + reason[1:])
                return task
            self._has_trained = True
            task.listener = _load(launch.folder / "result")
            latest = max(map(int, launch.notes.names("rest-")))
            task.fixes, lrs = _load(launch.folder / f"rest-{latest}")
            if task.schedule:
                task.schedule.found = lrs
        return task

    @contextmanager
    def _opened(self) -> Iterator[Session]:
        """The launches of a check share one session, and so their caches."""
        if self._session:
            yield self._session
            return
        try:
            with Session(self.folder, self.allow, self.protection) as self._session:
                yield self._session
        finally:
            self._session = None

    @contextmanager
    def _prepared(self, size: int, seed: int, steps: int) -> Iterator[Launch]:
        request = Request(
            command=self.command,
            values={self.axis: size, "seed": seed, "steps": FOLLOWED_STEPS},
            attach=f"{__package__}.inside:attach",
            settings={"seed": seed, "steps": steps, "time": time.time()},
        )
        with self._opened() as session, session.prepared(request) as launch:
            yield launch

    def _run(self, launch: Launch, size: int, purpose: str) -> None:
        axis = self.axis
        self.announce(f"Launching {axis} {size}, {purpose}")
        try:
            launch.run(self.timeout)
        except ScriptError:
            if not launch.notes.names("rest-"):  # Otherwise it ended while its schedule was read.
                raise
        finally:
            latest = launch.protection
            self._in_force = self._in_force | latest if self._in_force else latest
        self.has_rank_zero = "leader" in launch.notes
        if (other := self._size_by_shapes.setdefault(launch.notes.read("shapes"), size)) != size:
            raise launch.error(
                f"built the same model as at {axis} {other}, so it ignores the {axis}. Put "
                f"{{{axis}}} in the argument that sets it, or read MUPCHECK_{axis.upper()}."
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
        if method == "exact" and axis_named(axis).adds_blocks:
            raise ValueError("The exact method is for widths only.")
        if len(sizes) < 2 or (
            method != "exact" and (len(sizes) < LEAST_SIZES or max(sizes) < LEAST_SPAN * min(sizes))
        ):
            raise ValueError(
                f"Give at least three {axis}s that span 4x or more, or two for the exact method."
            )


def _load(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=False)
