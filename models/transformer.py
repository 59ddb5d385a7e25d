"""What the language models share: causal attention, the pre-norm block and the stack."""

from __future__ import annotations

from collections.abc import Iterable

import torch.nn.functional as F
from torch import Tensor, nn

from .chain import Chain

HEAD_DIM = 16


def head_size(width: int, head_dim: int | None, heads: int | None) -> int:
    """The size of one head. Fix ``head_dim`` and heads are added; fix ``heads`` and they grow."""
    if head_dim is not None and heads is not None:
        raise ValueError("Give head_dim or heads, not both: the other one grows with the width.")
    name, fixed = ("heads", heads) if heads is not None else ("head_dim", head_dim)
    if fixed is None:
        fixed = HEAD_DIM
    if fixed < 1 or width % fixed:
        raise ValueError(f"Width {width} is not a multiple of {name}={fixed}. Change either.")
    return fixed if heads is None else width // fixed


class CausalAttention(nn.Module):
    """The attention itself. A subclass brings the projections."""

    def __init__(self, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.scaling: float = head_dim**-0.5

    def split(self, x: Tensor) -> Tensor:
        """(batch, time, heads x head_dim) -> (batch, heads, time, head_dim)"""
        return x.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Mix the values, and join the heads again."""
        mixed = F.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=self.scaling
        )
        return mixed.transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, width: int, norm: type[nn.Module], attn: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.attn_norm = norm(width)
        self.attn = attn
        self.mlp_norm = norm(width)
        self.mlp = mlp

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(Chain):
    """Maps tokens (batch, time) to the next token's logits (batch, time, vocabulary)."""

    def __init__(
        self, embed: nn.Module, blocks: Iterable[Block], norm: nn.Module, head: nn.Linear
    ) -> None:
        super().__init__()
        self.embed = embed
        self.blocks = nn.ModuleList(blocks)
        self.norm = norm
        self.head = head

    def layers(self) -> list[nn.Module]:
        return [self.embed, *self.blocks, self.norm, self.head]

    def tie(self, tokens: nn.Embedding) -> None:
        """Make the head read out through the token embedding."""
        # At torch's default of 1, a token's logit for itself would start near the width.
        for table in self.embed.parameters():
            nn.init.normal_(table, std=0.1)
        self.head.weight = tokens.weight
