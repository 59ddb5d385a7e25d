"""A stem, residual blocks and a readout."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .blocks import BLOCKS
from .layers import Embedding, Linear, WeightNormedReadout, norm
from .scaling import Size

CLASSES, FEATURES, POSITIONS, SEQUENCES = 24, 12, 4, 8


@dataclass(frozen=True, kw_only=True)
class Style:
    """What a network is made of. The blocks draw their own options from `seed`.

    Attributes:
        stem: tokens, tokens and positions, or features.
        head: plain, zero, weight-normed, tied (two modules share a table) or table (one has it).
        cap: Whether the logits are capped before or after their multiplier, if at all.
        repeats: How often the same blocks are gone through.
        z_loss: The same for a penalty on the logits' log-sum-exp.
        data_scale: A factor on the numbers of classes, features and sequences.
    """

    seed: int
    blocks: tuple[str, ...]
    stem: str
    head: str
    norm: str | None
    multiplier_on: str
    bias_std: float | str | None
    zero_branches: bool
    is_post_norm: bool
    repeats: int
    dropout: float
    is_checkpointed: bool
    returns_loss: bool
    cap: str | None
    z_loss: str | None
    data_scale: int = 1

    @property
    def is_tied(self):
        return self.head in ("tied", "table")


class Block(nn.Module):
    def __init__(self, branch, style, width):
        super().__init__()
        self.norm, self.branch, self.drop = norm(style, width), branch, nn.Dropout(style.dropout)
        self.is_post_norm = style.is_post_norm

    def forward(self, x):
        if self.is_post_norm:
            return self.norm(x + self.drop(self.branch(x)))
        return x + self.drop(self.branch(self.norm(x)))


class Network(nn.Module):
    def __init__(self, style, width):
        super().__init__()
        self.style, self.m, rng = style, width.ratio, random.Random(style.seed)
        classes = CLASSES * style.data_scale
        if style.stem == "features":
            self.stem = Linear(style, "input", Size(FEATURES * style.data_scale), width)
        else:
            self.stem = Embedding(classes, width)
        self.positions = Embedding(POSITIONS, width) if "positions" in style.stem else None
        branches = [BLOCKS[name](rng, style, width) for name in style.blocks]
        self.blocks = nn.ModuleList(Block(branch, style, width) for branch in branches)
        self.norm = norm(style, width)
        if style.head == "weight-normed":
            self.head = WeightNormedReadout(width, classes)
        elif style.head != "table":
            about = {"gain": 0.0 if style.head == "zero" else 1.0, "bias": not style.is_tied}
            self.head = Linear(style, "readout", width, Size(classes), **about)
        if style.head == "tied":
            self.head.weight, self.head.declared = self.stem.weight, {}
        self.tied_multiplier = 1.0

    def forward(self, x, targets=None):
        h = self.stem(x)
        if self.positions:
            h = h + self.positions(torch.arange(POSITIONS))
        for block in [*self.blocks] * self.style.repeats:
            h = (
                checkpoint(block, h, use_reentrant=False)
                if self.style.is_checkpointed
                else block(h)
            )
        logits = self.logits(self.norm(h))
        return logits if targets is None else self.loss(logits, targets)

    def logits(self, h):
        if self.style.head == "table":
            logits = F.linear(h, self.stem.weight) * self.tied_multiplier
        else:
            logits = self.head(h)
        if self.style.cap == "before":
            return 15 * torch.tanh(logits * self.m / 15) / self.m
        return 15 * torch.tanh(logits / 15) if self.style.cap else logits

    def loss(self, logits, targets):
        logits = logits.flatten(0, 1).float()
        loss = F.cross_entropy(logits, targets.flatten())
        if self.style.z_loss:
            penalised = logits * self.m if self.style.z_loss == "before" else logits
            loss = loss + 1e-2 * penalised.logsumexp(-1).square().mean()
        return loss


def batches(style, count=24):
    generator = torch.Generator().manual_seed(style.seed)
    shape = (count, SEQUENCES * style.data_scale, POSITIONS)
    classes = CLASSES * style.data_scale
    if style.stem == "features":
        inputs = torch.randn(*shape, FEATURES * style.data_scale, generator=generator)
        return [(x, 2 * x.argmax(-1) + (x[..., 0] > 0)) for x in inputs]
    inputs = torch.randint(classes, shape, generator=generator)
    return [(x, (5 * x + 1) % classes) for x in inputs]
