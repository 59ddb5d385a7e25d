import copy
import math
from dataclasses import replace
from functools import partial
from itertools import pairwise

import mup as microsoft
import pytest
import torch
import torch.nn.functional as F
import unusual_models as zoo
from torch import nn
from torch.testing import assert_close

from mupcheck.parametrization import SCHEMES, Parametrization, Rule


def train(model, optimizer, inputs, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(inputs) - 1).square().mean().backward()
        optimizer.step()
    return model(inputs)


def microsoft_mlp(width):
    model = zoo.mlp(width)
    model[4] = microsoft.MuReadout(2 * width, 3)
    return model


@pytest.mark.parametrize(
    ("name", "theirs", "options"),
    [
        ("sgd", microsoft.MuSGD, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}),
        # mup leaves epsilon unscaled, so the two agree where it is negligible.
        ("adam", microsoft.MuAdam, {"lr": 0.01, "eps": 1e-20}),
        ("adamw", microsoft.MuAdamW, {"lr": 0.01, "eps": 1e-20, "weight_decay": 0.5}),
    ],
)
def test_an_mlp_starts_and_trains_as_under_mup(name, theirs, options):
    mup = Parametrization(zoo.mlp, 16)
    reference = microsoft_mlp(128)
    torch.manual_seed(0)
    reference.load_state_dict(zoo.mlp(128).state_dict())
    microsoft.set_base_shapes(reference, microsoft_mlp(16), delta=microsoft_mlp(32))
    torch.manual_seed(0)
    model = mup.model(128)
    assert_close(dict(model.named_parameters()), reference.state_dict())

    x = torch.randn(8, 6, dtype=torch.float64)
    train(model.double(), mup.optimizer(model, name, **options), x)
    train(reference.double(), theirs(reference.parameters(), **options), x)
    assert_close(dict(model.named_parameters()), reference.state_dict(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("decay", ["product", "constant"])
@pytest.mark.parametrize(("name", "options"), [("sgd", {}), ("adamw", {"eps": 1e-2})])
def test_tying_with_no_readout_layer_trains_like_tying_with_one(name, options, decay):
    outputs = []
    for functional in (False, True):
        mup = Parametrization(partial(zoo.Tied, functional=functional), 16, decay=decay)
        model = mup.model(64)
        if functional:  # The same function, with the shared tensor stored a quarter the size.
            assert model.tokens.weight.std().item() == pytest.approx(0.2 / 4, rel=0.1)
            model.tokens.weight.data = outputs[0][0].tokens.weight.data / 4
            model.mix.load_state_dict(outputs[0][0].mix.state_dict())
        start = copy.deepcopy(model)
        optimizer = mup.optimizer(model, name, lr=0.1, weight_decay=0.5, **options)
        outputs.append((start, train(model, optimizer, zoo.tokens())))
    assert_close(outputs[0][1], outputs[1][1])


def test_a_users_table_in_another_form_trains_the_same():
    no_multiplier = replace(SCHEMES["mup"], readout=Rule(init=-1, adam_lr=-1, sgd_lr=-1))
    x, outputs = torch.randn(8, 6), []
    for scheme in ("mup", no_multiplier):
        mup = Parametrization(zoo.mlp, 16, scheme)
        torch.manual_seed(0)
        model = mup.model(64)
        outputs.append(train(model, mup.optimizer(model, "adamw", lr=0.01, eps=1e-3), x))
    assert_close(*outputs)
    assert_close(model[4](torch.ones(128)), model[4].weight.sum(1) + model[4].bias)


def test_ntk_is_the_textbook_network():
    ntk = Parametrization(zoo.mlp, 16, "ntk")
    model, x = ntk.model(64), torch.randn(8, 6)
    hidden = F.linear(model[0](x).relu(), model[2].weight / 2, model[2].bias).relu()
    assert_close(model(x), F.linear(hidden, model[4].weight / 2, model[4].bias))
    assert model[2].weight.std().item() == pytest.approx(48**-0.5, rel=0.03)
    assert [group["lr"] for group in ntk.param_groups(model, "sgd", lr=0.1)] == [0.1]


@pytest.mark.parametrize(("decay", "expected"), [("product", 0.4), ("constant", 0.1)])
def test_the_decay_convention_is_a_choice(decay, expected):
    mup = Parametrization(zoo.mlp, 16, decay=decay)
    model = mup.model(64)
    groups = mup.param_groups(model, "adamw", lr=1.0, weight_decay=0.1)
    (hidden,) = (group for group in groups if group["params"][0] is model[2].weight)
    assert (hidden["lr"], hidden["eps"], hidden["weight_decay"]) == (0.25, 0.25e-8, expected)


def squared(width):
    sizes = (4, width, width**2 // 4, width, 2)
    return nn.Sequential(*(nn.Linear(i, o) for i, o in pairwise(sizes)))


@pytest.mark.parametrize("adjust", [None, "original", "match_rms_adamw", "spectral_unclamped"])
def test_muons_step_follows_the_square_root_of_fan_out_over_fan_in(adjust):
    mup = Parametrization(squared, 8)

    def relative_steps(width):
        model = mup.model(width)
        optimizer = mup.optimizer(model, "muon", lr=1.0, weight_decay=0.0, adjust_lr_fn=adjust)
        weights = [layer.weight for layer in model[1:3]]
        for weight in weights:
            weight.data.zero_()
            weight.grad = torch.zeros_like(weight)
            weight.grad[0, 0] = 1  # Of rank one, so Newton-Schulz does the same at every size.
        optimizer.step()
        return [own[0, 0].item() / math.sqrt(own.shape[0] / own.shape[1]) for own in weights]

    assert relative_steps(32) == pytest.approx(relative_steps(8), rel=0.01)


def test_muon_with_adamw_is_scheduled_and_resumed_as_one():
    mup, x = Parametrization(zoo.mlp, 16), torch.randn(8, 6)
    make = partial(mup.optimizer, name="muon", lr=0.02, adamw_lr=0.003, betas=(0.8, 0.9))
    model = mup.model(32)
    optimizer = make(model)
    muon, adamw = optimizer.optimizers
    assert [group["params"] for group in muon.param_groups] == [[model[2].weight]]
    assert {(group["lr"], group["betas"]) for group in adamw.param_groups} == {(0.003, (0.8, 0.9))}

    train(model, optimizer, x)
    resumed = copy.deepcopy(model)
    other = make(resumed)
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    expected = train(model, optimizer, x)
    assert torch.equal(train(resumed, other, x), expected)

    torch.optim.lr_scheduler.LambdaLR(other, lambda step: 0.0)
    assert torch.equal(train(resumed, other, x), expected)


def test_each_trainable_tensor_is_in_one_group_and_no_group_is_empty():
    mup = Parametrization(zoo.Tied, 16)
    model = mup.model(64)
    model.mix.weight.requires_grad_(False)
    groups = mup.param_groups(model, "adamw", lr=0.1)
    assert [group["params"] for group in groups] == [[model.tokens.weight, model.mix.bias]]


def own_groups(model):
    """As nanoGPT makes them, with a learning rate of its own for the vectors."""
    matrices, vectors = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    return [{"params": matrices, "tag": "a"}, {"params": vectors, "weight_decay": 0.0, "lr": 3.0}]


@pytest.mark.parametrize("is_built", [False, True])
def test_the_users_own_groups_are_split_and_scaled(is_built):
    mup = Parametrization(zoo.mlp, 16)
    model, options = mup.model(64), {"lr": 1.0, "weight_decay": 0.5, "eps": 1.0}
    if is_built:
        optimizer = mup.scale_optimizer(model, torch.optim.AdamW(own_groups(model), **options))
    else:
        optimizer = mup.optimizer(model, groups=own_groups(model), **options)
    keys = ("lr", "weight_decay", "eps", "tag")
    assert [(len(own["params"]), *map(own.get, keys)) for own in optimizer.param_groups] == [
        (2, 1.0, 0.5, 0.25, "a"),
        (1, 0.25, 2.0, 0.25, "a"),
        (2, 3.0, 0.0, 0.25, None),
        (1, 3.0, 0.0, 1.0, None),
    ]
    with pytest.raises(ValueError, match="scaled already"):
        mup.scale_optimizer(model, optimizer)


def test_an_optimizer_that_cannot_be_scaled_is_refused_and_left_as_it_was():
    mup = Parametrization(zoo.mlp, 16)
    model = mup.model(64)
    with pytest.raises(ValueError, match="No rule is known for Adadelta"):
        mup.scale_optimizer(model, torch.optim.Adadelta(model.parameters()))
    mixed = torch.optim.SGD([*own_groups(model), {"params": nn.Linear(2, 3).weight}], lr=1.0)
    with pytest.raises(ValueError, match=r"shape \(3, 2\) that is not in this model"):
        mup.scale_optimizer(model, mixed)
    assert [group["lr"] for group in mixed.param_groups] == [1.0, 3.0, 1.0]
    torch.optim.lr_scheduler.LambdaLR(mixed, lambda step: 1.0)
    with pytest.raises(ValueError, match="before you make its scheduler"):
        mup.scale_optimizer(model, mixed)


def test_adam_with_coupled_decay_warns():
    mup = Parametrization(zoo.mlp, 16)
    with pytest.warns(UserWarning, match='Use "adamw"'):
        mup.optimizer(mup.model(32), "adam", lr=0.1, weight_decay=0.1)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("adagrad", {}, "Unknown optimizer"),
        ("sgd", {"betas": (0.9, 0.99)}, "sgd takes no betas"),
        ("adamw", {"adamw_lr": 0.1}, "adamw takes no adamw_lr"),
        ("muon", {"adjust_lr_fn": "rms"}, "No rule for adjust_lr_fn"),
    ],
)
def test_bad_options_are_named(name, options, message):
    mup = Parametrization(zoo.mlp, 16)
    with pytest.raises(ValueError, match=message):
        mup.param_groups(mup.model(32), name, lr=0.1, **options)


class Container(torch.optim.Optimizer):
    """As torchtitan's: its own groups are only for hooks, unless it shares those inside."""

    def __init__(self, optimizers, shares):
        self.optimizers = optimizers
        groups = [group for own in optimizers for group in own.param_groups]
        super().__init__(groups if shares else [p for own in groups for p in own["params"]], {})


@pytest.mark.parametrize("shares", [False, True])
def test_the_optimizers_inside_a_container_are_scaled(shares):
    mup = Parametrization(zoo.mlp, 16)
    model = mup.model(64)
    adam = torch.optim.AdamW(model[:3].parameters(), lr=0.01)
    sgd = torch.optim.SGD(model[3:].parameters(), lr=0.01)
    container = mup.scale_optimizer(model, Container([adam, sgd], shares))
    groups = container.param_groups if shares else adam.param_groups + sgd.param_groups
    rates = {tensor: group["lr"] for group in groups for tensor in group["params"]}
    assert [rates[layer.weight] for layer in model[::2]] == pytest.approx([0.01, 0.01 / 4, 0.04])
    with pytest.raises(ValueError, match="scaled already"):
        mup.scale_optimizer(model, adam)


def sharded_and_plain():
    from torch.distributed.optim import ZeroRedundancyOptimizer as Zero

    torch.manual_seed(0)
    mup, x = Parametrization(zoo.mlp, 16), torch.randn(8, 6)
    model = mup.model(32)
    plain = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"ZeroRedundancyOptimizer\(mup.param_groups"):
        mup.scale_optimizer(model, Zero(model.parameters(), torch.optim.AdamW, lr=0.01))
    sharded = Zero(mup.param_groups(model, "adamw", lr=0.01), torch.optim.AdamW)
    return train(model, sharded, x).detach(), train(
        plain, mup.optimizer(plain, lr=0.01), x
    ).detach()


def test_a_zero_redundancy_optimizer_is_refused_with_a_remedy_that_works(two_ranks):
    for sharded, plain in two_ranks(sharded_and_plain):
        assert_close(sharded, plain)
