"""A Llama whose feed-forward layers are sparse mixtures of experts."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .llama import SwiGLU, assemble
from .transformer import Transformer, head_size


class Mixture(nn.Module):
    """Sends each token to the ``top_k`` experts that its router scores highest."""

    def __init__(self, width: int, inner: int, experts: int, top_k: int) -> None:
        super().__init__()
        if not 1 <= top_k <= experts:
            raise ValueError(f"top_k must be between 1 and experts={experts}, not {top_k}.")
        self.top_k = top_k
        self.router = nn.Linear(width, experts, bias=False)
        self.experts = nn.ModuleList(SwiGLU(width, inner) for _ in range(experts))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        # The gates are not renormalized, so the router has a gradient even with one expert a token.
        gates, chosen = self.router(tokens).softmax(dim=-1).topk(self.top_k, dim=-1)
        mixed = torch.zeros_like(tokens)
        # An idle expert still runs, on no rows: every rank must reduce the same gradients.
        for index, expert in enumerate(self.experts):
            row, slot = torch.where(chosen == index)
            share = gates[row, slot, None] * expert(tokens[row])
            mixed = mixed.index_add(0, row, share.to(mixed.dtype))
        return mixed.view_as(x)


def build(
    width: int,
    depth: int = 2,
    *,
    vocabulary: int = 256,
    head_dim: int | None = None,
    heads: int | None = None,
    group: int = 2,
    expansion: int = 1,
    experts: int = 4,
    top_k: int = 2,
    tied: bool = False,
) -> Transformer:
    """A mixture of experts. The experts grow with the width; their number does not."""
    mlps = [Mixture(width, expansion * width, experts, top_k) for _ in range(depth)]
    return assemble(width, mlps, vocabulary, head_size(width, head_dim, heads), group, tied)
