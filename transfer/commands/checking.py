"""The check that comes before a command's runs."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..._base.arguments import require_count
from ..._base.axes import WIDTH
from ..._base.storage.fingerprints import fingerprint
from ..._base.storage.folders import claim
from ..._base.storage.json_files import from_json_value, to_json_value
from ...coord_check import load
from ...coord_check.schema.fixes import Changes
from ...launch.attempts import Call
from ...launch.launching import ScriptError
from ...launch.placeholders import fix
from ..large_run import described
from ..not_passed import CheckNotPassedError
from .command import as_values
from .runs import Runs


def require_target(target_width: int | None, axis: str, sizes: Sequence[int], check: Any) -> None:
    """Refuse a target that the proxies cannot be scaled down from."""
    if target_width is None:
        return
    require_count("target_width", target_width, 1)
    if axis != WIDTH.name:
        raise ValueError(f"A target's width needs proxies of a width, and not of a {axis}.")
    if check is False:
        raise ValueError("A target's width needs the check, which finds the fixes for the proxies.")
    if max(sizes) > target_width:
        raise ValueError(f"A proxy of width {max(sizes)} is wider than its target, {target_width}.")


def require_pass(
    runs: Runs,
    sizes: Sequence[int],
    values: Mapping[str, Any],
    options: Mapping[str, Any],
    figures: Sequence[str],
    target_width: int | None,
) -> str:
    """Check the command at these values, unless the folder has its pass. Returns the headline.

    With a target, the check is of the proxies, and their changes are made in all later runs.
    """
    if target_width is not None:
        options = {**options, "target_width": target_width}
    note = runs.pass_note
    digest = fingerprint(list(runs.command.arguments), runs.axis, dict(options), runs.digest)
    if not note.is_file() or note.read_text(encoding="utf-8").partition("\n")[0] != digest:
        note.unlink(missing_ok=True)
        _check(runs, sizes, values, options, figures, digest)
    if not note.is_file():
        raise CheckNotPassedError(load(note.parent))
    _, headline, *changes = note.read_text(encoding="utf-8").splitlines()
    if changes:
        runs.scale_down(from_json_value(Changes, json.loads(changes[0])))
    return headline


def _check(
    runs: Runs,
    sizes: Sequence[int],
    values: Mapping[str, Any],
    options: Mapping[str, Any],
    figures: Sequence[str],
    digest: str,
) -> None:
    note, resources = runs.pass_note, runs.resources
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
    subject = Script(**script, folder=path, announce=announce)
    report = subject.check(**options)
    lines = [digest, report.headline]
    if subject.changes:
        lines.append(json.dumps(to_json_value(subject.changes)))
        changed = described(subject.changes)
        report.config |= {"target_width": subject.changes.base, "changes": changed}
    report.save(path, figures=figures)
    if report.verdict == "pass":
        Path(note).write_text("\n".join(lines), encoding="utf-8")


def _ladder(sizes: Sequence[int], method: str | None) -> list[int]:
    """A check needs three sizes that span 4x, or two for the exact method."""
    least = min(sizes)
    if method == "exact":
        return sorted(sizes) if len(sizes) > 1 else [least, 4 * least]
    is_enough = len(sizes) > 2 and max(sizes) >= 4 * least
    return sorted(sizes) if is_enough else [least, 2 * least, 4 * least]
