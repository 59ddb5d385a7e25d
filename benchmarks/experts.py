"""How far does the best learning rate move with the number of experts, and along a joint path?

Each case is swept with its rules and without them, on a small model that predicts a byte from the
three before it. Run as `python benchmarks/experts.py [CASE ...]`.
"""

import math
import sys
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from mupcheck.models import LOSSES, text
from mupcheck.parametrization import SCHEMES, Parametrization
from mupcheck.transfer import Recipe, sweep

STEPS, SEEDS, ROWS, CONTEXT = 200, 3, 4, 3
LRS = [2.0**power for power in range(-8, -2)]
BASE_EXPERTS = 4
COUNTS = [(32, 1, BASE_EXPERTS), (32, 1, 32)]
PATH = [(16, 1, BASE_EXPERTS), (64, 4, 16)]
DATA = text()
MUP, COMPLETEP = SCHEMES["mup"], SCHEMES["completep"]
RULE_AND_NONE = {"rule": MUP, "none": replace(MUP, expert_lr=None)}
CASES = {
    "sigmoid": ({"gates": "sigmoid"}, COUNTS, RULE_AND_NONE),
    "normalized": (
        {"gates": "normalized", "top_k": 2},
        COUNTS,
        RULE_AND_NONE | {"root of the share": replace(MUP, expert_lr=0.5)},
    ),
    "softmax": ({"gates": "softmax", "top_k": 2}, COUNTS, {"rule": MUP}),
    "softmax_times_count": ({"gates": "softmax_times_count", "top_k": 2}, COUNTS, {"rule": MUP}),
    "path": (
        {"gates": "sigmoid"},
        PATH,
        {"rule": COMPLETEP, "width alone": RULE_AND_NONE["none"], "none": SCHEMES["sp"]},
    ),
}


class Mixture(nn.Module):
    """Every expert runs on every token, which at this size is quicker than sorting them."""

    def __init__(self, width, experts, gates, top_k):
        super().__init__()
        self.gates, self.top_k, inner = gates, top_k or experts // 2, width // 2
        self.norm, self.router = nn.LayerNorm(width), nn.Linear(width, experts, bias=False)
        self.up = nn.Parameter(torch.randn(experts, width, inner) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, inner, width) / inner**0.5)

    def forward(self, x):
        x = self.norm(x)
        logits = self.router(x)
        scores = logits.sigmoid() if self.gates == "sigmoid" else logits.softmax(-1)
        gates, chosen = scores.topk(self.top_k)
        if self.gates == "normalized":
            gates = gates / gates.sum(-1, keepdim=True)
        elif self.gates == "softmax_times_count":
            gates = gates * scores.shape[1] / BASE_EXPERTS
        gates = torch.zeros_like(scores).scatter(1, chosen, gates)
        hidden = F.relu(x @ self.up) * gates.T[..., None]
        return (hidden @ self.down).sum(0)


class Block(nn.Module):
    def __init__(self, mixture):
        super().__init__()
        self.mixture = mixture

    def forward(self, x):
        return x + self.mixture(x)


class Model(nn.Module):
    def __init__(self, width, depth, *, experts, gates, top_k=None):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(256, width) for _ in range(CONTEXT))
        mixtures = (Mixture(width, experts, gates, top_k) for _ in range(depth))
        self.blocks = nn.Sequential(*map(Block, mixtures))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256, bias=False)

    def forward(self, tokens):
        padded, length = F.pad(tokens, (CONTEXT - 1, 0)), tokens.shape[1]
        x = sum(table(padded[:, at : at + length]) for at, table in enumerate(self.tables))
        return self.head(self.norm(self.blocks(x.flatten(0, 1)))).unflatten(0, tokens.shape)


def recipe(mup, models, lr):
    return Recipe(
        models=models,
        data=lambda seed, step: DATA.batch(seed * STEPS + step, ROWS),
        optimizer=lambda model: mup.optimizer(model, lr=lr, weight_decay=0.0),
        loss=LOSSES["auto"],
        steps=STEPS,
        validation=[DATA.batch(0, 64, "validation")],
    )


def measure(case):
    options, sizes, schemes = CASES[case]
    (width, depth, experts), axis = sizes[0], "experts" if sizes is COUNTS else "width"
    recipes = {}
    for name, scheme in schemes.items():
        build = partial(Model, **options)
        mup = Parametrization(build, width, scheme, base_depth=depth, base_experts=experts)
        is_path = axis == "width"
        models = mup.path_models(sizes) if is_path else mup.expert_models(e for *_, e in sizes)
        recipes[name] = partial(recipe, mup, models)
    report = sweep(recipes, LRS, seeds=SEEDS, axis=axis, progress=False)
    for name, transfer in report.transfers.items():
        base, large = transfer.optima
        low, high = transfer.drift_interval
        print(
            f"| {case} | {name} | 2^{math.log2(base.value):.1f} | 2^{math.log2(large.value):.1f} "
            f"| {low:.1f} to {high:.1f} | {base.loss:.3f} | {large.transferred_loss:.3f} "
            f"| {large.loss:.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    print(
        "| Case | Scaling | Best, small | Best, large | Drift | Loss, small | Transferred | Best |"
    )
    for case in sys.argv[1:] or CASES:
        measure(case)
