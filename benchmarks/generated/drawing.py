"""From a seed to a case. Two in five are in muP, two have one fault, and one has two."""

import random
from dataclasses import replace

from .blocks import BLOCKS, WITHOUT_TWIN
from .case import Case
from .faults import planted
from .loops import LOOPS, SCHEDULES
from .network import Style
from .optimizers import OPTIMIZERS
from .scaling import FORMS

LADDERS = [(32, 64, 128), (32, 64, 128), (24, 48, 96), (24, 72, 120), (16, 48, 128)]
SMALLEST = (16, 32, 64)
"""Torch's Muon multiplies in bf16, which is slow on a CPU."""
LIKE_MUON = ("normuon", "dion", "muonh", "adamh")
"""They share Muon's part of the draw."""


def draw(seed):
    rng = random.Random(seed)
    usual = [name for name in OPTIMIZERS if name not in LIKE_MUON]
    optimizer = rng.choice([*usual, "adamw", "adamw", "adamw", "adam"])
    if "muon" in optimizer:
        optimizer = random.Random(f"muon {seed}").choice([optimizer, optimizer, *LIKE_MUON])
    rule, _ = OPTIMIZERS[optimizer]
    # Under SGD, clipping is a learning rate that depends on the gradient's norm, and so on width.
    loops = [own for own in LOOPS.values() if not (own and own.clip and rule.follows_gradient)]
    style = _style(rng, rule)
    has_twin = WITHOUT_TWIN.isdisjoint(style.blocks)
    case = Case(
        style=style,
        widths=SMALLEST if "muon" in optimizer else rng.choice(LADDERS),
        form=rng.choice(list(FORMS)),
        optimizer=optimizer,
        is_contained=rng.random() < 0.1,
        loop=rng.choice(loops) if rng.random() < 0.25 else None,
        schedule=rng.choice([*(own for own in SCHEDULES if own != "shared floor"), "constant"]),
        method="exact" if rng.random() < 0.88 and has_twin else "auto",
        eps=1e-12,
        scales_eps=rng.random() < 0.5,
        decay=rng.choice([0.0, 0.1]),
        scales_decay=rng.random() < 0.5,
    )
    if rule.needs_full_rank:  # More tokens, classes and features than the widest model has units.
        style = replace(case.style, data_scale=8)
        case = replace(case, style=style, widths=SMALLEST, method="auto")
    for _ in range(rng.choice([0, 0, 1, 1, 2])):
        case = planted(rng, case)
    return case


def _style(rng, rule):
    may_start_at_zero = not rule.follows_weight
    blocks = [*BLOCKS, "attention", "attention", "attention", "mlp", "glu"]
    if rule.follows_gradient or rule.follows_weight:
        blocks.remove("latent")  # Its full-size init has been seen to transfer only under Adam.
    biases = [None, None, 0.1, 0.0, "torch's"] if may_start_at_zero else [None, None, None, 0.1]
    stem = rng.choice(["tokens", "tokens and positions", "features"])
    heads = ["plain", "plain", "plain", "weight-normed"]
    if stem != "features":
        heads += ["tied", "table"]
    if may_start_at_zero:
        heads.append("zero")
    return Style(
        seed=rng.getrandbits(32),
        blocks=tuple(rng.choices(blocks, k=rng.choice([1, 1, 1, 2]))),
        stem=stem,
        head=rng.choice(heads),
        norm=rng.choice(["layer", "rms", "written out", "group", "batch", None, None]),
        multiplier_on=rng.choice(["input", "weight", "output"]),
        bias_std=rng.choice(biases),
        zero_branches=may_start_at_zero and rng.random() < 0.15,
        is_post_norm=rng.random() < 0.15,
        repeats=2 if rng.random() < 0.1 else 1,
        dropout=rng.choice([0.0, 0.0, 0.0, 0.1]),
        is_checkpointed=rng.random() < 0.1,
        returns_loss=rng.random() < 0.25,
        cap=rng.choice([None] * 6 + ["after"]),
        z_loss=rng.choice([None] * 6 + ["after"]),
    )
