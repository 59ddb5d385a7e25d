"""The Hessian's diagonal, trace and top eigenvalue, from products with it alone."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.linalg import eigh_tridiagonal
from torch import Tensor, nn

from ..._base.arguments import require_count
from ..engines.objective import Loss, make_objective
from ..engines.optimizers import unpack_optimizers
from ..fitting.fit import Array
from .products import Hessian, dot, hessian_of, lrs_of
from .subject import Patterns, Subject, borrowed, require_positive, whole

SAMPLES, ITERATIONS, TOLERANCE = 32, 100, 1e-3
# A random start holds so little of a lone large eigenvalue that the first residuals can miss it.
_FEWEST_ITERATIONS = 6


class TraceEstimate(NamedTuple):
    """A mean of random samples. One sample has no standard error, which is then NaN."""

    value: float
    standard_error: float

    @classmethod
    def of(cls, samples: Array) -> TraceEstimate:
        with np.errstate(invalid="ignore", over="ignore"):
            spread = samples.std(ddof=1) if len(samples) > 1 else math.nan
            return cls(float(samples.mean()), float(spread) / math.sqrt(len(samples)))


class Diagonal(dict[str, Tensor]):
    """The estimated diagonal by parameter name.

    Attributes:
        standard_error: That of each entry, by parameter name.
        trace: The sum of all entries, as a ``value`` with its ``standard_error``.
    """

    def __init__(
        self, values: Mapping[str, Tensor], standard_error: dict[str, Tensor], trace: TraceEstimate
    ) -> None:
        super().__init__(values)
        self.standard_error, self.trace = standard_error, trace


def hessian_diagonal(
    model: nn.Module,
    data: Iterable[Any],
    loss: Loss | None = None,
    *,
    samples: int = SAMPLES,
    parameters: Patterns = "*",
    seed: int = 0,
) -> Diagonal:
    """Hutchinson's estimate ``mean(z * Hz)``, over random signs ``z``, by parameter name.

    ``H`` is the Hessian of the mean of the batches' losses. The result also has the attributes
    ``standard_error``, by parameter name, and ``trace``.

    Args:
        data: Batches of ``(input, target)``, or dicts of the model's keyword arguments.
        loss: ``loss(output, target)``. Leave it out if the model returns its own loss.
        samples: The number of products. The error falls as its square root; memory stays the same.
        parameters: Patterns of the names to include. The others are held fixed.
        seed: Fixes the signs, dropout and a loader's shuffling.
    """
    require_count("samples", samples, 1)
    with (
        borrowed(model, make_objective(loss), parameters, seed) as subject,
        hessian_of(subject, whole(data)) as hessian,
    ):
        return _diagonal(hessian, samples)


def hessian_trace(
    model: nn.Module,
    data: Iterable[Any],
    loss: Loss | None = None,
    *,
    optimizer: Any = None,
    samples: int = SAMPLES,
    parameters: Patterns = "*",
    seed: int = 0,
) -> TraceEstimate:
    """The Hessian's trace as ``(value, standard_error)``.

    With an ``optimizer``, each diagonal entry is multiplied by its parameter's learning rate. The
    other arguments are those of ``hessian_diagonal``.
    """
    with borrowed(model, make_objective(loss), parameters, seed) as subject:
        lrs = _lrs(optimizer, subject)
        with hessian_of(subject, whole(data)) as hessian:
            return TraceEstimate.of(block_traces(hessian, samples) @ lrs)


def sharpness(
    model: nn.Module,
    data: Iterable[Any],
    loss: Loss | None = None,
    *,
    optimizer: Any = None,
    tolerance: float = TOLERANCE,
    iterations: int = ITERATIONS,
    parameters: Patterns = "*",
    seed: int = 0,
) -> float:
    """The Hessian's largest eigenvalue, which need not be the largest in magnitude.

    Args:
        optimizer: Gives that of ``D^1/2 H D^1/2`` instead, where ``D`` holds each parameter's
            learning rate. Gradient descent is locally stable while that is below 2.
        tolerance: The bound on the error, relative to the largest magnitude of an eigenvalue.
        iterations: The most products to spend. A warning says if they were too few.

    The other arguments are those of ``hessian_diagonal``.
    """
    with borrowed(model, make_objective(loss), parameters, seed) as subject:
        lrs = _lrs(optimizer, subject)
        with hessian_of(subject, whole(data)) as hessian:
            return top_eigenvalue(hessian, lrs, tolerance, iterations)


def _lrs(optimizer: Any, subject: Subject) -> list[float]:
    if optimizer is None:
        return [1.0] * len(subject.parameters)
    return lrs_of(unpack_optimizers(optimizer)[0], subject.parameters)


def _diagonal(hessian: Hessian, samples: int) -> Diagonal:
    parameters = hessian.subject.parameters
    means = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
    squares = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
    traces = np.zeros(samples)
    for index in range(samples):
        for name, sample in zip(parameters, _sample(hessian, index), strict=True):
            traces[index] += float(sample.sum())
            deviation = sample.sub_(means[name])  # Welford's update, which cannot cancel.
            means[name].add_(deviation, alpha=1 / (index + 1))
            squares[name].addcmul_(deviation, deviation, value=index / (index + 1))
    errors = {name: own.div_(samples * (samples - 1)).sqrt_() for name, own in squares.items()}
    return Diagonal(means, errors, TraceEstimate.of(traces))


def _sample(hessian: Hessian, index: int) -> list[Tensor]:
    signs = [part.lt_(0).mul_(2).sub_(1) for part in hessian.random_vector(index)]
    return [product * sign for sign, product in zip(signs, hessian(signs), strict=True)]


def block_traces(hessian: Hessian, samples: int) -> Array:
    """Unbiased samples of the sum of each parameter's diagonal entries: ``[sample, parameter]``."""
    require_count("samples", samples, 1)
    return np.array([[float(part.sum()) for part in _sample(hessian, i)] for i in range(samples)])


def top_eigenvalue(
    hessian: Hessian, lrs: Sequence[float], tolerance: float, iterations: int
) -> float:
    """Lanczos's method on three vectors. Lost orthogonality only repeats a converged eigenvalue."""
    require_positive("tolerance", tolerance, most=1)
    require_count("iterations", iterations, _FEWEST_ITERATIONS)
    roots = [math.sqrt(lr) for lr in lrs]
    residual = hessian.random_vector(0)
    current = [torch.zeros_like(part) for part in residual]
    alphas: list[float] = []
    betas = [math.sqrt(dot(residual, residual))]
    for _ in range(iterations):
        previous, current = current, [part.div_(betas[-1]) for part in residual]
        residual = hessian([part * root for part, root in zip(current, roots, strict=True)])
        residual = [part * root for part, root in zip(residual, roots, strict=True)]
        alphas.append(dot(residual, current))
        for part, along, before in zip(residual, current, previous, strict=True):
            part.sub_(along, alpha=alphas[-1]).sub_(before, alpha=betas[-1])
        betas.append(math.sqrt(dot(residual, residual)))
        if not math.isfinite(betas[-1]):
            return math.nan
        values, vectors = eigh_tridiagonal(alphas, betas[1:-1])
        error, scale = betas[-1] * abs(vectors[-1, -1]), abs(values).max()
        if not betas[-1] or (len(alphas) >= _FEWEST_ITERATIONS and error <= tolerance * scale):
            return float(values[-1])
    warnings.warn(
        f"Sharpness did not converge in {iterations} iterations, so {values[-1]:.4g} is a lower "
        "bound. Raise `iterations`.",
        stacklevel=3,
    )
    return float(values[-1])
