"""An optimizer's rule is measured, and the expected values are those of its formula."""

from functools import partial

import pytest
import torch
from torch import optim
from torch.optim.optimizer import register_optimizer_step_pre_hook
from zoo.optimizers import Lamb, Lion, Muon

from mupcheck.coord_check.engines import PendingUpdate
from mupcheck.coord_check.runs.hyperparameters import settings_of
from mupcheck.parametrization import UPDATE_RULES


def settings(kind, shape=(3, 5), **group):
    weight = torch.nn.Parameter(torch.ones(shape))
    optimizer = kind([{"params": [weight], **group}], lr=1e-3, weight_decay=0.25)
    (group,) = optimizer.param_groups
    update = PendingUpdate(parameter=weight, gradient=weight, optimizer=optimizer, group=group)
    found = settings_of(update)
    assert not optimizer.state
    assert found.pop("lr") == 1e-3
    return found


SIGNS = {"gradient_power": 0, "weight_power": 0, "entrywise": 1}
COUPLED, DECOUPLED = {"l2_decay": 0.25}, {"weight_decay": 0.25}


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (optim.Adam, SIGNS | COUPLED | {"eps": 1e-8}),
        (partial(optim.AdamW, eps=0.1), SIGNS | DECOUPLED | {"eps": 0.1}),
        (optim.Adamax, SIGNS | COUPLED | {"eps": 1e-8}),
        # Its step is g sqrt(eps) / sqrt(0.1 g^2 + eps).
        (optim.Adadelta, SIGNS | COUPLED | {"eps": (1e-6 / 0.1) ** 0.5, "sized_by_eps": 1}),
        # Its first step is g / (0.1 |g| + eps).
        (optim.RMSprop, SIGNS | COUPLED | {"eps": 1e-7}),
        (Lion, SIGNS | DECOUPLED | {"eps": 0}),
        (Lamb, SIGNS | DECOUPLED | {"weight_power": 1}),
        (optim.SGD, SIGNS | DECOUPLED | {"gradient_power": 1, "momentum": 0}),
        (optim.RAdam, SIGNS | DECOUPLED | {"gradient_power": 1, "starts_as_sgd": 1}),
    ],
)
def test_the_rule(kind, expected):
    assert settings(kind) == pytest.approx(expected, rel=1e-3, abs=1e-15)


def test_one_optimizer_with_a_rule_for_each_group():
    assert settings(Muon, is_hidden=True) == {"gradient_power": 0, "weight_power": 0} | DECOUPLED
    assert settings(Muon, is_hidden=False) == SIGNS | DECOUPLED | {"eps": 1e-8}


@pytest.mark.parametrize(
    ("shape", "axes"), [((6, 5, 3), (0, 1)), ((9, 6, 5), (1, 2)), ((3, 2, 6, 5), (2, 3))]
)
def test_a_muon_is_not_entrywise_however_it_cuts_a_tensor_into_matrices(shape, axes):
    muon = partial(UPDATE_RULES["muon"].implementation, adjust_lr_fn="match_rms_adamw")
    found = settings(muon, shape, matrix_axes=axes)
    assert found == {"gradient_power": 0, "weight_power": 0, "ns_steps": 5} | DECOUPLED


def test_an_optimizer_that_cannot_be_built_again_has_no_rule():
    class Bound(optim.Adam):
        def __init__(self, params, secret, **options):
            super().__init__(params, **options)

    assert settings(partial(Bound, secret=1)) == DECOUPLED


def test_measuring_calls_no_hook_and_draws_no_random_number():
    class Noisy(optim.SGD):
        def step(self):
            torch.rand(1)
            super().step()

    calls, state = [], torch.get_rng_state()
    with register_optimizer_step_pre_hook(lambda *arguments: calls.append(arguments)):
        assert settings(Noisy)["gradient_power"] == 1
    assert not calls
    assert torch.equal(state, torch.get_rng_state())
