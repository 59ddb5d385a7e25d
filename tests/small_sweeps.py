"""Sweeps that take a fraction of a second, and tables of losses whose optima are known."""

import builtins
import io
import itertools
import os
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mupcheck import transfer

RATES = [2**-7, 2**-4, 2**-1]


def network(width, dropout=0.0):
    layers = [nn.Linear(4, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 3)]
    return nn.Sequential(*layers)


def examples(count, seed=0):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :3].argmax(1)


def recipe(lr, dropout=0.0, **changes):
    """Eight steps over three shuffled batches, so that a run crosses the end of two epochs."""
    options = {
        "models": {width: partial(network, width, dropout) for width in (4, 16)},
        "data": DataLoader(TensorDataset(*examples(24)), batch_size=8, shuffle=True),
        "validation": [examples(16, seed=1)],
        "optimizer": lambda model: torch.optim.AdamW(model.parameters(), lr=lr),
        "loss": F.cross_entropy,
        "steps": 8,
        "warmup": 2,
    }
    return transfer.Recipe(**options | changes)


def sweep(recipes=recipe, values=RATES, **options):
    quiet = {"seeds": 1, "extend": 0, "figures": (), "progress": False}
    return transfer.sweep(recipes, values, **quiet | options)


def bowls(optima, *, powers=range(-10, -2), seeds=2, noise=0.0, name="mup", skew=0.0, rng=None):
    """A table whose loss at each width is least at the rate ``2 ** optima[width]``."""
    rng, rows = rng or np.random.default_rng(0), []
    for (width, best), power, seed in itertools.product(optima.items(), powers, range(seeds)):
        x = power - best
        bowl = 2 * (np.expm1(skew * x) - skew * x) / skew**2 if skew else x**2
        loss = 2 + 8 / width + 0.05 * bowl + 0.1 * seed + noise * rng.standard_normal()
        rows.append((name, width, 2.0**power, seed, loss))
    return pd.DataFrame(rows, columns=["parametrization", "width", "lr", "seed", "loss"])


def interrupted(number, interrupt, **changes):
    """A function like ``recipe`` that calls ``interrupt`` in place of its ``number``-th update."""
    updates = itertools.count(1)

    def recipes(lr):
        def optimizer(model):
            built = torch.optim.AdamW(model.parameters(), lr=lr)
            built.register_step_pre_hook(
                lambda *_: (next(updates) == number and interrupt()) or None
            )
            return built

        return recipe(lr, optimizer=optimizer, **changes)

    return recipes


def crash():
    raise InterruptedError("stopped")


def sweep_until_killed(folder, place, number):
    """Run in a process of its own, which sends itself SIGKILL at one of three places."""
    calls, replace, opened = itertools.count(1), Path.replace, io.open

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def before_rename(*arguments):
        return die() if next(calls) == number else replace(*arguments)

    def half_written(file, mode="r", *arguments, **options):
        stream = opened(file, mode, *arguments, **options)
        if "w" in mode and next(calls) == number:
            os.write(stream.fileno(), b'{"format_version": 1, "cel')
            die()
        return stream

    if place == "rename":
        Path.replace = before_rename
    elif place == "write":
        builtins.open = half_written
        Path.open = half_written
    recipes = interrupted(number if place == "update" else 0, die, dropout=0.3)
    sweep(recipes, out=folder, checkpoint_every=2)
