"""Experts and joint paths through the commands."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch

from mupcheck.cli.experiment import Experiment
from mupcheck.configs.loader import load_config
from mupcheck.coord_check import check
from mupcheck.models import text
from mupcheck.transfer import build_target

pytestmark = pytest.mark.usefixtures("no_figures")

MIXTRAL = {"model_type": "mixtral", "hidden_size": 32, "intermediate_size": 16, "vocab_size": 256}
MIXTRAL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
MIXTRAL |= {"num_local_experts": 4, "num_experts_per_tok": 2}


def test_the_preset_passes_and_its_control_has_unscaled_gates(mupcheck):
    result = mupcheck("compare", "experts", "experts=2,8", "method=exact", "steps=2", "--json").json
    (finding,) = result["sp"]["findings"]
    assert (finding["kind"], finding["is_tried"]) == ("gates-unscaled", True)


def test_a_sweep_goes_along_experts(mupcheck):
    grid = ["steps=2", "sweep.values=0.001,0.002,0.004", "sweep.extend=0", "sweep.experts=2,4"]
    grid += ["sweep.validation_batches=1", "sweep.parametrizations=mup", "--json"]
    report = mupcheck("sweep", "experts", *grid, status=3).json
    assert [best["size"] for best in report["transfers"]["mup"]["optima"]] == [2, 4]


def test_a_path_has_its_base_on_it_and_ties_its_stored_runs_to_the_widths():
    path = ["widths=32,64,128", "base_width=64", "depths=1,1,2", "experts=2,4,8"]
    experiment = Experiment(load_config("moe", path))
    assert (experiment.parametrization.base_depth, experiment.parametrization.base_experts) == (
        1,
        4,
    )
    assert len(experiment.models[128]().blocks[1].mlp.experts) == 8
    assert (experiment.config.free_sizes, load_config("moe").free_sizes) == ((), ("widths",))


def test_the_targets_of_a_transformers_config_pass_along_their_path(mupcheck):
    pytest.importorskip("transformers")
    Path("config.json").write_text(json.dumps(MIXTRAL))
    proxy = ["hf", "model.config=config.json", "model.options.fixed_top_k=false", "widths=32"]
    proxy += ["parametrization=completep", "optimizer.lr=0.003"]
    for width, depth, experts in [(32, 1, 4), (64, 2, 8), (128, 4, 16)]:
        sizes = ["--width", width, "--depth", depth, "--experts", experts]
        target = mupcheck("transfer", *proxy, *sizes, "--out", width, "--json").json
    assert (target["extrapolation"]["top_k"], target["warnings"]) == (4, [])
    assert target["model"]["config"]["num_local_experts"] == 16

    optimizers = {}

    def build(width):
        model, optimizers[model] = build_target(str(width))
        return model

    rows = [text().batch(step, 4)[0] for step in range(12)]
    report = check(
        {width: partial(build, width) for width in (32, 64, 128)},
        [{"input_ids": own, "labels": own} for own in rows],
        optimizer=optimizers.get,
        device=torch.device("cpu"),
        method="statistical",
        steps=2,
        seeds=2,
        progress=False,
    )
    assert report.verdict == "pass", str(report)
    assert "depth from 1 to 4, experts from 4 to 16" in report.warnings[0].summary
