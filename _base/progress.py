"""A progress bar on standard error."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

T = TypeVar("T")


def with_progress(items: Sequence[T], label: Callable[[T], str], show: bool) -> Iterable[T]:
    """Iterate with a progress bar on standard error."""
    if not show:
        yield from items
        return
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    quiet = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=Console(stderr=True), **quiet) as bar:  # type: ignore[arg-type]
        task = bar.add_task("", total=len(items))
        for item in items:
            bar.update(task, description=label(item), refresh=True)
            yield item
            bar.advance(task)
