import random
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from small_checks import Net, adam, batches, kinds, l1, ladder, run, value
from torch import nn
from torch.utils.data import TensorDataset

from mupcheck.coord_check import TorchEngine, assert_mup, check, judge


def unscaled(model):
    return adam(model, hidden=0)


def test_a_correct_model_passes_with_the_documented_frame():
    report = run(steps=3)
    assert (report.verdict, report.findings, report.warnings) == ("pass", [], [])
    assert list(report.data) == ["width", "seed", "t", "quantity", "module", "call", "l1"]
    assert set(report.data.t) == {1, 2, 3}
    assert judge(report.data).verdict == "pass"


def test_a_finding_gives_the_name_the_evidence_and_the_fix():
    (finding,) = run(optimizer=unscaled).findings
    assert (finding.names, finding.quantity) == (("hidden.weight",), "update")
    # Adam moves each of `width` aligned entries by the rate, so the update grows as the width.
    assert finding.interval[0] < finding.exponent < finding.interval[1]
    assert finding.exponent == pytest.approx(1, abs=0.1)
    assert finding.advice == "Divide the learning rate of hidden.weight by width/base."
    assert "hidden" in finding.symptoms


def test_assert_mup_raises_the_diagnosis_for_all_but_a_pass():
    options = {"data": batches(), "loss": F.cross_entropy}
    assert assert_mup(ladder(), optimizer=adam, **options).verdict == "pass"
    with pytest.raises(AssertionError, match=r"(?s)FAIL.*Where: hidden.weight.*Fix: Divide the"):
        assert_mup(ladder(), optimizer=unscaled, **options)
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        assert_mup(ladder(widths=(8, 16)), optimizer=adam, **options)


@pytest.mark.parametrize("fix_data", [True, False])
def test_every_width_sees_the_same_batches_of_a_generator(fix_data):
    data = batches()
    options = {"optimizer": adam, "loss": F.cross_entropy, "seeds": 2, "steps": 2}
    report = check(ladder(widths=(8, 16)), iter(data), fix_data=fix_data, **options)
    seen = report.data.query("quantity == 'layer_input' and module == 'stem.weight'").l1
    order = [0, 0, 1, 1] if fix_data else [0, 1, 2, 3]
    assert list(seen) == pytest.approx([l1(data[index][0]) for index in order] * 2)


def test_fresh_batches_give_the_same_verdicts():
    assert run(fix_data=False).verdict == "pass"
    assert kinds(run(fix_data=False, optimizer=unscaled).findings) == ["hidden-rate-unscaled"]


def test_a_run_depends_on_its_width_and_seed_alone():
    alone = run(widths=(16,), seeds=2).data
    among_others = run(widths=(8, 16), seeds=3).data.query("width == 16 and seed < 2")
    pd.testing.assert_frame_equal(among_others.reset_index(drop=True), alone)
    first, second = (value(rows, "activation", "head") for _, rows in alone.groupby("seed"))
    assert first != second


def test_the_callers_random_state_is_left_alone():
    def draws(between):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(7)
        between()
        return torch.rand(1).item(), random.random(), np.random.rand()

    assert draws(lambda: run(widths=(8,), seeds=1)) == draws(lambda: None)


class OwnLoss(Net):
    def forward(self, x, labels):
        logits = super().forward(x)
        return {"logits": logits, "loss": F.cross_entropy(logits, labels)}


@pytest.mark.parametrize("form", [tuple, lambda batch: {"x": batch[0], "labels": batch[1]}])
def test_a_model_may_return_its_own_loss(form):
    frame = check(ladder(OwnLoss, (8,)), map(form, batches()), optimizer=adam, seeds=1).data
    expected = run(widths=(8,), seeds=1).data
    assert value(frame, "loss", "", t=4) == value(expected, "loss", "", t=4)


@pytest.mark.parametrize("overwrites", [False, True])
def test_the_users_own_loop_is_checked_as_it_is(overwrites):
    def step(model, optimizer, batch):
        for group in optimizer.param_groups if overwrites else ():
            group["lr"] = 1e-2
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
        optimizer.zero_grad()

    assert kinds(run(step=step, loss=None).findings) == ["rates-overwritten"] * overwrites


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_autocast_gives_the_same_verdicts(precision):
    options = {"engine": TorchEngine("cpu", precision=precision), "device": None}
    options["widths"] = (32, 64, 128, 256)
    assert run(**options).verdict == "pass"
    assert kinds(run(**options, optimizer=unscaled).findings) == ["hidden-rate-unscaled"]


def test_a_step_skipped_for_overflow_is_not_counted():
    options = {"widths": (8,), "seeds": 1, "loss": lambda z, y: 100 * F.cross_entropy(z, y)}
    half = run(**options, engine=TorchEngine("cpu", precision="fp16"), device=None).data
    expected = value(run(**options).data, "update", "hidden.weight", t=2)
    assert value(half, "update", "hidden.weight", t=2) == pytest.approx(expected, rel=0.02)


def test_clipping_bounds_the_update():
    def moved(clip):
        sgd = lambda model: torch.optim.SGD(model.parameters(), lr=1)  # noqa: E731
        options = {"engine": TorchEngine("cpu", clip=clip), "device": None, "optimizer": sgd}
        return value(run(widths=(8,), seeds=1, **options).data, "update", "stem.bias", t=2)

    assert moved(2e-2) == pytest.approx(2 * moved(1e-2), rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": [Net]}, "must map each width"),
        ({"models": {"small": Net}}, "positive widths"),
        ({"models": {8: Net(8)}}, "lambda"),
        ({"models": {8: lambda: "net"}}, "must return an nn.Module"),
        ({"data": batches(1)[0]}, r"pass \[batch\]"),
        ({"models": {8: Net}}, "from no arguments"),
        ({"data": []}, "no batches"),
        ({"data": TensorDataset(*batches(1)[0])}, "DataLoader"),
        ({"data": [(np.ones((2, 8)), np.ones(2))]}, "from_numpy"),
        ({"data": [(torch.full((2, 8), torch.nan), 0)]}, "Batch 1 of the data holds NaN"),
        ({"optimizer": partial(torch.optim.Adam, lr=1)}, "function of the model"),
        ({"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau}, "passed as `step`"),
        ({"loss": nn.CrossEntropyLoss}, r"nn.MSELoss\(\)"),
        ({"optimizer": None}, "Pass `optimizer`"),
        ({"optimizer": adam(Net(8))}, "each model needs its own"),
        ({"optimizer": nn.Module.parameters}, "must return an optimizer"),
        ({"loss": None}, "pass `loss`"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"steps": 0}, "steps"),
        ({"seeds": 2.5}, "seeds"),
        ({"axis": "height"}, "'width', 'depth', 'experts'"),
        ({"device": "abacus"}, "Unknown device"),
        ({"statistics": {"l1": "l2"}}, "another name"),
        ({"step": print}, "Leave out `loss`"),
        ({"engine": TorchEngine(), "device": "cpu"}, "belong to the engine"),
    ],
)
def test_bad_input_names_the_fix(options, message):
    valid = {"models": ladder(), "data": batches(), "optimizer": adam, "loss": F.cross_entropy}
    with pytest.raises((TypeError, ValueError), match=message):
        check(**valid | options)
