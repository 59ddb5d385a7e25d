"""The first runs, which show that the metric is found and that the script heeds each value."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ...launch.launching import ScriptError
from ..grid import Outcome
from .runs import Run, Runs

_LEARNING_RATES = ("lr", "learning_rate")


def try_out(
    runs: Runs, base: Run, variants: Mapping[str, Sequence[Run]], rest: Sequence[Run] = ()
) -> None:
    """Raise an error unless the rest are worth running. Nothing is stored before that is known.

    Args:
        variants: By name, runs that differ from ``base`` in that value alone. One beyond the
            first is run only while the value has shown no effect.
        rest: What may fill idle slots meanwhile. Slurm would start all of it, and so gets none.
    """
    first = [base, *(others[0] for others in variants.values())]
    runs.submit(first)
    if runs.resources.slurm is None:
        runs.submit(rest)
    if all(math.isnan(outcome.loss) for outcome in _outcomes(runs, first)):
        error = runs.failure(next(runs.executor.as_completed([base.cell.name])))
        for name in runs.executor.names():  # Once the cause is mended, they get new attempts.
            runs.executor.withdraw(name)
        raise error
    for name, others in variants.items():
        _require_effect(runs, name, [base, *others])


def _outcomes(runs: Runs, chosen: Sequence[Run]) -> list[Outcome]:
    runs.submit(chosen)
    names = [run.cell.name for run in chosen if run.cell not in runs.outcomes]
    made = {attempt.name: runs.outcome_of(attempt) for attempt in runs.executor.as_completed(names)}
    return [runs.outcomes.get(run.cell) or made[run.cell.name] for run in chosen]


def _require_effect(runs: Runs, name: str, chosen: Sequence[Run]) -> None:
    usable: list[tuple[Run, Outcome]] = []
    for run in chosen:
        [outcome] = _outcomes(runs, [run])
        if not math.isnan(outcome.loss):
            usable.append((run, outcome))
        if len(usable) > 1 and not _sameness(name, usable[0][1], usable[-1][1]):
            return
    if len(usable) > 1:
        (one, its), (other, theirs) = usable[0], usable[1]
        runs.discard_unstored()  # The cause may be in a module that the script imports.
        raise ScriptError(
            f"The script ignores {name}: it has {_sameness(name, its, theirs)} at "
            f"{runs.describe(one)} as at {runs.describe(other)}. Put {{{name}}} in the argument "
            "that sets it. See that no config overrides it, and that the metric follows training."
        )


def _sameness(name: str, one: Outcome, other: Outcome) -> str:
    """What shows that two runs were the same, or "". On a GPU, their losses differ even so."""
    rates = one.setup["rates"]
    if name in _LEARNING_RATES and rates and rates == other.setup["rates"]:
        return "the same learning rates in its optimizer"
    return "the same losses" if math.isfinite(one.loss) and one.log == other.log else ""
