"""Tables of runs whose losses follow known laws."""

import itertools

import numpy as np
import pandas as pd

from mupcheck.transfer import judge

TARGET = {"params": 7e9, "tokens": 1.4e11}
WIDTHS = [64, 128, 256, 384, 512, 1024]


def law(params, tokens):
    return 1.8 + 480 / params**0.35 + 2100 / tokens**0.37


def curve(width, fraction=1.0):
    """Curves that collapse: above the floor, each is a multiple of the others."""
    return 2 + 10 / width**0.5 * fraction**-0.3


def table(**columns):
    return pd.DataFrame(itertools.product(*columns.values()), columns=list(columns))


def noisy(runs, losses, noise, seed):
    return runs.assign(loss=losses * np.random.default_rng(seed).lognormal(0, noise, len(runs)))


def grid(noise=0.0, seed=0):
    runs = table(params=2e7 * 2.0 ** np.arange(5), tokens=[10, 20, 40, 80])
    runs["tokens"] *= runs["params"]
    return noisy(runs, law(**runs), noise, seed)


def widths(noise=0.0, seed=0):
    runs = table(width=WIDTHS)
    return noisy(runs, curve(**runs), noise, seed)


def logs(sizes, noise=0.0, seed=0):
    runs = table(width=sizes, fraction=np.arange(1, 101) / 100)
    return noisy(runs, curve(**runs), noise, seed)


def swept():
    """The best rate and batch size are powers of the sizes."""
    settings = table(lr=2.0 ** np.arange(-11, -3), batch_size=2 ** np.arange(3, 11))
    runs = grid().merge(settings, how="cross")
    n, d = runs["params"] / 1e8, runs["tokens"] / 2e9
    octaves = np.log2([runs["lr"] / (0.004 * d**0.2 / n**0.5), runs["batch_size"] / (128 * d**0.5)])
    return runs.assign(loss=runs["loss"] + 0.004 * (octaves**2).sum(0))


def stored_sweep(folder, steps, **config):
    """The folder of a sweep whose best rate is 0.01, and whose control is worse by 1."""
    rows = table(
        parametrization=["mup", "sp"],
        width=WIDTHS,
        lr=[0.005, 0.01, 0.02],
        seed=[0],
        step=range(steps // 10, steps + 1, steps // 10),
    )
    rows["loss"] = curve(rows["width"], rows["step"] / steps) + steps**-0.5
    rows["loss"] += np.log2(rows["lr"] / 0.01) ** 2 / 50 + rows["parametrization"].eq("sp")
    report = judge(rows[rows["step"] == steps].drop(columns="step"))
    report.curves = rows.assign(split="train")
    report.config = {"steps": steps, "data": {"batch_size": 8}, "base_width": 64} | config
    return report.save(folder, figures=())
