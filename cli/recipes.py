"""From a config to the ``Recipe`` of a longer run, for ``sweep`` and ``tune``."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from .._base.random_state import seeded
from ..configs.schema import Config
from ..coord_check.engines import Engine
from ..coord_check.engines.batches import split_batch
from ..models import Data
from ..transfer import Recipe
from ..transfer.ranks import Sharing, team_of
from ..transfer.sweeping import cpu_threads
from .engines import make_engine
from .experiment import Experiment
from .terminal import note
from .training import report_and_exit

_SEED_STRIDE = 2**32


def train_and_report(
    config: Config, produce: Callable[[Engine, Engine], Any], out: Path, as_json: bool
) -> NoReturn:
    """``produce(engine, team)`` gets the engine that trains, and what the ranks talk through."""

    def with_engine(team: Engine) -> Any:
        engine = make_engine(config.engine, one_a_rank=True) if isinstance(team, Sharing) else team
        with cpu_threads(config.sweep.threads, engine.device):
            try:
                return produce(engine, team)
            except KeyboardInterrupt:
                note(f"What is finished is kept in {out}. The same command goes on from there.")
                raise

    def start() -> Engine:
        return team_of(make_engine(config.engine, one_a_rank=True))

    report_and_exit(start, with_engine, out, as_json)


class Recipes:
    """Recipes for variants of one config. Those with the same model share it, and its data."""

    def __init__(self, config: Config, engine: Engine) -> None:
        self._config, self._engine = config, engine
        self.first = make_experiment(config)

    def of(self, config: Config, batch_size: int | None = None) -> Recipe:
        """``batch_size`` replaces that of the training batches alone."""
        experiment, options = self._experiment(config), config.sweep
        data, own_size = experiment.data, config.data.batch_size
        size = batch_size or own_size
        replicas = self._engine.world_size // config.engine.pipeline_stages
        split_batch(data.batch(0, size), replicas * config.engine.accumulation)  # Refuse it now.
        held_out = [
            data.batch(i, own_size, "validation") for i in range(options.validation_batches)
        ]
        is_same = config.engine == self._config.engine
        return Recipe(
            models=experiment.models,
            optimizer=experiment.optimizer,
            loss=experiment.loss,
            data=_Epochs(data, size) if options.epochs else partial(_batch, data, size),
            steps=None if options.epochs else config.steps,
            validation=held_out or None,
            engine=self._engine if is_same else make_engine(config.engine, one_a_rank=True),
            epochs=options.epochs,
            schedule=options.schedule,
            warmup=options.warmup,
            validate_every=options.validate_every,
            log_every=options.log_every,
            divergence=options.divergence,
        )

    def _experiment(self, config: Config) -> Experiment:
        """The learning rate, the weight decay and the tunables can be changed on a copy."""
        first, tunables = self._config, config.scaling.tunables
        settings: dict[str, Any] = {
            "lr": first.optimizer.lr,
            "weight_decay": first.optimizer.weight_decay,
        }
        optimizer = replace(config.optimizer, **settings)
        scaling = replace(config.scaling, **{n: getattr(first.scaling, n) for n in tunables})
        if replace(config, optimizer=optimizer, scaling=scaling) != first:
            return make_experiment(config)
        experiment = copy.copy(self.first)
        experiment.config = replace(config, widths=experiment.config.widths)
        if experiment.parametrization:
            experiment.parametrization = experiment.parametrization.tuned(**tunables)
        return experiment


def make_experiment(config: Config) -> Experiment:
    with seeded(0, torch.device("cpu")):  # A user's data factory may draw random numbers.
        experiment = Experiment(config)
    if experiment.probes:
        names = ", ".join(experiment.probes)
        raise ValueError(f"A sweep takes no probe but child_tuning. Remove {names} from probes.")
    experiment.rehearse()
    return experiment


def _batch(data: Data, size: int, seed: int, step: int) -> Any:
    return data.batch(seed * _SEED_STRIDE + step, size)


@dataclass
class _Epochs:
    """Each training example once, in a new order each time. A last, short batch is dropped."""

    data: Data
    size: int

    def __len__(self) -> int:
        return len(self.data.examples()) // self.size

    def __iter__(self) -> Iterator[Any]:
        examples = self.data.examples()
        rng = np.random.default_rng([self.data.seed, int(torch.randint(2**31, ()))])
        order = rng.permutation(len(examples))[: len(self) * self.size]
        for rows in order.reshape(-1, self.size):
            yield self.data.collate([examples[row] for row in rows.tolist()])
