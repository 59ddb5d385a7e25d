import json
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from mupcheck.coord_check import check
from mupcheck.models import LOSSES, text
from mupcheck.transfer import build_target

PROXY = """
preset: gpt
base_width: 32
steps: 200
data: {batch_size: 4}
optimizer: {lr: 0.01, weight_decay: 0.1}
scaling: {embedding_multiplier: 2, attention_multiplier: 3, init_scale: 0.5}
"""


@pytest.fixture
def transfer(mupcheck):
    Path("tuned").mkdir()
    Path("tuned/config.yaml").write_text(PROXY)
    return lambda *arguments, **options: mupcheck("transfer", "tuned", *arguments, **options)


def group_of(target, name):
    (group,) = (g for g in target["groups"] if any(fnmatchcase(name, p) for p in g["patterns"]))
    return group


def test_settings_are_absolute_and_nothing_is_allocated(transfer):
    target = transfer("--width", 2**20, "--batch-size", 16, "--tokens", "256k", "--json").json
    assert target == json.loads(Path("mupcheck-out/tuned-transfer/target.json").read_text())
    m = 2**15
    assert (target["base"]["tokens"], target["target"]["steps"]) == (200 * 4 * 32, 500)
    assert (
        target["extrapolation"] | {"width": m, "batch_size": 4, "tokens": 10}
        == target["extrapolation"]
    )
    hidden = group_of(target, "blocks.1.mlp.up.weight")
    assert [hidden[key] for key in ("lr", "weight_decay", "eps", "init_std")] == pytest.approx(
        [0.01 * 2 / m, 0.1 * m * 2 / 10, 1e-8 / m, 0.5 * (3 * 2**20) ** -0.5], rel=1e-5, abs=0
    )
    assert hidden["betas"] == [0.9, 0.999]
    assert group_of(target, "norm.weight")["init_std"] is None
    assert {tuple(own["patterns"]): own["value"] for own in target["multipliers"]} == {
        ("embed.tokens", "embed.positions"): 2,
        ("head",): 1 / m,
        ("blocks.*.attn",): 3 / 4,
    }


def test_a_larger_batch_keeps_the_tokens_and_a_new_depth_needs_a_rule(transfer):
    shown = transfer("--width", 64, "--batch-size", 16, "--depth", 4).stdout
    assert "25,600   50" in shown
    assert "empirical" in shown
    assert "Width rule: mup. Depth rule: none" in shown
    assert "completep" in shown
    assert len(shown.splitlines()) <= 24
    deep = transfer("parametrization=completep", "--width", 64, "--depth", 4, "--json").json
    assert not deep["warnings"]
    assert deep["multipliers"][-1]["value"] == 1 / 2


@pytest.mark.parametrize("is_edited", [False, True])
def test_the_target_passes_the_exact_check_against_the_proxy(transfer, is_edited):
    for width in (32, 128):
        transfer("--width", width, "--out", width)
    if is_edited:
        target = json.loads(Path("128/target.json").read_text())
        group_of(target, "blocks.0.mlp.down.weight")["lr"] *= 2
        Path("128/target.json").write_text(json.dumps(target))

    def factory(width):
        model, model.optimizer = build_target(str(width))
        return model

    report = check(
        {width: lambda width=width: factory(width) for width in (32, 128)},
        text().batches(4),
        optimizer=lambda model: model.optimizer,
        loss=LOSSES["auto"],
        method="exact",
        progress=False,
    )
    assert report.verdict == ("fail" if is_edited else "pass"), report


def test_a_transformers_target_is_the_whole_architecture_and_can_be_exported(mupcheck):
    transformers = pytest.importorskip("transformers")
    from mupcheck.hf_adapter import export

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3}
    transformers.LlamaConfig(vocab_size=300, num_attention_heads=8, **sizes).save_pretrained("own")
    mupcheck("transfer", "hf", "model.config=own", "base_width=64", "--width", 256, "--out", "big")
    model, _ = build_target("big")
    assert {key: getattr(model.config, key) for key in sizes} == sizes
    assert model.model.layers[2].mlp.up_proj.weight.std().item() == pytest.approx(0.01, rel=1e-3)
    export(model, "plain")
    tokens = torch.arange(8).view(2, 4)
    assert_close(type(model).from_pretrained("plain")(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--batch-size 64 --rule sde", "outside [0, 1)"),
        ("--rule cube", "--rule"),
        ("--tokens lots", "2e9"),
        ("--tokens 100", "shorter than one batch"),
        ("parametrization=sp", "no settings to hand over"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(transfer, arguments, message):
    assert message in transfer("--width", 64, *arguments.split(), status=2).stderr
    assert not Path("mupcheck-out").exists()


def test_the_warnings_of_the_search_reach_the_target(transfer):
    warning = {"kind": "unchecked", "summary": "These values may not transfer.", "advice": ""}
    report = {"format_version": 1, "kind": "search", "findings": [], "warnings": [warning]}
    Path("tuned/report.json").write_text(json.dumps(report))
    shown = transfer("--width", 64, "--out", "big", "optimizer.name=muon").stdout
    assert "may not transfer" in json.loads(Path("big/target.json").read_text())["warnings"][0]
    assert "may not transfer" in shown
    rows = [line.split() for line in shown.splitlines() if line.startswith(("hidden", "input"))]
    assert {(row[0], row[-5]) for row in rows} == {("hidden", "muon"), ("input", "adamw")}
