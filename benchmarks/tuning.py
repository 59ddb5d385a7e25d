"""Does tuning a narrow proxy beat tuning the learning rate of the wide model directly?

    python benchmarks/tuning.py [--out DIR]

It runs `mupcheck tune gpt` on a proxy below a base of the target's width, hands the result to
`mupcheck transfer`, and trains the target that the file describes. The other side is a sweep of the
same model in SP at the target's width. Both targets train on the same three seeds, and on batches
and validation batches that the search never saw. Run again with the same folder, it goes on from
the runs that are stored.
"""

from __future__ import annotations

import argparse
import json
import resource
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from mupcheck import models
from mupcheck.cli.recipes import Recipes
from mupcheck.configs.loader import load_config
from mupcheck.coord_check import TorchEngine
from mupcheck.transfer import build_target
from mupcheck.transfer.checkpoints import Checkpoints
from mupcheck.transfer.grid import Cell
from mupcheck.transfer.sweeping import cpu_threads
from mupcheck.transfer.training import train

PROXY, TARGET, BATCH_SIZE, SEEDS, TRIALS = 64, 512, 8, 3, 60
FRESH = [f"seeds={SEEDS}", "data.seed=1", "sweep.validation_batches=64"]


def mupcheck(*arguments: object) -> tuple[dict[str, Any], float]:
    """The command's JSON, and the CPU seconds that it took."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "mupcheck.cli", *map(str, arguments), "--json"]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if not result.stdout:
        sys.exit(result.returncode)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return json.loads(result.stdout), sum(after[:2]) - sum(before[:2])


def flops_of_a_step(width: int) -> int:
    """The matrix products of one forward and backward pass, as torch counts them."""
    data = models.text()
    model, (inputs, _) = models.gpt.build(width, **data.sizes), data.batch(0, BATCH_SIZE)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(inputs).sum().backward()
    return counter.get_total_flops()


def sweep_directly(out: Path) -> tuple[float, list[float], int]:
    """SP's best learning rate, its loss on each seed, and the FLOPs of the whole sweep."""
    grid = ["parametrization=sp", f"widths={TARGET}", "sweep.values=2^-10..2^-8"]
    mupcheck("sweep", "gpt", *grid, *FRESH, "--out", out)
    losses = pd.read_csv(out / "sweep.csv").pivot(index="seed", columns="lr", values="loss")
    steps = pd.read_csv(out / "training.csv").groupby(["lr", "seed"])["step"].max().sum()
    lr = losses.mean().idxmin()
    return lr, losses[lr].tolist(), steps * flops_of_a_step(TARGET)


def tune_proxy(out: Path) -> tuple[float, int]:
    """The CPU seconds of the search, and the FLOPs of all its runs."""
    _, seconds = mupcheck(
        "tune",
        "gpt",
        f"base_width={TARGET}",
        f"tune.width={PROXY}",
        f"tune.trials={TRIALS}",
        "--out",
        out,
    )
    steps = sum(
        pd.read_csv(out / name)["steps"].sum()
        for name in ("trials.csv", "reruns.csv", "nearby.csv")
    )
    return seconds, steps * flops_of_a_step(PROXY)


def train_target(folder: Path) -> list[float]:
    """The loss on each seed of what the file describes, on the data and schedule of the sweep."""
    config, engine = load_config("gpt", FRESH, for_sweep=True), TorchEngine()
    optimizers = {}

    def model() -> torch.nn.Module:
        built, optimizer = build_target(folder)
        optimizers[built] = optimizer
        return built

    recipe = Recipes(config, engine).of(config)
    recipe = replace(recipe, models={TARGET: model}, optimizer=optimizers.pop)
    cells = [Cell("tuned", TARGET, "", seed) for seed in range(SEEDS)]
    with cpu_threads(1, engine.device):
        return [
            train(recipe, c, Checkpoints(None, c, engine, None), lambda _: None).loss for c in cells
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("mupcheck-out/tuning-benchmark"))
    out = parser.parse_args().out
    lr, direct, direct_flops = sweep_directly(out / "sp")
    seconds, tuned_flops = tune_proxy(out / "tuned")
    mupcheck("transfer", out / "tuned", "--width", TARGET, "--out", out / "target")
    tuned = train_target(out / "target")
    sides = {
        f"Tuned at width {PROXY} ({seconds:.0f} CPU s)": (tuned, tuned_flops),
        f"SP swept at width {TARGET} (lr {lr:.3g})": (direct, direct_flops),
    }
    for name, (losses, flops) in sides.items():
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        print(f"{name}: loss {sum(losses) / SEEDS:.3f} ({each}), for {flops:.2e} FLOPs")


if __name__ == "__main__":
    main()
