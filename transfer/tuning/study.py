"""All that is asked of Optuna: the next values, whether to stop a trial, and keeping both."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import optuna
import pandas as pd
from filelock import FileLock
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, Trial, TrialState

from ..._base.storage.fingerprints import fingerprint
from ..grid import label
from .space import Range, Space

JOURNAL = "study.log"

_RANDOM_TRIALS = 12
_FINISHED = (TrialState.COMPLETE, TrialState.PRUNED)
_BEGUN = (*_FINISHED, TrialState.RUNNING)
# A high learning rate lags until it has decayed, so only the worst quarter is stopped, and late.
_PRUNED_ABOVE, _PRUNED_FROM = 75.0, 40


@contextmanager
def quiet() -> Iterator[None]:
    """Without Optuna's line for each trial."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class Study:
    """The trials of one search, which every rank that opens the same folder shares.

    A trial has an index from 0 up to the budget, which seeds its sampler. One that a killed job
    left unfinished gives its index back, so the search goes on as if it had never been stopped.
    """

    def __init__(
        self, folder: Path | None, space: Space, first: dict[str, Any], seed: int, prune: bool
    ) -> None:
        self._space, self._seed = space, seed
        self._first = {name: _stored(space[name], value) for name, value in first.items()}
        self._lock: AbstractContextManager[Any] = nullcontext()
        storage = None
        if folder is not None:
            # Optuna's own lock outlives a process that is killed. The system frees this one.
            self._lock = lock = FileLock(folder / f".{JOURNAL}.lock")
            with lock:
                _drop_torn_line(folder / JOURNAL)
            storage = JournalStorage(JournalFileBackend(str(folder / JOURNAL), lock))  # type: ignore[arg-type]
        pruner = optuna.pruners.PercentilePruner(_PRUNED_ABOVE, _RANDOM_TRIALS, _PRUNED_FROM)
        self._study = optuna.create_study(
            storage=storage,
            study_name="mupcheck",
            load_if_exists=True,
            pruner=pruner if prune else optuna.pruners.NopPruner(),
        )

    def release_unfinished(self, repeat: bool = False) -> None:
        """Call it on one rank, before any other has begun a trial.

        Args:
            repeat: Give out the same values again, since their runs may have gone on.
        """
        for trial in self._study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            if repeat and self._fits(trial.params):
                self._study.enqueue_trial(trial.params)
            self._study.tell(trial.number, state=TrialState.FAIL)

    def _fits(self, stored: Mapping[str, Any]) -> bool:
        """A resume may have moved the ends of a range."""
        spans = self._space.items()
        return all(name in stored and _given(span, stored[name]) in span for name, span in spans)

    def ask(self, budget: int) -> Trial | None:
        """The next trial, or None once the ranks have begun ``budget`` of them."""
        with self._lock:
            begun = self._study.get_trials(deepcopy=False, states=_BEGUN)
            free = set(range(budget)) - {trial.user_attrs.get("index") for trial in begun}
            if not free:
                return None
            index = min(free)
            if not index and not self._study.get_trials(states=[TrialState.WAITING]):
                self._study.enqueue_trial(self._first)
            self._study.sampler = optuna.samplers.TPESampler(
                seed=int(fingerprint((self._seed, index), length=8), 16),
                n_startup_trials=_RANDOM_TRIALS,
                multivariate=True,
                constant_liar=True,
            )
            trial = self._study.ask({n: _distribution(v) for n, v in self._space.items()})
            trial.set_user_attr("index", index)
            return trial

    def tell(self, trial: Trial, steps: int, loss: float) -> None:
        """The loss is infinite for a trial that diverged, and NaN for one that is missing."""
        if math.isfinite(loss):
            trial.set_user_attr("result", {"state": "complete", "steps": steps})
            self._study.tell(trial, loss)
            return
        # TPE ranks a pruned trial by how far it got, and last if it reported nothing. So a copy
        # without the reports takes this one's place. The pruner looks at complete trials alone.
        result = {"state": "missing" if math.isnan(loss) else "diverged", "steps": steps}
        copy = optuna.trial.create_trial(
            state=TrialState.PRUNED,
            params=trial.params,
            distributions=trial.distributions,
            user_attrs=trial.user_attrs | {"result": result},
        )
        with self._lock:
            self._study.tell(trial, state=TrialState.FAIL)
            self._study.add_trial(copy)

    def prune(self, trial: Trial, steps: int) -> None:
        trial.set_user_attr("result", {"state": "pruned", "steps": steps})
        self._study.tell(trial, state=TrialState.PRUNED)

    def begun(self) -> int:
        return len(self._study.get_trials(deepcopy=False, states=_BEGUN))

    def finalists(self, count: int) -> dict[int, dict[str, Any]]:
        """By index, the values of the best trials, and of the start unless it diverged."""
        trials = {i: t for i, t in self.finished().items() if t.state == TrialState.COMPLETE}
        best = sorted(trials, key=lambda index: trials[index].values)[:count]
        return {i: self.values(trial) for i, trial in trials.items() if i in (0, *best)}

    def values(self, trial: Trial | FrozenTrial) -> dict[str, Any]:
        """A trial's values as the recipe takes them."""
        return {name: _given(values, trial.params[name]) for name, values in self._space.items()}

    def finished(self) -> dict[int, FrozenTrial]:
        trials = self._study.get_trials(deepcopy=False, states=_FINISHED)
        return dict(sorted((trial.user_attrs["index"], trial) for trial in trials))

    def table(self) -> pd.DataFrame:
        """A row for each finished trial. Only one that is complete has a finite loss."""
        rows = []
        for index, trial in self.finished().items():
            result = trial.user_attrs["result"]
            loss = {"complete": trial.value, "diverged": math.inf}.get(result["state"], math.nan)
            values = {name: trial.params[name] for name in self._space}
            rows.append({"trial": index, **result, "loss": loss, **values})
        return pd.DataFrame(rows)


def describe(space: Space) -> Mapping[str, Any]:
    """What stored trials depend on. The ends of a range are not among it."""
    return {
        name: ("octaves" if v.is_log else "linear") if isinstance(v, Range) else [*map(label, v)]
        for name, v in space.items()
    }


def _distribution(values: Range | list[Any]) -> BaseDistribution:
    if isinstance(values, Range):
        return FloatDistribution(values.low, values.high, log=values.is_log)
    return CategoricalDistribution([label(choice) for choice in values])


def _stored(values: Range | list[Any], value: Any) -> Any:
    return float(value) if isinstance(values, Range) else label(value)


def _given(values: Range | list[Any], stored: Any) -> Any:
    return stored if isinstance(values, Range) else {label(v): v for v in values}[stored]


def _drop_torn_line(journal: Path) -> None:
    """A full disk may have cut the last entry short, and the next would be joined to it."""
    with journal.open("ab+") as file:
        file.seek(0)
        file.truncate(file.read().rfind(b"\n") + 1)
