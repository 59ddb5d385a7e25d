"""Find the layers that the model's own code multiplies by a power of the width.

Gemma multiplies its embeddings by the square root of the width, T5 divides its logits by that,
and a model already in muP divides them by the width. nGPT's layers read vectors of unit length,
whose entries are 1/sqrt(width). A scheme's rules assume no such factor, so each is held at its base
value.
"""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from torch import nn

from .._base.names import parent_of
from .names import listed
from .norms import norm_sizes
from .roles import TensorRole
from .trace import Event, Trace, Value, scaling_of

_LAYERS = ("embedding", "mm", "addmm", "bmm", "baddbmm", "mv", "convolution")
_COPIES = ("clone", "_to_copy")


class FactorPlace(NamedTuple):
    """Where a factor meets a parameter: after it as an embedding, or on one side of its product."""

    name: str
    place: Literal["embedding", "input", "output"]


def builtin_exponents(
    narrow: LayerFactors,
    wider: LayerFactors | None,
    wide: nn.Module,
    *,
    width_ratio: float,
    roles: Mapping[str, TensorRole],
) -> dict[FactorPlace, float]:
    """The power of the width that multiplies each use of a parameter, where that is not 0."""
    if wider is None:
        warnings.warn(
            f"The output of {listed(parent_of(site.name) for site in narrow.found)} is multiplied "
            "by a number, which is taken to be the same at every width. If it is not, hold it at "
            "its base value in the model's code.",
            stacklevel=2,
        )
        return {}
    powers = {}
    for site in narrow.found.keys() & wider.found.keys():
        ratio = roles[site.name].growth(tuple(wide.get_parameter(site.name).shape)) or width_ratio
        powers[site] = round(math.log(wider.found[site] / narrow.found[site], ratio), 2)
    return {site: powers[site] for site in sorted(powers) if _is_held(site, powers, roles)}


def _is_held(
    site: FactorPlace, powers: Mapping[FactorPlace, float], roles: Mapping[str, TensorRole]
) -> bool:
    """A factor that grows may be the second half of a norm, as in x / |x| * sqrt(n)."""
    role, power = roles[site.name], powers[site]
    has_small_input = powers.get(FactorPlace(site.name, "input"), 0) < 0
    if role.role == "vector" and FactorPlace(site.name, "input") in powers:
        # A gain does not make up for a small input, which may be meant for a stream as small.
        return site.place != "input" and (power < 0 or (power > 0 and not has_small_input))
    is_summed = site.place != "embedding" and role.fan_in & role.growing
    return power < 0 or (power > 0 and (has_small_input or not is_summed))


class LayerFactors:
    """The product of the numbers on each layer's weight, input and output, where there are any.

    In the ``attention`` modules, a number on the output of a projection is passed over: it may be
    the attention scale.

    Attributes:
        norms: As ``norm_sizes`` gives them.
        claimed: The indices of the events that put a number on a layer's output.
        layers: By the index of its event, the parameters that each layer applies.
    """

    def __init__(
        self, seen: Trace, roles: Mapping[str, TensorRole], attention: Collection[str]
    ) -> None:
        self.found: dict[FactorPlace, float] = {}
        self.norms = norm_sizes(seen)
        self.claimed: set[int] = set()
        self.layers: dict[int, list[str]] = {}
        self._roles, self._attention = roles, attention
        self._names = {value.storage: name for name, value in seen.parameters.items()}
        self._scales: dict[int, float] = {}
        # For a layer's output that nothing has read yet: its size, and the parameters in it.
        self._outputs: dict[int, tuple[int, list[FactorPlace]]] = {}
        self._parts: Counter[tuple[int, float | None]] = Counter()
        self._used: set[FactorPlace] = set()
        for index, event in enumerate(seen.events):
            if event.inputs and event.outputs and not event.is_view and event.op != "_unsafe_view":
                self._follow(index, event)

    def _follow(self, index: int, event: Event) -> None:
        source, output = event.inputs[0], event.outputs[0]
        tensor, factor = (source, None) if event.op in _COPIES else scaling_of(event)
        read = [self._outputs.pop(value.storage, (0, [])) for value in event.inputs]
        sites = [site for _, own in read for site in own]
        if event.op in _LAYERS:
            self.layers[index] = [
                self._names[own.storage] for own in event.inputs if own.storage in self._names
            ]
            sites = self._layer(event)
        elif tensor is not None and not (factor and self._is_attention_scale(event, sites)):
            self.claimed |= {index} if sites else set()
            whole = max(size for size, _ in read)
            if whole > math.prod(output.shape):
                # A part of a fused projection says nothing of the whole, until all parts agree.
                self._parts[tensor.storage, factor] += math.prod(output.shape)
                if factor and self._parts[tensor.storage, factor] == whole:
                    self._scale(tensor, output, sites, factor)
                    return
                self.claimed.discard(index)
                if factor:
                    self._outputs[tensor.storage] = (whole, sites)
            if whole != math.prod(output.shape):
                sites = []
            self._scale(tensor, output, sites, factor)
        elif event.op != "add" or not all(own and own[0].place == "embedding" for _, own in read):
            self._function(event, self.norms.get(index, 1.0))
            return
        self._outputs[output.storage] = (math.prod(output.shape), sites)

    def _is_attention_scale(self, event: Event, sites: list[FactorPlace]) -> bool:
        """Learned queries are a readout, which has its 1/width already."""
        roles = {self._roles[site.name].role for site in sites}
        return bool(roles) and "readout" not in roles and event.module in self._attention

    def _function(self, event: Event, size: float) -> None:
        """Anything but a layer or a number: it may apply a gain, or be the end of a norm."""
        scaled = [own.storage for own in event.inputs if own.storage in self._scales]
        others = [self._scales[storage] for storage in scaled if storage not in self._names]
        for storage in scaled:
            if (name := self._names.get(storage)) and self._roles[name].role == "vector":
                self.found.setdefault(FactorPlace(name, "output"), self._scales[storage])
                self.found.setdefault(FactorPlace(name, "input"), math.prod(others))
        self._scales.pop(output := event.outputs[0].storage, None)
        if size != 1 and not any(own.storage in self._names for own in event.inputs):
            self._scales[output] = size

    def _scale(
        self, tensor: Value, output: Value, sites: list[FactorPlace], factor: float | None
    ) -> None:
        if tensor.storage in self._names:
            self._names[output.storage] = self._names[tensor.storage]
        if sites and factor:
            self.found |= {site: self.found.get(site, 1.0) * factor for site in sites}
        elif factor or tensor.storage in self._scales:
            self._scales[output.storage] = self._scales.get(tensor.storage, 1.0) * (factor or 1.0)

    def _layer(self, event: Event) -> list[FactorPlace]:
        """A layer that is called again, or an expert among many, is read at its first call."""
        others = (own.storage for own in event.inputs if own.storage not in self._names)
        is_in_attention = event.module in self._attention
        factors = [self._scales[storage] for storage in others if storage in self._scales]
        sites = []
        for value in event.inputs:
            name = self._names.get(value.storage, "")
            site = FactorPlace(name, "embedding" if event.op == "embedding" else "output")
            if name and site not in self._used:
                if value.storage in self._scales:
                    self.found[site] = self._scales[value.storage]
                # Learned keys meet queries that may carry the attention scale.
                is_key = is_in_attention and self._roles[name].role == "input"
                if factors and len(value.shape) > 1 and not is_key:
                    self.found[FactorPlace(name, "input")] = math.prod(factors)
                self._used.add(site)
                sites.append(site)
        return sites
