"""Factors on the gradients, as far as the norm by which they are clipped is concerned."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad

from ..isolation import replaced


@contextmanager
def scaled_norm(factors: Mapping[Tensor, tuple[float, float]]) -> Iterator[None]:
    """Inside, torch's ``clip_grad_norm_`` and ``get_total_norm`` measure other gradients.

    Args:
        factors: By parameter, how many times as large their entries are, and as many.
    """
    total_norm = clip_grad._get_total_norm

    @torch.compiler.disable
    def scaled(
        tensors: Tensor | Iterable[Tensor], norm_type: float = 2.0, *args: Any, **kwargs: Any
    ) -> Tensor:
        by_gradient = {
            id(parameter.grad): entry * count ** (1 / float(norm_type))
            for parameter, (entry, count) in factors.items()
        }
        listed = [tensors] if isinstance(tensors, Tensor) else tensors
        gradients = [own.detach() * by_gradient.get(id(own), 1.0) for own in listed]
        return total_norm(gradients, norm_type, *args, **kwargs)

    with (
        replaced(clip_grad, "_get_total_norm", scaled),
        replaced(torch.nn.utils, "get_total_norm", scaled),
    ):
        yield
