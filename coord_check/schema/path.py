"""Which sizes grow in a check, as its rows show, and the families in which they are judged.

The keys of a check's models name one axis. Its factory may grow the others too.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from ..._base.axes import DEPTH, EXPERTS, WIDTH, Axis
from ..._base.names import layer_of
from .blocks import NUMBER, OUTPUTS, pool_blocks, pooled_rows

Sizes = tuple[float, ...]
"""A size of each model, in the order of their keys."""


@dataclass(frozen=True, kw_only=True)
class Path:
    """The way from a check's smallest model to its largest.

    Attributes:
        axis: What the ``keys`` of the models are.
        sizes: Along each axis that grows.
        top_k: How many experts a token goes to, where their number grows.
        is_softmax: Their gates are their shares of a softmax over all experts.
        members: The real names behind each family's.
        blocks: The names, as pooled, that lie in a repeated block.
        experts: Those of the experts' tensors, where their number grows; likewise ``routers``.
    """

    axis: Axis
    keys: Sizes = ()
    sizes: dict[Axis, Sizes] = field(default_factory=dict)
    top_k: Sizes = ()
    is_softmax: bool = False
    members: dict[str, list[str]] = field(default_factory=dict)
    blocks: frozenset[str] = frozenset()
    experts: frozenset[str] = frozenset()
    routers: frozenset[str] = frozenset()

    @property
    def adds_blocks(self) -> bool:
        return self.axis.adds_blocks or any(axis.adds_blocks for axis in self.sizes)

    @property
    def is_joint(self) -> bool:
        return bool(self.sizes.keys() - {self.axis})

    def power(self, axis: Axis) -> float:
        """The power of the keys as which a size grows."""
        return self._slope(self.sizes.get(axis, ()))

    @property
    def sparsity(self) -> float:
        """The power of the keys as which an expert's share of the tokens falls."""
        return self.power(EXPERTS) - self._slope(self.top_k) if self.top_k else 0.0

    def axes_of(self, name: str) -> tuple[Axis, ...]:
        """The growing axes whose rules concern this tensor."""
        concerns = {DEPTH: name in self.blocks, EXPERTS: name in self.experts | self.routers}
        return tuple(axis for axis in self.sizes if concerns.get(axis, True))

    def _slope(self, sizes: Sizes) -> float:
        if len(set(sizes)) < 2:
            return 0.0
        return round(float(np.polyfit(np.log(self.keys), np.log(sizes), 1)[0]), 6)


def pool_families(frame: pd.DataFrame, axis: Axis) -> tuple[pd.DataFrame, Path]:
    """The frame with one name for each family of blocks or experts, and what grew."""
    shapes = _Shapes(frame, axis)
    mixture = _Mixture(shapes, is_expected=axis is EXPERTS)
    frame, members = mixture.pooled(frame)
    experts = {name: name for name in mixture.tensors}
    routers = {name: name for name in mixture.routers}
    sizes = {WIDTH: shapes.width(mixture.real_tensors), DEPTH: (), EXPERTS: mixture.count}
    blocks: dict[str, list[str]] = {}
    if axis is DEPTH or shapes.has_blocks(mixture.lists):
        frame, blocks, sizes[DEPTH] = pool_blocks(frame, axis.name)
        for family, names in blocks.items():
            for group in (experts, routers):
                group |= {name: family for name in names if name in group}
        members |= {
            family: [real for name in names for real in members.get(name, [name])]
            for family, names in blocks.items()
        }
    if axis is DEPTH:  # A flat Sequential also counts its stem and its head among its blocks.
        sizes[DEPTH] = shapes.keys
    return frame, Path(
        axis=axis,
        keys=shapes.keys,
        sizes={own: values for own, values in sizes.items() if _grows(values)},
        top_k=mixture.top_k,
        is_softmax=bool(shapes.of("after_softmax") and not shapes.of("normalized_gates")),
        members=members,
        blocks=frozenset(blocks),
        experts=frozenset(experts.values()),
        routers=frozenset(routers.values()),
    )


def _grows(sizes: Sizes) -> bool:
    return bool(sizes) and sizes[-1] > sizes[0]


def _starred(name: str) -> str:
    return NUMBER.sub("*", name)


def _containers(name: str) -> list[tuple[str, re.Match[str]]]:
    """The numbered lists that a name lies in, as they are called in every block."""
    return [(_starred(name[: number.start()]), number) for number in NUMBER.finditer(name)]


class _Shapes:
    """The rows that describe the models' structure.

    Attributes:
        lists: The length of each numbered list of modules that grows.
    """

    def __init__(self, frame: pd.DataFrame, axis: Axis) -> None:
        self.axis, self.keys = axis, tuple(np.unique(frame[axis.name]).tolist())
        self._start = frame[frame["t"] == frame["t"].min()]
        names = self._start[[axis.name, "module"]].drop_duplicates()
        indices: dict[str, dict[float, set[str]]] = defaultdict(lambda: defaultdict(set))
        for key, name in names.itertuples(index=False):
            for container, number in _containers(name):
                indices[container][key].add(number[0])
        counts = {own: tuple(len(at[key]) for key in self.keys) for own, at in indices.items()}
        self.lists = {own: count for own, count in counts.items() if _grows(count) and min(count)}
        self.fan_in, self.fan_out = self.of("fan_in"), self.of("fan_out")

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
        growing = list(filter(_grows, fans))
        if self.axis is not WIDTH and 2 * len(growing) < len(fans):
            return ()
        return max(growing, key=growing.count, default=())

    def has_blocks(self, experts: Iterable[str]) -> bool:
        """A list of heads may grow with width, but it holds no hidden matrix, as a block does."""
        stacks = self.lists.keys() - set(experts)
        if self.axis is not WIDTH:
            return bool(stacks)
        return any(
            _grows(fan) and _grows(self.fan_out.get(place, ())) and container in stacks
            for place, fan in self.fan_in.items()
            for container, _ in _containers(place[0])
        )


class _Mixture:
    """The experts, if their number grows. A choice among as many, or their name, shows them.

    Attributes:
        lists: The lists whose members are experts.
        tensors: The experts' tensors, with a star for the index in such a list.
    """

    def __init__(self, shapes: _Shapes, is_expected: bool) -> None:
        self._shapes, self._is_expected = shapes, is_expected
        # A maximum over what a matrix reads, as for pooling or quantization, chooses no expert.
        features = set(shapes.fan_in.values())
        choices = shapes.of("choices").items()
        self._choices = {own: n for own, n in choices if _grows(n) and n not in features}
        self.lists = {own: n for own, n in shapes.lists.items() if self._holds_experts(own, n)}
        stacks = {own: n for own, n in self._stacks().items() if self._holds_experts(own, n)}
        self.count: Sizes = max([*self.lists.values(), *stacks.values()], default=())
        top_k = shapes.of("top_k")
        chosen = [top_k[place] for place, count in self._choices.items() if count == self.count]
        self.top_k: Sizes = max(chosen, default=self.count)
        self.real_tensors: set[str] = set()
        self.routers: set[str] = set()
        if self.count:
            self._find_tensors(stacks)
        self.tensors = set(map(self._family, self.real_tensors))

    def _stacks(self) -> dict[str, Sizes]:
        """How many matrices each tensor holds: along its first axis, or to judge by its slices."""
        shapes, found = self._shapes, {}
        sizes = shapes.of("size")
        for (name, call), fan_in in shapes.fan_in.items():
            if (name, 0) in sizes and (name, call) in shapes.fan_out:
                matrix = np.multiply(fan_in, shapes.fan_out[name, call])
                found[name] = tuple(np.divide(sizes[name, 0], matrix).round(6).tolist())
        found |= {name: count for (name, _), count in shapes.of("stack").items()}
        return {name: count for name, count in found.items() if _grows(count)}

    def _holds_experts(self, name: str, count: Sizes) -> bool:
        choosers = [_starred(module) for (module, _), n in self._choices.items() if n == count]
        if any(not own.startswith(f"{name}*") for own in choosers):
            return True
        is_named = "expert" in name.lower() and not choosers
        return is_named or (self._is_expected and not self._choices and count == self._shapes.keys)

    def _find_tensors(self, matrices: Collection[str]) -> None:
        shapes, names, stacks = self._shapes, self._shapes.names(), set(map(_starred, matrices))
        # Beside the stacked matrices lie their stacked biases, which are no matrices.
        layers, sizes = set(map(layer_of, matrices)), shapes.of("size")
        for (name, _), size in sizes.items():
            is_summed = max(shapes.fan_in.get((name, 0), (1,))) > 1
            is_stacked = np.all(np.mod(size, self.count) == 0) and size != self.count
            if layer_of(name) in layers and is_stacked and not is_summed:
                stacks.add(_starred(name))
        self.real_tensors = {n for n in names if _starred(n) in stacks or self._family(n) != n}
        routers, latest = set(), ""
        for (name, call), fan_out in shapes.fan_out.items():
            if name in self.real_tensors:
                routers.add(latest)
            elif fan_out == self.count and (name, call) in shapes.fan_in:
                latest = _starred(name)
        routers |= {_starred(name) for (name, _), size in sizes.items() if size == self.count}
        self.routers = {name for name in names if name and _starred(name) in routers}

    def _family(self, name: str) -> str:
        for container, number in _containers(name):
            if container in self.lists:
                return f"{name[: number.start()]}*{name[number.end() :]}"
        return name

    def pooled(self, frame: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, list[str]]]:
        """An expert's own output means nothing without its gate, and is left out."""
        if not self.lists:
            return frame, {}
        axis = self._shapes.axis.name
        families = {name: self._family(name) for name in frame["module"].unique()}
        members = defaultdict(list)
        for name in frame["module"][frame[axis] == frame[axis].max()].unique():
            if families[name] != name:
                members[families[name]].append(name)
        pooled = frame["module"].map(families)
        is_inside = (pooled != frame["module"]) & frame["quantity"].isin(OUTPUTS)
        rows = frame.assign(module=pooled)[~is_inside | frame["l1"].isna()]
        return pooled_rows(rows, axis, summed=("size", "output_size")), dict(members)
