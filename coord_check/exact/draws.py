"""Further inits of the untouched models, where one draw's outputs or vectors seem to grow."""

from __future__ import annotations

from collections.abc import Iterable
from statistics import geometric_mean

from .measuring import GraphBuilder
from .moments import moments
from .rehearsal import Head
from .twin_run import TwinRun


class Draw(TwinRun):
    """Measures each module's output at init, as ``sizes``, and these parameters' ``rms``."""

    def __init__(self, seed: int, parameters: Iterable[str], head: Head | None) -> None:
        super().__init__()
        self.seed, self.head = seed, head
        self.sizes: dict[str, float] = {}
        self.rms = dict.fromkeys(parameters, 0.0)

    def _prepare(self) -> None:
        self.rehearse(builder := GraphBuilder(self._live.interceptor))
        rms = {name: moments(self.read(name)).rms for name in self.rms}
        self.sizes, self.rms = self.broadcast((builder.graph.sizes, rms))
        self.done = True


def pooled(first: dict[str, float], others: list[Draw]) -> dict[str, float]:
    """An expert may get no tokens in some draws."""
    found = {name: [draw.sizes.get(name, 0.0) for draw in others] for name in first}
    return {
        name: geometric_mean([size, *filter(None, found[name])]) if size > 0 else size
        for name, size in first.items()
    }
