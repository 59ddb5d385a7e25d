"""Second moments of each layer's inputs and output gradients: the two factors of K-FAC."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from ..._base.tensors import activations
from ..engines.objective import Loss, make_objective
from ..recording.rows import Rows
from .gradients import listening, named_modules, on_gradient
from .subject import Parts, Patterns, Subject, borrowed, matching, whole


def covariance_statistics(
    model: nn.Module,
    data: Iterable[Any],
    loss: Loss | None = None,
    *,
    layers: Patterns = "*",
    seed: int = 0,
) -> pd.DataFrame:
    """The spectrum of ``E[v v^T]``, for ``v`` a layer's input or the gradient at its output.

    The mean is over examples and positions. The columns are ``quantity`` (``input_covariance`` or
    ``gradient_covariance``), ``module``, ``mean_eigenvalue``, ``top_eigenvalue``, and
    ``effective_rank``, which is the squared trace over the sum of the squared eigenvalues.

    Args:
        layers: Patterns among the modules that own a matrix.
    """
    with borrowed(model, make_objective(loss), seed=seed) as subject:
        return pd.DataFrame(covariance_rows(subject, whole(data), layers))


def covariance_rows(subject: Subject, batches: Iterable[Parts], patterns: Patterns) -> Rows:
    layers = {
        name: module
        for name, module in named_modules(subject.model).items()
        if any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
    }
    layers = {name: layers[name] for name in matching(layers, patterns, "layer with a matrix")}
    moments: dict[tuple[str, str], _SecondMoment] = defaultdict(_SecondMoment)

    def listen(name: str, call: int, inputs: Any, output: Any) -> None:
        def add(quantity: str, tensor: Tensor) -> None:
            rows, moment = _vectors(layers[name], tensor), moments[quantity, name]
            if moment.size not in (0, rows.shape[1]):
                raise ValueError(
                    f"The last axis at {name!r} changes its size, so it holds no fixed features. "
                    "Leave that module out of `layers`."
                )
            moment.add(rows)

        for _, tensor in islice(activations(inputs, name), 1):
            add("input_covariance", tensor)
        for _, tensor in islice(activations(output, name), 1):
            on_gradient(tensor, lambda gradient: add("gradient_covariance", gradient))

    with listening(subject.model, layers, listen):
        for parts in batches:
            subject.gradient(parts)
    return [
        {"quantity": quantity, "module": name, **moments[quantity, name].statistics()}
        for quantity in ("input_covariance", "gradient_covariance")
        for name in layers
        if (quantity, name) in moments
    ]


def _vectors(layer: nn.Module, tensor: Tensor) -> Tensor:
    """A row for each example and position."""
    if isinstance(layer, nn.modules.conv._ConvNd):
        tensor = tensor.movedim(-1 - len(layer.kernel_size), -1)
    return torch.atleast_2d(tensor.detach()).flatten(end_dim=-2)


class _SecondMoment:
    """``V^T V`` of the rows seen, held as ``V`` while that is smaller, as for a vocabulary."""

    def __init__(self) -> None:
        self._count = self.size = 0
        self._rows: list[Tensor] = []
        self._product: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        self._count, self.size = self._count + len(rows), rows.shape[1]
        self._rows.append(rows.clone())
        if self._count >= rows.shape[1]:
            rows, self._rows = torch.cat(self._rows), []
            product = rows.mH @ rows
            self._product = product if self._product is None else self._product + product

    def statistics(self) -> dict[str, float]:
        gram = self._product
        if gram is None:  # V V^T has the same eigenvalues, apart from zeros.
            rows = torch.cat(self._rows)
            gram = rows @ rows.mH
        gram = gram.cpu().to(torch.promote_types(gram.dtype, torch.float64)) / self._count
        if not gram.isfinite().all():
            return dict.fromkeys(("mean_eigenvalue", "top_eigenvalue", "effective_rank"), math.nan)
        trace, squares = float(gram.trace().real), float(gram.abs().square().sum())
        return {
            "mean_eigenvalue": trace / self.size,
            "top_eigenvalue": float(torch.linalg.eigvalsh(gram)[-1]),
            "effective_rank": trace**2 / squares if squares else 0.0,
        }
