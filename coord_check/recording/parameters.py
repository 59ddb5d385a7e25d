"""A model's parameters: their values at init, and how far they have moved."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..._base.sharding import full_shape, full_size, is_plain, is_sharded, part_of
from ..._base.tensors import is_half, widened
from ..runs.hyperparameters import Decayed
from ..tracing.names import ParameterNames

_SMALL = 2**16
Keeping = Literal["device", "host", "nowhere"]


class Parameters:
    """``keeping`` says where the values at init are kept."""

    def __init__(self, names: ParameterNames, keeping: Keeping) -> None:
        self.names, self._keeping, self._held = names, keeping, names.held
        self.decayed: dict[str, Decayed] = defaultdict(Decayed)
        self._initial: dict[str, Tensor] = {}
        self._masters: dict[str, Tensor] = {}
        self._drifts: dict[str, Tensor] = {}
        self._changes: dict[int, tuple[Tensor, int, Tensor]] = {}
        if keeping == "device" and (small := self._small()):
            with torch.no_grad():
                self._initial = dict(
                    zip(small, torch._foreach_mul([*small.values()], 1), strict=True)
                )
        for name, parameter in self._held.items():
            # A sharded one is whole only while in use, and so is copied at its first use.
            if not is_sharded(parameter) and not is_lazy(parameter):
                self.initial(name, parameter)

    @property
    def sizes(self) -> dict[str, int]:
        held = {name: p for name, p in self._held.items() if not is_lazy(p)}
        return {name: full_size(p) for name, p in held.items()}

    @property
    def stacks(self) -> dict[str, int]:
        """How many matrices each tensor of three axes holds, if it is a stack of them."""
        shapes = {name: full_shape(p) for name, p in self._held.items() if not is_lazy(p)}
        return {name: shape[0] for name, shape in shapes.items() if len(shape) == 3}

    def has_master(self, name: str) -> bool:
        return name in self._masters

    def initial(self, name: str, parameter: Tensor) -> Tensor | None:
        """The value at init, or None for a parameter that is frozen or not gathered."""
        if not parameter.requires_grad or not parameter.numel() or self._keeping == "nowhere":
            return None
        if name in self._drifts:
            drift = part_of(self._held[name], parameter, self._drifts[name].to(parameter.device))
            if drift.shape == parameter.shape:
                # Not the rounded start, but the point as far from here as the original has moved.
                return parameter.detach().float() - drift
        if name not in self._initial:
            self._initial[name] = self._copy(parameter)
        initial = self._initial[name]
        return initial.to(parameter.device) if initial.shape == parameter.shape else None

    def _copy(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu" if self._keeping == "host" else tensor.device, copy=True)

    def prepare_changes(self) -> None:
        """At the start of a forward pass, subtract from all small parameters in one launch."""
        pairs = [
            (parameter, self._initial[name])
            for name, parameter in self._small().items()
            if name in self._initial and name not in self._drifts and not is_half(parameter)
        ]
        pairs = [(p, old) for p, old in pairs if (p.shape, p.device) == (old.shape, old.device)]
        changes = torch._foreach_sub(*zip(*pairs, strict=True)) if pairs else ()
        self._changes = {
            id(parameter): (initial, parameter._version, change)
            for (parameter, initial), change in zip(pairs, changes, strict=True)
        }

    def change(self, weight: Tensor, initial: Tensor) -> Tensor:
        """A parameter, or a tensor made from parameters, less its value at init."""
        start, version, change = self._changes.get(id(weight), (None, None, weight))
        return (
            change if start is initial and version == weight._version else widened(weight) - initial
        )

    def _small(self) -> dict[str, Tensor]:
        held = {n: p for n, p in self._held.items() if p.requires_grad and is_plain(p)}
        return {name: p for name, p in held.items() if 0 < p.numel() <= _SMALL}

    def follow_masters(self, master: Callable[[Tensor], Tensor | None]) -> None:
        for name, parameter in self._held.items():
            if parameter.requires_grad and (current := master(parameter)) is not None:
                if name in self._masters:
                    self._drifts[name] = (
                        current.to(self._masters[name].device) - self._masters[name]
                    )
                else:
                    self._masters[name] = self._copy(current)
