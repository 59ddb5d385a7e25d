"""From a seed to a case. Two in five are in muP, two have one fault, and one has two."""

import random

from .blocks import BLOCKS
from .case import Case
from .faults import planted
from .loops import LOOPS, SCHEDULES
from .network import Style
from .optimizers import OPTIMIZERS
from .scaling import FORMS

LADDERS = [(32, 64, 128), (32, 64, 128), (24, 48, 96), (24, 72, 120), (16, 48, 128)]


def draw(seed):
    rng = random.Random(seed)
    optimizer = rng.choice([*OPTIMIZERS, "adamw", "adamw", "adamw", "adam"])
    rule, _ = OPTIMIZERS[optimizer]
    # Under SGD, clipping is a learning rate that depends on the gradient's norm, and so on width.
    loops = [own for own in LOOPS.values() if not (own and own.clip and rule.follows_gradient)]
    case = Case(
        style=_style(rng, may_start_at_zero=not rule.follows_weight),
        widths=rng.choice(LADDERS),
        form=rng.choice(list(FORMS)),
        optimizer=optimizer,
        is_contained=rng.random() < 0.1,
        loop=rng.choice(loops) if rng.random() < 0.3 else None,
        schedule=rng.choice([*(own for own in SCHEDULES if own != "shared floor"), "constant"]),
        method="auto" if rng.random() < 0.4 else "exact",
        eps=1e-12,
        scales_eps=rng.random() < 0.5,
        decay=rng.choice([0.0, 0.1]),
        scales_decay=rng.random() < 0.5,
    )
    for _ in range(rng.choice([0, 0, 1, 1, 2])):
        case = planted(rng, case)
    return case


def _style(rng, may_start_at_zero):
    stem = rng.choice(["tokens", "tokens and positions", "features"])
    heads = ["plain", "plain", "plain", "weight-normed"]
    if stem != "features":
        heads += ["tied", "table"]
    if may_start_at_zero:
        heads.append("zero")
    return Style(
        seed=rng.getrandbits(32),
        blocks=tuple(rng.choices([*BLOCKS, "attention", "attention"], k=rng.choice([1, 1, 1, 2]))),
        stem=stem,
        head=rng.choice(heads),
        norm=rng.choice(["layer", "rms", "written out", None]),
        multiplier_on=rng.choice(["input", "weight", "output"]),
        bias_std=rng.choice([None, None, 0.1, 0.0 if may_start_at_zero else None]),
        zero_branches=may_start_at_zero and rng.random() < 0.15,
        dropout=rng.choice([0.0, 0.0, 0.0, 0.1]),
        is_checkpointed=rng.random() < 0.1,
        returns_loss=rng.random() < 0.25,
        cap=rng.choice([None] * 6 + ["after"]),
        z_loss=rng.choice([None] * 6 + ["after"]),
    )
