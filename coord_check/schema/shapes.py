"""The structure of a check's models at each of its keys, as the first step's rows show it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import pandas as pd

from ..._base.axes import WIDTH, Axis
from .blocks import NUMBER

Sizes = tuple[float, ...]
"""A size of each model, in the order of their keys."""


def grows(sizes: Sizes) -> bool:
    return bool(sizes) and sizes[-1] > sizes[0]


def starred(name: str) -> str:
    return NUMBER.sub("*", name)


def containers(name: str) -> list[tuple[str, re.Match[str]]]:
    """The numbered lists that a name lies in, as they are called in every block."""
    return [(starred(name[: number.start()]), number) for number in NUMBER.finditer(name)]


class Shapes:
    """
    Attributes:
        lists: The length of each numbered list of modules that grows.
    """

    def __init__(self, frame: pd.DataFrame, axis: Axis) -> None:
        self.axis, self.keys = axis, tuple(np.unique(frame[axis.name]).tolist())
        self._start = frame[frame["t"] == frame["t"].min()]
        self.lists = {own: n for own, n in self._lengths(self._start).items() if grows(n)}
        self.fan_in, self.fan_out = self.of("fan_in"), self.of("fan_out")

    def lists_of_layers(self) -> dict[str, Sizes]:
        """How many members of each numbered list hold parameters, whether it grows or not."""
        return self._lengths(self._start[self._start["quantity"] == "size"])

    def stacks(self) -> dict[str, Sizes]:
        """How many matrices each tensor holds: along its first axis, or to judge by its slices."""
        sizes, found = self.of("size"), {}
        for (name, call), fan_in in self.fan_in.items():
            if (name, 0) in sizes and (name, call) in self.fan_out:
                matrix = np.multiply(fan_in, self.fan_out[name, call])
                found[name] = tuple(np.divide(sizes[name, 0], matrix).round(6).tolist())
        return found | {name: count for (name, _), count in self.of("stack").items()}

    def _lengths(self, rows: pd.DataFrame) -> dict[str, Sizes]:
        indices: dict[str, dict[float, set[str]]] = defaultdict(lambda: defaultdict(set))
        for key, name in rows[[self.axis.name, "module"]].drop_duplicates().itertuples(index=False):
            for container, number in containers(name):
                indices[container][key].add(number[0])
        counts = {own: tuple(len(at[key]) for key in self.keys) for own, at in indices.items()}
        return {own: count for own, count in counts.items() if min(count)}

    def of(self, quantity: str) -> dict[tuple[str, int], Sizes]:
        """For each place that all the models have, in forward order, its value at each key."""
        rows = self._start[self._start["quantity"] == quantity]
        rows = rows.sort_values(self.axis.name, ascending=False, kind="stable")
        found: dict[tuple[str, int], dict[float, float]] = defaultdict(dict)
        columns = [self.axis.name, "module", "call", "l1"]
        for key, name, call, value in rows[columns].itertuples(index=False):
            found[name, call].setdefault(key, value)
        shared: dict[tuple[str, int], Sizes] = {}
        for (name, call), values in found.items():
            if len(values) == len(self.keys):
                shared[name, call] = tuple(values[key] for key in self.keys)
        return shared

    def names(self) -> list[str]:
        return list(self._start["module"].unique())

    def width(self, experts: set[str]) -> Sizes:
        """The commonest fan-in that grows. A sum over experts is none, nor is one over layers."""
        fans = [fan for (name, _), fan in self.fan_in.items() if fan[0] > 1 and name not in experts]
        growing = list(filter(grows, fans))
        if self.axis is not WIDTH and 2 * len(growing) < len(fans):
            return ()
        return max(growing, key=growing.count, default=())

    def has_blocks(self, experts: Iterable[str]) -> bool:
        """A list of heads may grow with width, but it holds no hidden matrix, as a block does."""
        stacks = self.lists.keys() - set(experts)
        if self.axis is not WIDTH:
            return bool(stacks)
        return any(
            grows(fan) and grows(self.fan_out.get(place, ())) and container in stacks
            for place, fan in self.fan_in.items()
            for container, _ in containers(place[0])
        )
