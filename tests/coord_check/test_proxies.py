"""The changes for proxies, found in this process. `loss_of_copies` is what they must train to."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from train_sp import CLIP, Block, batch, build, loss, loss_of_copies, optimizers_of, train

from mupcheck.coord_check import TorchEngine, check
from mupcheck.coord_check.procedure import Procedure
from mupcheck.coord_check.proxies import scale_down
from mupcheck.coord_check.runs.fixes import AppliedFixes
from mupcheck.coord_check.runs.listener import Training
from mupcheck.models import gpt, text

PROXY, TARGET = 16, 128


@pytest.fixture
def scaled_down(monkeypatch):
    """`check`, with `scale_down` in the place of its procedure."""

    def run(habits, lr, engine=None):
        found = []

        def instead(own, runner):
            procedure = partial(Procedure, sizes=own.sizes, method="exact", progress=False)
            found.extend(scale_down(procedure, runner, TARGET))
            return found[0]

        monkeypatch.setattr(Procedure, "run", instead)
        check(
            {width: partial(Block, width, "tied" in habits) for width in (PROXY, 4 * PROXY)},
            [batch(number) for number in range(4)],
            optimizer=partial(optimizers_of, lr=lr, name=habits[0]),
            loss=loss,
            engine=engine or TorchEngine("cpu", clip=CLIP),
            method="exact",
            progress=False,
        )
        return found

    return run


def test_proxies_that_are_also_shallower_are_refused(monkeypatch):
    def instead(own, runner):
        procedure = partial(Procedure, sizes=own.sizes, steps=2, seeds=1, max_seeds=1)
        scale_down(procedure, runner, TARGET)

    monkeypatch.setattr(Procedure, "run", instead)
    with pytest.raises(ValueError, match="in width alone"):
        check(
            {16 * size: partial(gpt.build, 16 * size, depth=size) for size in (1, 2, 4)},
            [text().batch(0, 2)],
            optimizer=lambda model: torch.optim.AdamW(model.parameters()),
            loss=lambda logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten()),
        )


def loss_of_proxy(changes, lr, habits):
    model = build(PROXY, habits)
    with AppliedFixes.at(PROXY, changes).attached(Training(model=model)):
        return train(model, lr, habits)


@pytest.mark.parametrize(
    ("habits", "lr", "tolerance"),
    [
        (["sgd"], 0.5, 1e-4),
        (["sgd", "tied"], 0.5, 1e-4),
        (["adamw"], 2**-8, 1e-4),
        (["muon", "tied"], 2**-7, 3e-3),  # It orthogonalizes in bf16.
    ],
)
def test_a_proxy_trains_as_its_copies_do_in_the_plain_target(scaled_down, habits, lr, tolerance):
    report, changes = scaled_down(habits, lr)
    assert report.verdict == "pass", report
    expected = pytest.approx(loss_of_copies(PROXY, TARGET, lr, habits), rel=tolerance)
    assert loss_of_proxy(changes, lr, habits) == expected
    others = tuple(fix for fix in changes.fixes if fix.setting != "weight_decay")
    assert loss_of_proxy(replace(changes, fixes=others), lr, habits) != expected
    if habits[0] == "sgd":
        assert loss_of_proxy(replace(changes, gradients=()), lr, habits) != expected


def test_decay_that_adam_adds_to_the_gradient_keeps_in_step_with_it(scaled_down):
    # Every gradient's entries go as 1/n, a hidden weight's as 1/sqrt(n), and the others stay.
    report, changes = scaled_down(["adam", "tied"], 2**-9)
    assert report.verdict == "pass", report
    decays = {n: f.exponent for f in changes.fixes if f.setting == "weight_decay" for n in f.names}
    assert (decays["q.weight"], decays["embedding.weight"], decays["norm.weight"]) == (-0.5, -1, -1)


def test_proxies_whose_optimizer_the_fixes_cannot_reach_do_not_pass(scaled_down):
    from mupcheck.megatron_adapter import DeepSpeedEngine

    engine = DeepSpeedEngine("cpu", zero_stage=1)
    report, _ = scaled_down(["adamw"], 0.01, engine)
    assert (report.verdict, report.warnings[0].kind) == ("fail", "fixes-without-effect")
