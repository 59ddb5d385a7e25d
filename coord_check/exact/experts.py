"""The twin along experts: k copies of each expert and of its score, behind k times the top-k.

It computes what the smaller model does if each copy gets 1/k of the gate.
"""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor

from ..._base.names import matrix_of
from ..schema.blocks import NUMBER
from ..schema.twin import exponent
from ..tracing.graph import Site
from ..tracing.operations import Operation
from .copies import Copies
from .layout import Layouts, Sizes
from .measuring import Graph, GraphBuilder
from .narrow import Narrow
from .repairs import Repairs
from .twin import Twin
from .twin_run import ObstacleError
from .wide import Wide

T = TypeVar("T")

# Gates add up to one, or go as the top-k or its root, and the model may scale them again.
_GATE_POWERS = (0.0, -1.0, -0.5, 0.5, 1.0)


class MoreExperts(Wide):
    """The run of the model with more experts. Whatever sets it apart leaves it without a twin."""

    twin: ExpertTwin

    @property
    def has_stepped(self) -> bool:
        """Rounding can reroute a token at any step, and then at the trial of a fix too."""
        return super().has_stepped and not self.obstacle

    def _plan_twin(self, graph: Graph, shapes: dict[str, tuple[int, ...]]) -> Twin:
        few, many = (own.top_k for own in (self.narrow.real, graph))
        if self.k % 1 or many != few * self.k:
            reason = f"its top-k goes from {few} to {many}, with {self.k:.3g} times the experts"
            raise ObstacleError("", reason)
        lists = _Lists(self.narrow.drawn, shapes, int(self.k))
        self.narrow = _under_names(self.narrow, {name: lists.source(name) for name in shapes})
        return ExpertTwin(self.narrow, graph, shapes, self.read, self.k, lists=lists)

    def _prepare(self) -> None:
        """The gates' error is the power on the last layers that makes the outputs equal."""
        super()._prepare()
        last = self.twin.last_layers()
        drawn = last & self.scales.keys()
        trials = [self.scales] + [self.scales | dict.fromkeys(drawn, p) for p in _GATE_POWERS]
        self.scales = self.broadcast(min(trials, key=self._misfit))
        errors = {name: self.twin.init_error(name, self.scales[name]) for name in drawn}
        uses = [replace(own, init=errors.get(own.parameter, 0.0)) for own in self.twin.uses]
        self.repairs = Repairs(dict(self.scales), uses)
        self._install(self.narrow.values[0], self.scales)

    def _misfit(self, scales: dict[str, float]) -> float:
        self._install(self.narrow.values[0] | self.narrow.stand_ins, scales)
        self.rehearse(builder := GraphBuilder(self._live.interceptor))
        sizes, wanted = builder.graph.sizes, self.narrow.generic.sizes
        outside = (n for n in sizes.keys() & wanted.keys() if self.twin.lists.family(n) == n)
        return sum(abs(exponent(sizes[name], wanted[name], self.k)) for name in sorted(outside))

    def _run(self, site: Site, operation: Operation) -> Any:
        return operation.run()

    def _suggest_repairs(self) -> None:
        pass

    def _unfit(self) -> ObstacleError:
        return ObstacleError("", "copies of its experts do not train as the fewer do")


class ExpertTwin(Twin):
    """Only the axes that count experts grow, and no layer's sum runs over one."""

    def __init__(self, *arguments: Any, lists: _Lists) -> None:
        self.lists = lists
        super().__init__(*arguments)
        self.uses = [
            replace(own, use=replace(own.use, fan_out=1.0, is_expert=True))
            if self._is_expert(own.parameter)
            else own
            for own in self.uses
        ]
        self.first_use = {use.parameter: use for use in reversed(self.uses)}

    def last_layers(self) -> set[str]:
        """The last matrix in each run of experts' tensors, in every expert."""
        matrices = {self.lists.family(own.parameter): own.use for own in self.uses}
        runs = itertools.groupby(matrices, lambda family: matrices[family].is_expert)
        last = {
            [name for name in run if matrix_of(name) == name][-1]
            for is_expert, run in runs
            if is_expert
        }
        return {name for name in self.copies if self.lists.family(name) in last}

    def suspects(self, scales: dict[str, float]) -> list[str]:
        return []

    def _is_expert(self, name: str) -> bool:
        return self.lists.family(name) != name or (
            name in self._stacks and 0 in self.copies[name].axes
        )

    def _layouts(self, narrow: Narrow, sizes: dict[str, list[Sizes]]) -> Layouts:
        self._stacks = {
            name for name, axes in sizes.items() if len(axes) > 2 or name.endswith("_bias")
        }
        return Layouts(Graph(), Graph(), sizes)

    def _copies(self, name: str, sizes: list[Sizes]) -> Copies:
        is_listed = self.lists.family(name) != name
        return _OneOfCopies(self.lists.k) if is_listed else super()._copies(name, sizes)


class _OneOfCopies(Copies):
    """A tensor of one expert in a list, which shares its original's gradient with the others."""

    def __init__(self, k: int) -> None:
        super().__init__([])
        self._k = k

    def gradient(self, wide: Tensor) -> Tensor:
        return wide * self._k

    @property
    def sharers(self) -> float:
        return self._k


class _Lists:
    """The numbered lists of modules that are k times as long in the larger model."""

    def __init__(self, few: Collection[str], many: Collection[str], k: int) -> None:
        short, long = _lengths(few), _lengths(many)
        self.k, self._prefixes = k, {own for own in short if long.get(own) == k * short[own]}

    def source(self, name: str) -> str:
        """The tensor of the smaller model that this one is a copy of."""
        return self._renumbered(name, lambda index: str(int(index) // self.k))

    def family(self, name: str) -> str:
        return self._renumbered(name, lambda _: "*")

    def _renumbered(self, name: str, change: Any) -> str:
        for number in NUMBER.finditer(name):
            if name[: number.start()] in self._prefixes:
                return name[: number.start()] + change(number[0]) + name[number.end() :]
        return name


def _lengths(names: Collection[str]) -> dict[str, int]:
    indices = defaultdict(set)
    for name in names:
        for number in NUMBER.finditer(name):
            indices[name[: number.start()]].add(number[0])
    return {prefix: len(own) for prefix, own in indices.items()}


def _under_names(narrow: Narrow, sources: Mapping[str, str]) -> Narrow:
    """The narrow run, with each tensor under the names of its copies."""

    def renamed(values: Mapping[str, T]) -> dict[str, T]:
        return {name: values[source] for name, source in sources.items() if source in values}

    def among(names: Collection[str]) -> set[str]:
        return {name for name, source in sources.items() if source in names}

    other = copy.copy(narrow)
    other.drawn, other.stand_ins = renamed(narrow.drawn), renamed(narrow.stand_ins)
    other.biases, other.trainable = among(narrow.biases), among(narrow.trainable)
    other.values = list(map(renamed, narrow.values))
    other.steps = [
        replace(
            step,
            gradients=renamed(step.gradients),
            applied=renamed(step.applied),
            settings=renamed(step.settings),
            coarse=among(step.coarse),
            details=replace(step.details, bounded={}, memory=renamed(step.details.memory)),
        )
        for step in narrow.steps
    ]
    return other
