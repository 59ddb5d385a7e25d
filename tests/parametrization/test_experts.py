"""The rules along experts, against a model whose experts are copies of a smaller one's."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from mixtures import Net, batches

from mupcheck.parametrization import SCHEMES, Parametrization
from mupcheck.transfer import build_target, target_settings


def factors(mup, experts, optimizer="adamw"):
    return mup.explain(16, optimizer, experts=experts).set_index("name")


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("gates", ["sigmoid", "softmax", "normalized"])
def test_copies_of_the_experts_train_as_the_base_model_does(gates, optimizer):
    mup = Parametrization(partial(Net, gates=gates), 16, base_experts=4)
    few, many = mup.model(16).double(), mup.model(16, experts=16).double()
    with torch.no_grad():
        for (name, own), base in zip(many.named_parameters(), few.parameters(), strict=True):
            share = 1 / 4 if gates == "sigmoid" and name.endswith("down") else 1
            own.copy_(share * base.repeat_interleave(len(own) // len(base), 0))
    options = {"lr": 0.05, "weight_decay": 0.1} | ({"eps": 1e-3} if optimizer == "adamw" else {})
    losses = []
    for model in (few, many):
        trainer = mup.optimizer(model, optimizer, **options)
        for x, y in batches(16, 4):
            trainer.zero_grad()
            (loss := F.cross_entropy(model(x.double()), y)).backward()
            trainer.step()
        losses.append(loss.item())
    assert losses[1] == pytest.approx(losses[0], rel=1e-9)


@pytest.mark.parametrize(
    ("options", "multiplier"),
    [
        ({"gates": "sigmoid"}, 1 / 4),
        ({"gates": "sigmoid", "top_k": 2}, 1),
        ({"gates": "normalized"}, 1),
        ({"gates": "softmax", "top_k": 2}, 1),
    ],
)
def test_the_gates_sum_is_folded_into_each_experts_last_layer(options, multiplier):
    mup = Parametrization(partial(Net, spelling="list", **options), 16, base_experts=4)
    table = factors(mup, 16)
    last = table.index.str.contains(r"ffn\.\d+\.2\.")
    assert last.sum() == 32
    assert table["lr"][last].tolist() == pytest.approx([multiplier] * 32)
    assert table["init"][last].tolist() == pytest.approx([multiplier] * 32)
    assert (table["lr"][~last] == 1).all()


def test_gates_that_the_model_scales_itself_are_not_scaled_again():
    def build(width, experts):
        model = Net(width, experts=experts)
        model.blocks[0].mixture.multiplier = 4 / experts
        return model

    assert (factors(Parametrization(build, 16, base_experts=4), 16)["lr"] == 1).all()


def test_an_init_that_follows_the_count_is_undone():
    def build(width, experts):
        model = Net(width, experts=experts, gates="normalized")
        torch.nn.init.normal_(model.blocks[0].mixture.up, std=1 / experts)
        return model

    model = Parametrization(build, 16, base_experts=4).model(16, experts=32)
    assert model.blocks[0].mixture.up.std().item() == pytest.approx(1 / 4, rel=0.05)


def test_a_scheme_may_tie_the_experts_rate_to_their_share_of_tokens():
    scheme = replace(SCHEMES["mup"], expert_lr=0.5)
    mup = Parametrization(partial(Net, top_k=2), 16, scheme, base_experts=4)
    lrs = factors(mup, 16)["lr"]
    assert (lrs["blocks.0.mixture.up"], lrs["blocks.0.mixture.router.weight"]) == (0.5, 1)


def test_mistakes_name_their_fix():
    with pytest.raises(ValueError, match="pass base_experts="):
        Parametrization(partial(Net, experts=4), 16).model(16, experts=8)
    with pytest.raises(ValueError, match="build must use that keyword"):
        Parametrization(lambda width, experts: Net(width, experts=4), 16, base_experts=4)
    with pytest.raises(ValueError, match="32 has two"):
        Parametrization(Net, 16, base_experts=4).path_models([(32, None, 4), (32, None, 8)])


def target(mup, **sizes):
    return target_settings(mup, 64, lr=0.01, base_batch_size=8, base_steps=10, **sizes)


def test_a_target_says_what_the_rules_do_not_cover(tmp_path):
    with pytest.warns(UserWarning, match="pass base_experts="):
        hidden = Parametrization(lambda width: Net(width, experts=width // 4), 16)
    (warning,) = target(hidden).warnings
    assert "number of experts grows with width" in warning

    sparser = target(Parametrization(partial(Net, top_k=2), 16, base_experts=4), experts=16)
    assert "experts" in sparser.rules["empirical"]
    assert ["2/16" in warning for warning in sparser.warnings] == [True]

    alike = target(Parametrization(Net, 16, base_experts=4), experts=16)
    assert (alike.warnings, alike.extrapolation["top_k"]) == ([], 4)
    model, _ = build_target(alike.save(tmp_path), Net)
    # Half of it for the width, and a quarter for the top-k.
    assert model.blocks[0].mixture.down.std().item() == pytest.approx(16**-0.5 / 8, rel=0.05)
