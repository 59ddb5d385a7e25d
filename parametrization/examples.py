"""Find an input that a model accepts, so that most models can be traced with no help."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .trace import call

_BATCH, _LENGTH = 2, 4
_IMAGE_SIDES = (32, 28, 16, 8, 64, 224)


def find_example(model: nn.Module) -> Any:
    """The first input that runs, of those that the model's layers suggest; None if none does."""
    for example in _candidates(model):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                call(model, example)
        except Exception:  # A wrong guess can fail in any way that the model's code can.
            continue
        return example
    return None


def _candidates(model: nn.Module) -> Iterator[Any]:
    modules = list(model.modules())
    tokens = torch.arange(_BATCH * _LENGTH).reshape(_BATCH, _LENGTH) % 2
    if any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in modules):
        yield from (tokens, (tokens, tokens), {"input_ids": tokens, "decoder_input_ids": tokens})
    shapes = [shape for module in modules for shape in _input_shapes(module)]
    shapes += [(size,) for tensor in model.parameters() for size in tensor.shape]
    for shape in list(dict.fromkeys(shapes))[:16]:
        yield torch.randn(_BATCH, *shape)
    yield tokens


def _input_shapes(module: nn.Module) -> list[tuple[int, ...]]:
    if isinstance(module, nn.Linear):
        return [(module.in_features,), (_LENGTH, module.in_features)]
    if isinstance(module, nn.RNNBase):
        return [(_LENGTH, module.input_size)]
    if isinstance(module, nn.modules.conv._ConvNd):
        dims = len(module.kernel_size)
        sides = _IMAGE_SIDES if dims < 3 else _IMAGE_SIDES[:4]
        return [(module.in_channels, *[side] * dims) for side in sides]
    return []
