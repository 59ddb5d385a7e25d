"""Reading a run's losses: from what the script prints, or from a file that it writes."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..._base.storage.csv_files import Schema, read_cells

_FILE_AND_KEY = re.compile(r"(.*[^\\]\.(?:jsonl?|[ct]sv)):(.+)", re.IGNORECASE)
_STEP_KEYS = ("step", "global_step", "_step", "iter", "iteration")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NUMBER = re.compile(r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|nan|inf)", re.IGNORECASE)
# What a pattern such as ([0-9.]+) would pass over, or cut short.
_UNUSUAL = re.compile(
    r"(?<![\w.-])(?:-?(?:nan|inf|infinity|\d+\.?\d*e[+-]?\d+)|-\d+\.?\d*)(?!\w)", re.IGNORECASE
)
_RUN_TOGETHER = re.compile(r"\d*\.\d+\.\d")  # As when two ranks print at once.
_USUAL = "0.0000"


class Point(NamedTuple):
    """One loss. Where the script gives no step, they are numbered from 1."""

    step: int
    loss: float


def metric_of(text: str) -> Printed | Written:
    """``FILE:KEY`` for a file that ends in .json, .jsonl, .csv or .tsv, and otherwise a pattern."""
    if found := _FILE_AND_KEY.fullmatch(text):
        return Written(found[1], found[2].strip())
    try:
        pattern = re.compile(text)
    except re.error as error:
        raise ValueError(f"The metric {text!r} is no regular expression: {error}.") from None
    groups = set(range(1, pattern.groups + 1)) - {pattern.groupindex.get("step")}
    if "loss" not in pattern.groupindex and len(groups) != 1:
        raise ValueError(
            f"The metric {text!r} needs one group around the loss, as in 'val loss ([0-9.]+)'. "
            "Among several, name it: (?P<loss>...). For a file, write FILE.json:KEY."
        )
    return Printed(pattern, pattern.groupindex.get("loss") or min(groups))


@dataclass(frozen=True)
class Printed:
    """A pattern for a line of the output, and its group that holds the loss."""

    pattern: re.Pattern[str]
    group: int

    def read(self, path: Path) -> list[Point]:
        points: list[Point] = []
        with path.open(encoding="utf-8", errors="replace") as lines:
            for line in lines:
                for step, loss in self._matches(_COLOUR.sub("", line.removesuffix("\n"))):
                    points.append(Point(_step(step, len(points) + 1), loss))
        return points

    def _matches(self, line: str) -> list[tuple[str | None, float]]:
        """A line that ends in "loss nan" must count, or an earlier loss would be the last."""
        hidden: dict[int, str] = {}

        def disguise(number: re.Match[str]) -> str:
            growth = sum(len(_USUAL) - len(text) for text in hidden.values())
            hidden[number.start() + growth] = number[0]
            return _USUAL

        disguised = _UNUSUAL.sub(disguise, line)
        found = self._losses(disguised, hidden)
        return self._losses(line, {}) if hidden and not found else found

    def _losses(self, line: str, hidden: dict[int, str]) -> list[tuple[str | None, float]]:
        found = []
        for match in self.pattern.finditer(line):
            text = (match[self.group] or "").lstrip()
            start = match.end(self.group) - len(text)
            number = _NUMBER.match(hidden.get(start, text))
            if number and not _RUN_TOGETHER.match(line, start):
                found.append((match.groupdict().get("step"), float(number[0])))
        return found


@dataclass(frozen=True)
class Written:
    """A column of a CSV, or a key of JSON or JSON Lines. Dots join nested keys."""

    file: str
    key: str

    def read(self, path: Path) -> list[Point]:
        try:
            pairs = self._of_document(json.loads(path.read_bytes()))
        except (json.JSONDecodeError, UnicodeDecodeError):
            pairs = self._of_table(path)
        return [Point(_step(step, at), loss) for at, (step, loss) in enumerate(pairs, 1)]

    def _of_document(self, document: Any) -> list[tuple[Any, float]]:
        found: dict[str, list[tuple[Any, float]]] = {}
        for name, step, value in _leaves(document, "", None):
            if value is not None and f".{name}".endswith(f".{self.key}"):
                found.setdefault(name, []).append((step, self._number(value)))
        if self.key in found or len(found) == 1:
            return found.get(self.key) or next(iter(found.values()))
        if found:
            raise ValueError(f"{self.key} may be {' or '.join(found)}. Give one of those.")
        names = dict.fromkeys(name for name, _, _ in _leaves(document, "", None))
        raise ValueError(f"It has no number under {self.key}. Its keys: {', '.join(names):.500}")

    def _number(self, value: Any) -> float:
        with suppress(ValueError):
            return float(str(value))
        raise ValueError(f"{self.key} is {value!r:.40}, which is not a number.")

    def _of_table(self, path: Path) -> list[tuple[Any, float]]:
        """An empty cell is a step without this metric."""
        schema = Schema(required={self.key: f"(?i){re.escape(self.key)}"}, most_columns=10**4)
        cells = read_cells(path, schema)
        names = {name.lower(): name for name in cells.columns}
        name = self.key if self.key in cells.columns else names[self.key.lower()]
        clock = next((names[key] for key in _STEP_KEYS if key in names), None)
        steps = cells.text(clock) if clock else [None] * len(cells.lines)
        rows = zip(cells.text(name), steps, cells.numbers([name])[name].tolist(), strict=True)
        return [(step, loss) for text, step, loss in rows if text]


def _leaves(node: Any, name: str, step: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each plain value with its dotted name, and the step of the record that holds it."""
    if isinstance(node, dict):
        step = next((node[key] for key in _STEP_KEYS if key in node), step)
        for key, value in node.items():
            yield from _leaves(value, f"{name}.{key}" if name else key, step)
    elif isinstance(node, list):
        for item in node:
            yield from _leaves(item, name, step if isinstance(item, dict) else None)
    else:
        yield name, step, node


def _step(given: Any, number: int) -> int:
    with suppress(TypeError, ValueError):
        if math.isfinite(step := float(given)):
            return round(step)
    return number
