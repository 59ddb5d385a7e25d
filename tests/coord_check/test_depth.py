"""Verdicts along depth, on a residual network that is scaled by hand."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mupcheck.coord_check import check

WIDTH, BASE = 32, 2
DEPTHS = (2, 8, 32)


class Branch(nn.Module):
    def __init__(self, multiplier, init):
        super().__init__()
        self.multiplier = multiplier
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        for tensor in self.down.parameters():
            tensor.data *= init

    def forward(self, x):
        return x + self.multiplier * self.down(F.gelu(self.up(self.norm(x))))


def network(depth, branches, init):
    ratio = depth / BASE
    blocks = [
        nn.Sequential(*(Branch(ratio**power, ratio**init) for power in branches))
        for _ in range(depth)
    ]
    return nn.Sequential(
        nn.Linear(8, WIDTH), nn.Sequential(*blocks), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4)
    )


def verdict(branches, *, init=0, inner=0, last=None, outer=0):
    """Exponents of depth: of each branch's multiplier, of its last init, and of three rates."""
    last = inner if last is None else last

    def optimizer(model):
        ratio, groups = len(model[1]) / BASE, {}
        for name, tensor in model.named_parameters():
            power = outer if not name.startswith("1.") else last if "down" in name else inner
            groups.setdefault(power, []).append(tensor)
        return torch.optim.Adam(
            [{"params": own, "lr": 3e-3 * ratio**p} for p, own in groups.items()]
        )

    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(12, 32, 8, generator=generator)
    return check(
        {depth: partial(network, depth, branches, init) for depth in DEPTHS},
        [(x, x[:, :4].argmax(1)) for x in inputs],
        optimizer=optimizer,
        loss=F.cross_entropy,
        axis="depth",
        steps=2,
        seeds=2,
        max_seeds=6,
        progress=False,
    )


RIGHT = {
    "CompleteP": {"branches": [-1]},
    "Depth-muP": {"branches": [-0.5], "inner": -0.5},
    "CompleteP folded into the last layer": {"branches": [0], "init": -1, "last": -1},
}
WRONG = {
    "unscaled branches": ({"branches": [0]}, "residual-branches-unscaled", "1.0."),
    "one branch unscaled": ({"branches": [-1, 0]}, "residual-branches-unscaled", "1.0.1."),
    "Depth-muP with a constant rate": ({"branches": [-0.5]}, "block-rate", "1.0."),
    "CompleteP with a falling rate": ({"branches": [-1], "inner": -1}, "block-rate", "1.0."),
    "only the init scaled, as in GPT-2": ({"branches": [0], "init": -0.5}, "block-rate", "1.0."),
    "a falling rate outside the blocks": ({"branches": [-1], "outer": -1}, "depth-rate", "0."),
    "rates scaled in place of branches": ({"branches": [0], "inner": -1}, "grows-at-init", "1."),
}


@pytest.mark.parametrize("case", RIGHT)
def test_a_right_scaling_passes(case):
    report = verdict(**RIGHT[case])
    assert (report.verdict, report.axis) == ("pass", "depth"), str(report)


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_scaling_is_named(case):
    options, kind, place = WRONG[case]
    report = verdict(**options)
    assert (report.verdict, report.findings[0].kind) == ("fail", kind), str(report)
    assert report.findings[0].names[0].startswith(place), str(report)
