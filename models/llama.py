"""A Llama: rotary positions, RMS norm, grouped-query attention and SwiGLU."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .transformer import Block, CausalAttention, Transformer, head_size


class RMSNorm(nn.RMSNorm):
    def __init__(self, width: int) -> None:
        # torch's default epsilon depends on the dtype, and is 0.008 in bf16.
        super().__init__(width, eps=1e-6)


def rotate(x: Tensor) -> Tensor:
    """Turn each pair of a head's coordinates by an angle in proportion to the position."""
    length, pairs = x.shape[-2], x.shape[-1] // 2
    frequencies = 10_000 ** -(torch.arange(pairs, device=x.device) / pairs)
    angles = torch.arange(length, device=x.device)[:, None] * frequencies
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Attention(CausalAttention):
    """Each key and value head serves ``group`` query heads."""

    def __init__(self, width: int, head_dim: int, group: int) -> None:
        super().__init__(head_dim)
        heads = width // head_dim
        if head_dim % 2:
            raise ValueError(f"Rotary positions need an even head size, not {head_dim}.")
        if group < 1 or heads % group:
            raise ValueError(
                f"Width {width} has {heads} query heads, which is not a multiple of group={group}."
            )
        self.group = group
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width // group, bias=False)
        self.value = nn.Linear(width, width // group, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        query = rotate(self.split(self.query(x)))
        key = rotate(self.split(self.key(x))).repeat_interleave(self.group, dim=1)
        value = self.split(self.value(x)).repeat_interleave(self.group, dim=1)
        return self.out(self.attend(query, key, value))


class SwiGLU(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, inner, bias=False)
        self.up = nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def assemble(
    width: int, mlps: Iterable[nn.Module], vocabulary: int, head_dim: int, group: int, tied: bool
) -> Transformer:
    """A Llama with one block for each of the given feed-forward layers."""
    embed = nn.Embedding(vocabulary, width)
    blocks = [Block(width, RMSNorm, Attention(width, head_dim, group), mlp) for mlp in mlps]
    model = Transformer(embed, blocks, RMSNorm(width), nn.Linear(width, vocabulary, bias=False))
    if tied:
        model.tie(embed)
    return model


def build(
    width: int,
    depth: int = 2,
    *,
    vocabulary: int = 256,
    head_dim: int | None = None,
    heads: int | None = None,
    group: int = 2,
    expansion: int = 3,
    tied: bool = False,
) -> Transformer:
    """A Llama of ``depth`` blocks. By default a head has 16 dimensions at every width."""
    mlps = [SwiGLU(width, expansion * width) for _ in range(depth)]
    return assemble(width, mlps, vocabulary, head_size(width, head_dim, heads), group, tied)
