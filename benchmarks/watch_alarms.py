"""How often a correct watched experiment fails, and whether a fault from step 200 is dated.

python -m benchmarks.watch_alarms [--first-seed 0] [--keep FOLDER]

An experiment is three widths trained for 400 steps, with one seed or three, at watch's defaults.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F

from mupcheck import models
from mupcheck.coord_check import judge, read_table, watch
from mupcheck.parametrization import Parametrization

STEPS, FAULT_STEP = 401, 200
TEXT = models.text()


def signs(seed, step):
    x = torch.randn(32, 8, generator=torch.Generator().manual_seed(STEPS * seed + step))
    return x, x[:, :4].argmax(1)


def text(seed, step):
    return TEXT.batch(STEPS * seed + step, 4)


@dataclass(frozen=True)
class Setup:
    build: Callable
    batch: Callable
    widths: tuple[int, ...]
    optimizer: str
    lr: float
    seeds: int


def mlp(width):
    return models.mlp.build(width, features=8, outputs=4)


SETUPS = {
    "MLP, Adam": Setup(mlp, signs, (32, 64, 256), "adam", 1e-2, 15),
    "MLP, SGD": Setup(mlp, signs, (32, 64, 256), "sgd", 0.1, 6),
    "GPT, AdamW": Setup(models.gpt.build, text, (32, 64, 128), "adamw", 3e-3, 12),
}


def one_lr(model, optimizer, ratio):
    for group in optimizer.param_groups:
        group["lr"] = max(group["lr"] for group in optimizer.param_groups)


def scale_logits(factor):
    def fault(model, optimizer, ratio):
        model.head.register_forward_hook(lambda _, __, logits: logits * factor(ratio))

    return fault


FAULTS = {
    "one learning rate for all groups": one_lr,
    "logits times sqrt(width)": scale_logits(lambda ratio: ratio**0.5),
    "logits times width, in a tensor": scale_logits(torch.tensor),
}


def record(setup, seed, folder, fault=None):
    if folder.exists():
        return read_table(folder)
    mup = Parametrization(setup.build, setup.widths[0])
    for width in setup.widths:
        torch.manual_seed(seed)
        model = mup.model(width)
        optimizer = mup.optimizer(model, setup.optimizer, lr=setup.lr)
        with watch(model, optimizer, folder, width=width, seed=seed):
            for step in range(1, STEPS + 1):
                if fault and step == FAULT_STEP:
                    fault(model, optimizer, width / setup.widths[0])
                x, y = setup.batch(seed, step)
                F.cross_entropy(model(x).flatten(0, -2), y.flatten()).backward()
                optimizer.step()
                optimizer.zero_grad()
    return read_table(folder)


def main(root, first_seed):
    total = Counter()
    for number, (name, setup) in enumerate(SETUPS.items()):
        seeds = range(first_seed, first_seed + setup.seeds)
        runs = [record(setup, seed, root / f"{number}-{seed}") for seed in seeds]
        for count in (1, 3):
            groups = (runs[at : at + count] for at in range(0, len(runs), count))
            reports = [judge(pd.concat(group)) for group in groups]
            total.update(verdicts := Counter(report.verdict for report in reports))
            kinds = Counter(found.kind for report in reports for found in report.findings)
            doubts = sum(w.kind == "widths-may-part" for r in reports for w in r.warnings)
            print(f"{name}, {count} seed(s): {dict(verdicts + kinds)}, {doubts} may part")
    print(f"{total.total()} correct experiments: {dict(total)}")
    for name in ("MLP, Adam", "GPT, AdamW"):
        for number, (label, fault) in enumerate(FAULTS.items()):
            folder = root / f"fault{number}-{name[:3]}-{first_seed}"
            report = judge(record(SETUPS[name], first_seed, folder, fault))
            found = [(f.kind, f.quantity, f.t) for f in report.findings or report.warnings]
            print(f"{name}, {label} from step {FAULT_STEP}: {report.verdict} {found}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="Keep the runs here, and reuse those that are.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments.keep or Path(temporary), arguments.first_seed)
