"""A fix is printed only once the check has been made again with it, and has passed."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from small_checks import Net, adam, kinds, run
from torch import nn

from mupcheck.coord_check import judge, load, procedure

exact = partial(run, widths=(32, 128), method="exact")


@pytest.mark.parametrize("method", ["exact", "statistical"])
def test_a_fix_that_works_says_so_wherever_the_report_goes(method, tmp_path):
    report = run(optimizer=partial(adam, hidden=0), method=method)
    stored = load(report.save(tmp_path, figures=()))
    for own in (report, stored, judge(stored.data)):
        assert [(found.kind, found.is_tried) for found in own.findings] == [
            ("hidden-rate-unscaled", True)
        ]


def test_the_fixes_of_a_bare_table_are_marked_as_not_tried():
    data = run(optimizer=partial(adam, hidden=0)).data
    data.attrs.clear()
    assert "Fix (not tried): Divide the learning rate" in str(judge(data))


class OneRate(torch.optim.Optimizer):
    """It ignores its groups' learning rates."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.sub_(self.defaults["lr"] * parameter.grad.sign())


def test_a_fix_that_does_not_work_is_withheld():
    report = exact(optimizer=partial(adam, kind=OneRate, hidden=0))
    (finding,) = report.findings
    assert (report.verdict, finding.kind, finding.fixes) == ("fail", "unknown-cause", ())
    assert (finding.names, round(finding.exponent, 2)) == (("hidden.weight",), 1)


def test_a_scale_that_cannot_be_reached_keeps_its_cause_and_is_marked_as_not_tried():
    class SigmoidAttention(Net):
        def forward(self, x):
            h = self.stem(x).tanh()
            h = (self.hidden(h) @ h.T / h.shape[1] ** 0.5).sigmoid() @ h / len(h)
            return self.head(h / self.m)

    (finding,) = exact(SigmoidAttention).findings
    assert (finding.kind, finding.is_tried) == ("attention-scale", False)


def test_noise_on_the_gradients_is_not_blamed_on_a_learning_rate():
    def step(model, optimizer, batch):
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        for parameter in model.parameters():
            parameter.grad.add_(torch.randn_like(parameter), alpha=3e-3)
        optimizer.step()
        optimizer.zero_grad()

    report = run(step=step, loss=None, method="exact")
    assert report.verdict != "pass"
    assert not any(found.fixes for found in report.findings)


def test_an_overwritten_learning_rate_is_counted_once():
    class Folded(Net):
        def __init__(self, width):
            super().__init__(width)
            nn.init.zeros_(self.head.weight)

        def forward(self, x):
            return self.head(self.hidden(self.stem(x).tanh()).tanh())

    def optimizer(model):
        slow = {"params": [model.hidden.weight, model.head.weight], "lr": 0.01 / model.m}
        return torch.optim.Adam([{"params": model.stem.parameters()}, slow], lr=0.01)

    def step(model, optimizer, batch):
        for group in optimizer.param_groups:
            group["lr"] = 0.01
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
        optimizer.zero_grad()

    (finding,) = exact(Folded, optimizer=optimizer, step=step, loss=None).findings
    assert (finding.kind, finding.names) == ("rates-overwritten", ("hidden.weight", "head.weight"))
    assert finding.is_tried


def test_decay_that_ignores_the_learning_rate_must_not_grow():
    class Decoupled(torch.optim.Optimizer):
        def __init__(self, params, lr, weight_decay=0.0):
            super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    p.mul_(1 - group["weight_decay"]).sub_(group["lr"] * p.grad.sign())

    def optimizer(model, power):
        built = adam(model, kind=Decoupled)
        built.param_groups[1]["weight_decay"] = 1e-3 * model.m**power
        return built

    assert not kinds(exact(optimizer=partial(optimizer, power=0)).warnings)
    (finding,) = exact(optimizer=partial(optimizer, power=1)).findings
    assert (finding.kind, finding.is_tried) == ("decay-grows-with-width", True)
    assert (finding.fixes[0].setting, finding.fixes[0].exponent) == ("weight_decay", -1)


def test_a_twin_that_could_not_be_built_is_not_run_again(monkeypatch):
    class Rolled(Net):
        def forward(self, x):
            return self.head(self.hidden(self.stem(x).tanh().roll(1, -1)).tanh() / self.m)

    monkeypatch.setattr(procedure, "prove", proofs := Mock(wraps=procedure.prove))
    report = run(Rolled, (32, 64, 128), optimizer=partial(adam, hidden=0), method="auto", seeds=2)
    assert "no-twin" in kinds(report.warnings)
    assert (report.findings[0].is_tried, proofs.call_count) == (True, 1)
