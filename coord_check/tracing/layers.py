"""Reading an operation as a layer: which operand is the weight, the input and the bias."""

from __future__ import annotations

import math
import string
from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor

from .operations import (
    BIASED_PRODUCTS,
    CONVOLUTIONS,
    EMBEDDINGS,
    KERNEL,
    LAYERS,
    NORMS,
    PRODUCTS,
    RECURRENT,
    VIEWS,
    Operation,
    is_loss,
    results,
)


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """How an operation uses a weight matrix. An embedding has a fan-in of 1."""

    fan_in: float
    fan_out: float
    input: Tensor | None = None


def meets_data(operation: Operation, weights: Container[int], buffers: Container[int]) -> bool:
    """Whether the operation applies weights to data, rather than preparing them for that.

    ``weights`` holds the ids of the operands that are parameters, or made from them alone.
    """
    name, tensors = operation.name, operation.tensors
    if name in LAYERS or name in EMBEDDINGS or name in NORMS or _indexes_table(operation):
        return True
    if name in VIEWS:
        return False
    others = [t for t in tensors if id(t) not in weights and id(t) not in buffers]
    others = [t for t in results(others) if t.numel() > 1]
    masks = name == "mul" and all(t.shape == tensors[0].shape and t.ndim > 1 for t in tensors)
    return bool(others) and not (masks and not any(t.requires_grad for t in others))


def as_matrix(operation: Operation, weight: Tensor, output: Tensor) -> Matrix | None:
    """Describe an operand that the operation uses as a matrix; None for a bias or a gain."""
    name = operation.name
    if name in EMBEDDINGS or _indexes_table(operation):
        return Matrix(fan_in=1, fan_out=weight.shape[-1]) if weight.ndim == 2 else None
    if name in RECURRENT:
        return Matrix(fan_in=weight.shape[1], fan_out=len(weight)) if weight.ndim == 2 else None
    if name in LAYERS and weight is operation.argument(1, "weight"):
        data = operation.argument(0, "input")
        channels = output.shape[1 - weight.ndim] if name in CONVOLUTIONS else None
        fan_in: float = weight.numel() / channels if channels else weight.shape[-1]
    elif name in PRODUCTS and len(factors := _factors(operation)) == 2:
        left, right = factors
        if weight is not left and weight is not right:
            return None
        data = right if weight is left else left
        fan_in = summed_size(operation, output)
    else:
        return None
    return Matrix(fan_in=fan_in, fan_out=weight.numel() / fan_in, input=data)


def fused_readout(operation: Operation, weight: Tensor, output: Tensor) -> Tensor | None:
    """The hidden states, if the operation is a loss that makes its own logits with this weight."""
    if weight.ndim != 2 or not (operation.name == KERNEL or is_loss(operation.name)):
        return None
    tensors = operation.tensors
    has_labels = any(not tensor.is_floating_point() for tensor in tensors)
    for hidden in (own for own in results(tensors) if own is not weight and own.ndim > 1):
        is_per_token = output.numel() <= hidden.shape[:-1].numel()
        if has_labels and is_per_token and hidden.shape[-1] == weight.shape[-1]:
            return hidden
    return None


def added_bias(operation: Operation) -> Tensor | None:
    """The operand that a layer simply adds to its result."""
    if operation.name in LAYERS:
        return operation.argument(2, "bias")
    if operation.name == "addmm" and "beta" not in operation.kwargs:
        return operation.tensors[0]
    return None


def linear_factors(operation: Operation) -> list[Tensor | None]:
    """The operands in which the operation, without its bias, is linear."""
    name = operation.name
    if name in LAYERS:
        return [operation.argument(1, "weight")]
    if name in NORMS:
        return [operation.kwargs.get("weight")]
    return [*_factors(operation)] if name in PRODUCTS or name == "mul" else []


def per_token_input(operation: Operation, output: Tensor) -> Tensor | None:
    """The operand each of whose rows, or ids, alone makes one row of the output."""
    name, tensors = operation.name, operation.tensors
    if name == "embedding":
        data = tensors[1] if tensors[0].is_floating_point() else tensors[0]
        return data if data.shape == output.shape[:-1] else None
    if name in ("layer_norm", "rms_norm"):
        shape = operation.argument(1, "normalized_shape")
        data, is_per_token = tensors[0], isinstance(shape, int) or len(shape) == 1
    elif name == "linear":
        data, is_per_token = operation.argument(0, "input"), True
    elif name in ("matmul", "mm", "addmm"):
        data, right = _factors(operation)
        is_per_token = right.ndim == 2 and (name != "addmm" or tensors[0].ndim == 1)
    else:
        return None
    return data if is_per_token and data.shape[:-1] == output.shape[:-1] else None


def summed_size(operation: Operation, output: Tensor) -> float:
    """The number of terms in each entry of a product of two tensors, whatever their layout."""
    left, right = _factors(operation)
    if operation.name in ("tensordot", "inner"):
        return math.sqrt(left.numel() * right.numel() / output.numel())
    if operation.name == "vecdot":
        return torch.broadcast_shapes(left.shape, right.shape)[operation.kwargs.get("dim", -1)]
    if operation.name != "einsum":
        return left.shape[-1]
    inputs, arrow, kept = operation.args[0].replace(" ", "").partition("->")
    first, second = map(_axis_sizes, inputs.split(","), (left, right))
    shared = (label for label in first.keys() & second.keys() if not arrow or label not in kept)
    return math.prod(min(first[label], second[label]) for label in shared)


def summed_product(left: Tensor, right: Tensor, total: Operation) -> Operation | None:
    """``(left * right).sum(axes)`` as an einsum, if ``total`` sums over an axis that both have."""
    axes, ndim = total.argument(1, "dim", total.kwargs.get("axis")), max(left.ndim, right.ndim)
    if total.name not in ("sum", "mean") or axes is None:
        return None
    labels = string.ascii_letters[:ndim]
    summed = {labels[axis] for axis in (axes if isinstance(axes, tuple | list) else [axes])}
    terms = [labels[ndim - factor.ndim :] for factor in (left, right)]
    sizes = list(map(_axis_sizes, terms, (left, right)))
    if not any(all(of.get(label, 1) > 1 for of in sizes) for label in summed):
        return None
    kept = "".join(label for label in labels if label not in summed)
    return Operation(torch.einsum, (f"{','.join(terms)}->{kept}", left, right), {})


def _axis_sizes(labels: str, tensor: Tensor) -> dict[str, int]:
    before, _, after = labels.partition("...")
    last = zip(reversed(after), reversed(tensor.shape), strict=False)
    return dict(zip(before, tensor.shape, strict=False)) | dict(last)


def _factors(operation: Operation) -> list[Tensor]:
    if operation.name in BIASED_PRODUCTS:
        return operation.tensors[1:3]
    return operation.tensors if operation.name == "einsum" else operation.tensors[:2]


def _indexes_table(operation: Operation) -> bool:
    """``table[ids]`` is an embedding, where ``experts[ids]`` only picks matrices."""
    tensors = operation.tensors
    indexes = operation.name in ("getitem", "index_select") and len(tensors) == 2
    return indexes and tensors[0].ndim == 2 and tensors[1].numel() > 1
