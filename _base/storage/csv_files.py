"""Tables as people and spreadsheets save them, read by a schema; and tables as we write them.

Nothing is guessed. A file that can be read in two ways is refused, with the line and the cell.
"""

from __future__ import annotations

import csv
import io
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..axes import AXES, EXPERTS

MAX_BYTES = 256 * 2**20
MAX_COLUMNS = 256
_MOST_NAMES = 4096
MAX_TITLE_LINES = 100

_DELIMITERS = ",;\t|"
_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1", b"\x80")
_INDEX_COLUMN = re.compile(r"|unnamed:[ _]?\d+", re.IGNORECASE)
_FORMULA = re.compile(r"\A'*[=+\-@\uff1d\uff0b\uff0d\uff20\s]|\s\Z")
_NOT_FINITE = {
    **dict.fromkeys(["", "nan", "-nan", "na", "n/a", "#n/a", "#num!", "null"], math.nan),
    **dict.fromkeys(["inf", "+inf", "infinity"], math.inf),
    **dict.fromkeys(["-inf", "-infinity"], -math.inf),
}
_GROUPING = " '\u2019\u00a0\u2009\u202f"
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other}{_GROUPING}]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:e[+-]?\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_TO_PYTHON = {mark: str.maketrans(mark, ".", other + _GROUPING) for mark, other in (".,", ",.")}


@dataclass(frozen=True, kw_only=True)
class Schema:
    """The columns of one kind of table. Any other holds floats if it can, and otherwise text.

    Attributes:
        required: What a message calls each column that the header needs, and a pattern for it.
        text: Always text, even where every cell looks like a number.
        numbers: Always numbers, so that a slip is an error. A width or depth must be positive.
        more_numbers: Picks further such columns from the names in a header.
        counts: Always whole numbers.
        short_first_row: The first row may lack its last cells, as a log's step 0 does.
        unnamed: The name for a first column that has none. Without one, it is an index.
        advice: What to do about a header that lacks a column.
    """

    required: dict[str, str]
    text: Collection[str] = ()
    numbers: Collection[str] = ()
    more_numbers: Callable[[Collection[str]], Collection[str]] = lambda _: ()
    counts: Collection[str] = ()
    short_first_row: bool = False
    unnamed: str = ""
    most_columns: int = MAX_COLUMNS
    advice: str = "Name the columns on one line above the data."

    def lacking(self, names: Collection[str]) -> list[str]:
        needed = self.required.items()
        return [
            label for label, pattern in needed if not any(map(re.compile(pattern).fullmatch, names))
        ]


def read_csv(path: Path, schema: Schema) -> pd.DataFrame:
    """Read a table with typed columns, without its title, blank rows and index column."""
    cells = read_cells(path, schema)
    sizes = AXES.keys() - {EXPERTS.name}  # A dense model's row may have no experts, or 0.
    always = {*sizes, *schema.numbers, *schema.counts, *schema.more_numbers(cells.columns)}
    numeric = [
        name
        for name in cells.columns
        if name in always or (name not in schema.text and cells.holds_numbers(name))
    ]
    numbers: dict[str, NDArray[Any]] = cells.numbers(numeric)
    for name in numbers.keys() & {*sizes, *schema.counts}:
        numbers[name] = cells.as_keys(name, numbers[name])
    return pd.DataFrame({n: numbers[n] if n in numbers else cells.text(n) for n in cells.columns})


def column_names(path: Path, schema: Schema) -> list[str]:
    """The names on the line of the file that comes nearest to a header of this schema."""
    stream = io.StringIO(_decode(path), newline="")
    if _is_json_lines(stream):
        return list(_json_cells(path, islice(stream, MAX_TITLE_LINES)).columns)
    _, _, delimiter, text = _find_header(stream, schema)
    return _split(text, delimiter)


def write_table(frame: pd.DataFrame, path: str | PathLike[str], *, nan: str = "NaN") -> None:
    """Write a CSV that ``read_table`` gives back exactly and in which text is never a formula."""
    with open(path, "w", encoding="utf-8", newline="") as file:
        file.writelines(table_lines(frame, nan))


def table_lines(frame: pd.DataFrame, nan: str = "NaN") -> Iterator[str]:
    """The header, then the rows."""
    yield ",".join(_to_cell(str(name)) for name in frame.columns) + "\n"
    for row in zip(*(_written(column, nan) for _, column in frame.items()), strict=True):
        yield ",".join(row) + "\n"


def _written(column: pd.Series, nan: str) -> list[str]:
    if pd.api.types.is_numeric_dtype(column):
        # repr gives the shortest digits that read back as the same float.
        values = zip(column.tolist(), column.isna().tolist(), strict=True)
        return [nan if missing else repr(value) for value, missing in values]
    texts = column.astype(object).where(column.notna(), "").tolist()
    cells = {text: _to_cell(str(text)) for text in set(texts)}
    return [cells[text] for text in texts]


def _to_cell(text: str) -> str:
    """Text as a CSV cell that no spreadsheet runs or trims, and that ``_from_cell`` undoes."""
    cell = f"'{text}" if _FORMULA.search(text) else text
    return '"' + cell.replace('"', '""') + '"' if re.search('[,;|"\t\r\n]', cell) else cell


def _from_cell(cell: str) -> str:
    # An apostrophe is ours only where `_to_cell` would have added one.
    return cell[1:] if cell.startswith("'") and _FORMULA.search(cell[1:]) else cell.strip()


@dataclass(frozen=True)
class Cells:
    """The cells of a file, by column, with the line on which each row starts."""

    path: Path
    delimiter: str
    columns: dict[str, list[str]]
    lines: list[int]

    def error(self, name: str, cell: str, problem: str) -> ValueError:
        line = self.lines[self.columns[name].index(cell)]
        return ValueError(f"{self.path}, line {line}: {name} is {cell[:40]!r}, {problem}")

    def text(self, name: str) -> list[str]:
        texts = {cell: _from_cell(cell) for cell in set(self.columns[name])}
        return [texts[cell] for cell in self.columns[name]]

    def holds_numbers(self, name: str) -> bool:
        cells = set(self.columns[name])
        # As a config's value, null is a choice and no missing number.
        return "null" not in cells and all(map(_marks_of, cells))

    def as_keys(self, name: str, values: NDArray[np.float64]) -> NDArray[Any]:
        """Check a column that places a row. A size may be fractional, as a width multiplier is."""
        whole = (np.abs(values) <= 2**53) & (values == np.round(values))
        valid = np.isfinite(values) & (values > 0) if name in AXES else whole
        if not valid.all():
            cell = self.columns[name][int(np.argmin(valid))]
            wanted = "a positive number" if name in AXES else "a whole number"
            raise self.error(name, cell, f"but must be {wanted}. Correct or remove that row.")
        return values.astype(np.int64) if whole.all() else values

    def numbers(self, names: Sequence[str]) -> dict[str, NDArray[np.float64]]:
        """Read columns together, because one that shows its decimal mark settles the others."""
        marks = {name: self._possible_marks(name) for name in names}
        shown = {mark for mark in marks.values() if len(mark) == 1}
        return {
            name: self._convert(name, mark if len(mark) == 1 else "".join(shown), len(mark) == 1)
            for name, mark in marks.items()
        }

    def _possible_marks(self, name: str) -> str:
        witnesses: dict[str, str] = {}
        for cell in dict.fromkeys(self.columns[name]):
            marks = _marks_of(cell)
            if not marks:
                raise self.error(name, cell, "which is not a number. Correct or remove that row.")
            if len(marks) == 1 and witnesses.setdefault(marks, cell) and len(witnesses) > 1:
                other = next(iter(witnesses.values()))
                problem = f"but another is {other!r}. Use one decimal mark throughout."
                raise self.error(name, cell, problem)
        return "".join(witnesses) or ".,"

    def _convert(self, name: str, marks: str, certain: bool) -> NDArray[np.float64]:
        values = {}
        for cell in dict.fromkeys(self.columns[name]):
            mark = marks if len(marks) == 1 else "."
            values[cell] = value = _value(cell, mark)
            if certain or not re.search("[.,]", cell):
                continue
            # What is left reads as 1.024 or as 1024. A size is too likely the latter to assume.
            settled = len(marks) == 1 or (self.delimiter == "," and "," not in cell)
            if not settled or (name in AXES and not value.is_integer()):
                low, high = sorted(_value(cell, mark) for mark in ".,")
                problem = f"which may be {low:g} or {high:g}. Write {high:g}, or {low:.4f}."
                raise self.error(name, cell, problem)
        return np.array([values[cell] for cell in self.columns[name]], dtype=float)


def _plain(cell: str) -> str:
    """Without padding, or the wrappers that make a spreadsheet keep a number as text."""
    return cell.strip().lstrip("'=").strip('"').replace("\u2212", "-").lower()


def _marks_of(cell: str) -> str:
    """The decimal marks under which a cell is a number: none, one or both."""
    plain = _plain(cell)
    if plain in _NOT_FINITE:
        return ".,"
    return "".join([mark for mark, number in _NUMBER.items() if number.fullmatch(plain)])


def _value(cell: str, mark: str) -> float:
    plain = _plain(cell)
    return _NOT_FINITE[plain] if plain in _NOT_FINITE else float(plain.translate(_TO_PYTHON[mark]))


def read_cells(path: Path, schema: Schema) -> Cells:
    """Read a CSV or JSON Lines file, and leave its cells as they are spelled."""
    stream = io.StringIO(_decode(path), newline="")
    if not _is_json_lines(stream):
        return _csv_cells(path, stream, schema)
    cells = _json_cells(path, stream)
    if missing := schema.lacking(cells.columns):
        raise ValueError(f"{path} has no line with the keys {', '.join(missing)}.")
    return cells


def _is_json_lines(stream: io.StringIO) -> bool:
    start = stream.read(1000)
    stream.seek(0)
    if re.match(r'\s*\[\s*\{\s*"', start):
        raise ValueError("This is one JSON array. Give each run a line of its own: jq -c '.[]'.")
    return bool(re.match(r'(\s*(#|//|```)[^\r\n]*[\r\n])*\s*\{\s*"', start))


def _json_cells(path: Path, texts: Iterable[str]) -> Cells:
    """Nested keys are joined by dots. A key that a line lacks is an empty cell."""
    columns: dict[str, list[str]] = {}
    lines: list[int] = []
    for line, text in enumerate(texts, 1):
        if not text.strip() or text.lstrip().startswith(("#", "//", "```")):
            continue
        try:
            record = dict(_flattened(json.loads(text, parse_int=str, parse_constant=str)))
        except (ValueError, RecursionError, AttributeError):
            raise ValueError(
                f"{path}, line {line}: {text.strip()[:40]!r} is not a whole JSON object. "
                "Each run needs a line of its own: correct or remove this one."
            ) from None
        for name in record:
            if name not in columns:
                columns[name] = [""] * len(lines)
        if len(columns) > _MOST_NAMES or len(columns) * len(lines) > MAX_BYTES:
            raise ValueError(f"{path} has {len(columns)} keys, which is too many. Remove some.")
        for name, column in columns.items():
            column.append(record.get(name, ""))
        lines.append(line)
    return Cells(path, ",", columns, lines)


def _flattened(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, float):
            # With an exponent, 1.024 cannot be taken for 1024.
            yield prefix + key, re.sub(r"(?<=\.\d{3})$", "e0", repr(value))
        elif value is not None:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value)


def _csv_cells(path: Path, stream: io.StringIO, schema: Schema) -> Cells:
    missing, line, delimiter, text = _find_header(stream, schema)
    if missing:
        nearest = f"line {line} is {text.strip()[:120]!r}" if text else "the file is empty"
        raise ValueError(
            f"{path} has no header with the columns {', '.join(missing)}: {nearest}. "
            + schema.advice
        )
    rows = _rows(path, stream, delimiter, line)
    header = next(rows)[1]
    while not header[-1].strip():
        header.pop()
    names, width = _column_names(path, line, header, schema), len(header)
    cells: list[str] = []
    lines: list[int] = []
    for line, row in rows:
        if _is_filler(row, header):
            continue
        is_short = len(row) < width and (lines or not schema.short_first_row)
        if is_short or "".join(row[width:]).strip():
            raise ValueError(
                f"{path}, line {line}: expected {width} cells, found {len(row)}. The row may be "
                f"cut short, be a note, or hold an unquoted {delimiter!r}: correct or remove it."
            )
        cells += row[:width] + [""] * (width - len(row))
        lines.append(line)
    if not lines:
        raise ValueError(f"{path} has a header but no rows.")
    return Cells(path, delimiter, {name: cells[at::width] for at, name in names.items()}, lines)


def _is_filler(row: list[str], header: list[str]) -> bool:
    """Whether a row is blank, a comment, or the header again, as joining two files leaves it."""
    filled = [cell for cell in row if cell.strip("\x1a \t\u00a0")]
    marked = bool(filled) and row[0].startswith(("#", "```"))
    comment = marked and (len(row) != len(header) or len(filled) == 1)
    return not filled or comment or row[1 : len(header)] == header[1:]


def require_small(size: int, name: Path) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{name} is above the limit of {MAX_BYTES // 2**20} MiB for a table. Keep fewer steps "
            "or modules, or read it with pandas and pass the frame to judge()."
        )


def _decode(path: Path) -> str:
    require_small(path.stat().st_size, path)
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    require_small(len(raw), path)  # A pipe has no size until it is read.
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace").replace("\ufffd", "\0")
    if "\0" in text or raw.startswith(_NOT_TEXT):
        raise ValueError(
            f"{path} is not text: it may be a workbook, Parquet, a pickle, compressed or damaged. "
            "Save it as UTF-8 CSV."
        )
    return text


def _find_header(stream: io.StringIO, schema: Schema) -> tuple[list[str], int, str, str]:
    """The best line's missing columns, number, delimiter and text. The stream stops before it."""
    best, best_score = (list(schema.required), 0, ",", ""), (-math.inf, 0)
    for line in range(1, MAX_TITLE_LINES + 2):
        start, text = stream.tell(), stream.readline()
        if text.strip():
            for delimiter in _DELIMITERS:
                names = _split(text.lower(), delimiter)
                missing = schema.lacking(set(names))
                # Of two lines that lack as much, a header has more words than a title or a row.
                score = (-len(missing), sum(name[:1].isalpha() for name in names))
                if score > best_score:
                    best, best_score = (missing, line, delimiter, text), score
                if not missing:
                    stream.seek(start)
                    return best
    return best


def _split(text: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([text[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells[: 2 * _MOST_NAMES]]


def _rows(
    path: Path, stream: io.StringIO, delimiter: str, first: int
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first
    try:
        for row in reader:
            yield line, row
            line = first + reader.line_num
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}. Check that its quotes pair up.") from None


def _column_names(path: Path, line: int, header: list[str], schema: Schema) -> dict[int, str]:
    """The name of each column that holds data, by its position."""
    if len(header) > (most := schema.most_columns):
        raise ValueError(f"{path} is above the limit of {most} columns. Remove some.")
    names = [_from_cell(cell) for cell in header]
    # A statistic may have capitals of its own; they are dropped only from a restyled header.
    is_restyled = schema.lacking(names)
    ours = {*AXES, *schema.text, *schema.numbers, *schema.counts} - set(names)
    names = [n.strip().lower() if is_restyled or n.lower() in ours else n for n in names]
    if missing := schema.lacking(names):
        raise ValueError(f"{path}, line {line}: the header has no column {', '.join(missing)}.")
    if schema.unnamed:
        first = schema.unnamed if _INDEX_COLUMN.fullmatch(names[0]) else names[0]
        names = [first, *(name or f"column {at}" for at, name in enumerate(names[1:], 2))]
    kept = {
        at: name
        for at, name in enumerate(names)
        if not _INDEX_COLUMN.fullmatch(name) and (at, name) != (0, "index")
    }
    for name, count in Counter(kept.values()).items():
        if count > 1:
            raise ValueError(f"{path}, line {line}: two columns are named {name!r}. Keep one.")
    return kept
