"""The form that every reference model takes."""

from __future__ import annotations

from abc import ABC, abstractmethod

from torch import Tensor, nn


class Chain(nn.Module, ABC):
    """A model that passes one tensor through its layers, so that a pipeline can cut it anywhere."""

    @abstractmethod
    def layers(self) -> list[nn.Module]:
        """The model's own submodules, in the order in which ``forward`` applies them."""

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers():
            x = layer(x)
        return x
