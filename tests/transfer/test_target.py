import copy
import json
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import unusual_models as zoo
from torch import nn
from torch.testing import assert_close

from mupcheck.models import gpt
from mupcheck.parametrization import Parametrization, apply_settings
from mupcheck.transfer import build_target, scale_settings, target_settings

BUILD = partial(gpt.build, vocabulary=zoo.VOCABULARY, heads=2, bias=True)
TUNED = {"init_scale": 0.7, "embedding_multiplier": 3.0, "output_multiplier": 2.0}
TUNED |= {"attention_multiplier": 1.5, "lr_factors": {"blocks.1.*": 2.0}, "no_decay": "*.bias"}
PROXY = {"lr": 0.01, "base_batch_size": 4, "base_steps": 100, "sequence_length": 8}
ADAM = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-8, "betas": (0.9, 0.99)}


@pytest.fixture(scope="module")
def mup():
    torch.manual_seed(0)
    return Parametrization(BUILD, 16, "completep", base_depth=2, **TUNED)


def test_a_notebook_shows_the_settings_and_a_name_stays_text(mup):
    target = target_settings(mup, 64, **PROXY)
    target.groups[0]["patterns"] = ["<b>"]
    words = re.sub("<[^>]*>", " ", target._repr_html_()).split()
    # Four times as wide, the hidden layers get a quarter of 0.01.
    assert {"proxy", "16", "target", "64", "0.0025", "&lt;b&gt;"} <= set(words)


def trained(model, optimizer):
    for step in range(3):
        optimizer.zero_grad()
        zoo.token_loss(model(zoo.tokens(seed=step)), zoo.tokens(seed=9)).backward()
        optimizer.step()
    return model(zoo.tokens())


@pytest.mark.parametrize(
    ("rule", "lr", "weight_decay", "eps", "betas"),
    [
        ("sqrt_timescale", 0.02, 0.1 * 2 / 16, 1e-8, (0.9, 0.99)),
        ("sde", 0.02, 0.1, 0.5e-8, (0.6, 0.96)),
        ("completed_p", 0.005, 0.05, 2e-8, (0.975, 0.9975)),
        ("sqrt_horizon", 0.02 * 16**-0.32, 0.1, 1e-8, (0.9, 0.99)),
        ("power_lines", 0.01, 0.1 * 4 / 16 * (16 / 2) ** 0.527, 1e-8, (0.9, 0.99)),
        ("linear", 0.04, 0.1 / 16, 1e-8, (0.9, 0.99)),
        ("none", 0.01, 0.1, 1e-8, (0.9, 0.99)),
    ],
)
def test_each_rule_at_four_times_the_batch_and_sixteen_times_the_tokens(
    rule, lr, weight_decay, eps, betas
):
    scaled = scale_settings(ADAM, rule, batch_ratio=4, token_ratio=16, size_ratio=2)
    found = (scaled["lr"], scaled["weight_decay"], scaled["eps"], *scaled["betas"])
    assert found == pytest.approx((lr, weight_decay, eps, *betas), rel=1e-9, abs=0)


def test_a_beta_that_would_leave_its_range_is_refused():
    with pytest.raises(ValueError, match=r"beta of 0.9 to -0.6, outside \[0, 1\)"):
        scale_settings(ADAM, "sde", batch_ratio=16)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "muon", "adafactor"])
def test_the_file_trains_as_the_parametrization_does(mup, optimizer, tmp_path):
    torch.manual_seed(0)
    file = target_settings(mup, 32, optimizer, depth=3, weight_decay=0.3, **PROXY).save(tmp_path)
    model, from_file = build_target(file, BUILD)
    expected = mup.model(32, 3)
    for (name, own), other in zip(model.named_parameters(), expected.parameters(), strict=True):
        if own.ndim == 2:
            assert own.std().item() == pytest.approx(other.std().item(), rel=0.08), name
    expected.load_state_dict(model.state_dict())
    own = mup.optimizer(expected, optimizer, lr=0.01, weight_decay=0.3)
    assert_close(trained(model, from_file), trained(expected, own))


def test_the_plain_torch_recipe_in_the_docs_trains_identically(mup, tmp_path, monkeypatch):
    page = Path(__file__).parents[2].joinpath("docs", "transfer.md").read_text()
    recipe = re.search(r"## In plain torch.*?```py\n(.*?)```", page, re.DOTALL)[1]
    assert "mupcheck" not in recipe
    target = target_settings(mup, 64, depth=3, batch_size=16, tokens=10**5, **PROXY)
    monkeypatch.chdir(target.save(tmp_path).parent)
    torch.manual_seed(0)
    exec(recipe, plain := {"model": BUILD(64, 3)})
    torch.manual_seed(0)
    expected = trained(*build_target("target.json", BUILD))
    assert_close(trained(plain["model"], plain["optimizer"]), expected)


@pytest.mark.parametrize(
    ("edit", "build", "message"),
    [
        (lambda file: None, None, "model of your own"),
        (lambda file: None, partial(BUILD, expansion=2), "this one has"),
        (lambda file: None, partial(BUILD, bias=False), "another model"),
        (lambda file: file["groups"].pop(), BUILD, "exactly one group"),
        (lambda file: file["groups"][0].update(lr="fast"), BUILD, "lr must be above 0"),
        (lambda file: file["multipliers"][0].update(on="weight"), BUILD, "cannot be on"),
        (lambda file: file.pop("target"), BUILD, "damaged"),
        (lambda file: file.update(kind="sweep"), BUILD, "not a file that"),
    ],
)
def test_a_file_that_does_not_fit_the_model_is_refused(mup, edit, build, message, tmp_path):
    document = target_settings(mup, 32, **PROXY).to_dict()
    edit(document)
    (tmp_path / "target.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=message):
        build_target(tmp_path, build)


@pytest.mark.parametrize(("steps", "lr"), [(1, 1e-5), (5, 1e-4), (10, 3e-3), (40, 0.03)])
def test_trained_weights_are_never_rescaled(steps, lr):
    settings = Parametrization(BUILD, 16).settings(64, lr=lr)
    optimizer = apply_settings(model := BUILD(64), settings)
    for step in range(steps):
        optimizer.zero_grad()
        zoo.token_loss(model(zoo.tokens(seed=step)), zoo.tokens(seed=step)).backward()
        optimizer.step()
    resumed = BUILD(64)
    resumed.load_state_dict(model.state_dict())
    if steps <= 10:  # They still have their init's size.
        apply_settings(resumed, settings)
    else:
        with pytest.raises(ValueError, match=r"look trained.*trained=True"):
            apply_settings(resumed, settings)
        apply_settings(resumed, settings, trained=True)
    assert torch.equal(resumed(zoo.tokens()), model(zoo.tokens()))


@pytest.mark.parametrize("width", [16, 32, 128])
@pytest.mark.parametrize("build", [BUILD, zoo.mlp, zoo.TorchEncoder])
def test_new_weights_are_never_taken_for_trained(build, width):
    settings = Parametrization(build, 16).settings(width, lr=0.01)
    for seed in range(10):
        torch.manual_seed(seed)
        assert apply_settings(build(width), settings).param_groups


def test_a_frozen_pretrained_part_is_left_alone(tmp_path):
    pretrained = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))).requires_grad_(False)

    def build(width):
        return nn.Sequential(copy.deepcopy(pretrained), nn.Linear(8, width), nn.Linear(width, 4))

    document = target_settings(Parametrization(build, 16), 64, **PROXY).to_dict()
    for group in document["groups"]:  # A file may give them an init all the same.
        group["init_std"] = group["init_std"] or 0.1
    (tmp_path / "target.json").write_text(json.dumps(document))
    model, _ = build_target(tmp_path, build)
    assert_close(model[0].state_dict(), pretrained.state_dict(), rtol=0, atol=0)


def test_settings_that_cannot_train_are_refused_and_steep_ones_are_named():
    transfer = partial(target_settings, Parametrization(BUILD, 16), 64, **PROXY)
    with pytest.raises(ValueError, match="learning rate x weight decay is 2 for"):
        transfer(weight_decay=2.0, batch_size=400)  # 0.01 x 10, and 2 x 10.
    with pytest.raises(ValueError, match=r"learning rate of .* is 2, and adamw"):
        transfer(lr=8.0)
    assert "is 1.77" in transfer(lr=1.77).warnings[0]
    assert not transfer(optimizer="sgd", lr=1.77).warnings
