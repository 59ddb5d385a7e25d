"""Losses on a model's output. Classes lie along its last axis, as a language model has them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Loss = Callable[[Any, Any], Tensor]


def cross_entropy(output: Any, target: Tensor) -> Tensor:
    return F.cross_entropy(*_rows_and_classes(output, target))


def nll(output: Any, target: Tensor) -> Tensor:
    """For a model that returns log-probabilities."""
    return F.nll_loss(*_rows_and_classes(output, target))


def mse(output: Any, target: Tensor) -> Tensor:
    return F.mse_loss(*_same_shape(output, target))


def l1(output: Any, target: Tensor) -> Tensor:
    return F.l1_loss(*_same_shape(output, target))


def by_target(output: Any, target: Tensor) -> Tensor:
    """Cross-entropy for integer targets, and the mean squared error for real ones."""
    return (mse if target.is_floating_point() else cross_entropy)(output, target)


LOSSES: dict[str, Loss] = {
    "auto": by_target,
    "cross_entropy": cross_entropy,
    "nll": nll,
    "mse": mse,
    "l1": l1,
}


def prediction(output: Any) -> Tensor:
    """The logits of a transformers output, or the first of a tuple, in at least fp32."""
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    elif isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor):
        raise ValueError(
            f"The model returned a {type(output).__name__} with no logits. Give your own loss."
        )
    return output.to(torch.promote_types(output.dtype, torch.float32))


def _rows_and_classes(output: Any, target: Tensor) -> tuple[Tensor, Tensor]:
    scores = prediction(output)
    if target.is_floating_point() or scores.shape[:-1].numel() != target.numel():
        raise _mismatch(scores, target, "one integer class for each row of the output")
    return scores.flatten(0, -2), target.flatten()


def _same_shape(output: Any, target: Tensor) -> tuple[Tensor, Tensor]:
    values = prediction(output)
    if not target.is_floating_point() and values.numel() != target.numel():
        target = F.one_hot(target, values.shape[-1])
    # torch would broadcast (n, 1) against (n,), and train on all n x n pairs.
    if values.squeeze().shape != target.squeeze().shape:
        raise _mismatch(values, target, "targets in the shape of the output")
    return values, target.reshape(values.shape).to(values.dtype)


def _mismatch(output: Tensor, target: Tensor, need: str) -> ValueError:
    return ValueError(
        f"This loss needs {need}, but the output is {tuple(output.shape)} and the targets are "
        f"{tuple(target.shape)} of {target.dtype}. Choose another loss, or other data."
    )
