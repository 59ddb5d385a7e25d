import copy
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from mupcheck.coord_check.probes import child_masks, child_tuning, fisher_diagonal, kept_fractions


def percentile_masks(fisher, reserve_p):
    arrays = {name: values.double().numpy() for name, values in fisher.items()}
    together = np.concatenate([array.ravel() for array in arrays.values()])
    threshold = np.percentile(together, (1 - reserve_p) * 100)
    return {name: torch.tensor(array >= threshold) for name, array in arrays.items()}


@pytest.mark.parametrize("reserve_p", [0.001, 0.1, 0.25, 0.3, 0.5, 0.99, 1])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_masks_equal_numpys_percentile_mask(reserve_p, dtype, monkeypatch):
    torch.manual_seed(0)
    fisher = {
        "spread": (torch.randn(30, 7).double() * 10).exp().T,
        "ties": torch.randint(1, 4, (90,)).double(),
        "scalar": torch.tensor(0.0),
        "empty": torch.zeros(0),
    }
    fisher = {name: values.to(dtype) for name, values in fisher.items()}
    monkeypatch.delattr(torch, "cat")
    assert_close(child_masks(fisher, reserve_p), percentile_masks(fisher, reserve_p))


def test_a_threshold_of_zero_is_reported_and_nan_is_refused():
    with pytest.warns(UserWarning, match="all are kept"):
        assert child_masks({"w": torch.eye(10)}, 0.3)["w"].all()
    with pytest.raises(ValueError, match="finite"):
        child_masks({"w": torch.tensor([1.0, torch.nan])}, 0.3)


@pytest.fixture
def net():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 50), nn.Tanh(), nn.Linear(50, 2)).double()
    return model, [(torch.randn(8, 20).double(), torch.randn(8, 2).double()) for _ in range(2)]


def train(model, optimizer, data):
    """Take a step on each batch, and return how far each parameter moved."""
    before = copy.deepcopy(model.state_dict())
    for x, y in data:

        def closure(x=x, y=y):
            model.zero_grad()
            (loss := F.mse_loss(model(x), y)).backward()
            return loss

        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
    return {name: value - before[name] for name, value in model.state_dict().items()}


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.LBFGS])
def test_only_the_top_entries_of_the_chosen_parameters_move(net, kind):
    model, data = net
    masks = percentile_masks(fisher_diagonal(model, data, F.mse_loss, parameters="*.weight"), 0.2)
    optimizer = kind(model.parameters(), lr=0.1)
    child_tuning(optimizer, model, data, F.mse_loss, reserve_p=0.2, parameters="*.weight")
    moved = {name: change != 0 for name, change in train(model, optimizer, data).items()}
    assert_close({name: moved[name] for name in masks}, masks)
    assert moved["0.bias"].all()
    assert kept_fractions(optimizer) == pytest.approx(
        {name: mask.numpy().mean() for name, mask in masks.items()}
    )


def test_several_optimizers_share_one_threshold(net):
    model, data = net
    built = [torch.optim.SGD(model[0].parameters()), torch.optim.Adam(model[2].parameters())]
    built.append(torch.optim.lr_scheduler.StepLR(built[0], 1))
    assert child_tuning(built, model, data, F.mse_loss) is built
    masks = percentile_masks(fisher_diagonal(model, data, F.mse_loss), 0.3)
    assert kept_fractions(built) == pytest.approx({n: m.numpy().mean() for n, m in masks.items()})


def test_decay_shrinks_masked_entries_as_documented(net):
    model, data = net
    masked = ~percentile_masks(fisher_diagonal(model, data, F.mse_loss), 0.3)["0.weight"]
    start = model[0].weight.detach().clone()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.5)
    train(model, child_tuning(optimizer, model, data, F.mse_loss), data)
    assert_close(model[0].weight[masked], start[masked] * 0.95**2)


def test_random_masks_rescale_change_and_leave_the_global_generator_alone(net):
    model, data = net
    twin, state = copy.deepcopy(model), torch.get_rng_state()
    optimizer = child_tuning(torch.optim.SGD(model.parameters()), model, mode="F", reserve_p=0.25)
    full = train(twin, torch.optim.SGD(twin.parameters()), data[:1])["0.weight"]
    first, second = (train(model, optimizer, data[:1])["0.weight"] for _ in range(2))
    assert_close(first, (first != 0) * full * 4, rtol=1e-9, atol=1e-15)
    assert (first != 0).double().mean() == pytest.approx(0.25, abs=0.05)
    assert ((first != 0) & (second != 0)).double().mean() == pytest.approx(0.25**2, abs=0.03)
    assert kept_fractions(optimizer)["0.weight"] == pytest.approx((second != 0).numpy().mean())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("mode", ["D", "F"])
def test_a_checkpoint_goes_on_with_the_same_masks(net, mode):
    model, data = net

    def make(model):
        fisher = {"data": data, "loss": F.mse_loss} if mode == "D" else {}
        return child_tuning(torch.optim.Adam(model.parameters(), 0.1), model, mode=mode, **fisher)

    train(model, optimizer := make(model), data)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    torch.manual_seed(1)
    resumed = make(twin := copy.deepcopy(model))
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_close(train(twin, resumed, data), train(model, optimizer, data), rtol=0, atol=0)


def test_sparse_gradients_are_masked():
    torch.manual_seed(0)
    model, data = nn.Embedding(4, 5, sparse=True), [(torch.arange(4), torch.zeros(4, 5))]
    largest = percentile_masks({"weight": model.weight.detach().abs()}, 0.3)["weight"]
    optimizer = child_tuning(torch.optim.SparseAdam(model.parameters()), model, data, F.mse_loss)
    assert_close(train(model, optimizer, data)["weight"] != 0, largest)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reserve_p": 30}, "at most 1"),
        ({"reserve_p": 0}, "above 0"),
        ({"mode": "X"}, "'D' .* or 'F'"),
        ({"data": None}, "Pass `data`"),
        ({"mode": "F"}, "Leave out `data`"),
        ({"mode": "F", "data": None, "loss": None, "clip": 1}, "Leave out `clip`"),
        ({"model": nn.Linear(1, 1)}, "holds none"),
    ],
)
def test_bad_options_are_named(net, options, message):
    model, data = net
    given = {"model": model, "data": data, "loss": F.mse_loss} | options
    with pytest.raises(ValueError, match=message):
        child_tuning(torch.optim.SGD(model.parameters()), **given)
