"""Under the statistical method too, what moved is judged, and what was not seen is not passed."""

import power_laws
import pytest
import torch
from small_checks import Net, adam, kinds, run
from torch import nn

from mupcheck.coord_check import judge


@pytest.fixture(scope="module")
def scaled_twice():
    return run(optimizer=lambda model: adam(model, hidden=-2), method="statistical").data


def of_hidden(data, *quantities):
    return (data["module"] == "hidden.weight") & data["quantity"].isin(quantities)


def test_a_tensor_that_moved_with_no_gradient_in_sight_is_judged(scaled_twice):
    report = judge(scaled_twice[~of_hidden(scaled_twice, "gradient")])
    assert (kinds(report.findings), report.exemptions) == (["hidden-rate-scaled-twice"], [])


def test_a_tensor_that_moved_at_a_learning_rate_of_zero_is_not_exempt(scaled_twice):
    report = judge(scaled_twice.assign(l1=scaled_twice["l1"] * ~of_hidden(scaled_twice, "lr")))
    assert (report.verdict, report.findings[0].names) == ("inconclusive", ("hidden.weight",))


def test_data_of_format_1_has_no_measured_rule_and_is_judged_alike(scaled_twice):
    is_new = scaled_twice["quantity"].isin(["gradient_power", "weight_power", "entrywise"])
    assert is_new.any()
    assert judge(scaled_twice[~is_new]).findings == judge(scaled_twice).findings


@pytest.mark.parametrize(("power", "findings"), [(0, []), (-1, ["vector-rate"])])
def test_a_faint_gradient_is_not_taken_for_none(power, findings):
    class Faint(Net):
        def __init__(self, width):
            super().__init__(width)
            self.faint, self.gain = (nn.Parameter(torch.ones(width)) for _ in range(2))

        def forward(self, x):
            x = self.stem(x).tanh()
            return self.head(self.hidden(self.gain * x + 1e-6 * (self.faint * x).sin()) / self.m)

    def optimizer(model):
        powers = {"faint": power, "hidden.weight": -1}
        named = model.named_parameters()
        groups = [{"params": p, "lr": 1e-2 * model.m ** powers.get(n, 0)} for n, p in named]
        return torch.optim.Adam(groups, eps=1e-20)

    report = run(Faint, optimizer=optimizer, method="statistical")
    assert (report.verdict == "pass", kinds(report.findings)) == (not findings, findings)
    assert all(finding.names == ("faint",) for finding in report.findings)


def activations(slopes, axis="width"):
    frame = power_laws.frame(slopes, steps=(1, 2, 3))
    return frame.assign(l1=frame["l1"] * frame["t"]).rename(columns={"width": axis})


def test_activations_that_vanish_by_more_than_half_a_power_are_named():
    report = judge(activations({"embed": 0, "logits": -0.5, "ff.up": -1, "ff": -2}))
    assert report.verdict == "fail"
    assert [(f.kind, f.names) for f in report.findings] == [
        ("vanishing-activations", ("ff.up", "ff"))
    ]
    # A module that is itself a multiplier of 1/width has such an output in muP too.
    assert judge(activations({"embed": 0, "scale": -1})).verdict == "inconclusive"
    assert judge(activations({"embed": 0, "scale": -1}), waive=["scale"]).verdict == "pass"


def test_growth_along_depth_gets_advice_about_depth():
    report = judge(activations({"stream": 0.5}, axis="depth"))
    assert kinds(report.findings) == ["grows-at-init", "grows-in-training"]
    assert all("residual branch" in f.advice and "width" not in str(f) for f in report.findings)
