"""A residual stack of mixtures of experts, in the ways that people write one."""

import torch
import torch.nn.functional as F
from torch import nn

FEATURES, CLASSES = 8, 4


class Mixture(nn.Module):
    def __init__(self, width, experts, top_k, gates, spelling, inner):
        super().__init__()
        self.top_k, self.gates, self.spelling, self.multiplier = top_k, gates, spelling, 1.0
        self.router = nn.Linear(width, experts, bias=False)
        if spelling == "list":
            self.ffn = nn.ModuleList(
                nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))
                for _ in range(experts)
            )
        else:
            self.up = nn.Parameter(torch.randn(experts, inner, width) / width**0.5)
            self.down = nn.Parameter(torch.randn(experts, width, inner) / inner**0.5)

    def expert(self, index, x):
        if self.spelling == "list":
            return self.ffn[index](x)
        return F.linear(F.gelu(F.linear(x, self.up[index])), self.down[index])

    def forward(self, x):
        logits = self.router(x)
        scores = logits.sigmoid() if self.gates == "sigmoid" else logits.softmax(-1)
        gates, chosen = scores.topk(self.top_k)
        if self.gates == "normalized":
            gates = gates / gates.sum(-1, keepdim=True)
        gates = gates * self.multiplier
        if self.spelling == "einsum":
            dense = torch.zeros_like(scores).scatter(1, chosen, gates)
            hidden = F.gelu(torch.einsum("td,ehd->teh", x, self.up)) * dense[..., None]
            return torch.einsum("teh,edh->td", hidden, self.down)
        mixed = torch.zeros_like(x)
        for index in range(scores.shape[1]):
            row, slot = torch.where(chosen == index)
            mixed = mixed.index_add(0, row, gates[row, slot, None] * self.expert(index, x[row]))
        return mixed


class Block(nn.Module):
    def __init__(self, width, mixture, dense):
        super().__init__()
        self.norm, self.mixture = nn.LayerNorm(width), mixture
        self.dense = nn.Linear(width, width, bias=False) if dense else None

    def forward(self, x):
        if self.dense:
            x = x + self.dense(x.tanh())
        return x + self.mixture(self.norm(x))


class Net(nn.Module):
    """With no `top_k`, half the experts run on a token."""

    def __init__(
        self,
        width,
        depth=1,
        *,
        experts,
        top_k=None,
        gates="sigmoid",
        spelling="einsum",
        inner=None,
        dense=False,
    ):
        super().__init__()
        options = (experts, top_k or experts // 2, gates, spelling, inner or width)
        self.stem = nn.Linear(FEATURES, width)
        self.blocks = nn.Sequential(
            *(Block(width, Mixture(width, *options), dense) for _ in range(depth))
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, CLASSES, bias=False)

    def forward(self, x):
        return self.head(self.norm(self.blocks(self.stem(x))))


def batches(size=64, count=24):
    inputs = torch.randn(count, size, FEATURES, generator=torch.Generator().manual_seed(0))
    return [(x, x[:, :CLASSES].argmax(1)) for x in inputs]
