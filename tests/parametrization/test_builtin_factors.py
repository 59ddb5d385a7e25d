from functools import partial

import pytest
import torch
import torch.nn.functional as F
import unusual_models as zoo
from torch import nn
from torch.testing import assert_close

from mupcheck.parametrization import Parametrization


class Scaled(nn.Module):
    def __init__(self, width, gain):
        super().__init__()
        self.tokens = nn.Embedding(zoo.VOCABULARY, width)
        self.head = nn.Linear(width, zoo.VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        if isinstance(gain, torch.Tensor):
            self.register_buffer("gain", gain)
        else:
            self.gain = gain

    def stream(self, tokens):
        return self.gain * self.tokens(tokens)

    def forward(self, tokens):
        return self.head(self.stream(tokens).tanh())


@pytest.mark.parametrize(
    "gain", [lambda n: n**0.5, lambda n: torch.tensor(n**0.5), lambda n: 64 / n, lambda n: 4.0]
)
def test_the_models_own_factor_is_held_at_its_base_value(gain):
    model = Parametrization(lambda width: Scaled(width, gain(width)), 16).model(144)
    assert_close(model.stream(zoo.tokens()), 4 * model.tokens.weight[zoo.tokens()])


def test_a_factor_on_tied_logits_does_not_stack_on_the_readouts():
    class T5(Scaled):
        def forward(self, tokens):
            return self.head(self.tokens(tokens).tanh() * self.gain)

    model = Parametrization(lambda width: T5(width, width**-0.5), 16).model(64)
    table = model.tokens.weight
    assert_close(model(zoo.tokens()), table[zoo.tokens()].tanh() @ table.T / 4 / 4)


def test_explain_shows_it_and_sp_leaves_it():
    def build(width):
        return Scaled(width, width**0.5)

    table = Parametrization(build, 16).explain(64).set_index("name")
    assert (table.role["tokens"], table.multiplier["tokens"]) == ("lookup", 0.5)
    model = Parametrization(build, 16, "sp").model(64)
    assert_close(model.stream(zoo.tokens()), 8 * model.tokens.weight[zoo.tokens()])


def test_a_factor_that_cannot_be_compared_is_not_passed_over():
    class Checked(Scaled):
        def forward(self, tokens):
            if not self.tokens.weight.any():
                raise RuntimeError("The weights were not loaded.")
            return super().forward(tokens)

    with pytest.warns(UserWarning, match="tokens is multiplied by a number"):
        Parametrization(lambda width: Checked(width, 3.0), 16)


UNIT_NORMS = [
    lambda x: F.normalize(x, dim=-1),
    lambda x: x / x.norm(dim=-1, keepdim=True),
    lambda x: x * (x.pow(2).sum(-1, keepdim=True) + 1e-12).rsqrt(),
    lambda x: x * (1 / (x * x).sum(-1, keepdim=True).sqrt()),
]


class Normed(nn.Module):
    """A hidden layer of ones behind a norm, and then a gain of ones."""

    def __init__(self, width, norm, after):
        super().__init__()
        self.first, self.layer = nn.Linear(1, width), nn.Linear(width, width, bias=False)
        self.gain, self.norm, self.after = nn.Parameter(torch.ones(width)), norm, after

    def forward(self, x):
        return self.after(self.layer(self.norm(self.first(x))), self.gain)


def entry(norm, after=lambda y, gain: y * gain):
    """At width 64 from 16, where the norm reads equal entries and the layer takes their mean."""
    model = Parametrization(partial(Normed, norm=norm, after=after), 16).model(64)
    nn.init.constant_(model.first.weight, 3.0)
    nn.init.zeros_(model.first.bias)
    nn.init.constant_(model.layer.weight, 1 / 64)
    return model(torch.ones(1, 1))[0, 0].item()


@pytest.mark.parametrize("norm", UNIT_NORMS)
def test_a_layer_reads_a_unit_vector_at_the_size_of_the_base_widths(norm):
    assert entry(norm) == pytest.approx(16**-0.5)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.normalize(x, dim=-1) * x.shape[-1] ** 0.5,
        lambda x: x / (x.norm(dim=-1, keepdim=True) * x.shape[-1] ** -0.5),
        lambda x: x * x.pow(2).mean(-1, keepdim=True).rsqrt(),
    ],
)
def test_an_rms_norm_has_no_factor_however_it_is_written(norm):
    assert entry(norm) == pytest.approx(1)


@pytest.mark.parametrize(
    "after",
    [
        lambda y, gain: y * (gain * len(gain) ** 0.5),
        lambda y, gain: y * (gain * len(gain) ** 0.25).square(),
    ],
)
def test_a_factor_that_makes_up_for_a_unit_vector_is_held_with_it(after):
    assert entry(UNIT_NORMS[0], after) == pytest.approx(1)


def test_a_factor_on_the_output_that_makes_up_for_a_unit_input_is_held_too():
    build = partial(Normed, norm=UNIT_NORMS[0], after=lambda y, gain: y * len(gain) ** 0.5 * gain)
    layer = Parametrization(build, 16).explain(64).set_index("name").loc["layer.weight"]
    assert (layer.multiplier * layer.init, layer.multiplier * layer.lr) == (1 / 2, 1 / 4)


def test_a_factor_on_a_gain_is_held_at_its_base_value():
    assert entry(torch.sign, lambda y, gain: y * (gain * len(gain) ** 0.5)) == pytest.approx(4)


def test_a_factor_on_a_norms_own_gain_is_left_alone():
    def after(y, gain):
        return F.normalize(y, dim=-1) * (gain * len(gain) ** 0.5)

    assert entry(torch.tanh, after) == pytest.approx(1)


def test_a_factor_on_the_product_with_a_learned_vector_is_held():
    class Scorer(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.stem, self.query = nn.Linear(4, width), nn.Parameter(torch.ones(width))

        def forward(self, x):
            return self.stem(x) @ self.query / len(self.query) ** 0.5

    x = torch.randn(3, 4)
    model = Parametrization(Scorer, 16, example=x).model(64)
    assert_close(model(x), model.stem(x).sum(-1) / 16**0.5 / 4)
