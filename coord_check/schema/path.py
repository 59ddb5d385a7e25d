"""Which sizes grow in a check, as its rows show, and the families in which they are judged.

The keys of a check's models name one axis. Its factory may grow the others too.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from ..._base.axes import DEPTH, EXPERTS, WIDTH, Axis
from .blocks import Blocks, pool_blocks
from .mixture import fixed_mixture, growing_mixture
from .shapes import Shapes, Sizes, grows


@dataclass(frozen=True, kw_only=True)
class Path:
    """The way from a check's smallest model to its largest.

    Attributes:
        axis: What the ``keys`` of the models are.
        sizes: Along each axis that grows.
        top_k: How many experts a token goes to.
        is_softmax: Their gates are their shares of a softmax over all experts.
        members: The real names behind each family's.
        blocks: The names, as pooled, that lie in a repeated block.
        singles: Those of them that only a fixed number of blocks have.
        experts: Those of the experts' tensors, where they or the blocks multiply; likewise
            ``routers``.
    """

    axis: Axis
    keys: Sizes = ()
    sizes: dict[Axis, Sizes] = field(default_factory=dict)
    top_k: Sizes = ()
    is_softmax: bool = False
    members: dict[str, list[str]] = field(default_factory=dict)
    blocks: frozenset[str] = frozenset()
    singles: frozenset[str] = frozenset()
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
    shapes = Shapes(frame, axis)
    mixture = growing_mixture(shapes)
    has_blocks = axis is DEPTH or shapes.has_blocks(mixture.lists)
    # Gates are read from the backward pass, which a loss scale or `watch` leaves unrecorded.
    if shapes.lists and not mixture.count and axis is not EXPERTS and shapes.of("layer_gradient"):
        mixture = fixed_mixture(shapes)
        has_blocks |= bool(mixture.count)
    frame, members = mixture.pooled(frame)
    experts = {name: name for name in mixture.tensors}
    routers = {name: name for name in mixture.routers}
    blocks = Blocks({})
    if has_blocks:
        frame, blocks = pool_blocks(frame, axis.name)
        for family, names in blocks.members.items():
            for group in (experts, routers):
                group |= {name: family for name in names if name in group}
        members |= {
            family: [real for name in names for real in members.get(name, [name])]
            for family, names in blocks.members.items()
        }
    # A flat Sequential also counts its stem and its head among its blocks.
    depths = shapes.keys if axis is DEPTH else blocks.depths
    sizes = {WIDTH: shapes.width(mixture.real_tensors), DEPTH: depths, EXPERTS: mixture.count}
    return frame, Path(
        axis=axis,
        keys=shapes.keys,
        sizes={own: values for own, values in sizes.items() if grows(values)},
        top_k=mixture.top_k,
        is_softmax=mixture.is_softmax,
        members=members,
        blocks=blocks.singles.union(blocks.members),
        singles=blocks.singles,
        experts=frozenset(experts.values()),
        routers=frozenset(routers.values()),
    )
