"""What a run logs beside its loss: metrics, perplexity, the gradient's norm and the rate."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._base.sharding import full_size, local
from .._base.tensors import widened
from ..coord_check.engines import Engine, PendingUpdate, Run
from ..coord_check.engines.batches import tensors_in
from ..coord_check.engines.objective import make_objective, split_target
from ..models import LOSSES, CrossEntropy
from .recipe import Recipe

_CROSS_ENTROPIES = (F.cross_entropy, F.nll_loss, LOSSES["cross_entropy"], LOSSES["nll"])
_LARGEST_EXPONENT = 700


class Meter:
    """The recipe's objective, which also collects its metrics between ``begin`` and ``end``."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._objective = make_objective(recipe.loss)
        own = recipe.loss.metrics if isinstance(recipe.loss, CrossEntropy) else None
        self._sources = [source for source in (own, recipe.metrics) if source]
        self._parts: list[dict[str, np.ndarray]] | None = None

    def objective(self, model: Callable[..., Any], batch: Any) -> Tensor:
        if self._parts is None or not self._sources:
            return self._objective(model, batch)
        outputs = []

        def watched(*args: Any, **kwargs: Any) -> Any:
            outputs.append(model(*args, **kwargs))
            return outputs[-1]

        loss = self._objective(watched, batch)
        target = batch if self._recipe.loss is None else split_target(batch)[1]
        with torch.no_grad():
            found = {k: v for get in self._sources for k, v in get(outputs[-1], target).items()}
        self._parts.append({name: _array(name, value) for name, value in found.items()})
        return loss

    def begin(self) -> None:
        self._parts = []

    def end(self) -> dict[str, np.ndarray]:
        """Each metric's mean over the micro-batches and ranks, which are all of one size."""
        own, self._parts = self._parts or [], None
        if not self._sources:
            return {}
        parts = [part for rank in self._recipe.engine.gather(own) for part in rank]
        return {name: np.mean([p[name] for p in parts], axis=0) for name in next(iter(parts), {})}


class UpdateMeter:
    """Watches one update for the gradient's global norm and the highest rate of any group."""

    def __init__(self, run: Run) -> None:
        self._names = {id(tensor): name for name, tensor in run.model.named_parameters()}
        self._rename = run.name
        self._pieces: list[tuple[str | None, int, int, float]] = []
        self._rates: list[float] = []

    def observe(self, update: PendingUpdate) -> None:
        self._rates.append(float(update.group.get("lr") or 0))
        if update.gradient is None:
            return
        name = self._rename(self._names.get(id(update.parameter), ""))
        size = full_size(update.parameter)
        piece = widened(local(update.gradient))
        self._pieces.append((name, size, piece.numel(), float(piece.square().sum())))

    def end(self, engine: Engine) -> dict[str, float]:
        """A rank may hold a copy of a gradient or a shard of it. The mean square suits both."""
        ranks = engine.gather((self._pieces, self._rates))
        totals: dict[tuple[str | None, int], np.ndarray] = defaultdict(lambda: np.zeros(2))
        for name, size, count, squares in (piece for pieces, _ in ranks for piece in pieces):
            totals[name, size] += (count, squares)
        total = sum(size * squares / n for (_, size), (n, squares) in totals.items() if n)
        rate = max((rate for _, rates in ranks for rate in rates), default=math.nan)
        return {"gradient_norm": math.sqrt(total), "rate": rate}


def with_perplexity(values: dict[str, Any], recipe: Recipe, batch: Any) -> dict[str, Any]:
    """Add the perplexity where the loss, or a metric of that name, is a cross-entropy."""
    nats = values.get("cross_entropy", values["loss"] if _is_in_nats(recipe, batch) else None)
    if nats is None:
        return values
    return values | {"perplexity": math.inf if nats > _LARGEST_EXPONENT else math.exp(nats)}


def examples_in(batch: Any) -> int:
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 1)


def _is_in_nats(recipe: Recipe, batch: Any) -> bool:
    loss = recipe.loss
    if loss is LOSSES["auto"] or (loss is None and isinstance(batch, Mapping)):
        target = split_target(batch)[1]
        return isinstance(target, Tensor) and not target.is_floating_point()
    return loss in _CROSS_ENTROPIES or isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss)


def _array(name: str, value: Any) -> np.ndarray:
    array = torch.as_tensor(value).detach().cpu().double().numpy()
    if array.ndim not in (0, 2):
        raise ValueError(f"The metric {name} must be one number or a matrix, not {array.shape}.")
    return array
