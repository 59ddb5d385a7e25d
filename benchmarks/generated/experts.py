"""Cases along experts: a generated case at its base width, with a mixture as one more block."""

import random
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from mupcheck.coord_check import check

from .case import TOLERANCE, Case
from .drawing import draw
from .faults import POWERS
from .loops import SCHEDULES, Loop
from .network import Block, batches
from .optimizers import OPTIMIZERS
from .scaling import Size
from .scoring import Outcome

COUNTS = [(4, 8, 16), (4, 8, 16), (2, 6, 12)]
PARTS = ("gates", "router", "up", "down")
"""The gates' multiplier, and the tensors whose learning rates may be wrong."""


class Mixture(nn.Module):
    def __init__(self, width, count, top_k, gates, is_stacked, multiplier):
        super().__init__()
        self.top_k, self.gates, self.multiplier = top_k, gates, multiplier
        self.router = nn.Linear(width, count, bias=False)
        for name in ("up", "down"):
            stack = nn.Parameter(torch.randn(count, width, width) / width**0.5)
            layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(count))
            setattr(self, name, stack if is_stacked else layers)

    def forward(self, x):
        tokens = x.flatten(0, -2)
        logits = self.router(tokens).float()
        scores = logits.sigmoid() if self.gates == "sigmoid" else logits.softmax(-1)
        gates, chosen = scores.topk(self.top_k)
        if self.gates == "normalized":
            gates = gates / gates.sum(-1, keepdim=True)
        mixed = torch.zeros_like(tokens, dtype=gates.dtype)
        for index in range(scores.shape[1]):
            row, slot = torch.where(chosen == index)
            output = _layer(self.down[index], F.gelu(_layer(self.up[index], tokens[row])))
            mixed = mixed.index_add(0, row, gates[row, slot, None] * output)
        return (mixed * self.multiplier).view(x.shape)


def _layer(layer, x):
    return layer(x) if callable(layer) else F.linear(x, layer)


@dataclass(frozen=True, kw_only=True)
class ExpertCase:
    """
    Attributes:
        dense: The rest of the model and its training, which do not change with the count.
        top_k: None if half the experts run on a token.
        changes: Parts, with the powers of the count by which they are off: faults and fixes.
    """

    dense: Case
    counts: tuple[int, ...]
    top_k: int | None
    gates: str
    is_stacked: bool
    method: str
    changes: tuple[tuple[str, float], ...] = ()
    has_wrong_code = False

    def powers(self):
        found = Counter()
        for part, power in self.changes:
            found[part] += power
        return found

    def wrong_settings(self):
        """Behind a fixed top-k, an expert's rate may also fall with the root of its tokens."""
        least = dict.fromkeys(["up", "down"] if self.top_k else [], -0.5)
        return {
            part: power
            for part, power in self.powers().items()
            if not least.get(part, 0) - TOLERANCE <= power <= TOLERANCE
        }

    def model(self, count):
        width, e = self.dense.widths[0], count / self.counts[0]
        model, top_k = self.dense.model(width), self.top_k or count // 2
        right = 1 / top_k if self.gates == "sigmoid" else 1.0
        options = (top_k, self.gates, self.is_stacked, right * e ** self.powers()["gates"])
        model.blocks.append(Block(Mixture(width, count, *options), model.style, Size(width)))
        if model.style.norm:
            nn.init.ones_(model.blocks[-1].norm.weight)
        model.e = e
        return model

    def optimizers(self, model):
        """Each copy of an expert gets 1/e of the gradient, which only SGD's step follows."""
        for_matrices, for_others = OPTIMIZERS[self.dense.optimizer]
        found = []
        for part in PARTS[1:]:
            held = getattr(model.blocks[-1].branch, part)
            rule = for_matrices if isinstance(held, nn.ModuleList) else for_others
            lr = rule.lr * model.e ** (self.powers()[part] + int(rule.follows_gradient))
            group = {
                "params": [held] if torch.is_tensor(held) else list(held.parameters()),
                "lr": lr,
            }
            found.append(rule.build([group | ({"eps": self.dense.eps} if rule.has_eps else {})]))
        schedule = SCHEDULES[self.dense.schedule]
        return [*found, *self.dense.optimizers(model), *map(schedule, found if schedule else [])]

    def check(self):
        models = {count: partial(self.model, count) for count in self.counts}
        options = {"optimizer": self.optimizers, "step": self.dense.loop or Loop()}
        options |= {"axis": "experts", "method": self.method, "device": "cpu", "progress": False}
        return check(models, batches(self.dense.style), **options)


def draw_experts(seed):
    """A fixed top-k has no twin, and no one right learning rate under SGD."""
    rng, dense = random.Random(f"experts {seed}"), draw(seed)
    while dense.faults:
        dense = draw(rng.getrandbits(32))
    is_fixed = rng.random() < 0.3 and not OPTIMIZERS[dense.optimizer][0].follows_gradient
    faults = rng.sample(PARTS, rng.choice([0, 0, 1, 1, 2]))
    return ExpertCase(
        dense=dense,
        counts=COUNTS[0] if is_fixed else rng.choice(COUNTS),
        top_k=2 if is_fixed else None,
        gates=rng.choice(["sigmoid", "normalized"] if is_fixed else ["sigmoid", "softmax"]),
        is_stacked=rng.random() < 0.5,
        method="auto" if is_fixed else dense.method,
        changes=tuple((part, rng.choice(POWERS)) for part in faults),
    )


def score_experts(case, report):
    """As `score` does. The gates' fix is a multiplier on every expert's last layer."""
    if report.verdict == "inconclusive":
        return Outcome.INCONCLUSIVE
    if not case.wrong_settings():
        return Outcome.PASSED if report.verdict == "pass" else Outcome.FALSE_ALARM
    if report.verdict == "pass":
        return Outcome.FALSE_PASS
    changes = []
    for fix in (fix for finding in report.findings for fix in finding.fixes):
        for part in {name.partition(".branch.")[2].partition(".")[0] for name in fix.names}:
            if (part, fix.setting) == ("down", "multiplier"):
                part = "gates"
            elif part not in PARTS or fix.setting != "lr":
                return Outcome.WRONG_FIX
            changes.append((part, fix.exponent))
    left = replace(case, changes=(*case.changes, *changes)).wrong_settings()
    if left.keys() & {part for part, _ in changes}:
        return Outcome.WRONG_FIX
    return Outcome.CAUGHT if left else Outcome.MENDED
