"""The check that comes before a command's runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..._base.storage.fingerprints import fingerprint
from ..._base.storage.folders import claim
from ...coord_check import load
from ...launch.attempts import Call
from ...launch.launching import ScriptError
from ...launch.placeholders import fix
from ..not_passed import CheckNotPassedError
from .command import as_values
from .runs import Runs


def require_pass(
    runs: Runs,
    sizes: Sequence[int],
    values: Mapping[str, Any],
    options: Mapping[str, Any],
    figures: Sequence[str],
) -> str:
    """Check the command at these values, unless the folder has its pass. Returns the headline."""
    note, resources = runs.pass_note, runs.resources
    digest = fingerprint(list(runs.command.arguments), runs.axis, dict(options), runs.digest)
    if note.is_file():
        stored, _, headline = note.read_text(encoding="utf-8").partition("\n")
        if stored == digest:
            return headline
        note.unlink()
    script: dict[str, Any] = {
        "command": [fix(argument, as_values(values)) for argument in runs.command.arguments],
        "axis": runs.axis,
        "allow": resources.allowed(),
        "protection": resources.protection,
    }
    if resources.timeout:
        script["timeout"] = resources.timeout
    options = {"sizes": _ladder(sizes, options.get("method")), **options}
    arguments: dict[str, Any] = {"script": script, "options": options, "figures": list(figures)}
    arguments |= {"note": str(note.resolve()), "digest": digest}
    if resources.slurm is None:
        check_into(**arguments, announce=runs.announce)
    else:  # In one job, since a login node has no GPU and each launch would wait in the queue.
        runs.announce("Checking the script in a Slurm job.")
        call = Call(function=f"{__name__}:{check_into.__name__}", arguments=arguments)
        problem = runs.executor.run("check", call).ending.problem
        runs.executor.discard("check")
        if problem:
            raise ScriptError(problem)
    if not note.is_file():
        raise CheckNotPassedError(load(note.parent))
    return note.read_text(encoding="utf-8").partition("\n")[2]


def check_into(
    script: Mapping[str, Any],
    options: Mapping[str, Any],
    figures: Sequence[str],
    note: str,
    digest: str,
    announce: Callable[[str], None] = print,
) -> None:
    from ...coord_check.capture import Script

    path = claim(Path(note).parent, "check")
    report = Script(**script, folder=path, announce=announce).check(**options)
    report.save(path, figures=figures)
    if report.verdict == "pass":
        Path(note).write_text(f"{digest}\n{report.headline}", encoding="utf-8")


def _ladder(sizes: Sequence[int], method: str | None) -> list[int]:
    """A check needs three sizes that span 4x, or two for the exact method."""
    least = min(sizes)
    if method == "exact":
        return sorted(sizes) if len(sizes) > 1 else [least, 2 * least]
    is_enough = len(sizes) > 2 and max(sizes) >= 4 * least
    return sorted(sizes) if is_enough else [least, 2 * least, 4 * least]
