"""Warnings, exemptions and waivers: all that is said without failing."""

import pytest
import torch
from small_checks import Net, adam, kinds, run
from torch import nn

from mupcheck.coord_check import judge


class Inflated(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


def assert_warns(report, *expected):
    assert (report.verdict, kinds(report.warnings)) == ("pass", list(expected))


def test_coupled_decay_under_adam():
    report = run(optimizer=lambda model: adam(model, weight_decay=1e-6))
    assert (report.verdict, [found.kind for found in report.findings]) == (
        "fail",
        ["coupled-decay"],
    )


def test_rate_times_decay_changing_with_width():
    def adamw(model, held):
        optimizer = adam(model, kind=torch.optim.AdamW, weight_decay=0.1)
        optimizer.param_groups[1]["weight_decay"] *= model.m if held else 1
        return optimizer

    report = run(optimizer=lambda model: adamw(model, held=False))
    assert_warns(report, "decay-changes-with-width")
    assert report.warnings[0].names == ("hidden.weight",)
    assert report.warnings[0].exponent == pytest.approx(-1)
    assert_warns(run(optimizer=lambda model: adamw(model, held=True)))


def test_a_multiplier_that_is_skipped_in_eval_mode():
    class Forgetful(Net):
        def forward(self, x):
            return super().forward(x) * (1 if self.training else self.m)

    assert_warns(run(Forgetful), "eval-mode-scale")


def test_an_epsilon_that_will_swamp_a_wider_model():
    assert_warns(run(optimizer=lambda model: adam(model, eps=2e-4)), "epsilon-near-gradient")


def test_a_parameter_that_no_optimizer_holds():
    report = run(optimizer=lambda model: torch.optim.Adam(model.stem.parameters(), lr=1e-2))
    assert_warns(report, "not-in-optimizer")
    assert report.warnings[0].names == ("hidden.weight", "head.weight")


def test_exemptions_are_listed_with_their_reasons():
    def network(width):
        model = Net(width)
        model.stem = nn.Sequential(model.stem, nn.BatchNorm1d(width, affine=False))
        model.head.requires_grad_(False)
        model.spare = nn.Parameter(torch.ones(3))
        return model

    report = run(network)
    reasons = {exemption.names: exemption.reason for exemption in report.exemptions}
    assert report.verdict == "pass"
    assert reasons[("head.weight",)] == "frozen"
    assert "rounding noise" in reasons[("stem.0.bias",)]
    assert "no gradient" in reasons[("spare",)]


@pytest.fixture(scope="module")
def two_faults():
    def optimizer(model):
        rates = {"stem.bias": 1 / model.m, "hidden.weight": model.m**-2}
        named = model.named_parameters()
        return torch.optim.Adam([{"params": p, "lr": 1e-2 * rates.get(n, 1)} for n, p in named])

    return run(optimizer=optimizer).data


@pytest.mark.parametrize("waiver", ["vector-rate", "stem.bias", "stem", "*.bias"])
def test_a_waiver_takes_out_only_what_it_names(two_faults, waiver):
    report = judge(two_faults, waive=[waiver])
    assert (report.verdict, kinds(report.findings)) == ("fail", ["hidden-rate-scaled-twice"])
    assert kinds(report.waived) == ["vector-rate"]


def test_with_every_finding_waived_the_model_passes_and_the_report_says_so(two_faults):
    report = judge(two_faults, waive=["vector-rate", "hidden.weight", "hiden"])
    assert_warns(report, "unused-waiver")
    assert str(report).count("Waived:") == 2


def test_a_waived_fault_takes_its_symptoms_along():
    report = run(optimizer=lambda model: adam(model, hidden=0), waive=["hidden-rate-unscaled"])
    assert report.verdict == "pass"
    assert "hidden" in report.waived[0].symptoms


def test_a_waived_fault_does_not_hide_one_that_it_cannot_cause():
    def network(width):
        model = Net(width)
        model.stem = nn.Sequential(model.stem, Inflated(model.m**0.5), nn.LayerNorm(width))
        return model

    report = run(network, optimizer=lambda model: adam(model, hidden=0), waive=["hidden.weight"])
    assert (report.verdict, kinds(report.findings)) == ("fail", ["beyond-waivers"])
    assert report.findings[0].names[0] == "stem.1"


def test_missing_evidence_cannot_be_waived():
    assert run(widths=(8, 16), waive=["short-ladder", "*"]).verdict == "inconclusive"
