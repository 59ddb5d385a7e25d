"""Muon and its like: each matrix takes the step of another implementation, and each rule holds."""

import copy
import json
from dataclasses import replace
from functools import cache, partial

import mixtures
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from mupcheck.configs.schema import DEFAULT_LRS
from mupcheck.coord_check import check
from mupcheck.parametrization import UPDATE_RULES, Parametrization, apply_settings

NAMES = ["muon", "normuon", "dion", "muonh", "adamh"]
RATES = {"lr": 0.02, "adamw_lr": 3e-3, "weight_decay": 0.1}
FEATURES = 128
# With more examples and features than any width, every gradient has full rank.
INPUTS = torch.randn(3, 256, FEATURES, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Mixed(nn.Module):
    """A convolution, and three experts stacked as (out, in) and as (in, out)."""

    def __init__(self, width):
        super().__init__()
        self.stem, self.conv = nn.Linear(FEATURES, width), nn.Conv1d(width, width, 3, padding=1)
        self.router, self.head = nn.Linear(width, 3, bias=False), nn.Linear(width, FEATURES)
        self.up, self.down = (nn.Parameter(torch.randn(3, 2 * width, width) / 4) for _ in range(2))

    def forward(self, x):
        x = self.conv(self.stem(x).T).T.tanh()
        outputs = torch.einsum("bi,eoi->ebo", x, self.up).tanh() @ self.down
        return self.head((outputs * self.router(x).softmax(-1).T[..., None]).sum(0))


def mlp(width):
    layers = nn.Linear(FEATURES, width, False), nn.Tanh(), nn.Linear(width, width, False), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(width, FEATURES, False))


@cache
def scaling(build):
    return Parametrization(build, 16, example=INPUTS[0])


def train(model, optimizer):
    for x in INPUTS:
        optimizer.zero_grad()
        F.cross_entropy(model(x), x.argmax(1)).backward()
        optimizer.step()
    return model(INPUTS[0]).detach()


def matrices(model, of=lambda tensor: tensor.detach()):
    return [of(model.conv.weight).flatten(1), *of(model.up), *of(model.down)]


def in_pytorch_optimizer(name, **options):
    kind = getattr(pytest.importorskip("pytorch_optimizer"), name)
    return lambda params, **rates: kind([{"params": params, "use_muon": True}], **rates, **options)


def at_a_fixed_norm(kind):
    """The definition, around any optimizer's step."""

    def build(params, lr, weight_decay):
        optimizer, before = kind(params, lr=lr, weight_decay=0), []

        def project(*_):
            for new, old in zip(params, before, strict=True):
                moved = old + lr * old.norm() * (new - old) / (new - old).norm()
                new.data = (moved * old.norm() / moved.norm()).detach()

        def remember(*_):
            before[:] = [own.detach().clone() for own in params]

        optimizer.register_step_pre_hook(remember)
        optimizer.register_step_post_hook(project)
        return optimizer

    return build


@pytest.mark.parametrize("name", ["muon", "normuon", "muonh", "adamh"])
def test_each_expert_and_each_convolution_steps_as_a_matrix_of_its_own(name):
    theirs = {
        "muon": lambda: torch.optim.Muon,
        "normuon": lambda: in_pytorch_optimizer("NorMuon"),
        "muonh": lambda: at_a_fixed_norm(torch.optim.Muon),
        "adamh": lambda: at_a_fixed_norm(torch.optim.AdamW),
    }[name]()
    model = scaling(Mixed).model(16)
    starts = [own.clone() for own in matrices(model)]
    apart = [nn.Parameter(own.clone()) for own in starts]
    ours, other = (
        scaling(Mixed).optimizer(model, name, **RATES),
        theirs(apart, lr=0.02, weight_decay=0.1),
    )
    for _ in range(3):
        for tensor in model.parameters():  # Each expert's gradient has another size.
            tensor.grad = torch.randn_like(tensor)
        model.up.grad *= torch.tensor([0.1, 1, 10])[:, None, None]
        for own, gradient in zip(apart, matrices(model, lambda tensor: tensor.grad), strict=True):
            own.grad = gradient.clone()
        ours.step()
        other.step()
    for start, own, expected in zip(starts, matrices(model), apart, strict=True):
        assert (own - expected).norm() < 0.04 * (expected - start).norm()  # bfloat16 has 8 bits.


@pytest.mark.parametrize(("fraction", "rank"), [(1.0, 16), (0.25, 4)])
def test_dion_comes_to_the_orthogonalized_top_of_a_steady_gradient(fraction, rank):
    model = scaling(Mixed).model(16)
    options = {"lr": 1.0, "weight_decay": 0.0, "momentum": 0.0, "rank_fraction": fraction}
    optimizer = scaling(Mixed).optimizer(model, "dion", **options)
    left, _, right = torch.linalg.svd(torch.randn_like(model.up), full_matrices=False)
    model.up.grad = left * 0.7 ** torch.arange(16) @ right
    for _ in range(20):
        optimizer.state[model.up].get("momentum_buffer", torch.zeros(1)).zero_()
        model.up.data.zero_()
        optimizer.step()
    assert_close(-model.up, 2**0.5 * left[..., :rank] @ right[:, :rank], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_the_file_has_the_same_split_and_an_idle_expert_stays_finite(name):
    mup, model, plain = scaling(Mixed), scaling(Mixed).model(32), Mixed(32)
    optimizer = mup.optimizer(model, name, **RATES)
    held = {own for group in optimizer.optimizers[0].param_groups for own in group["params"]}
    assert held == {model.conv.weight, model.up, model.down}
    from_file = apply_settings(plain, json.loads(json.dumps(mup.settings(32, name, **RATES))))
    plain.load_state_dict(model.state_dict())
    for own in (model, plain):
        own.up.register_hook(lambda gradient: gradient * torch.tensor([0, 1, 1])[:, None, None])
    assert_close(train(plain, from_file), train(model, optimizer))


def test_the_split_of_the_first_release_is_one_rule_away(monkeypatch):
    def takes(tensor):
        return tensor.base.role == "hidden" and len(tensor.shape) == 2

    monkeypatch.setitem(UPDATE_RULES, "muon", replace(UPDATE_RULES["muon"], takes=takes))
    assert set(scaling(Mixed).explain(32, "muon").note) == {"adamw"}


def test_a_matrix_of_zeros_has_no_norm_to_keep_and_is_left_to_adamw():
    def build(width):
        model = Mixed(width)
        nn.init.zeros_(model.down)
        return model

    notes = scaling(build).explain(32, "muonh").set_index("name").note
    assert (notes["up"], notes["down"]) == ("muonh", "adamw")


def sharded_and_plain(name):
    torch.manual_seed(0)
    plain = scaling(Mixed).model(32)
    models = fully_shard(copy.deepcopy(plain)), plain
    return [train(own, scaling(Mixed).optimizer(own, name, **RATES)) for own in models]


@pytest.mark.parametrize("name", ["normuon", "dion", "adamh"])
def test_three_experts_over_two_ranks_train_as_on_one(two_ranks, name):
    for sharded, plain in two_ranks(sharded_and_plain, name):
        assert_close(sharded, plain, atol=1e-3, rtol=0)


def judged(optimizer, power, method="auto", batch=256):
    """The findings' fixes, with the hidden learning rate off by a power of the width."""
    mup = scaling(mlp)

    def off(model):
        return optimizer(
            mup.tuned(lr_factors={"hidden": (len(model[2].weight) / 16) ** power}), model
        )

    data = [(x, x.argmax(1)) for x in INPUTS[:, :batch]]
    options = {"loss": F.cross_entropy, "steps": 2, "progress": False}
    report = check(mup.models([16, 32, 64]), data, optimizer=off, method=method, **options)
    fixes = [fix for finding in report.findings for fix in finding.fixes]
    return report.verdict, [(fix.names, fix.setting, fix.exponent) for fix in fixes]


def ours(name, **options):
    return lambda mup, model: mup.optimizer(model, name, **RATES | {"weight_decay": 0.0}, **options)


def theirs(name, **options):
    def build(mup, model):
        kind = getattr(pytest.importorskip("pytorch_optimizer"), name)
        hidden, rest = [model[2].weight], [model[0].weight, model[4].weight]
        groups = [{"params": hidden, "use_muon": True}, {"params": rest, "use_muon": False}]
        return mup.scale_optimizer(model, kind(groups, adamw_lr=3e-3, **options))

    return build


@pytest.mark.parametrize(
    ("optimizer", "method"),
    [
        pytest.param(ours("dion"), "auto", id="dion"),
        pytest.param(ours("muonh"), "auto", id="muonh"),
        pytest.param(ours("adamh"), "exact", id="adamh"),
        pytest.param(theirs("NorMuon", use_adjusted_lr=True), "exact", id="normuon"),
    ],
)
def test_a_rule_passes_and_half_a_power_more_fails_with_that_fix(optimizer, method):
    assert judged(optimizer, 0, method) == ("pass", [])
    assert judged(optimizer, 0.5, method) == ("fail", [(("2.weight",), "lr", -0.5)])


@pytest.mark.parametrize(("scale", "lr"), [("preserve_norm", 0.02), ("match_rms", 0.01)])
def test_another_packages_scaling_by_shape_is_read_from_its_groups(scale, lr):
    optimizer = theirs("NorMuon", lr=0.02, update_scale=scale)(scaling(mlp), scaling(mlp).model(64))
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([lr, 3e-3])


def test_dion_at_a_low_rank_fails_with_a_learning_rate_that_is_too_small():
    assert judged(ours("dion", rank_fraction=0.25), -0.5) == ("fail", [(("2.weight",), "lr", 0.5)])


def test_a_batch_too_small_for_the_rank_to_grow_gets_no_verdict():
    assert judged(ours("muonh"), 0, batch=4) == ("inconclusive", [])


def test_stacked_experts_pass_the_exact_check():
    mup, data = scaling(Mixed), [(x, x.argmax(1)) for x in INPUTS]
    optimizer = partial(mup.optimizer, name="muon", adjust_lr_fn="match_rms_adamw", **RATES)
    options = {"loss": F.cross_entropy, "steps": 2, "method": "exact", "progress": False}
    assert check(mup.models([16, 64]), data, optimizer=optimizer, **options).verdict == "pass"


def test_muonh_passes_along_experts_although_each_sees_fewer_tokens():
    build = partial(mixtures.Net, depth=1, top_k=2, gates="softmax")
    data = mixtures.batches()
    mup = Parametrization(build, 32, base_experts=4, example=data[0][0])
    optimizer = partial(mup.optimizer, name="muonh", **RATES)
    options = {"loss": F.cross_entropy, "axis": "experts", "steps": 2, "progress": False}
    report = check(mup.expert_models([4, 8, 16]), data, optimizer=optimizer, **options)
    assert report.verdict == "pass", str(report)


def test_a_config_can_name_every_rule():
    assert DEFAULT_LRS.keys() == UPDATE_RULES.keys()
