"""What a sweep or a search launches, and where it finds each run's loss."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from os.path import isfile, realpath
from pathlib import Path
from typing import Any

from ..._base.axes import AXES
from ..._base.storage.json_files import to_json_value
from ...coord_check.schema.fixes import Changes
from ...launch.executor import Resources
from ...launch.launching import Request
from ...launch.placeholders import fill, names_in
from ..grid import is_number, label
from .metrics import Written, metric_of

_OWN_NAMES = (*AXES, "seed", "scratch")
_PROXY = f"{__name__.partition('.')[0]}.coord_check.capture.proxy:attach"


@dataclass(frozen=True)
class Command:
    """A training script, which is run unedited and to its end.

    Attributes:
        arguments: With placeholders: those of a check, and one for each value, such as ``{lr}``.
        metric: A regular expression with a group around the loss, for the script's output. Or
            ``FILE:KEY``, for a JSON or CSV file that it writes. The last value is the run's loss.
    """

    arguments: Sequence[str]
    metric: str

    def __post_init__(self) -> None:
        is_listed = not isinstance(self.arguments, str) and len(self.arguments) > 0
        if not is_listed or not all(isinstance(argument, str) for argument in self.arguments):
            raise ValueError(
                'Give the command as a list of strings, such as ["python", "train.py", '
                '"--width={width}", "--lr={lr}"].'
            )
        metric_of(self.metric)

    def __str__(self) -> str:
        return shlex.join(self.arguments)

    @property
    def file(self) -> str:
        """The metric's file, or "" if it is in the output."""
        return metric.file if isinstance(metric := metric_of(self.metric), Written) else ""

    def require_placeholders(self, keys: Collection[str], place: Mapping[str, Any]) -> None:
        """Each key has one, and all can be filled in at this place."""
        for key in keys:
            if not re.fullmatch(r"[A-Za-z]\w*", key, re.ASCII) or key in _OWN_NAMES:
                raise ValueError(f"{key!r} cannot name a placeholder. Choose a word such as lr.")
            if key not in names_in(self.arguments):
                raise ValueError(
                    f"The command has no {{{key}}}, so the script would ignore {key}. Put it in "
                    f"the argument that sets it, or start with `env NAME={{{key}}}`."
                )
        for argument in [*self.arguments, self.file]:
            fill(argument, {**as_values(place), "seed": 0, "scratch": ""})

    def require_own_files(self, keys: Collection[str], resources: Resources) -> None:
        """In a folder whose changes are real, runs would read each other's losses."""
        shared = {*keys, "seed"} - names_in([self.file])
        is_parallel = resources.slurm is not None or (resources.jobs or 1) > 1
        if is_parallel and shared and self.file and _is_allowed(self.file, resources):
            raise ValueError(
                f"Runs would write {self.file} at the same time. Put it under {{scratch}}, or add "
                f"{', '.join(f'{{{name}}}' for name in sorted(shared))} to its name."
            )

    def named_files(self, resources: Resources) -> list[Path]:
        """The script, its config and whatever else it is given, unless it may change that."""
        words = [word for argument in self.arguments[1:] for word in re.split(r"[=\s]", argument)]
        words += [argument.rpartition("=")[2] for argument in self.arguments[1:]]
        if not Path(self.arguments[0]).name.startswith("python"):
            words.append(self.arguments[0])
        files = [word for word in dict.fromkeys(words) if isfile(word) and word != self.file]
        return [Path(file) for file in files if not _is_allowed(file, resources)]

    def request(
        self, place: Mapping[str, Any], seed: int, digest: str, changes: Changes | None = None
    ) -> Request:
        """``digest`` stands for the script's files, so that no run is taken over after an edit."""
        request = Request(
            command=self.arguments,
            values={**as_values(place), "seed": seed},
            settings={"digest": digest},
            seed=0 if "seed" in names_in(self.arguments) else seed,
            wanted=("rates", "sources-*"),
            collect=self.file,
        )
        if changes is None:
            return request
        return replace(
            request,
            attach=_PROXY,
            until_exit=True,
            settings={"digest": digest, "width": place["width"], "changes": to_json_value(changes)},
            wanted=(*request.wanted, "scaled"),
        )


def as_values(place: Mapping[str, Any]) -> dict[str, int | float | str]:
    """Numbers stay numbers, for arithmetic. A choice is passed as its label."""
    return {name: value if is_number(value) else label(value) for name, value in place.items()}


def _is_allowed(file: str, resources: Resources) -> bool:
    if file.startswith("{scratch}"):
        return False
    return any(map(Path(realpath(Path(file).expanduser())).is_relative_to, resources.allowed()))
