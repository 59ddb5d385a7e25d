"""Effective updates and attention logits, against the algebra."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from small_checks import l1, record, value
from torch import nn


def draw(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def before_and_after(model, x, **options):
    """The frame of one update, and the model at either side of it."""
    after = model.double()
    before = copy.deepcopy(after)
    return record(lambda: copy.deepcopy(after) if meta() else after, x, **options), before, after


def meta():
    return torch.empty(0).is_meta


class Function(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.weight, self.function = nn.Parameter(draw(*shape)), function

    def forward(self, x):
        return self.function(self.weight, x)


def test_a_layers_change_splits_into_effective_and_propagated_parts():
    x = draw(5, 3)
    frame, old, new = before_and_after(nn.Sequential(nn.Linear(3, 6), nn.Linear(6, 2)), x)
    h_0, h_t = old[0](x), new[0](x)
    expected = {
        ("update", "1.weight"): h_t @ (new[1].weight - old[1].weight).T,
        ("update", "1.bias"): new[1].bias - old[1].bias,
        ("propagated", "1.weight"): (h_t - h_0) @ old[1].weight.T,
        ("change", "1"): new(x) - old(x),
    }
    for (quantity, name), tensor in expected.items():
        assert value(frame, quantity, name, t=2) == pytest.approx(l1(tensor))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda w, x: x @ w, (4, 3)),
        (lambda w, x: torch.addmm(torch.ones(3).double(), x, w), (4, 3)),
        (lambda w, x: torch.einsum("bi,eoi->ebo", x, w), (2, 3, 4)),
        (lambda w, x: F.linear(x, w.T * 0.1), (4, 3)),
        (lambda w, x: F.linear(x, w) / 8, (3, 4)),
        (lambda w, x: F.linear(x, F.normalize(w)), (3, 4)),
        (lambda w, x: F.conv1d(x[:, None], w), (2, 1, 3)),
        (lambda w, x: F.layer_norm(x, (4,), w), (4,)),
        (lambda w, x: x * (1 + w), (4,)),
        (lambda w, x: w[x.argmax(1)], (4, 3)),
    ],
)
def test_a_parameter_is_found_however_it_is_applied(function, shape):
    x = draw(5, 4)
    loss = lambda output, _: output.sin().mean()  # noqa: E731
    frame, old, new = before_and_after(Function(function, *shape), x, loss=loss)
    assert value(frame, "update", "weight", t=2) == pytest.approx(l1(new(x) - old(x)))


def test_each_parameter_of_one_weight_has_its_own_update():
    x = draw(5, 4)
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3, bias=False))
    frame, old, new = before_and_after(layer, x, loss=lambda output, _: output.sin().mean())
    for name, start in old.named_parameters():
        one_back = copy.deepcopy(new)
        one_back.get_parameter(name).data.copy_(start)
        assert value(frame, "update", name, t=2) == pytest.approx(l1(new(x) - one_back(x)))


@pytest.mark.parametrize(
    ("weight", "multiplier"),
    [
        (lambda w: (w / 8).T, 1 / 8),
        (lambda w: torch.cat([w[:1] * 3, w[1:] * 3]).T, 3),
        (lambda w: F.normalize(w).T, 3**0.5 / draw(3, 4).norm().item()),
    ],
)
def test_a_scalar_on_a_weight_is_followed_to_its_layer(weight, multiplier):
    frame, *_ = before_and_after(Function(lambda w, x: x @ weight(w), 3, 4), draw(5, 4))
    assert value(frame, "weight_multiplier", "weight") == pytest.approx(multiplier)


def test_each_use_of_a_tied_weight_is_measured_under_its_own_name():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    model[1].weight = model[0].weight
    tokens = torch.tensor([1, 2, 5])
    frame, old, new = before_and_after(model, tokens)
    moved = new[0].weight - old[0].weight
    assert value(frame, "update", "0.weight", t=2) == pytest.approx(l1(moved[tokens]))
    assert value(frame, "update", "1.weight", t=2) == pytest.approx(l1(new[0](tokens) @ moved.T))


def test_a_recurrent_weights_update_is_its_first_order_effect():
    x = draw(6, 2, 3)
    options = {
        "loss": lambda output, _: output[0].square().mean(),
        "optimizer": lambda model: torch.optim.SGD(model.parameters(), lr=1e-3),
    }
    frame, old, new = before_and_after(nn.LSTM(3, 5), x, **options)
    one_moved = copy.deepcopy(old)
    one_moved.weight_hh_l0.data.copy_(new.weight_hh_l0)
    expected = l1(one_moved(x)[0] - old(x)[0])
    assert value(frame, "update", "weight_hh_l0", t=2) == pytest.approx(expected, rel=1e-3)


def test_settings_are_those_at_the_moment_of_each_step():
    frame = record(
        lambda: nn.Linear(4, 2),
        draw(3, 4).float(),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.4, eps=0.5, weight_decay=2),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: t / 4),
        steps=4,
    )
    assert [value(frame, "lr", "weight", t) for t in (1, 2, 3)] == [0, 0.1, 0.2]
    settings = [value(frame, quantity, "bias") for quantity in ("built_lr", "eps", "weight_decay")]
    assert settings == [0.4, 0.5, 2]


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(torch.optim.SGD, momentum=0.9, dampening=0.1),
        partial(torch.optim.SGD, momentum=0.9, nesterov=True),
        torch.optim.AdamW,
    ],
)
def test_a_change_from_decay_alone_has_no_share_from_a_gradient(optimizer):
    frame = record(
        lambda: nn.Linear(4, 2).double(),
        draw(3, 4),
        optimizer=lambda model: optimizer(model.parameters(), lr=0.1, weight_decay=0.5),
        loss=lambda output, _: 0 * output.sum(),
        steps=4,
    )
    assert value(frame, "update", "weight", t=4) > 0.01
    assert value(frame, "gradient_share", "weight", t=4) == pytest.approx(0, abs=1e-12)


FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True, scale=0.3),
        lambda q, k: F.scaled_dot_product_attention(q * 0.6, k, k),
        lambda q, k: (q @ k.mT * 0.3).masked_fill(FUTURE, -torch.inf).softmax(-1),
        lambda q, k: F.softmax(torch.einsum("bqd,bkd->bqk", q * 0.3, k) - 1e9 * FUTURE, -1),
        lambda q, k: torch.baddbmm(torch.zeros(5).double(), q, k.mT, alpha=0.3).softmax(-1),
        lambda q, k: ((q[:, :, None] * k[:, None]).mean(-1) * 1.2).softmax(-1),
        lambda q, k: ((z := q @ k.mT * 0.3) - z.logsumexp(-1, keepdim=True)).exp(),
        lambda q, k: (50 * (q @ k.mT * 0.3 / 50).tanh()).softmax(-1),
    ],
)
def test_attention_logits_are_seen_fused_or_by_hand_without_their_mask(attend):
    x = draw(2, 5, 4)
    frame, old, _ = before_and_after(Function(lambda w, x: attend(x @ w, x @ w), 4, 4), x)
    queries = x @ old.weight
    assert value(frame, "attention", "") == pytest.approx(l1(0.3 * queries @ queries.mT))
    assert value(frame, "head_size", "") == 4


def test_a_softmax_over_a_layers_output_is_not_attention():
    frame = record(lambda: Function(lambda w, x: (x @ w).softmax(-1), 4, 4), draw(5, 4))
    assert "update" in set(frame.quantity)
    assert "attention" not in set(frame.quantity)
