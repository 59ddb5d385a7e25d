"""Probes by name, as ``check`` runs them: each adds rows to the frame before every step."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from ..._base.arguments import require_count
from ..engines.base import Engine, Objective, Run
from ..engines.batches import Batches
from ..recording.rows import Rows
from ..recording.statistics import Choices
from ..runs.listener import Training
from . import child, hessian
from .covariance import covariance_rows
from .fisher import mean_squared_gradient
from .gradients import DEFAULT_STATISTICS, gradient_rows
from .products import hessian_of, lrs_of
from .subject import Parts, Patterns, Subject, borrowed

Probes = Iterable[str] | Mapping[str, Mapping[str, Any] | None]
"""Names, or each name's options."""
Options = dict[str, Any]

CHILD_TUNING = "child_tuning"
_FISHER_BATCHES = 4


@dataclass(frozen=True)
class _BeforeStep:
    """A run just before one of its steps."""

    run: Run
    objective: Objective
    parts: Parts

    def borrow(self, parameters: Patterns = "*") -> AbstractContextManager[Subject]:
        return borrowed(self.run.model, self.objective, parameters, torch.initial_seed())


def _gradients(
    now: _BeforeStep, *, statistics: Choices = DEFAULT_STATISTICS, parameters: Patterns = "*"
) -> Rows:
    with now.borrow(parameters) as subject:
        return gradient_rows(subject, [now.parts], statistics)


def _covariance(now: _BeforeStep, *, layers: Patterns = "*") -> Rows:
    with now.borrow() as subject:
        rows = covariance_rows(subject, [now.parts], layers)
    return [{"l1": row.pop("mean_eigenvalue")} | row for row in rows]


def _fisher(
    now: _BeforeStep,
    *,
    clip: float | None = None,
    per_example: bool = False,
    parameters: Patterns = "*",
) -> Rows:
    with now.borrow(parameters) as subject:
        fisher = mean_squared_gradient(subject, [now.parts], clip, per_example)
    return [_row("fisher", name, float(values.mean())) for name, values in fisher.items()]


def _hessian(
    now: _BeforeStep, *, samples: int = hessian.SAMPLES, parameters: Patterns = "*"
) -> Rows:
    with now.borrow(parameters) as subject, hessian_of(subject, [now.parts]) as product:
        traces = hessian.block_traces(product, samples)
    # The mean entry, since the mean magnitude of noisy entries would measure their noise.
    series = {
        ("hessian_diagonal", name): own / parameter.numel()
        for (name, parameter), own in zip(subject.parameters.items(), traces.T, strict=True)
    }
    with np.errstate(invalid="ignore"):  # A run that has diverged gives NaN, in silence.
        series["hessian_trace", ""] = traces.sum(axis=1)
        series["scaled_trace", ""] = traces @ lrs_of(now.run.optimizers, subject.parameters)
    estimates = {key: hessian.TraceEstimate.of(own) for key, own in series.items()}
    return [_row(*key, e.value, standard_error=e.standard_error) for key, e in estimates.items()]


def _sharpness(
    now: _BeforeStep,
    *,
    tolerance: float = hessian.TOLERANCE,
    iterations: int = hessian.ITERATIONS,
    parameters: Patterns = "*",
) -> Rows:
    with now.borrow(parameters) as subject, hessian_of(subject, [now.parts]) as product:
        lrs = lrs_of(now.run.optimizers, subject.parameters)
        return [
            _row(quantity, "", hessian.top_eigenvalue(product, scales, tolerance, iterations))
            for quantity, scales in {
                "sharpness": [1.0] * len(lrs),
                "scaled_sharpness": lrs,
            }.items()
        ]


def _row(quantity: str, module: str, value: float, **more: float) -> dict[str, Any]:
    return {"quantity": quantity, "module": module, "l1": value, **more}


_MEASURES: dict[str, Callable[..., Rows]] = {
    "gradients": _gradients,
    "covariance": _covariance,
    "fisher": _fisher,
    "hessian": _hessian,
    "sharpness": _sharpness,
}


def choose_probes(probes: Probes) -> dict[str, Options]:
    """Each probe's options, with every name checked."""
    known: dict[str, Callable[..., Any]] = {**_MEASURES, CHILD_TUNING: child.install}
    names = [probes] if isinstance(probes, str) else list(probes)
    chosen = {}
    for name in names:
        if not isinstance(name, str) or name not in known:
            shown = getattr(name, "__name__", name)
            raise ValueError(f"Unknown probe {shown!r}. Use these names: {', '.join(known)}.")
        options = (probes[name] if isinstance(probes, Mapping) else None) or {}
        declared = inspect.signature(known[name]).parameters.values()
        accepted = [own.name for own in declared if own.kind is own.KEYWORD_ONLY]
        accepted += ["batches"] if name == CHILD_TUNING else []
        if not isinstance(options, Mapping) or not set(options) <= set(accepted):
            raise ValueError(
                f"The probe {name} cannot take {options!r}. Its options are {', '.join(accepted)}."
            )
        chosen[name] = dict(options)
    return chosen


class ChildTuning:
    """The options of the probe "child_tuning", ready to be applied to optimizers.

    Attributes:
        batches: How many batches it takes its Fisher values from.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = choose_probes({CHILD_TUNING: options})[CHILD_TUNING]
        is_random = options.get("mode") == "F"
        if is_random and "batches" in options:
            raise ValueError("Mode 'F' uses no Fisher values. Leave out `batches`.")
        self.batches = self._options.pop("batches", 0 if is_random else _FISHER_BATCHES)
        require_count("batches", self.batches, int(not is_random))
        self.install: Callable[..., None] = partial(child.install, **self._options)


class Probing:
    """The probes of one check. ``batches`` gives child tuning its Fisher values."""

    def __init__(self, probes: Probes, batches: Batches) -> None:
        self.chosen = choose_probes(probes)
        self._measures = dict(self.chosen)
        options = self._measures.pop(CHILD_TUNING, None)
        self._child = None if options is None else ChildTuning(options)
        count = self._child.batches if self._child else 0
        self._fisher_batches = [batches[index] for index in range(count)]

    def require_workable(self, engine: Engine) -> None:
        names = ", ".join(self.chosen)
        if self.chosen and not engine.whole_model:
            raise ValueError(
                f"Probes ({names}) need the whole model and batch in one process, which this "
                f"{type(engine).__name__} does not give. Run them in a check under plain torch."
            )
        if (self._measures or self._fisher_batches) and not engine.can_forward:
            raise ValueError(
                f"Probes ({names}) differentiate the loss, which a `step` of your own keeps to "
                "itself. Run them in a check that has `loss` instead."
            )

    def start(self, training: Training) -> None:
        if self._child is not None:
            run, objective = _parts_of(training)
            batches = map(run.micro_batches, self._fisher_batches)
            self._child.install(run.optimizers, run.model, objective, batches)

    def measure(self, training: Training, batch: Any) -> Rows:
        (run, objective), rows = _parts_of(training), []
        for name, options in self._measures.items():
            now = _BeforeStep(run, objective, run.micro_batches(batch))
            rows += _MEASURES[name](now, **options)
        return _named(rows, run)

    def kept(self, training: Training) -> Rows:
        """What child tuning kept, whether a probe asked for it or the user's optimizer does it."""
        run, _ = _parts_of(training)
        kept = child.kept_fractions(list(run.optimizers)) if run.optimizers else {}
        return _named([_row("kept", name, fraction) for name, fraction in kept.items()], run)


def _parts_of(training: Training) -> tuple[Run, Objective]:
    """Only a run of our own driver is probed."""
    return cast(Run, training.run), cast(Objective, training.objective)


def _named(rows: Rows, run: Run) -> Rows:
    named = [{"call": 0} | row | {"module": run.name(row["module"])} for row in rows]
    return [row for row in named if row["module"] is not None]
