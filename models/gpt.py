"""A GPT: learned positions, layer norm, fused QKV and a GELU feed-forward layer."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .transformer import Block, CausalAttention, Transformer, head_size


class Embedding(nn.Module):
    def __init__(self, width: int, vocabulary: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.tokens(tokens) + self.positions(positions)


class Attention(CausalAttention):
    def __init__(self, width: int, head_dim: int, bias: bool) -> None:
        super().__init__(head_dim)
        self.qkv = nn.Linear(width, 3 * width, bias)
        self.out = nn.Linear(width, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = map(self.split, self.qkv(x).chunk(3, dim=-1))
        return self.out(self.attend(query, key, value))


class FeedForward(nn.Module):
    def __init__(self, width: int, inner: int, bias: bool) -> None:
        super().__init__()
        self.up = nn.Linear(width, inner, bias)
        self.down = nn.Linear(inner, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))


def build(
    width: int,
    depth: int = 2,
    *,
    vocabulary: int = 256,
    context: int = 64,
    head_dim: int | None = None,
    heads: int | None = None,
    expansion: int = 4,
    bias: bool = False,
    tied: bool = False,
) -> Transformer:
    """A GPT of ``depth`` blocks. By default a head has 16 dimensions at every width."""
    size = head_size(width, head_dim, heads)
    embed = Embedding(width, vocabulary, context)
    blocks = [
        Block(
            width,
            nn.LayerNorm,
            Attention(width, size, bias),
            FeedForward(width, expansion * width, bias),
        )
        for _ in range(depth)
    ]
    model = Transformer(embed, blocks, nn.LayerNorm(width), nn.Linear(width, vocabulary, bias))
    if tied:
        model.tie(embed.tokens)
    return model
