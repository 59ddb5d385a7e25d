from functools import partial

import pytest
import torch
import torch.nn.functional as F
import unusual_models as zoo
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

from mupcheck.parametrization import Parametrization

# Two heads: of size 8 at the base width, and of size 32 at width 64.
SCALE = 8**0.5 / 32


def attend(q, k, v):
    q, k, v = (own.unflatten(-1, (2, 32)).transpose(1, 2) for own in (q, k, v))
    return ((q @ k.mT * SCALE).softmax(-1) @ v).transpose(1, 2).flatten(2)


@pytest.mark.parametrize(
    ("style", "hint"),
    [
        ("attribute", None),
        ("divisor", None),
        ("sdpa", None),
        ("unread attribute", None),
        ("inline", {"1": "query"}),
        ("divisor", {"1": "norm_factor"}),
    ],
)
def test_logits_are_divided_by_the_head_size(style, hint):
    build = partial(zoo.attender, style=style)
    module, plain = Parametrization(build, 16, attention=hint).model(64)[1], build(64)[1]
    plain.load_state_dict(module.state_dict())
    x = 3 * torch.randn(2, 5, 64)
    expected = x + plain.out(attend(plain.query(x), plain.key(x), plain.value(x)))
    assert_close(module(x), expected)
    assert not torch.allclose(plain(x), expected, atol=1e-3)


class Flex(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stem, self.qkv = nn.Linear(8, width), nn.Linear(width, 3 * width)
        self.head_dim = width // 2

    def forward(self, x):
        parts = self.qkv(self.stem(x)).chunk(3, -1)
        q, k, v = (own.unflatten(-1, (2, -1)).transpose(1, 2) for own in parts)
        return flex_attention(q, k, v).transpose(1, 2).flatten(2)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_flex_attention_is_scaled():
    x = 3 * torch.randn(2, 5, 8)
    model = Parametrization(Flex, 16, example=x).model(64)
    expected = attend(*model.qkv(model.stem(x)).chunk(3, -1))
    assert_close(torch.compile(model, backend="eager")(x), expected)


@pytest.mark.parametrize("training", [True, False])
def test_torchs_own_attention_is_scaled_on_its_fast_path_too(training):
    layer = Parametrization(zoo.TorchEncoder, 16).model(64).layers[0].train(training)
    attention, x = layer.self_attn, torch.randn(2, 5, 64)
    nn.init.normal_(attention.in_proj_bias)
    with torch.no_grad():
        projected = layer.norm1(x) @ attention.in_proj_weight.T + attention.in_proj_bias
        y = x + attention.out_proj(attend(*projected.chunk(3, dim=-1)))
        assert_close(layer(x), y + layer.linear2(layer.linear1(layer.norm2(y)).relu()))


def test_a_growing_head_whose_scale_cannot_be_set_is_refused():
    build = partial(zoo.attender, style="inline")
    with pytest.raises(ValueError, match=r"heads of \* grow.*attention="):
        Parametrization(build, 16)
    with pytest.raises(ValueError, match="no float attribute or child"):
        Parametrization(build, 16, attention={"1": "q_proj"})
    assert "attention" not in set(
        Parametrization(build, 16, attention={"1": None}).explain(64).role
    )


def test_a_fixed_head_needs_no_scale():
    mup = Parametrization(lambda width: zoo.attender(width, "inline", heads=width // 8), 16)
    assert "attention" not in set(mup.explain(64).role)


class OpaqueAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def test_an_unknown_head_size_is_said():
    with pytest.warns(UserWarning, match="head size of .* is unknown"):
        Parametrization(lambda w: nn.Sequential(nn.Linear(4, w), OpaqueAttention(w)), 16)


def test_so_is_a_growing_product_in_a_module_that_is_not_named_for_attention():
    mixer = type("Mixer", (OpaqueAttention,), {})
    with pytest.warns(UserWarning, match="head size of .* is unknown"):
        Parametrization(
            lambda w: nn.Sequential(nn.Linear(4, w), mixer(w)), 16, example=torch.ones(2, 3, 4)
        )


def test_a_fused_projection_is_not_scaled_as_if_it_made_the_queries():
    with pytest.raises(ValueError, match="keys and values too"):
        Parametrization(
            lambda w: nn.Sequential(nn.Linear(4, w), OpaqueAttention(w)), 16, attention={"1": "qkv"}
        )


class OneHeadAttention(nn.Module):
    def __init__(self, width, attend):
        super().__init__()
        self.query, self.key = nn.Linear(4, width), nn.Linear(4, width)
        self.head_dim, self.scale, self.attend = width, width**-0.5, attend

    def forward(self, x):
        return self.attend(self, self.query(x), self.key(x))


def fused(q, k, scale=None):
    """The values are the identity, so that the result is the attention's weights."""
    return F.scaled_dot_product_attention(q, k, torch.eye(q.shape[-2]), scale=scale)


def one_head(attend, kind=OneHeadAttention, **hints):
    """At width 64 from 16, where a scale of 1/4 is to become 1/16."""
    x = torch.randn(2, 5, 4)
    mup = Parametrization(lambda w: nn.Sequential(kind(w, attend)), 16, example=x, **hints)
    return mup.model(64)[0], x


@pytest.mark.parametrize(
    ("attend", "hint", "scale"),
    [
        (lambda own, q, k: fused(q * own.scale, k, 1.0), None, 1 / 16),
        (lambda own, q, k: fused(q / own.head_dim**0.5, k, 1.0), None, 1 / 16),
        (lambda own, q, k: fused(q * own.scale, k), None, 1 / 64),
        (lambda own, q, k: fused(q * own.scale**0.5, k * own.scale**0.5, 1.0), None, 1 / 16),
        (lambda own, q, k: (q @ k.mT).softmax(-1), {"0": "query"}, 1 / 4),
    ],
)
def test_every_number_on_the_logits_counts_once(attend, hint, scale):
    module, x = one_head(attend, attention=hint)
    q, k = F.linear(x, module.query.weight, module.query.bias), module.key(x)
    assert_close(module(x), (q @ k.mT * scale).softmax(-1))


def test_a_cosine_has_its_one_over_the_head_size_already():
    module, x = one_head(
        lambda own, q, k: fused(F.normalize(q, dim=-1), F.normalize(k, dim=-1), own.scale)
    )
    cosines = F.cosine_similarity(module.query(x)[:, :, None], module.key(x)[:, None], dim=-1)
    assert_close(module(x), (cosines / 4).softmax(-1))


def test_an_attribute_that_the_logits_do_not_read_is_no_way_to_set_them():
    with pytest.raises(ValueError, match="scale cannot be set"):
        one_head(lambda own, q, k: (q @ k.mT / own.head_dim**0.5).softmax(-1))


def test_logits_that_cannot_be_compared_are_not_passed_over():
    def attend(own, q, k):
        if not own.query.weight.any():
            raise RuntimeError("The weights were not loaded.")
        return fused(q, k, own.scale)

    with pytest.warns(UserWarning, match="taken to scale its logits in one place"):
        one_head(attend)


class TableAttention(OneHeadAttention):
    def __init__(self, width, attend):
        super().__init__(width, attend)
        self.table = nn.Parameter(torch.ones(5, width))


def test_learned_queries_are_divided_by_the_width_once():
    module, x = one_head(
        lambda own, q, k: (own.table @ k.mT * own.scale).softmax(-1), TableAttention
    )
    assert_close(module(x), (torch.ones(5, 64) @ module.key(x).mT / 16).softmax(-1))


@pytest.mark.parametrize(
    "logits",
    [
        lambda own, q, k: (q @ own.table.T + q @ k.mT) * own.scale,
        lambda own, q, k: (q * own.scale) @ k.mT + (q * own.scale) @ own.table.T,
    ],
)
def test_learned_keys_take_the_attention_scale_alone(logits):
    module, x = one_head(lambda *args: logits(*args).softmax(-1), TableAttention)
    keys = module.key(x) + module.table
    assert module.table.unique().tolist() == [1]
    assert_close(module(x), (module.query(x) @ keys.mT / 16).softmax(-1))
