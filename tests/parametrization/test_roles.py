from functools import partial

import pytest
import torch
import unusual_models as zoo
from torch import nn

from mupcheck.parametrization import Parametrization


def roles(build, **options):
    table = Parametrization(build, 16, **options).explain(64)
    return dict(zip(table.name, table.role, strict=True))


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (zoo.mlp, {"0.weight": "input", "0.bias": "vector", "2.weight": "hidden"}),
        (zoo.mlp, {"4.weight": "readout", "4.bias": "fixed"}),
        (zoo.conv_net, {"0.weight": "input", "3.weight": "hidden", "6.weight": "readout"}),
        (zoo.conv_net, {"2.weight": "input"}),  # Depthwise: its fan-in is the kernel's size.
        (zoo.RawParameters, {"positions": "input", "head": "readout", "mix": "hidden"}),
        (zoo.Tied, {"tokens.weight": "tied"}),
        (partial(zoo.Tied, functional=True), {"tokens.weight": "tied"}),
        (zoo.Recurrent, {"tokens.weight": "fixed", "lstm.weight_ih_l0": "input"}),
        (zoo.Recurrent, {"lstm.weight_ih_l1": "hidden", "lstm.bias_hh_l0": "vector"}),
        (zoo.TorchEncoder, {"layers.0.self_attn.in_proj_weight": "hidden"}),
        (zoo.TorchEncoder, {"layers.0.self_attn.out_proj.weight": "hidden"}),
        (zoo.multi_query, {"1.key.weight": "hidden", "1.value.weight": "hidden"}),
    ],
)
def test_roles_follow_use_and_not_layout(build, expected):
    found = roles(build)
    assert {name: found[name] for name in expected} == expected


def test_a_depthwise_transposed_convolution_is_no_readout():
    assert roles(zoo.conv_net)["5.weight"] in ("input", "vector")


class Uneven(nn.Module):
    """A raw (in, out) matrix whose fan-in grows as the width and whose fan-out as its square."""

    def __init__(self, width):
        super().__init__()
        self.first = nn.Linear(4, width)
        self.matrix = nn.Parameter(torch.randn(width, width**2))

    def forward(self, x):
        return self.first(x) @ self.matrix


def test_the_fan_in_of_a_raw_matrix_is_the_axis_that_is_summed():
    table = Parametrization(Uneven, 4).explain(8).set_index("name")
    assert table.lr["matrix"] == 1 / 2


class Fussy(zoo.RawParameters):
    def forward(self, *, text):
        return super().forward(text)


@pytest.mark.filterwarnings("ignore:Could not run the model")
def test_an_ambiguous_tensor_is_refused_until_its_use_is_shown_or_named():
    with pytest.raises(ValueError, match=r"role of positions, head\..*example=.*overrides="):
        roles(Fussy)
    shown = roles(Fussy, example={"text": zoo.tokens()})
    assert shown == roles(Fussy, overrides={"pos*": "input", "head": "readout"})
    assert shown == roles(zoo.RawParameters)


class FussyTied(zoo.Tied):
    def forward(self, *, text):
        return super().forward(text)


def test_a_readout_that_cannot_be_seen_is_not_passed_over_in_silence():
    with pytest.warns(UserWarning, match="Found no readout"):
        roles(partial(FussyTied, functional=True))


def test_a_model_that_refuses_the_cpu_is_not_passed_over_in_silence():
    def build(width):
        model = zoo.mlp(width)
        model.register_forward_pre_hook(lambda module, args: args[0].get_device() // 0)
        return model

    with pytest.warns(UserWarning, match="Could not run the model on the CPU"):
        Parametrization(build, 16)


def test_an_override_changes_the_rule():
    mup = Parametrization(zoo.multi_query, 16, overrides={"*.value.weight": "readout"})
    table = mup.explain(64).set_index("name")
    assert (table.multiplier["1.value.weight"], table.multiplier["1.key.weight"]) == (1 / 4, 1)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (zoo.mlp, {"overrides": {"4.wieght": "hidden"}}, "nearest name is '4.weight'"),
        (zoo.mlp, {"overrides": {"4.weight": "output"}}, "a role is one of"),
        (zoo.mlp, {"overrides": {"4.*": "readout"}}, "4.bias .* does not grow"),
        (zoo.mlp, {"example": torch.ones(2, 7)}, "does not run on an example input"),
        (lambda width: zoo.mlp(8), {}, "build must use its argument"),
        (lambda width: nn.LazyLinear(width), {}, "no shape yet"),
        (lambda w: nn.Sequential(*(nn.Linear(w, w) for _ in range(w // 16))), {}, "every width"),
    ],
)
def test_bad_input_is_named(build, options, message):
    with pytest.raises(ValueError, match=message):
        Parametrization(build, 16, **options)


@pytest.mark.parametrize("style", ["sdpa", "attribute"])
def test_attentions_output_to_a_fixed_size_is_a_readout_though_shaped_like_its_keys(style):
    class Writer(zoo.Attention):
        def __init__(self, width):
            super().__init__(width, style, heads=width // 8, kv_heads=1)
            self.write = nn.Linear(width, 8)

        def forward(self, x):
            return self.write(super().forward(x))

    mup = Parametrization(lambda width: nn.Sequential(nn.Embedding(9, width), Writer(width)), 16)
    table = mup.explain(64).set_index("name")
    assert table["shape"]["1.key.weight"] == table["shape"]["1.write.weight"]
    assert (table.role["1.key.weight"], table.role["1.write.weight"]) == ("hidden", "readout")


def test_a_normalized_projection_is_a_latent_only_if_its_own_tower_goes_on():
    class Towers(nn.Module):
        def __init__(self, width, goes_on):
            super().__init__()
            self.a, self.b = (nn.Sequential(nn.Linear(4, width), nn.Linear(width, 8)) for _ in "ab")
            self.up = nn.Linear(8, width) if goes_on else nn.Identity()

        def forward(self, x):
            a = self.up(nn.functional.normalize(self.a(x)))
            return a.sum() * nn.functional.normalize(self.b(x))

    for goes_on, role in ((False, "readout"), (True, "hidden")):
        mup = Parametrization(partial(Towers, goes_on=goes_on), 16, example=torch.ones(2, 4))
        roles = mup.explain(64).set_index("name").role
        assert (roles["a.1.weight"], roles["b.1.weight"]) == (role, "readout")


def test_a_complex_view_of_real_weights_sums_over_one_axis():
    class Spectral(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.stem, self.head = nn.Linear(4, width), nn.Linear(width, 2)
            self.modes = nn.Parameter(torch.randn(width, width, 3, 2))

        def forward(self, x):
            spectrum = torch.fft.rfft(self.stem(x), dim=1)
            mixed = torch.einsum("bmi,iom->bmo", spectrum, torch.view_as_complex(self.modes))
            return self.head(torch.fft.irfft(mixed, dim=1))

    table = Parametrization(Spectral, 16, example=torch.ones(2, 4, 4)).explain(64)
    assert table.set_index("name").lr["modes"] == pytest.approx(1 / 4)
