"""One training step on a DeepSpeed engine, in the form that gpt-neox gives it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._base.ranks import mean_over_ranks
from .._base.tensors import map_batch, widened
from ..coord_check.engines.base import Objective
from ..coord_check.engines.objective import make_objective
from ..models import LOSSES
from .optimizers import with_loss_scale


def train_step(
    neox_args: Any,
    timers: Callable[[str], Any] | None,
    data_iterator: Iterator[Any] | None,
    model: Any,
    optimizer: Any,
    lr_scheduler: Any,
    *,
    objective: Objective | None = None,
) -> tuple[dict[str, Tensor], int]:
    """Take one optimizer step, and return ``({"lm_loss": loss}, skipped_iter)``.

    Accumulation, clipping, precision and ZeRO are as the engine was configured. ``skipped_iter``
    is 1 if fp16 gradients overflowed, so that neither the weights nor the schedule moved.

    Args:
        neox_args: Its ``gradient_accumulation_steps``, if it has any, must be the engine's.
        timers: ``timers(name)`` has ``start`` and ``stop``. May be None.
        data_iterator: This rank's micro-batches: ``{"text": tokens}`` for a model that predicts the
            next token, ``(input, target)``, or keyword arguments of a model that returns its loss.
        model: What ``deepspeed.initialize`` returned. A pipeline uses its own ``loss_fn``.
        optimizer: The engine's optimizer, or None.
        lr_scheduler: The engine's scheduler, another one for the same optimizer, or None.
        objective: ``objective(model, micro_batch)`` returns the loss, in place of the above.
    """
    _require_own(neox_args, model, optimizer, lr_scheduler)
    skipped_before = model.skipped_steps
    if model.pipeline_parallelism:
        if objective is not None:
            raise ValueError("A pipeline computes its loss with its `loss_fn`. Drop `objective`.")
        as_it_is = data_iterator is None or model.batch_fn is not None
        with _timed(timers, "train batch"):
            loss = model.train_batch(data_iterator if as_it_is else map(as_pair, data_iterator))  # type: ignore[arg-type]
    elif data_iterator is None:
        raise ValueError("`data_iterator` is None, but without a pipeline every rank needs data.")
    else:
        loss = accumulate(model, data_iterator, objective or usual_objective, timers)
    skipped = model.skipped_steps > skipped_before
    if lr_scheduler not in (None, model.lr_scheduler) and not skipped:
        lr_scheduler.step()
    return {"lm_loss": loss.detach()}, int(skipped)


def _require_own(neox_args: Any, model: Any, optimizer: Any, lr_scheduler: Any) -> None:
    if not hasattr(model, "basic_optimizer"):
        raise TypeError(
            f"`model` must be what deepspeed.initialize returns, not a {type(model).__name__}."
        )
    own = (model.optimizer, model.basic_optimizer)
    if optimizer is not None and optimizer not in own:
        raise ValueError("`optimizer` is not this engine's, and would never be stepped.")
    if getattr(lr_scheduler, "optimizer", model.optimizer) not in own:
        raise ValueError("`lr_scheduler` drives another optimizer than this engine's.")
    count = model.gradient_accumulation_steps()
    if (asked := getattr(neox_args, "gradient_accumulation_steps", None)) not in (None, count):
        raise ValueError(
            f"neox_args.gradient_accumulation_steps is {asked}, but the engine's is {count}."
        )


def accumulate(
    engine: Any,
    micro_batches: Iterator[Any],
    objective: Objective,
    timers: Callable[[str], Any] | None = None,
) -> Tensor:
    """Go through one step's micro-batches, and return the mean loss over them and the ranks."""
    losses = []
    for _ in range(engine.gradient_accumulation_steps()):
        batch = map_batch(lambda tensor: tensor.to(engine.device), next(micro_batches))
        with _timed(timers, "forward"):
            loss = loss_of(engine, batch, objective)
        with _timed(timers, "backward"):
            engine.backward(loss)
        with _timed(timers, "optimizer"):
            engine.step()
        losses.append(loss.detach())
    return mean_over_ranks(torch.stack(losses).mean())


def loss_of(engine: Any, batch: Any, objective: Objective) -> Tensor:
    def call(*args: Any, **kwargs: Any) -> Any:
        output = engine(*in_precision(engine, args), **in_precision(engine, kwargs))
        return widened(output) if isinstance(output, Tensor) else output

    return scaled(engine, objective(call, batch))


def scaled(engine: Any, loss: Tensor) -> Tensor:
    return with_loss_scale(engine, loss) if engine.fp16_enabled() else loss


def in_precision(engine: Any, inputs: Any) -> Any:
    """DeepSpeed casts the weights to half precision, and leaves the inputs to its user."""
    dtype = engine.get_data_types()[0]
    if dtype == torch.float32:
        return inputs
    return map_batch(lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)


def as_pair(batch: Any) -> Any:
    """gpt-neox's ``{"text": tokens}`` as inputs and targets. Other batches stay as they are."""
    if isinstance(batch, Mapping) and "text" in batch:
        tokens = batch["text"].long()
        return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    return batch


def usual_objective(model: Callable[..., Any], batch: Any) -> Tensor:
    batch = as_pair(batch)
    return make_objective(None if isinstance(batch, Mapping) else LOSSES["auto"])(model, batch)


@contextmanager
def _timed(timers: Callable[[str], Any] | None, name: str) -> Iterator[None]:
    if timers is not None:
        timers(name).start()
    try:
        yield
    finally:
        if timers is not None:
            timers(name).stop()
