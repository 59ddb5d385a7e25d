"""The command line under launchers, and ``mupcheck neox`` without a checkout."""

import json
from unittest import mock

import pytest
import ranks
from typer.testing import CliRunner

from mupcheck.cli.app import app
from mupcheck.megatron_adapter.neox.stand_in import StandIn

CONFIG = """{
  "hidden-size": 2048, "num-layers": 24, "num-attention-heads": 16, "pipe-parallel-size": 2,
  "pos-emb": "rotary", "no-weight-tying": true, "gpt-j-residual": true,
  "init_method": "small_init", "output_layer_init_method": "wang_init",
  "optimizer": {"type": "Adam", "params": {"lr": 1e-3, "betas": [0.9, 0.95]}},
  "zero_optimization": {"stage": 1}, "fp16": {"enabled": true},
  "load": "checkpoints", "save": "checkpoints",
}"""


def test_torchrun_with_zero3_writes_one_report(tmp_path):
    keys = ["engine.name=deepspeed", "engine.zero_stage=3", "parametrization=sp", "depths=[1]"]
    small = ["widths=[32,128]", "method=exact", "steps=2", "data.sequence_length=8"]
    command = ["--no-python", "mupcheck", "run", "gpt", *keys, *small, "--json"]
    done = ranks.torchrun(*command, cwd=tmp_path)
    assert done.stdout, done.stderr
    printed = json.loads(done.stdout)
    assert [finding["kind"] for finding in printed["findings"]] == ["standard-parametrization"]
    assert json.loads((tmp_path / "mupcheck-out/gpt/report.json").read_text()) == printed


def test_plain_torch_is_refused_under_a_launcher(tmp_path):
    arguments = ["--local_rank=1", "run", "mlp", "--out", str(tmp_path / "out")]
    result = CliRunner().invoke(app, arguments, env={"RANK": "1", "WORLD_SIZE": "2"})
    assert result.exit_code == 2
    assert "Set engine.name to ddp" in result.output


def neox(*arguments):
    with mock.patch("mupcheck._base.storage.results.Result._draw"):
        result = CliRunner().invoke(app, ["neox", *map(str, arguments)])
    return result.exit_code, result.stdout, result.stderr


def test_neox_without_a_checkout_says_what_it_checked(two_ranks, tmp_path):
    (config := tmp_path / "model.yml").write_text(CONFIG)
    options = ["--widths", "32,128,512", "--steps", 2, "--seeds", 2, "--out", tmp_path / "out"]
    (status, printed, remarks), other = two_ranks(neox, config, "use_mup=true", *options, "--json")
    assert (status, other[:2]) == (0, (0, "")), remarks
    report = json.loads(printed)
    assert report["warnings"][0]["kind"] == "stand-in-model"
    assert "says nothing about gpt-neox's code" in remarks
    assert "Keys not used: load, save." in remarks
    assert report["config"]["unused_keys"] == ["load", "save"]

    (status, printed, remarks), _ = two_ranks(neox, config, *options)
    assert status == 1
    assert "use_mup is not set" in remarks
    assert "FAIL" in printed


def test_a_folder_that_is_no_checkout_is_refused(two_ranks, tmp_path):
    (config := tmp_path / "model.yml").write_text(CONFIG)
    for status, _, remarks in two_ranks(neox, config, "--checkout", tmp_path):
        assert status == 2
        assert "is no gpt-neox checkout" in remarks


def test_a_typed_key_without_effect_is_refused(two_ranks, tmp_path):
    (config := tmp_path / "model.yml").write_text(CONFIG)
    for status, _, remarks in two_ranks(neox, config, "usemup=true", "--out", tmp_path / "out"):
        assert status == 2
        assert "usemup has no effect" in remarks


def neox_without_memory_for_64(*arguments):
    build = StandIn.build

    def limited(self, width):
        if width == 64:
            raise MemoryError("Out of memory.")
        return build(self, width)

    with mock.patch.object(StandIn, "build", limited):
        return neox(*arguments)


def test_neox_goes_on_from_its_finished_runs(two_ranks, tmp_path):
    (config := tmp_path / "model.yml").write_text(CONFIG)
    command = [config, "--steps=2", "--seeds=1", "--json", "--out", tmp_path / "out"]
    (status, _, remarks), _ = two_ranks(neox_without_memory_for_64, *command, "--widths=32,64")
    assert (status, "runs are kept" in remarks) == (2, True)

    def resumed(*changes):
        (status, printed, remarks), _ = two_ranks(neox, *command, "--widths=32,96", *changes)
        assert status == 3, remarks
        return [
            one["summary"] for one in json.loads(printed)["warnings"] if one["kind"] == "resumed"
        ]

    assert resumed("use_mup=true") == []
    assert resumed() == ["1 of the runs come from an earlier, interrupted attempt."]


def run_too_wide(folder, engine):
    arguments = ["run", "mlp", "widths=32,128,4194304", f"engine.name={engine}", "--out", folder]
    result = CliRunner().invoke(app, list(map(str, arguments)))
    return result.exit_code, result.stderr


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "deepspeed"])
def test_a_ladder_that_fits_on_no_rank_is_refused(two_ranks, tmp_path, engine):
    (status, message), (other, _) = two_ranks(run_too_wide, tmp_path, engine)
    assert (status, other) == (2, 2)
    assert "The largest width that fits is 128" in " ".join(message.split())
