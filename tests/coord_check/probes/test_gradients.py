"""First-order probes against gradients worked out by hand, and what every probe leaves behind."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from mupcheck.coord_check import probes

EVERY_PROBE = [
    probes.gradient_statistics,
    probes.covariance_statistics,
    probes.fisher_diagonal,
    partial(probes.hessian_diagonal, samples=2),
    partial(probes.hessian_trace, samples=2),
    partial(probes.sharpness, tolerance=0.5),
]


@pytest.fixture
def net():
    """Its first layer returns a view, which the next one changes in place."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 20), nn.ReLU(inplace=True), nn.Linear(20, 2)).double()
    return model, [(torch.randn(4, 2, 3).double(), torch.randn(4, 2, 2).double()) for _ in range(2)]


def by_hand(model, x, y):
    """Each layer's inputs and output gradients, and each parameter's gradient, under mse_loss."""
    w0, b0, w2, b2 = (p.detach().numpy() for p in model.parameters())
    x, y = x.numpy().reshape(-1, 3), y.numpy().reshape(-1, 2)
    h = np.maximum(x @ w0.T + b0, 0)
    d2 = 2 * (h @ w2.T + b2 - y) / y.size
    d0 = d2 @ w2 * (h > 0)
    gradients = {
        "0.weight": d0.T @ x,
        "0.bias": d0.sum(0),
        "2.weight": d2.T @ h,
        "2.bias": d2.sum(0),
    }
    return {"0": x, "2": h}, {"0": d0, "1": d2 @ w2, "2": d2, "": d2}, gradients


@pytest.mark.parametrize("per_example", [False, True])
@pytest.mark.parametrize("clip", [None, 0.5])
def test_fisher_equals_brute_force(net, per_example, clip):
    model, data = net
    units = [pair for x, y in data for pair in zip(x, y, strict=True)] if per_example else data
    gradients = [by_hand(model, x, y)[2] for x, y in units]
    norms = [np.sqrt(sum((g**2).sum() for g in own.values())) for own in gradients]
    scales = [min(1, (clip or np.inf) / norm) for norm in norms]
    assert clip is None or min(scales) < 1
    fisher = probes.fisher_diagonal(model, data, F.mse_loss, clip=clip, per_example=per_example)
    assert fisher.keys() == gradients[0].keys()
    for name, values in fisher.items():
        squares = [(s * own[name]) ** 2 for s, own in zip(scales, gradients, strict=True)]
        np.testing.assert_allclose(values, np.mean(squares, 0), rtol=1e-12)


def test_gradient_statistics_pool_over_batches(net):
    model, data = net
    frame = probes.gradient_statistics(model, data, F.mse_loss, statistics=["l2", "mean"])
    measured = frame.set_index(["quantity", "module"])[["l1", "l2", "mean"]]
    worked = [by_hand(model, x, y) for x, y in data]
    assert len(measured) == 8
    for quantity, index in [("backward", 1), ("raw_gradient", 2)]:
        for name in worked[0][index]:
            values = np.stack([own[index][name] for own in worked])
            expected = [np.abs(values).mean(), np.sqrt((values**2).mean()), values.mean()]
            np.testing.assert_allclose(measured.loc[quantity, name], expected, rtol=1e-10)


def test_a_module_called_twice_has_a_row_for_each_call():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, 3.0)
    frame = probes.gradient_statistics(nn.Sequential(layer, layer), [[torch.ones(1, 1)]] * 2)
    rows = frame[(frame["quantity"] == "backward") & (frame["module"] == "0")]
    assert dict(zip(rows["call"], rows["l1"], strict=True)) == {0: 3.0, 1: 1.0}


def spectrum(vectors):
    values = np.linalg.eigvalsh(vectors.T @ vectors / len(vectors))
    return [values.mean(), values[-1], values.sum() ** 2 / (values**2).sum()]


@pytest.mark.parametrize("repeats", [1, 2], ids=["fewer rows than the width", "more"])
def test_covariance_equals_the_dense_matrix(net, repeats):
    model, data = net
    frame = probes.covariance_statistics(model, data * repeats, F.mse_loss)
    measured, worked = frame.set_index(["quantity", "module"]), [by_hand(model, *b) for b in data]
    assert len(measured) == 4
    for quantity, index in [("input_covariance", 0), ("gradient_covariance", 1)]:
        for name in "02":
            vectors = np.concatenate([own[index][name] for own in worked])
            np.testing.assert_allclose(measured.loc[quantity, name], spectrum(vectors), rtol=1e-10)


def test_a_convolutions_covariance_is_between_channels():
    images = torch.randn(2, 3, 4, 5)
    frame = probes.covariance_statistics(nn.Conv2d(3, 2, 1), [(images, 0)], lambda y, _: y.sum())
    pixels = images.permute(0, 2, 3, 1).reshape(-1, 3).numpy()
    np.testing.assert_allclose(frame.iloc[0, 2:].astype(float), spectrum(pixels), rtol=1e-5)
    assert frame.iloc[1, 2:].tolist() == pytest.approx([1, 2, 1])  # Every gradient is (1, 1).


def test_a_tied_parameter_is_chosen_by_either_name():
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4))
    model[1].weight = model[0].weight
    data = [(torch.arange(4), torch.arange(4))]
    assert list(probes.fisher_diagonal(model, data, F.cross_entropy, parameters="1.w*")) == [
        "0.weight"
    ]


def test_reentrant_checkpointing_is_refused_rather_than_read_as_zero(net):
    model, data = net
    model[2].forward = partial(checkpoint, model[2].forward, use_reentrant=True)
    with pytest.raises(ValueError, match="use_reentrant=False"):
        probes.fisher_diagonal(model, data, F.mse_loss, parameters="2.*")


def everything(model):
    gradients = [p.grad for p in model.parameters()]
    hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()]
    generators = [torch.get_rng_state(), np.random.get_state()[1], random.getstate()[1]]
    places = [t.data_ptr() for t in model.state_dict().values()]
    return copy.deepcopy([model.state_dict(), gradients, hooks, generators, places])


@pytest.mark.parametrize("probe", EVERY_PROBE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_probe_leaves_everything_as_it_found_it(probe, dtype):
    """The embedding rewrites its weights, batch norm its buffers, and the loss draws at random."""
    layers = [nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 3)]
    model, tokens = nn.Sequential(*layers).to(dtype), torch.arange(5)
    model(tokens).sum().backward()
    model[3].bias.grad = None
    model[0].max_norm = 0.1
    data = torch.utils.data.DataLoader(list(zip(tokens, tokens % 3, strict=True)), 5, shuffle=True)

    def noisy(output, target):
        return F.cross_entropy(output + random.random() + np.random.rand(), target)

    def failing(output, target):
        raise KeyboardInterrupt

    before = everything(model)
    with torch.no_grad():
        probe(model, data, noisy)
    with pytest.raises(KeyboardInterrupt):
        probe(model, data, failing)
    assert_close(everything(model), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parameters": "head.*"}, "matches no trainable parameter.*0.weight"),
        ({"parameters": []}, "by its name"),
        ({"clip": 0}, "`clip` must be a number above 0"),
        ({"per_example": "no"}, "true or false"),
        ({"data": []}, "no batches"),
        ({"data": (torch.ones(1), torch.ones(1))}, "pass \\[batch\\]"),
        ({"loss": lambda output, _: output.sum().detach()}, "no trainable parameter"),
    ],
)
def test_bad_input_is_named(net, options, message):
    model, data = net
    with pytest.raises((TypeError, ValueError), match=message):
        probes.fisher_diagonal(model, **{"data": data, "loss": F.mse_loss} | options)
