"""Differences that are too slight to part the first steps, and that part a long or a wide run.

Gradients are compared to 5%, since rounding flips a ReLU here and there. These are sharper.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..schema.twin import Cause, Obstacle, exponent
from ..tolerances import LOSS_ROUNDING, VANISHING
from ..tracing.graph import Site
from ..tracing.operations import Operation, names
from .moments import moments, real

# They are linear or periodic, so neither outputs nor gradients need show their input's size.
_SATURATING, _PERIODIC = names("tanh hardtanh softsign erf atan logsumexp"), names("sin cos")
_MEMORY = ("momentum", "dampening", "betas", "alpha", "rho")


@dataclass
class StepDetails:
    """Of one step.

    Attributes:
        loss: The sum of all that was backpropagated.
        bounded: The l1 and the largest entry of each bounded function's input.
        memory: By parameter, how long its optimizer remembers gradients.
    """

    loss: float = 0.0
    bounded: dict[Site, tuple[float, float]] = field(default_factory=dict)
    memory: dict[str, dict[str, str]] = field(default_factory=dict)

    def note_backward(self, backward: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(roots, Tensor) and roots.numel() == 1:
            self.loss += moments(roots).mean
        return backward(roots, *args, **kwargs)

    def note_operation(self, site: Site, operation: Operation) -> None:
        first = operation.tensors[0]
        # With no axis but the width's, it is a table and depends on no data.
        is_bounded = operation.name in _SATURATING or operation.name in _PERIODIC
        if is_bounded and first.ndim > 1 and (sizes := real(first).abs()).numel():
            self.bounded[site] = tuple(torch.stack([sizes.mean(), sizes.max()]).tolist())

    def note_group(self, name: str, group: Mapping[str, Any]) -> None:
        self.memory[name] = {key: str(group[key]) for key in _MEMORY if key in group}

    def loss_differs(self, narrow: StepDetails) -> bool:
        """A flipped ReLU changes gradients, but not the loss."""
        return abs(self.loss - narrow.loss) > LOSS_ROUNDING * max(abs(narrow.loss), 1.0)

    def differences(self, narrow: StepDetails, k: float) -> Iterator[Obstacle]:
        for site, sizes in self.bounded.items():
            # More rotary angles have a smaller mean, and more random ones a larger maximum.
            powers = map(exponent, sizes, narrow.bounded.get(site, sizes), (k, k))
            if abs(power := min(powers, key=abs)) > -VANISHING:
                saturates = power > 0 and site.operation in _SATURATING
                reason = f"the input of {site.operation} goes as width^{power:.1f}"
                yield Obstacle(
                    Cause.SATURATION if saturates else Cause.MISMATCH, site.module, reason
                )
        for name, own in self.memory.items():
            for key, value in narrow.memory.get(name, {}).items():
                if own.get(key, value) != value:
                    reason = f"the optimizer's {key} goes from {value} to {own[key]}"
                    yield Obstacle(Cause.MISMATCH, name, reason)
