"""Models that are in muP, and that rounding or a mask could make look otherwise."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from small_checks import Net, adam, kinds, run
from torch import nn

from mupcheck.coord_check import judge


@pytest.mark.parametrize(("size", "verdict"), [(1e-8, "pass"), (1e-3, "fail")])
def test_a_change_that_is_only_rounding_may_grow(size, verdict):
    """As when a norm undoes a first step of pure decay."""
    data = run(method="auto").data
    rows = data.eval("quantity == 'change' and module == 'hidden' and t == 2")
    data.loc[rows, "l1"] = size * data.width[rows] ** 0.5
    assert judge(data).verdict == verdict


@pytest.mark.parametrize("method", ["auto", "statistical"])
def test_a_parameter_that_joins_masked_logits(method):
    class Sunk(Net):
        def __init__(self, width):
            super().__init__(width)
            self.sink = nn.Parameter(torch.zeros(width // 8, 1, 1))

        def forward(self, x):
            h = self.hidden(self.stem(x)).unflatten(1, (-1, 8)).transpose(0, 1)
            logits = h @ h.mT / 8 + torch.full((len(x), len(x)), -math.inf).triu(1)
            weights = torch.cat([logits, self.sink.expand(-1, len(x), 1)], -1).softmax(-1)
            return self.head((weights[..., :-1] @ h).transpose(0, 1).flatten(1) / self.m)

    report = run(Sunk, (32, 64, 128), method=method)
    assert report.verdict == "pass", report


def test_gains_whose_gradient_is_the_rounding_of_one_sum():
    class Gained(Net):
        def __init__(self, width):
            super().__init__(width)
            self.gains = nn.Parameter(torch.ones(2))

        def forward(self, x):
            h = self.hidden(self.stem(x).tanh()) * self.gains.sum()
            return self.head(F.rms_norm(h, h.shape[1:], eps=0.0) / self.m)

    report = run(Gained, (32, 128), method="exact")
    assert report.verdict == "pass", report


def test_a_gate_is_not_blamed_for_the_attention_scale_beside_it():
    class Gated(Net):
        def __init__(self, width, power):
            super().__init__(width)
            self.gate, self.scale = nn.Linear(width, 1, bias=False), self.m**power / 32
            nn.init.zeros_(self.gate.weight)

        def forward(self, x):
            k = self.hidden(h := self.stem(x))
            weights = h @ k.T * self.scale * (self.gate(h) / self.m).exp()
            return self.head((h + weights.tanh() @ h / len(x)) / self.m)

    exact = partial(run, widths=(32, 128), method="exact")
    assert exact(partial(Gated, power=-1)).verdict == "pass"
    assert kinds(exact(partial(Gated, power=-0.5)).findings) == ["attention-scale"]


@pytest.mark.parametrize(("seeds", "verdict"), [({0}, "pass"), (range(9), "inconclusive")])
def test_growth_in_one_draw_is_tried_on_others(seeds, verdict):
    class Drawn(Net):
        def __init__(self, width):
            super().__init__(width)
            self.table = nn.Linear(8, 1, bias=False)
            self.table.weight.data.fill_(0.1)
            if width == 32 or torch.initial_seed() not in seeds:  # Same size, half the output.
                self.table.weight.data[0, :2] *= -1

        def forward(self, x):
            return super().forward(x) * self.table(x.abs())

    report = run(Drawn, (32, 128), method="exact")
    assert report.verdict == verdict, str(report)


def test_a_narrow_matrix_whose_spectral_norm_is_small_by_chance():
    def network(width):
        model = Net(width)
        if width == 32:  # No matrix of these entries has a smaller one.
            nn.init.orthogonal_(model.hidden.weight, 3**-0.5)
        return model

    assert run(network, (32, 64), method="exact").verdict == "pass"


@pytest.mark.parametrize(("power", "verdict"), [(0, "pass"), (1, "fail")])
def test_a_router_that_picks_one_expert_has_no_gradient_and_only_its_lr_counts(power, verdict):
    class Routed(Net):
        def __init__(self, width):
            super().__init__(width)
            self.router = nn.Linear(width, 4, bias=False)

        def forward(self, x):
            h = self.stem(x).tanh()
            top = self.router(h / self.m).softmax(1).topk(1).values
            return self.head(self.hidden(h * (top / top.norm(1, 1, True))).tanh() / self.m)

    def optimizer(model):
        router, model.router = model.router, None
        groups, model.router = adam(model), router
        groups.add_param_group({"params": router.weight, "lr": 1e-2 * model.m**power})
        return groups

    report = run(Routed, optimizer=optimizer, method="auto")
    assert report.verdict == verdict, str(report)
