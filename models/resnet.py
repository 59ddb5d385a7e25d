"""A residual convolutional network with batch norm."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn

from .chain import Chain


class Block(nn.Module):
    """Two convolutions on a pre-activation residual branch."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.BatchNorm2d(width)
        self.conv1 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.conv1(F.relu(self.norm1(x)))
        return x + self.conv2(F.relu(self.norm2(branch)))


class AveragePool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x).mean(dim=(2, 3))


class ResNet(Chain):
    def __init__(self, width: int, depth: int, channels: int, outputs: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(channels, width, 3, stride=2, padding=1, bias=False)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm = nn.BatchNorm2d(width)
        self.pool = AveragePool()
        self.head = nn.Linear(width, outputs)

    def layers(self) -> list[nn.Module]:
        return [self.stem, *self.blocks, self.norm, self.pool, self.head]


def build(width: int, depth: int = 2, *, channels: int = 3, outputs: int = 10) -> ResNet:
    """A ResNet of ``depth`` blocks with ``width`` channels, for (batch, channels, y, x) images."""
    return ResNet(width, depth, channels, outputs)
