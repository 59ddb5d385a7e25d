import math
import random

import numpy as np
import pytest
import torch
import unusual_models as zoo
from torch import nn
from torch.testing import assert_close

from mupcheck.parametrization import SCHEMES, Parametrization


def with_init(init):
    def build(width):
        model = zoo.mlp(width)
        with torch.no_grad():
            for layer in model[::2]:
                init(layer.weight)
        return model

    return build


def seeded(build, *size):
    torch.manual_seed(1)
    return build(*size)


# Each init, and the standard deviation that it gives a weight of this shape.
EXACT = {
    "constant": (lambda w: nn.init.normal_(w, std=0.02), lambda o, i: 0.02),
    "fan-in": (nn.init.kaiming_uniform_, lambda o, i: i**-0.5),
    "fan-out": (lambda w: nn.init.kaiming_normal_(w, mode="fan_out"), lambda o, i: o**-0.5),
    "xavier": (nn.init.xavier_uniform_, lambda o, i: (o + i) ** -0.5),
    "copied": (lambda w: w.copy_(torch.randn(w.shape) / w.numel()), lambda o, i: 1 / (o * i)),
}


@pytest.mark.parametrize("kind", EXACT)
@pytest.mark.parametrize("width", [8, 96])
def test_any_init_is_taken_exactly_to_the_base_models_times_the_rule(kind, width):
    init, std = EXACT[kind]
    build = with_init(init)
    scaled, own, base = (
        seeded(Parametrization(build, 16).model, width),
        seeded(build, width),
        build(16),
    )
    for index, rule in ((0, 1), (2, (width / 16) ** -0.5), (4, 1)):
        factor = rule * std(*base[index].weight.shape) / std(*own[index].weight.shape)
        assert_close(scaled[index].weight, own[index].weight * factor, rtol=1e-5, atol=0)


def test_torchs_biases_stop_shrinking_even_with_one_element():
    def build(width):
        return nn.Sequential(nn.Linear(3, width), nn.Linear(width, width), nn.Linear(width, 1))

    scaled, own = seeded(Parametrization(build, 16).model, 144), seeded(build, 144)
    for layer, original, factor in zip(scaled, own, (1, 3, 3), strict=True):
        assert_close(layer.bias, factor * original.bias)


@pytest.mark.parametrize(
    "init",
    [
        nn.init.orthogonal_,
        lambda w: nn.init.trunc_normal_(w, std=0.02, a=-0.02, b=0.02),
        lambda w: w.copy_(torch.from_numpy(np.random.randn(*w.shape))),
    ],
)
def test_an_init_that_is_no_plain_draw_is_measured(init):
    mup = Parametrization(with_init(init), 64)
    base, wide = mup.model(64), mup.model(576)
    for index, rule in ((0, 1), (2, 1 / 3), (4, 1)):
        ratio = wide[index].weight.std() / base[index].weight.std()
        assert ratio.item() == pytest.approx(rule, rel=0.12)


def test_chosen_values_are_left_alone():
    def build(width):
        model = zoo.mlp(width)
        with torch.no_grad():
            model[4].weight.zero_()
            model[4].bias.fill_(1 / width)
            model[2].weight.fill_(0.5)
            model[2].bias.copy_(torch.arange(1, 2 * width + 1).log())
            model[0].bias.normal_(1, 1 / width)
        return model

    scaled, own = seeded(Parametrization(build, 16).model, 64), seeded(build, 64)
    assert_close(list(scaled.parameters()), list(own.parameters()), rtol=0, atol=0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_base_model_is_unchanged_bit_for_bit(scheme):
    mup = Parametrization(zoo.TorchEncoder, 16, scheme, base_depth=2)
    scaled, own = seeded(mup.model, 16), seeded(zoo.TorchEncoder, 16, 2)
    assert_close(list(scaled.parameters()), list(own.parameters()), rtol=0, atol=0)
    assert torch.equal(scaled(zoo.tokens()), own(zoo.tokens()))
    (group,) = mup.param_groups(scaled, "adamw", lr=0.1, weight_decay=0.2)
    assert (group["lr"], group["eps"], group["weight_decay"]) == (0.1, 1e-8, 0.2)


def test_sp_is_the_ordinary_model_at_any_width():
    sp = Parametrization(zoo.TorchEncoder, 16, "sp")
    scaled, own = seeded(sp.model, 64), seeded(zoo.TorchEncoder, 64)
    assert torch.equal(scaled(zoo.tokens()), own(zoo.tokens()))
    assert [group["lr"] for group in sp.param_groups(scaled, "sgd", lr=0.1)] == [0.1]


@pytest.mark.parametrize(("scheme", "exponent"), [("sp_fan_in", -0.5), ("sp_constant", 0)])
@pytest.mark.parametrize("kind", ["constant", "fan-in"])
def test_the_two_sp_inits_do_not_depend_on_the_models_own(scheme, exponent, kind):
    sp = Parametrization(with_init(EXACT[kind][0]), 64, scheme)
    ratio = sp.model(256)[2].weight.std() / sp.model(64)[2].weight.std()
    assert ratio.item() == pytest.approx(4**exponent, rel=0.04)


def test_measuring_leaves_every_generator_alone_and_ignores_call_order():
    def build(width, depth):
        random.random(), np.random.rand()
        return zoo.TorchEncoder(width, depth)

    def draws_after(work):
        random.seed(3), np.random.seed(3), torch.manual_seed(3)
        work()
        return random.random(), np.random.rand(), torch.rand(1).item()

    def make():
        return Parametrization(build, 16, "completep", base_depth=1)

    assert draws_after(lambda: make().explain(64, depth=3)) == draws_after(lambda: None)
    assert draws_after(lambda: make().model(32, 2)) == draws_after(lambda: build(32, 2))
    used = make()
    used.model(64, 3), used.model(32, 2)
    assert_close(
        seeded(used.model, 32, 2).state_dict(),
        seeded(make().model, 32, 2).state_dict(),
        rtol=0,
        atol=0,
    )


def test_a_model_built_on_the_meta_device_is_rescaled_after_its_own_init():
    mup = Parametrization(zoo.mlp, 64)
    with torch.device("meta"):
        model = mup.model(1024)
    with pytest.raises(ValueError, match="to_empty"):
        mup.rescale_init(model)
    model.to_empty(device="cpu")
    for layer in model[::2]:
        layer.reset_parameters()
    for _ in range(2):  # A second call changes nothing.
        mup.rescale_init(model)
        assert model[4].weight.std().item() == pytest.approx(1 / math.sqrt(3 * 128), rel=0.02)
        assert model[2].weight.std().item() == pytest.approx(1 / math.sqrt(3 * 1024), rel=0.02)
    x = torch.randn(2, 2048)
    assert_close(model[4](x), x @ model[4].weight.T / 16 + model[4].bias)


class Titan(nn.Sequential):
    """Its real init is not the constructor's."""

    def __init__(self, width, exponent=0.0):
        super().__init__(nn.Embedding(64, width), nn.Linear(width, width), nn.Linear(width, 64))
        self.std = 0.02 * (width / 32) ** exponent

    def init_weights(self, device=None):
        for tensor in self.parameters():
            nn.init.trunc_normal_(tensor, std=self.std)


def from_meta(mup, width, init):
    with torch.device("meta"):
        model = mup.model(width)
    init(model.to_empty(device="cpu"))
    for _ in range(2):  # A second call changes nothing.
        mup.rescale_init(model)
    return [layer.weight.std().item() for layer in model]


@pytest.mark.parametrize("exponent", [0.0, -0.5])
@pytest.mark.parametrize("width", [32, 512])
def test_an_init_method_is_scaled_from_what_it_gives_at_the_base(width, exponent):
    mup = Parametrization(lambda width: Titan(width, exponent), 32)
    with pytest.warns(UserWarning, match=r"Call init_weights\(\) inside build"):
        sizes = from_meta(mup, width, Titan.init_weights)
    assert sizes == pytest.approx([0.02, 0.02 * (32 / width) ** 0.5, 0.02], rel=0.1)


@pytest.mark.parametrize("width", [32, 512])
def test_an_init_from_outside_becomes_the_checked_one_at_every_width_with_a_warning(width):
    def init(model):
        for tensor in model.parameters():
            nn.init.normal_(tensor, std=5.0)

    with pytest.warns(UserWarning, match="not the one that build gives"):
        sizes = from_meta(Parametrization(Titan, 32), width, init)
    assert sizes == pytest.approx([1, (3 * width) ** -0.5, (3 * 32) ** -0.5], rel=0.1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("init", [nn.init.xavier_uniform_, nn.init.orthogonal_, nn.init.zeros_])
def test_an_init_that_build_calls_too_draws_no_warning(init):
    def initialized(model):
        for layer in model:
            layer.reset_parameters()
        init(model[2].weight)
        return model

    mup = Parametrization(lambda width: initialized(Titan(width)), 32, init_scale=3.0)
    expected = [layer.weight.std().item() for layer in mup.model(512)]
    assert from_meta(mup, 512, initialized) == pytest.approx(expected, rel=0.1)
