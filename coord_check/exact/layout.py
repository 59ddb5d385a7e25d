"""Where the copies of a narrow model's units lie along each axis of the wide model.

Copies lie side by side in blocks. A block is one entry, unless the model treats several as a whole
of fixed size: a head, a rotary pair, a group. The two models' graphs show which, since a reshape
factors an axis and a split cuts it. Axes that meet in an operation are the same axis.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..tracing.graph import Node, Origin, Value
from ..tracing.operations import CONVOLUTIONS, KERNEL
from .measuring import ATTENTION_KERNELS, Graph

Sizes = tuple[int, int]
"""An axis's narrow and wide size."""
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

_RESHAPES = ("view", "reshape", "flatten", "unflatten", "view_as", "reshape_as")
_REARRANGEMENTS = ("pixel_shuffle", "pixel_unshuffle", "repeat_interleave")
_EXCHANGES = (KERNEL, "all_gather_into_tensor", "reduce_scatter_tensor")
_RIGHT_PRODUCTS = ("matmul", "mm", "bmm", "addmm", "baddbmm", "grouped_mm")


@dataclass(frozen=True)
class Layout:
    """One axis.

    Attributes:
        source: For each wide entry, the narrow entry that it is a copy of.
        copy: For each wide entry, which copy it is.
        copies: For each narrow entry, how many there are of it.
        grows: For each narrow entry, whether it lies in a part of a fused layer that grows.
    """

    source: Integers
    copy: Integers
    copies: Integers
    grows: Flags

    @classmethod
    def of(cls, copies: Integers, grows: Flags, joined: Flags) -> Layout:
        """``joined`` marks the narrow entries that are in one block with the entry before."""
        starts = np.flatnonzero(np.r_[True, ~joined[1:]])
        lengths = np.diff(np.r_[starts, len(copies)])
        sizes = lengths * copies[starts]
        block = np.arange(len(starts)).repeat(sizes)
        copy, offset = np.divmod(
            np.arange(len(block)) - (sizes.cumsum() - sizes)[block], lengths[block]
        )
        return cls(starts[block] + offset, copy, copies[starts].repeat(lengths), grows)

    @cached_property
    def last(self) -> Integers:
        """For each narrow entry, the wide entry that is its last copy."""
        places = np.flatnonzero(self.copy == self.copies[self.source] - 1)
        return places[np.argsort(self.source[places])]

    @cached_property
    def ratio(self) -> float:
        """How many times as long its growing part becomes."""
        return float(self.copies[self.grows].mean()) if self.grows.any() else 1.0

    @cached_property
    def is_even(self) -> bool:
        return bool((self.copies == self.copies[0]).all())


class Axis:
    """All the axes that must have one layout. A union-find set."""

    def __init__(self, narrow: int, wide: int) -> None:
        self.sizes: Sizes = (narrow, wide)
        self._parent = self

    @property
    def root(self) -> Axis:
        while self._parent._parent is not self._parent:
            self._parent = self._parent._parent
        return self._parent

    def join(self, other: Axis) -> None:
        other.root._parent = self.root


@dataclass(frozen=True)
class _Inside:
    """``part`` runs along ``whole`` from ``start``, ``times`` over, in units of ``unit``."""

    whole: Axis
    part: Axis
    start: int = 0
    times: int = 1
    unit: int = 1

    def places(self) -> Integers:
        """The narrow entries of the whole, as [time, entry of the part, entry of the unit]."""
        shape = (self.times, self.part.sizes[0], self.unit)
        return self.start + np.arange(math.prod(shape)).reshape(shape)


class Layouts:
    """The layout of every axis that differs between two graphs of one architecture.

    Attributes:
        rounded: An axis that is no whole multiple, so that some entries have one copy more.
        sliced: An axis of which the model reads a slice of a fixed size, which tells copies apart.
    """

    def __init__(self, narrow: Graph, wide: Graph, shapes: dict[str, list[Sizes]]) -> None:
        self._axes: dict[Value, list[Axis]] = {}
        self._of_parameter = {name: [Axis(*s) for s in sizes] for name, sizes in shapes.items()}
        self._inside: list[_Inside] = []
        self._latest: dict[Sizes, Axis] = {}
        for site, node in wide.nodes.items():
            self._read(node, None if node.is_scaling else narrow.nodes.get(site))
        self._inside = [rule for rule in self._inside if _fits(rule)]
        self._joined = self._blocks()
        self._solved: dict[Axis, Layout | None] = {}
        self.rounded: Sizes | None = None
        self.sliced: Sizes | None = None
        self._by_size = {rule.whole.sizes: rule.whole for rule in reversed(self._inside)}
        self._seen = {axis.root for axes in self._axes.values() for axis in axes}
        self._seen |= {rule.whole.root for rule in self._inside}

    def of_parameter(self, name: str) -> list[Layout | None]:
        """None for an axis that cannot be filled with copies."""
        axes = self._of_parameter[name]
        return [self._solve(a) if a.root in self._seen else self.of_size(a.sizes) for a in axes]

    def of_value(self, value: Value | None, sizes: Sequence[Sizes]) -> list[Layout | None]:
        known = {axis.sizes: axis for axis in self._axes.get(value, ())} if value else {}
        return [self._solve(known[s]) if s in known else self.of_size(s) for s in sizes]

    def of_size(self, sizes: Sizes) -> Layout | None:
        """For an axis that no operation was seen on, as of an expert that got no tokens."""
        return self._solve(self._by_size.setdefault(sizes, Axis(*sizes)))

    def sizes(self, value: Value) -> list[Sizes]:
        return [axis.sizes for axis in self._axes.get(value, ())]

    def _axes_of(self, value: Value, partner: Value | None) -> list[Axis]:
        if value.is_parameter and value.parameters[0] in self._of_parameter:
            own = self._of_parameter[value.parameters[0]]
            if tuple(axis.sizes[1] for axis in own) == value.shape:
                self._axes[value] = own
        if value not in self._axes and partner and len(partner.shape) == len(value.shape):
            self._axes[value] = list(map(Axis, partner.shape, value.shape))
            if value.is_parameter:  # This rank's slice of it.
                self._slices(self._of_parameter.get(value.parameters[0], []), self._axes[value])
        return self._axes.get(value, [])

    def _read(self, node: Node, partner: Node | None) -> None:
        if partner is None:
            for result in node.results:
                for operand in node.operands:
                    if operand.shape == result.shape and (axes := self._axes_of(operand, None)):
                        self._axes[result] = axes
            return
        unseen = [value for value in node.operands if value not in self._axes]
        operands = list(map(self._axes_of, node.operands, partner.operands))
        for value in (value for value in unseen if value.origin is Origin.ACTIVATION):
            for axis in filter(_differs, self._axes.get(value, ())):
                self._latest.get(axis.sizes, axis).join(axis)  # It was made out of sight.
        results = list(map(self._axes_of, node.results, partner.results))
        self._latest |= {axis.sizes: axis for axis in (*operands[0], *results[0])}
        name = node.site.operation
        if name in _RESHAPES:
            self._reshape(operands[0], results[0])
            return
        self._join_alike(name, operands, results[0], others=results[1:])
        for axes, own, theirs in zip(results, node.results, partner.results, strict=False):
            if axes and operands[0] and own.cut and theirs.cut and own.cut[0] == theirs.cut[0]:
                at, start, step = theirs.cut
                self._inside.append(
                    _Inside(operands[0][at], axes[at], start - start % step, 1, step)
                )
        if name in ("cat", "concat"):
            self._concatenation([axes for axes in operands if axes], results[0])
        elif name in _REARRANGEMENTS:
            self._rearrangement(operands[0], results[0])
        elif name in ATTENTION_KERNELS and len(operands) > 1:  # Queries that share a key.
            self._rearrangement(operands[1], operands[0])
        elif name in _EXCHANGES:
            self._slices(operands[0], results[0])
        elif node.groups != partner.groups and operands[0] and results[0]:
            groups = Axis(partner.groups, node.groups)
            for channels in (operands[0][1], results[0][1]):
                self._factors(
                    channels, [groups, Axis(*np.divide(channels.sizes, groups.sizes).astype(int))]
                )

    def _join_alike(
        self, name: str, operands: list[list[Axis]], result: list[Axis], others: list[list[Axis]]
    ) -> None:
        """Axes of the same sizes are the same, but a square matrix's two need not be."""
        sides = [[*result, *(axis for axes in others for axis in axes)], []]
        matrix = len(operands) - 1 if name in _RIGHT_PRODUCTS else 1
        is_product = name in _RIGHT_PRODUCTS or name == "linear" or name in CONVOLUTIONS
        if not is_product or len(operands) < 2 or len(operands[matrix]) < 2:
            sides[0] += [axis for axes in operands for axis in axes]
        else:
            summed = -2 if name in _RIGHT_PRODUCTS else 0 if "transpose" in name else 1
            sides[1].append(operands[matrix][summed])
            sides[1] += (
                operands[matrix - 1][1:2] if name in CONVOLUTIONS else operands[matrix - 1][-1:]
            )
            sides[0] += [axis for axes in operands for axis in axes if axis not in sides[1]]
            if name in CONVOLUTIONS and sides[1][0].sizes != sides[1][-1].sizes:
                sides[0].append(sides[1].pop())  # Depthwise: each channel stays itself.
        for side in sides:
            first: dict[Sizes, Axis] = {}
            for axis in filter(_differs, side):
                first.setdefault(axis.sizes, axis).join(axis)

    def _reshape(self, before: list[Axis], after: list[Axis]) -> None:
        for left, right in _runs_of_equal_size(before, after):
            if len(left) == len(right) == 1:
                left[0].join(right[0])
                continue
            whole = Axis(*_product(left))
            for side in (left, right):
                if len(side) == 1:
                    whole.join(side[0])
                else:
                    self._factors(whole, side)

    def _factors(self, whole: Axis, factors: list[Axis]) -> None:
        growing = [at for at, axis in enumerate(factors) if _differs(axis)]
        if len(growing) == 1:
            outer, inner = _product(factors[: growing[0]]), _product(factors[growing[0] + 1 :])
            self._inside.append(_Inside(whole, factors[growing[0]], 0, outer[0], inner[0]))

    def _concatenation(self, parts: list[list[Axis]], result: list[Axis]) -> None:
        parts = [axes for axes in parts if len(axes) == len(result)]
        for at, whole in enumerate(result):
            sizes = [axes[at].sizes[0] for axes in parts]
            if len(parts) > 1 and sum(sizes) == whole.sizes[0]:
                starts = np.cumsum([0, *sizes]).tolist()
                self._inside += [
                    _Inside(whole, p[at], s) for p, s in zip(parts, starts, strict=False)
                ]

    def _rearrangement(self, before: list[Axis], after: list[Axis]) -> None:
        """Each entry of the shorter axis stands for several neighbours in the longer."""
        for pair in zip(before, after, strict=False):
            part, whole = sorted(pair, key=lambda axis: axis.sizes)
            if _differs(part) and part.sizes != whole.sizes:
                self._inside.append(_Inside(whole, part, unit=whole.sizes[0] // part.sizes[0]))

    def _slices(self, before: list[Axis], after: list[Axis]) -> None:
        """Tensor parallelism cuts an axis into equal parts, one for each rank."""
        if len(before) != len(after):
            return
        for pair in zip(before, after, strict=True):
            part, whole = sorted(pair, key=lambda axis: axis.sizes)
            ranks = whole.sizes[0] // max(part.sizes[0], 1)
            if whole.sizes == part.sizes:
                whole.join(part)
            elif whole.sizes == (ranks * part.sizes[0], ranks * part.sizes[1]):
                self._inside.append(_Inside(whole, part, times=ranks))

    def _blocks(self) -> dict[Axis, Flags]:
        """Spread "these entries stay together" between wholes and parts until it is settled."""
        rules = {(r.whole.root, r.part.root, r.start, r.times, r.unit): r for r in self._inside}
        self._inside = list(rules.values())
        joined = {axis: np.zeros(axis.sizes[0], bool) for key in rules for axis in key[:2]}
        before = -1
        while (count := sum(int(marks.sum()) for marks in joined.values())) != before:
            before = count
            for rule in self._inside:
                whole, part, places = joined[rule.whole.root], joined[rule.part.root], rule.places()
                whole[places[..., 1:]] = True
                if _differs(rule.part):
                    part[1:] |= whole[places[:, 1:, 0]].any(0)
                    whole[places[:, 1:, 0]] |= part[1:]
                elif rule.whole.sizes[1] % rule.whole.sizes[0] == 0:  # One head of many, in a loop.
                    whole[places[:, 1:, 0]] = True
        return joined

    def _solve(self, axis: Axis) -> Layout | None:
        axis = axis.root
        if axis not in self._solved:
            self._solved[axis] = None  # An axis may turn out to lie inside itself.
            if all(axis.sizes):
                joined = self._joined.get(axis, np.zeros(axis.sizes[0], bool))
                layout = Layout.of(*self._copies(axis, joined), joined)
                is_filled = len(layout.source) == axis.sizes[1] and layout.copies.all()
                self._solved[axis] = layout if is_filled else None
        return self._solved[axis]

    def _copies(self, axis: Axis, joined: Flags) -> tuple[Integers, Flags]:
        """Part of a fused layer may keep its size, as keys do beside more and more queries."""
        narrow, wide = axis.sizes
        copies, grows = np.zeros(narrow, np.int64), np.full(narrow, _differs(axis))
        for rule in self._inside:
            if rule.whole.root is axis and (part := self._solve(rule.part)):
                copies[rule.places()] = part.copies[:, None]
                grows[rule.places()] = part.grows[:, None]
        missing, rest = int((copies == 0).sum()), wide - int(copies.sum())
        if missing and _differs(axis) and not grows.all():
            self.sliced = axis.sizes
        if missing == rest == 0 or (missing and rest > 0 and rest % missing == 0):
            return np.where(copies > 0, copies, rest // max(missing, 1)), grows
        if wide % narrow:
            self.rounded = axis.sizes
        block = np.cumsum(~joined) - 1 + joined[0]
        ends = np.arange(block[-1] + 2) * wide // narrow
        return np.diff(ends)[block], np.full(narrow, True)


def _differs(axis: Axis) -> bool:
    return axis.sizes[0] != axis.sizes[1]


def _fits(rule: _Inside) -> bool:
    end = rule.start + rule.times * rule.part.sizes[0] * rule.unit
    return (
        _differs(rule.whole)
        and rule.part.sizes[0] > 0
        and 0 <= rule.start < end <= rule.whole.sizes[0]
    )


def _product(axes: Sequence[Axis]) -> Sizes:
    return math.prod(axis.sizes[0] for axis in axes), math.prod(axis.sizes[1] for axis in axes)


def _runs_of_equal_size(
    before: list[Axis], after: list[Axis]
) -> Iterator[tuple[list[Axis], list[Axis]]]:
    """The shortest runs of axes that a reshape turns into one another."""
    before, after = ([axis for axis in axes if axis.sizes != (1, 1)] for axes in (before, after))
    while before and after:
        ends = ((i, j) for i in range(1, len(before) + 1) for j in range(1, len(after) + 1))
        found = next(((i, j) for i, j in ends if _product(before[:i]) == _product(after[:j])), None)
        if found is None:
            return
        yield before[: found[0]], after[: found[1]]
        before, after = before[found[0] :], after[found[1] :]
