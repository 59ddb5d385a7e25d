"""A check whose runs are launches of an unedited training script."""

from __future__ import annotations

import json
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..._base.arguments import require_count
from ...launch import Launch, Protection, Request, ScriptError, Session
from ..diagnosis.waivers import validate_waivers
from ..exact.follower import Follower, NoTwinError
from ..procedure import DEFAULT_STEPS, Procedure
from ..recording.training import Rows
from ..report import Report

F = TypeVar("F", bound=Follower)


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
    _has_recorded: bool = False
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
        procedure = Procedure(sizes=sizes, axis=self.axis, progress=False, **options)
        self._in_force = None
        with self._opened():
            report = procedure.run(self)
        report.protection = self._in_force
        report.config = {"command": shlex.join(self.command), f"{self.axis}s": sorted(sizes)}
        report.config |= options | {"steps": procedure.steps, "waive": list(options["waive"])}
        return report

    def record(self, size: int, seed: int, steps: int) -> Rows:
        with self._prepared(size, seed, steps) as launch:
            self._run(launch, size, f"seed {seed}, {steps} steps")
            self._has_recorded = True
            return json.loads(launch.notes.read("result"))

    def follow(self, size: int, follower: F) -> F:
        with self._prepared(size, follower.seed, 2 * DEFAULT_STEPS) as launch:
            torch.save(follower, launch.folder / "follower.pt")
            try:
                self._run(launch, size, "for the exact check")
            except ScriptError as error:
                if not self._has_recorded:
                    raise
                # The script itself has been seen to work, and its recorded runs can be judged.
                reason = str(error).partition("\n")[0].rstrip(".")
                follower.give_up(NoTwinError("", reason[0].lower() + reason[1:]))
                return follower
            return torch.load(launch.folder / "result", map_location="cpu", weights_only=False)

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
            values={self.axis: size, "seed": seed},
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
        if method == "exact" and axis != "width":
            raise ValueError("The exact method is for widths only.")
        if len(sizes) < 2 or (
            method != "exact" and (len(sizes) < 3 or max(sizes) < 4 * min(sizes))
        ):
            raise ValueError(
                f"Give at least three {axis}s that span 4x or more, or two for the exact method."
            )
