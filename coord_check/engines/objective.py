"""From a model and a batch to a loss, for the usual shapes of batch and of output."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..._base.tensors import activations
from .base import Objective

Loss = Callable[[Any, Any], Tensor]

_TARGET_KEYS = ("labels", "label", "targets", "target")


def make_objective(loss: Loss | None, key: str | None = None) -> Objective:
    """Without ``loss``, the model gets the whole batch and must return its own, under ``key``.

    With one, a tuple's last item or a dict's labels are the target, and the model gets the rest.
    A dict without labels is itself the target. Any other object goes to the model whole.
    """
    if loss is not None and (isinstance(loss, type) or not callable(loss)):
        raise TypeError(f"`loss` must be like F.cross_entropy or nn.MSELoss(), not {loss!r}.")

    def objective(model: Callable[..., Any], batch: Any) -> Tensor:
        if loss is None:
            return _own_loss(_call(model, batch), key)
        inputs, target = split_target(batch)
        return _apply(loss, _call(model, inputs), target)

    return objective


def split_target(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        key = next((key for key in _TARGET_KEYS if key in batch), None)
        return {k: value for k, value in batch.items() if k != key}, batch.get(key, batch)
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        if name := next((name for name in (*_TARGET_KEYS, "y") if hasattr(batch, name)), None):
            return (batch,), getattr(batch, name)
        raise TypeError(
            "With `loss`, each batch must be (input, target), a dict, or an object with `labels`, "
            "`target` or `y`. For any other, pass a loop body of your own as `step`."
        )
    return batch[:-1], batch[-1]


def _apply(loss: Loss, output: Any, target: Any) -> Tensor:
    """Call the loss. Torch's own losses get the logits, with the classes where they expect them."""
    inner = loss.func if isinstance(loss, partial) else loss
    if (getattr(inner, "__module__", None) or "").startswith("torch."):
        if not isinstance(output, Tensor):
            output = (
                getattr(output, "logits", None) if hasattr(output, "logits") else _first(output)
            )
        takes_classes = inner in (F.cross_entropy, F.nll_loss) or isinstance(
            inner, nn.CrossEntropyLoss | nn.NLLLoss
        )
        if takes_classes and output.shape[:-1] == target.shape and output.ndim > 2:
            output, target = output.flatten(end_dim=-2), target.flatten()
    value = loss(output, target)
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise ValueError("`loss` must return a tensor with one number. Reduce it with .mean().")
    return value.reshape(())


def _call(model: Callable[..., Any], inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    try:
        return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)
    except TypeError as error:
        if "forward() takes" not in str(error):
            raise
        raise TypeError(
            f"The model does not accept the batch: {error}. "
            "If the batch's last item is a target, pass `loss`, such as loss=F.cross_entropy."
        ) from error


def _first(output: Any) -> Tensor:
    for _, tensor in activations(output, ""):
        return tensor
    raise ValueError(f"The model returned a {type(output).__name__} with no tensor for the loss.")


def _own_loss(output: Any, key: str | None) -> Tensor:
    if key and isinstance(output, Mapping) and key not in output:
        raise ValueError(f"The output has {list(output)} but no {key!r}. Set output_name.")
    key = key or "loss"
    named = output.get(key) if isinstance(output, Mapping) else getattr(output, key, None)
    for _, tensor in activations(output if named is None else named, ""):
        if tensor.numel() == 1:
            return tensor.reshape(())
    raise ValueError(
        "The model's output holds no loss. Pass `loss`, such as loss=F.cross_entropy, "
        "or put the labels in the batch."
    )
