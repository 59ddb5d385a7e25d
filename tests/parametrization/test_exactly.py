"""Each rule is proved by the exact check, which must also fail the nearest wrong rule."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from mupcheck.coord_check import check
from mupcheck.coord_check.schema.supplement import Supplement
from mupcheck.parametrization import Parametrization

INPUTS, TARGETS = torch.randn(2, 256, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def full_rank(width):
    """SOAP's basis is arbitrary outside the span of the gradients, so here they span it all."""
    layers = nn.Linear(16, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(width, 16))


def mlp(width, first=nn.Linear, hidden=nn.Linear, last=nn.Linear):
    layers = first(16, width), nn.Tanh(), hidden(width, width), nn.LayerNorm(width), nn.Tanh()
    return nn.Sequential(*layers, last(width, 16))


def exact(mup, optimizer):
    models = mup.models([16, 64])
    options = {"loss": F.mse_loss, "method": "exact", "progress": False}
    return check(models, [(INPUTS, TARGETS)] * 8, optimizer=optimizer, **options)


@pytest.mark.parametrize(
    ("name", "options", "wrong"),
    [
        ("lion", {"lr": 1e-3}, "sgd"),
        ("adafactor", {"lr": 1e-2}, "lion"),
        ("lamb", {"lr": 1e-2}, "adamw"),
        ("shampoo", {"lr": 1e-2}, "lion"),
    ],
)
def test_an_optimizer_passes_under_its_own_rule_and_no_other(name, options, wrong):
    if name != "adafactor":
        pytest.importorskip("pytorch_optimizer")
    mup = Parametrization(mlp, 16)
    report = exact(mup, partial(mup.optimizer, name=name, **options))
    assert report.verdict == "pass", report

    def misruled(model):
        kind = type(mup.optimizer(model, name, **options))
        return mup.scale_optimizer(model, kind(model.parameters(), **options), rule=wrong)

    assert exact(mup, misruled).verdict != "pass"


@pytest.mark.filterwarnings('ignore:The rule "soap"')
@pytest.mark.parametrize(("name", "is_exact"), [("soap", True), ("soap_full_rank", False)])
def test_soaps_published_rule_is_exact_on_a_twin_which_proves_nothing(name, is_exact):
    pytest.importorskip("pytorch_optimizer")
    mup = Parametrization(full_rank, 16)
    # Epsilon must hide the rounding errors in directions that no gradient has.
    optimizer = partial(mup.optimizer, name=name, lr=1e-3, eps=1e-5)
    options = {"optimizer": optimizer, "loss": F.mse_loss, "progress": False}
    report = check(mup.models([16, 32, 64]), [(INPUTS, TARGETS)] * 8, **options)
    assert [found.kind for found in report.findings] == ["basis-unsettled"], report
    errors = [use.steps[0].error for use in Supplement.of(report.data).twin.uses]
    assert (errors == pytest.approx([0] * 6, abs=0.1)) == is_exact


@pytest.mark.parametrize(("rule", "verdict"), [("adamw", "pass"), ("sgd", "fail")])
def test_an_optimizer_whose_first_step_only_fills_its_state_is_judged_by_its_second(rule, verdict):
    adopt, mup = pytest.importorskip("pytorch_optimizer").ADOPT, Parametrization(mlp, 16)

    def optimizer(model):
        built = adopt(model.parameters(), 3e-3, weight_decay=0.1, weight_decouple=True, eps=1e-12)
        return mup.scale_optimizer(model, built, rule=rule)

    options = {"optimizer": optimizer, "loss": F.mse_loss, "progress": False}
    report = check(mup.models([16, 32, 64]), [(INPUTS, TARGETS)] * 8, **options)
    assert report.verdict == verdict, report


def test_on_fresh_batches_soaps_hidden_update_is_held_by_the_full_rank_rule_alone():
    pytest.importorskip("pytorch_optimizer")
    mup = Parametrization(full_rank, 32)

    def update(name, width):
        model = mup.model(width)
        optimizer, start = mup.optimizer(model, name, lr=1e-3), model[2].weight.detach().clone()
        for x, y in zip(INPUTS.split(32), TARGETS.split(32), strict=True):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
        return F.linear(model[:2](INPUTS), model[2].weight - start).std().item()

    base = update("soap_full_rank", 32)
    assert update("soap_full_rank", 288) == pytest.approx(base, rel=0.25)
    with pytest.warns(UserWarning, match="soap_full_rank"):
        assert update("soap", 288) == pytest.approx(3 * base, rel=0.25)


def normed(fan_in, fan_out, dim=0, std=None):
    layer = nn.Linear(fan_in, fan_out)
    if std:
        nn.init.normal_(layer.weight, std=std)
    return weight_norm(layer, dim=dim)


def old_normed(fan_in, fan_out):
    with pytest.warns(FutureWarning):
        return nn.utils.weight_norm(nn.Linear(fan_in, fan_out))


@pytest.mark.parametrize(("name", "lr"), [("adamw", 3e-3), ("sgd", 0.05)])
@pytest.mark.parametrize(
    "layer", [normed, partial(normed, dim=1, std=0.2), partial(normed, dim=None), old_normed]
)
def test_weight_norm_in_every_role(layer, name, lr):
    mup = Parametrization(partial(mlp, first=layer, hidden=layer, last=layer), 16)
    report = exact(mup, partial(mup.optimizer, name=name, lr=lr))
    assert report.verdict == "pass", report


class Equalized(nn.Module):
    """A layer with its own 1/sqrt(fan-in), on its weight, its input or its output."""

    def __init__(self, fan_in, fan_out, place):
        super().__init__()
        self.layer, self.place, self.factor = nn.Linear(fan_in, fan_out), place, fan_in**-0.5
        nn.init.normal_(self.layer.weight)

    def forward(self, x):
        if self.place == "weight":
            return F.linear(x, self.layer.weight * self.factor, self.layer.bias)
        if self.place == "input":
            return self.layer(x * self.factor)
        return self.layer(x) / torch.tensor(1 / self.factor)


@pytest.mark.parametrize("place", ["weight", "input", "output"])
def test_a_models_own_width_factor_counts_once(place):
    layer = partial(Equalized, place=place)
    mup = Parametrization(partial(mlp, hidden=layer, last=layer), 16)
    report = exact(mup, partial(mup.optimizer, lr=3e-3))
    assert report.verdict == "pass", report


def test_a_factor_that_belongs_to_a_norm_is_left_alone():
    class Normed(nn.Linear):
        def forward(self, x):
            return super().forward(F.normalize(x, dim=-1) * x.shape[-1] ** 0.5)

    mup = Parametrization(partial(mlp, hidden=Normed), 16)
    report = exact(mup, partial(mup.optimizer, lr=3e-3))
    assert report.verdict == "pass", report


def test_a_product_written_as_a_sum_is_a_product():
    class Summed(nn.Module):
        def __init__(self, fan_in, fan_out):
            super().__init__()
            self.matrix = nn.Parameter(torch.randn(fan_in, fan_out) / fan_in**0.5)

        def forward(self, x):
            return (x[..., None] * self.matrix).sum(-2)

    table = Parametrization(partial(mlp, first=Summed, hidden=Summed, last=Summed), 16).explain(64)
    assert list(table.role[table.name.str.endswith("matrix")]) == ["input", "hidden", "readout"]


def latent(fan_in, fan_out):
    return nn.Sequential(nn.Linear(fan_in, 12, False), nn.RMSNorm(12), nn.Linear(12, fan_out))


def test_a_normalized_latent_of_fixed_rank_starts_at_full_size():
    mup = Parametrization(partial(mlp, hidden=latent), 16)
    roles = mup.explain(64).set_index("name").role
    assert (roles["2.0.weight"], roles["2.2.weight"]) == ("hidden", "input")
    report = exact(mup, partial(mup.optimizer, lr=3e-3))
    assert report.verdict == "pass", report
