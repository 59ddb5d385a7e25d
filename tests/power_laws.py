"""Frames and reports whose every curve is a known power law, for testing what draws them."""

import numpy as np
import pandas as pd

from mupcheck.coord_check.report import Finding, Report

WIDTHS = (64, 128, 256, 512)
SEED_FACTORS = (0.9, 1.0, 1.1)
BLOCK = ("ln_1", "attn.qkv", "attn.proj", "ln_2", "mlp.up", "mlp.down")


def transformer(blocks):
    inner = [f"blocks.{index}.{name}" for index in range(blocks) for name in BLOCK]
    return ["embed", *inner, "head"]


def frame(slopes, quantity="activation", steps=(1, 2), widths=WIDTHS):
    """The n-th module's l1 is n * seed factor * (width / 64) ** slope."""
    rows = [
        (width, seed, t, quantity, module, 0, level * factor * np.power(width / 64, slope))
        for width in widths
        for seed, factor in enumerate(SEED_FACTORS)
        for t in steps
        for level, (module, slope) in enumerate(slopes.items(), 1)
    ]
    return pd.DataFrame(rows, columns=["width", "seed", "t", "quantity", "module", "call", "l1"])


def report(modules=("first", "second"), faults=None, **fields):
    """A report that fails for the parameters in ``faults``, which gives their slopes."""
    faults = faults or {}
    updates = {f"{name}.weight": 0.0 for name in modules} | faults
    data = pd.concat([frame(dict.fromkeys(modules, 0.0)), frame(updates, "update", steps=(2,))])
    findings = [
        Finding(
            kind="hidden-rate-unscaled",
            summary="An update grows with width.",
            advice="Divide its rate by the width.",
            names=(name,),
            quantity="update",
            t=2,
            exponent=slope,
            interval=(slope - 0.1, slope + 0.1),
            expected="0",
        )
        for name, slope in faults.items()
    ]
    defaults = {"verdict": "fail" if faults else "pass", "findings": findings, "data": data}
    return Report(**defaults | fields)
