"""The one way in which a result is saved: whole, and with nothing left of the one before."""

from __future__ import annotations

import html
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import entry_points
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

from .folders import locked, staged

PARTS = ("mup", "sp")
"""The two folders of a comparison, whichever schemes they hold."""

_RESULT_FILES = re.compile(
    r"(data|sweep|training)\.csv|(report|comparison|supplement)\.json|report\.html|"
    r"(coordinates|exponents|errors\d*|compare|curvature|sweep|training|edits|map\d+)\.(png|svg|pdf)"
)


class Result(ABC):
    """A verdict with its evidence, which can be saved in a folder and shown in a notebook."""

    kind: ClassVar[str]
    _renderers: ClassVar[str] = ""
    _own_files: ClassVar[str] = ""
    """A pattern of further files, which in the folder of another kind may be the user's."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Everything but the tables, as strict JSON values."""

    @abstractmethod
    def _write(self, folder: Path) -> None:
        """Write the tables and the document."""

    def save(self, folder: str | PathLike[str], *, figures: Sequence[str] = ("png",)) -> Path:
        """Write the tables, the JSON document, the figures and ``report.html``.

        They replace every file of the folder's earlier result. ``figures`` lists formats among
        png, svg and pdf. With none, no page is written either.
        """
        path = Path(folder)
        if path.name in PARTS and (path.parent / "comparison.json").exists():
            raise FileExistsError(f"{path} is one half of a comparison. Choose another folder.")
        with locked(path, self.kind, reenter=True), staged(path) as stage:
            self._write(stage)
            if figures:
                self._draw(stage, figures)
            _remove_earlier(path, stage, self._own_files)
        return path

    def redraw(self, folder: str | PathLike[str], *, figures: Sequence[str] = ("png",)) -> Path:
        """Write only the figures and the page, into the folder that this result was read from."""
        with locked(folder, self.kind, reenter=True), staged(folder) as stage:
            self._draw(stage, figures)
        return Path(folder)

    def _draw(self, folder: Path, formats: Sequence[str]) -> None:
        _renderer(f"{self._renderers}files")(self, folder, formats=formats)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles out of the notebook.
        page = html.escape(_renderer(f"{self._renderers}page")(self))
        style = "width:99%;height:800px;border:1px solid #dde2e8;resize:vertical"
        return f'<iframe srcdoc="{page}" title="mupcheck" style="{style}"></iframe>'


def _remove_earlier(folder: Path, stage: Path, own_files: str) -> None:
    """Only tables stay until they are replaced: a crash leaves no verdict beside other data."""
    parts = [folder / part for part in PARTS if (folder / "comparison.json").exists()]
    for file in [file for part in [*parts, folder] for file in part.glob("*")]:
        is_replaced = file.suffix == ".csv" and (stage / file.relative_to(folder)).exists()
        is_ours = _RESULT_FILES.fullmatch(file.name) or re.fullmatch(own_files, file.name)
        if is_ours and not is_replaced:
            file.unlink()
    for part in parts:
        with suppress(OSError):
            part.rmdir()


def _renderer(name: str) -> Callable[..., Any]:
    for entry in entry_points(group="mupcheck.renderers", name=name):
        return entry.load()
    raise ImportError("Figures need mupcheck to be installed: run `pip install .` in its folder.")
