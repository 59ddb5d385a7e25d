"""Laws fitted to runs: the loss as a floor plus powers of the sizes, and a setting as a power.

Sizes come as an array with a row for each run and a column for each size, such as parameters and
tokens.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import least_squares, nnls
from scipy.special import entr

from ...coord_check.fitting.fit import Array

_EXPONENTS = (0.02, 3.0)
_COUPLINGS = (0.05, 3.0)
_LOG_FACTORS = (-30.0, 30.0)
_STARTS = np.geomspace(*_EXPONENTS, 14)
_HUBER = 1.345
"""In standard deviations. On normal noise, the fit is then 95% as efficient as least squares."""
_MAD_TO_STD = 1.4826
_ROUNDING = 1e-6


@dataclass(frozen=True, kw_only=True)
class LossLaw:
    """``floor + sum((factors / sizes ** exponents) ** (1 / coupling)) ** coupling``.

    With a coupling of 1 the terms add, as in Hoffmann et al. (2022). Below 1 the larger one
    dominates, as in Kaplan et al. (2020). A coupling of None is 1, and was not fitted.
    """

    floor: float
    factors: Array
    exponents: Array
    coupling: float | None = None

    def __call__(self, sizes: Array) -> Array:
        return self.floor + self._excess(sizes)[0]

    def gradient(self, sizes: Array) -> Array:
        """That of the log loss, by the floor, the log factors, the exponents and the coupling."""
        excess, shares = self._excess(sizes)
        parts = excess[:, None] * shares
        columns = [np.ones(len(sizes)), parts, -parts * np.log(sizes)]
        if self.coupling is not None:
            columns.append(excess * entr(shares).sum(1))
        return np.column_stack(columns) / (self.floor + excess)[:, None]

    def rescaled(self, units: Array) -> LossLaw:
        """The same law for sizes that are ``units`` times as large."""
        return replace(self, factors=self.factors * units**self.exponents)

    def _excess(self, sizes: Array) -> tuple[Array, Array]:
        """The loss above the floor, and each term's share in it."""
        coupling = self.coupling or 1.0
        logs = (np.log(self.factors) - self.exponents * np.log(sizes)) / coupling
        total = np.logaddexp.reduce(logs, axis=1)
        return np.exp(coupling * total), np.exp(logs - total[:, None])


@dataclass(frozen=True, kw_only=True)
class PowerLaw:
    """``factor * prod(sizes ** exponents)``."""

    factor: float
    exponents: Array

    def __call__(self, sizes: Array) -> Array:
        return self.factor * np.exp(np.log(sizes) @ self.exponents)

    def gradient(self, sizes: Array) -> Array:
        """That of the log value, by the log factor and the exponents."""
        return np.column_stack([np.ones(len(sizes)), np.log(sizes)])


@dataclass(frozen=True)
class Fit:
    """The geometric mean of some laws, with the sizes and the weights that they were fitted on."""

    laws: list[LossLaw] | list[PowerLaw]
    sizes: Array
    weights: Array

    def __call__(self, sizes: Array) -> Array:
        return np.exp(np.mean([np.log(law(sizes)) for law in self.laws], axis=0))

    def leverage(self, sizes: Array) -> Array:
        """The variance that noise in the runs gives the fit there, in units of one run's."""
        roots, slopes, responses = np.sqrt(self.weights), [], []
        for law in self.laws:
            jacobian = law.gradient(self.sizes) * roots[:, None]
            norms = np.linalg.norm(jacobian, axis=0).clip(np.finfo(float).tiny)
            slopes.append(law.gradient(sizes) / norms / len(self.laws))
            responses.append(np.linalg.pinv(jacobian / norms, 1e-8) * roots)
        triangle = np.asarray(np.linalg.qr(np.vstack(responses).T, mode="r"))
        return np.square(np.hstack(slopes) @ triangle.T).sum(1)


def fit_setting(sizes: Array, values: Array) -> Fit:
    """A power of each size, by least squares on the logarithms."""
    design = np.column_stack([np.ones(len(sizes)), np.log(sizes)])
    intercept, *exponents = np.linalg.lstsq(design, np.log(values), rcond=None)[0]
    law = PowerLaw(factor=float(np.exp(intercept)), exponents=np.array(exponents))
    return Fit([law], sizes, np.ones(len(sizes)))


def fit_loss(sizes: Array, losses: Array) -> Fit:
    """The fit behind a forecast of the loss.

    No law holds at every scale, so a run weighs as the root of the product of its sizes. Nor do
    small runs tell how two terms combine, so both the additive and the coupled law are fitted.
    """
    logs = np.log(sizes).sum(1)
    weights = np.exp((logs - logs.max()) / 2)
    laws = [_robust(sizes, losses, weights, grid_start(sizes, losses))]
    if sizes.shape[1] > 1:
        laws.append(_robust(sizes, losses, weights, replace(laws[0], coupling=1.0)))
    return Fit(laws, sizes, weights)


def _robust(sizes: Array, losses: Array, weights: Array, start: LossLaw) -> LossLaw:
    """Huber's fit, which a few bad runs do not bend."""
    law = refine(start, sizes, losses, weights=weights)
    for _ in range(2):  # The first scatter is that of a fit which the bad runs have bent.
        scatter = _MAD_TO_STD * np.median(np.sqrt(weights) * np.abs(np.log(law(sizes) / losses)))
        if scatter > _ROUNDING:
            law = refine(law, sizes, losses, weights=weights, huber=_HUBER * scatter)
    return law


def grid_start(sizes: Array, losses: Array) -> LossLaw:
    """The best additive law on a grid of exponents. Given those, the rest is a linear problem."""
    units, starts = np.exp(np.log(sizes).mean(0)), []
    for exponents in map(np.array, itertools.product(_STARTS, repeat=sizes.shape[1])):
        design = np.column_stack([np.ones(len(sizes)), (sizes / units) ** -exponents])
        norms = np.linalg.norm(design / losses[:, None], axis=0)
        found, misfit = nnls(design / losses[:, None] / norms, np.ones(len(losses)), maxiter=100)
        starts.append((misfit, found / norms, exponents))
    _, linear, exponents = min(starts, key=lambda start: start[0])
    # A term that is absent would have no gradient to come back by.
    factors = linear[1:].clip(_ROUNDING * losses.min())
    return LossLaw(floor=linear[0], factors=factors, exponents=exponents).rescaled(units)


def refine(
    start: LossLaw,
    sizes: Array,
    losses: Array,
    *,
    weights: Array | None = None,
    huber: float | None = None,
    logs: bool = True,
    tied: bool = False,
) -> LossLaw:
    """Fit a law by least squares, from a start of the same form.

    Args:
        huber: The residual beyond which a run counts linearly.
        logs: The residuals are those of the log loss, and otherwise of the loss.
        tied: All terms share one exponent.
    """
    units, terms, level = np.exp(np.log(sizes).mean(0)), sizes.shape[1], float(np.median(losses))
    scaled, relative, first = sizes / units, losses / level, start.rescaled(1 / units)
    roots = np.ones(len(losses)) if weights is None else np.sqrt(weights)
    values = [first.floor / level, *np.log(first.factors / level), *first.exponents]
    bounds = [(0, np.inf), *[_LOG_FACTORS] * terms, *[_EXPONENTS] * terms]
    if first.coupling is not None:
        values, bounds = [*values, first.coupling], [*bounds, _COUPLINGS]
    # For each of the law's numbers, the free one that it copies.
    source = np.arange(len(values))
    if tied:
        source[1 + terms : 1 + 2 * terms] = 1 + terms
    free, copies = np.unique(source, return_inverse=True)

    def law(vector: Array, level: float = 1.0) -> LossLaw:
        floor, factors, exponents, rest = np.split(vector[copies], [1, 1 + terms, 1 + 2 * terms])
        return LossLaw(
            floor=level * float(floor[0]),
            factors=level * np.exp(factors),
            exponents=exponents,
            coupling=float(rest[0]) if len(rest) else None,
        )

    def residuals(vector: Array) -> Array:
        fitted = law(vector)(scaled)
        return roots * (np.log(fitted / relative) if logs else fitted - relative)

    def jacobian(vector: Array) -> Array:
        rows = roots if logs else roots * law(vector)(scaled)
        return rows[:, None] * law(vector).gradient(scaled) @ np.eye(len(free))[copies]

    low, high = np.array(bounds)[free].T
    options: dict[str, Any] = {"loss": "huber", "f_scale": huber} if huber else {}
    vector = np.array(values)[free].clip(low, high)
    found = least_squares(residuals, vector, jacobian, (low, high), gtol=1e-12, **options)
    return law(found.x, level).rescaled(units)
