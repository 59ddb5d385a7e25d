"""A multilayer perceptron."""

from __future__ import annotations

from torch import nn

from .chain import Chain


class MLP(Chain):
    def __init__(self, width: int, depth: int, features: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.flatten = nn.Flatten()
        self.input = nn.Linear(features, width, bias)
        self.hidden = nn.ModuleList(nn.Linear(width, width, bias) for _ in range(depth))
        self.relus = nn.ModuleList(nn.ReLU() for _ in range(depth + 1))
        self.head = nn.Linear(width, outputs, bias)

    def layers(self) -> list[nn.Module]:
        pairs = zip([self.input, *self.hidden], self.relus, strict=True)
        return [self.flatten, *(layer for pair in pairs for layer in pair), self.head]


def build(
    width: int, depth: int = 2, *, features: int = 32, outputs: int = 10, bias: bool = True
) -> MLP:
    """An MLP with ``depth`` square layers between its input layer and its head."""
    return MLP(width, depth, features, outputs, bias)
