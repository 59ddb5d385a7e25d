from pathlib import Path

import pandas as pd
import pytest

from mupcheck.configs.loader import load_config

pytest.importorskip("optuna")
pytestmark = pytest.mark.usefixtures("no_figures")

TINY = ["steps=3", "sweep.validation_batches=1", "tune.trials=3", "tune.finalists=1"]
TINY += ["tune.seeds=1", "--out", "out"]


def test_the_tuned_config_trains_to_the_loss_that_was_reported(mupcheck, net, monkeypatch):
    space = ["tune.space.sweep.warmup=0..0.5", "tune.space.optimizer.weight_decay=null"]
    command = ["tune", *net(), *TINY, *space, "optimizer.lr=1e-4", "--json"]
    report = mupcheck(*command).json
    tunables = ["init_scale", "embedding_multiplier", "output_multiplier", "lr_factors.input"]
    assert {*report["best"]} == {
        "optimizer.lr",
        "sweep.warmup",
        *(f"scaling.{n}" for n in tunables),
    }
    assert (report["size"], report["check"][:4]) == (32, "PASS")
    assert report["winner"] != 0
    assert mupcheck("judge", "out", "--json").json == report
    assert "steps: 3 -> 4" in mupcheck(*command, "steps=4", status=2).stderr

    monkeypatch.chdir("out")
    lr = report["best"]["optimizer.lr"]
    grid = [f"sweep.values={lr / 2},{lr},{lr * 2}", "widths=32", "seeds=2", "sweep.extend=0"]
    mupcheck("sweep", "config.yaml", *grid, "--out", "again", status=3)
    assert pd.read_csv("again/sweep.csv")["loss"][3] == pytest.approx(report["loss"], abs=1e-9)
    assert load_config("config.yaml").steps is None


def test_adamws_learning_rate_is_searched_beside_muons_and_reaches_the_target(mupcheck, net):
    muon = ["optimizer.name=muon", "optimizer.lr=0.02", "tune.check=false"]
    held = ["init_scale", "embedding_multiplier", "output_multiplier", "lr_factors.input"]
    muon += [f"tune.space.scaling.{name}=null" for name in held]
    best = mupcheck("tune", *net(), *TINY, *muon, "--json").json["best"]
    rates = pd.read_csv("out/trials.csv")["optimizer.options.adamw_lr"]
    assert (rates[0], rates.nunique()) == (0.02, 3)
    groups = mupcheck("transfer", "out", "--width", 64, "--json").json["groups"]
    tuned = {"muon": best["optimizer.lr"], "adamw": best["optimizer.options.adamw_lr"]}
    assert {own["optimizer"]: own["lr"] for own in groups} == pytest.approx(tuned)


def test_a_broken_model_is_reported_and_not_tuned(mupcheck):
    broken = ["tune", "mlp", "widths=32,64,128", *TINY, "scaling.rules.hidden.adam_lr=0"]
    assert "hidden.0.weight" in mupcheck(*broken, "--json", status=1).json["findings"][0]["names"]
    assert not Path("out/config.yaml").exists()
    assert "[unchecked]" in mupcheck(*broken, "tune.check=false").stdout
    assert not Path("out/failed-check").exists()


def test_a_search_can_be_anchored_at_the_target(mupcheck, net):
    sizes = ["base_width=256", "tune.width=32", "tune.default_space=false"]
    report = mupcheck("tune", *net(), *TINY, *sizes, "tune.space.lr=1e-3..1e-2", "--json").json
    assert (report["size"], report["check"][:4]) == (32, "PASS")
    target = mupcheck("transfer", "out", "--width=256", "--json").json
    assert {group["lr"] for group in target["groups"]} == {report["best"]["optimizer.lr"]}
    assert load_config("gpt", for_search=True).base_width is None


@pytest.mark.parametrize(
    ("typed", "width"),
    [
        ([], 64),
        (["widths=256,512"], 256),
        (["base_width=96", "widths=32,64"], 96),
        (["tune.width=48", "widths=32"], 48),
    ],
)
def test_the_users_width_beats_the_presets(typed, width):
    assert load_config("gpt", typed, for_search=True).tune.width == width


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune mlp seeds=2", "Write tune.seeds"),
        ("tune mlp sweep.values=1,2", "no effect on a search"),
        ("tune mlp tune.space.widths=[1,2]", "no setting of a single run"),
        ("tune mlp tune.space.optimizer.lr=0.1", "Write a rising range"),
        ("tune mlp tune.space.optimizer.lr=0..1", "above 0"),
        ("tune mlp tune.space.optimizer.rl=0.1..1", "Unknown key optimizer.rl"),
        ("tune mlp tune.space.scaling.attention_multiplier=1..2", "no softmax attention"),
        ("tune mlp tune.default_space=false", "nothing to search"),
        ("run mlp tune.trials=3", "no effect on a check"),
        ("sweep mlp tune.trials=3", "no effect on a sweep"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(mupcheck, arguments, message):
    assert message in mupcheck(*arguments.split(), status=2).stderr
    assert not Path("mupcheck-out").exists()
