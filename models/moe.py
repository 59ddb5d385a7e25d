"""A Llama whose feed-forward layers are sparse mixtures of experts."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .llama import SwiGLU, assemble
from .transformer import Transformer, head_size


class Mixture(nn.Module):
    """Sends each token to the ``top_k`` experts that its router scores highest."""

    def __init__(
        self,
        width: int,
        inner: int,
        experts: int,
        top_k: int,
        sigmoid: bool = False,
        normalized: bool = False,
    ) -> None:
        super().__init__()
        if not 1 <= top_k <= experts:
            raise ValueError(f"top_k must be between 1 and experts={experts}, not {top_k}.")
        self.top_k, self.sigmoid, self.normalized = top_k, sigmoid, normalized
        self.router = nn.Linear(width, experts, bias=False)
        self.experts = nn.ModuleList(SwiGLU(width, inner) for _ in range(experts))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        logits = self.router(tokens)
        scores = logits.sigmoid() if self.sigmoid else logits.softmax(dim=-1)
        gates, chosen = scores.topk(self.top_k, dim=-1)
        if self.normalized:  # With one expert a token, the router then has no gradient.
            gates = gates / gates.sum(dim=-1, keepdim=True)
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
    top_k: int | None = None,
    sparsity: int | None = None,
    sigmoid: bool = False,
    normalized: bool = False,
    tied: bool = False,
) -> Transformer:
    """A mixture of experts, each of which grows with the width.

    A token goes to ``top_k`` experts, by default 2, or else to one in every ``sparsity``. The gates
    are a softmax over all experts, or a ``sigmoid``; ``normalized`` makes a token's add up to 1.
    """
    if sparsity is not None:
        if top_k is not None or sparsity < 1 or experts % sparsity:
            raise ValueError(f"sparsity must divide experts={experts}, and replaces top_k.")
        top_k = experts // sparsity
    options = (experts, 2 if top_k is None else top_k, sigmoid, normalized)
    mlps = [Mixture(width, expansion * width, *options) for _ in range(depth)]
    return assemble(width, mlps, vocabulary, head_size(width, head_dim, heads), group, tied)
