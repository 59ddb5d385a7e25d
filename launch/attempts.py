"""One attempt at a job, as a folder. All that the executor and its workers share is in there."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .notes import Notes
from .protection import Protection

SLURM_LOGS = "slurm"
"""Beside the jobs' folders."""


@dataclass(frozen=True, kw_only=True)
class Call:
    """A job that is a function of ours, which protects any launches that it makes.

    Attributes:
        function: A ``module:function``.
        arguments: Its keywords, as JSON values.
    """

    function: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Ending:
    """How an attempt ended.

    Attributes:
        problem: The text of its ``ScriptError``, or "" if it succeeded.
        protection: What was in force, if it came to a launch.
    """

    problem: str
    seconds: float = 0.0
    protection: Protection | None = None


class Attempt(Notes):
    """Its notes are ours, and those of the launch that its request wanted.

    Ours are "order" from the executor, "claim" and "ending" from the worker, "job" with the id
    that Slurm gave, "withdrawn" if the attempt is to stop and its failure not to count, and
    "discarded" if its success is not to count either.
    """

    @property
    def name(self) -> str:
        return self.folder.parent.name

    @property
    def output(self) -> Path:
        """What the command has printed so far."""
        return self.folder / "output"

    @property
    def collected(self) -> Path:
        """The latest copy of the file that the request collects."""
        return self.folder / "collected"

    @property
    def order(self) -> dict[str, Any]:
        return json.loads(self.read("order") or "{}")

    @property
    def slurm_job(self) -> str:
        return self.read("claim") or self.read("job")

    @property
    def ending(self) -> Ending:
        """Without a word from its worker, it has failed."""
        if "ending" not in self:
            log = self.folder / "worker"
            if job := self.slurm_job:
                log = self.folder.parents[1] / SLURM_LOGS / f"{job}_0_log.out"
            return Ending(problem=f"The run was cancelled or killed, or did not start. See {log}")
        stored = json.loads(self.read("ending"))
        if found := stored.pop("protection"):
            lists = {name: tuple(found[name]) for name in ("allowed", "refused")}
            stored["protection"] = Protection(**found | lists)
        return Ending(**stored)

    def end(self, ending: Ending) -> None:
        self.write("ending", asdict(ending))

    def write(self, name: str, document: Any) -> None:
        """Another process never reads half of it."""
        partial = self.folder / f"{name}.partial"
        partial.write_text(json.dumps(document), encoding="utf-8")
        partial.replace(self.folder / name)
