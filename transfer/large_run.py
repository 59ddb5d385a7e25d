"""The run that a command's proxies were scaled down from. Importing this does not import torch."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..coord_check.schema.fixes import Changes
from ..launch.placeholders import fill, names_in
from .grid import is_number, label

_SCRATCH = "{scratch}"


@dataclass(frozen=True, kw_only=True)
class LargeRun:
    """The user's unchanged script at the target's width.

    Attributes:
        arguments: The command, with its placeholders.
        changes: What was changed inside each proxy, relative to this run.
        integers: The placeholders that take whole numbers.
    """

    width: int
    arguments: tuple[str, ...]
    changes: Changes
    integers: tuple[str, ...] = ()

    def command_line(self, values: Mapping[str, Any]) -> str | None:
        """For a shell, or None without values. ``{scratch}`` stays, since no folder is ours."""
        if not values:
            return None
        filled = {name: v if is_number(v) else label(v) for name, v in values.items()}
        filled |= {name: round(values[name]) for name in self.integers}
        filled |= {"width": self.width, "seed": 0, "scratch": _SCRATCH}
        words = [fill(argument, filled) for argument in self.arguments]
        if "width" not in names_in(self.arguments):
            words = ["env", f"MUPCHECK_WIDTH={self.width}", *words]
        return shlex.join(words)

    @property
    def instruction(self) -> str:
        """What precedes the command line."""
        has_scratch = "scratch" in names_in(self.arguments)
        folder = f", with a folder of yours for {_SCRATCH}" if has_scratch else ""
        return f"The large run is your script as it stands{folder}"

    def describe(self, command_line: str | None) -> list[str]:
        """Paragraphs for the terminal."""
        changed = "\n   ".join(["Changed inside each proxy:", *described(self.changes)])
        return [changed, f"{self.instruction}:\n   {command_line}"] if command_line else [changed]

    @property
    def changed(self) -> list[str]:
        return described(self.changes)


def described(changes: Changes) -> list[str]:
    """A sentence for each change."""
    base = f"{changes.base:.0f}"
    clipping = f"Clip, if the script does, by the norm that the gradients have at width {base}."
    return [*(fix.describe(base=base) for fix in changes.fixes), clipping]
