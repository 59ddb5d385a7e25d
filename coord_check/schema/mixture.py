"""Which of a model's tensors are experts and routers, and one name for each family of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

import numpy as np
import pandas as pd

from ..._base.axes import EXPERTS
from ..._base.names import is_within, layer_of, parent_of
from .blocks import OUTPUTS, pooled_rows
from .shapes import Shapes, Sizes, containers, grows, starred


def growing_mixture(shapes: Shapes) -> Mixture:
    """The experts, if their number grows. A choice among as many, or their name, shows them."""
    # A maximum over what a matrix reads, as for pooling or quantization, chooses no expert.
    features = set(shapes.fan_in.values())
    choices = {own: n for own, n in shapes.of("choices").items() if grows(n) and n not in features}

    def holds_experts(name: str, count: Sizes) -> bool:
        choosers = [starred(module) for (module, _), n in choices.items() if n == count]
        if any(not own.startswith(f"{name}*") for own in choosers):
            return True
        is_named = "expert" in name.lower() and not choosers
        return is_named or (shapes.axis is EXPERTS and not choices and count == shapes.keys)

    lists, stacks = (
        {name: n for name, n in found.items() if grows(n) and holds_experts(name, n)}
        for found in (shapes.lists, shapes.stacks())
    )
    return Mixture(shapes, lists, stacks)


def fixed_mixture(shapes: Shapes) -> Mixture:
    """A fixed number of experts in ever more blocks: those nearest to a choice among as many."""
    lists = {name: n for name, n in shapes.lists_of_layers().items() if name.endswith(".")}
    stacks, experts = shapes.stacks(), set[str]()

    def near(module: str, count: Sizes) -> set[str]:
        features = (n for (name, _), n in shapes.fan_in.items() if is_within(name, module))
        is_in_block = any(container in shapes.lists for container, _ in containers(module))
        if not is_in_block or count in features:
            return set()
        as_many = (name for name, n in (lists | stacks).items() if n == count)
        return {name for name in as_many if is_within(starred(name), starred(module))}

    for (module, _), count in shapes.of("choices").items():
        if count[0] == count[-1] > 1:
            experts |= near(module, count) or near(parent_of(module), count)
    lists, stacks = ({name: own[name] for name in experts & own.keys()} for own in (lists, stacks))
    return Mixture(shapes, lists, stacks)


class Mixture:
    """Experts that are the members of ``lists``, or the slices of ``stacks``.

    Attributes:
        is_softmax: Their gates are their shares of a softmax over all of them.
        tensors: The experts' tensors, with a star for the index in a list.
    """

    def __init__(self, shapes: Shapes, lists: dict[str, Sizes], stacks: dict[str, Sizes]) -> None:
        self._shapes, self.lists = shapes, lists
        self.count: Sizes = max([*lists.values(), *stacks.values()], default=())
        choices = {place for place, count in shapes.of("choices").items() if count == self.count}
        top_k = (own for place, own in shapes.of("top_k").items() if place in choices)
        self.top_k: Sizes = max(top_k, default=self.count)
        shares = shapes.of("after_softmax").keys() - shapes.of("normalized_gates").keys()
        self.is_softmax = not choices.isdisjoint(shares)
        self.real_tensors: set[str] = set()
        self.routers: set[str] = set()
        if self.count:
            self._find_tensors(stacks)
        self.tensors = set(map(self._family, self.real_tensors))

    def _find_tensors(self, matrices: Collection[str]) -> None:
        shapes, names, stacks = self._shapes, self._shapes.names(), set(map(starred, matrices))
        # Beside the stacked matrices lie their stacked biases, which are no matrices.
        layers, sizes = set(map(layer_of, matrices)), shapes.of("size")
        for (name, _), size in sizes.items():
            is_summed = max(shapes.fan_in.get((name, 0), (1,))) > 1
            is_stacked = np.all(np.mod(size, self.count) == 0) and size != self.count
            if layer_of(name) in layers and is_stacked and not is_summed:
                stacks.add(starred(name))
        self.real_tensors = {n for n in names if starred(n) in stacks or self._family(n) != n}
        routers, latest = set(), ""
        for (name, call), fan_out in shapes.fan_out.items():
            if name in self.real_tensors:
                routers.add(latest)
            elif fan_out == self.count and (name, call) in shapes.fan_in:
                latest = starred(name)
        routers |= {starred(name) for (name, _), size in sizes.items() if size == self.count}
        self.routers = {name for name in names if name and starred(name) in routers}

    def _family(self, name: str) -> str:
        for container, number in containers(name):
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
