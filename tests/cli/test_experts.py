"""Experts and joint paths through the commands."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch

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


def test_a_sweep_follows_a_path(mupcheck):
    path = ["sweep.widths=32,64", "base_width=32", "depths=1,2", "experts=2,4", "--json"]
    grid = [
        "steps=2",
        "sweep.values=0.001,0.002,0.004",
        "sweep.extend=0",
        "sweep.validation_batches=1",
    ]
    grid.append("sweep.parametrizations=completep")
    result = mupcheck("sweep", "moe", *path, *grid, status=3)
    assert (result.json["config"]["base_depth"], result.json["config"]["base_experts"]) == (1, 2)
    # The same widths would now stand for other models.
    moved = mupcheck("sweep", "moe", *path, *grid, "sweep.widths=64,128", status=2)
    assert "widths: [32, 64] -> [64, 128]" in moved.output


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
        progress=False,
    )
    assert report.verdict == "pass", str(report)
    assert "depth from 1 to 4, experts from 4 to 16" in report.warnings[0].summary
