"""A real EleutherAI/gpt-neox. Set GPT_NEOX_DIR to its folder to run these."""

import json
import os
import warnings
from pathlib import Path
from unittest import mock

import engine_cases as cases
import pytest
import torch
from ranks import Ranks
from typer.testing import CliRunner

from mupcheck.cli.app import app
from mupcheck.cli.neox import read_configs
from mupcheck.megatron_adapter import DeepSpeedEngine, check, get_coord_data
from mupcheck.megatron_adapter.neox.checkout import Checkout, gpt_neox
from mupcheck.megatron_adapter.neox.config import NeoxConfig, Proxy

pytestmark = pytest.mark.skipif("GPT_NEOX_DIR" not in os.environ, reason="GPT_NEOX_DIR is not set")

FOLDER = Path(os.environ.get("GPT_NEOX_DIR", "")).resolve()
CONFIGS = [str(FOLDER / "configs" / name) for name in ("125M.yml", "local_setup.yml")]
# small_init and wang_init depend on the width already, and mup then scales them a second time.
MUP = ["use_mup=true", "init_method=normal", "output_layer_init_method=scaled_normal"]
ITS_FAULTS = {"rates-overwritten", "readout-multiplier-missing"}


@pytest.fixture(scope="module")
def pair():
    """Ranks of their own, since gpt-neox keeps its layout in globals."""
    ranks = Ranks()
    yield ranks
    ranks.close()


def command(folder, *keys):
    os.chdir(folder)
    options = ["--checkout", str(FOLDER), "--widths=32,128,512", "--steps=2", "--seeds=2", "--json"]
    with mock.patch("mupcheck._base.storage.results.Result._draw"):
        result = CliRunner().invoke(app, ["neox", *CONFIGS, *MUP, *keys, *options])
    assert result.exit_code == 1, result.stderr
    return result.stdout, torch.Tensor.cuda.__name__


@pytest.mark.parametrize(
    "layout", ["pipe_parallel_size=0", "pipe_parallel_size=2", "model_parallel_size=2"]
)
def test_the_command_exposes_flat_rates_and_the_unscaled_readout(pair, tmp_path, layout):
    (checkpoints := tmp_path / "checkpoints").mkdir()
    (checkpoints / "latest").write_text("a checkpoint that could not be loaded")
    (printed, cuda), _ = pair(command, tmp_path, layout)
    report = json.loads(printed)
    names = {finding["kind"]: finding["names"] for finding in report["findings"]}
    assert names.keys() >= ITS_FAULTS
    assert names["readout-multiplier-missing"][0].endswith("6.final_linear.weight")
    is_split = "tensor-parallel-parts" in {warning["kind"] for warning in report["warnings"]}
    assert is_split == layout.startswith("model")
    assert {"load", "save", "log_dir"} <= set(report["config"]["unused_keys"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoints", "mupcheck-out"]
    assert [path.name for path in checkpoints.iterdir()] == ["latest"]
    assert cuda == "cuda"


def refusal(folder):
    options = ["zero_optimization.stage=2", "--checkout", str(FOLDER), "--out", str(folder)]
    return CliRunner().invoke(app, ["neox", *CONFIGS, *options]).stderr


def test_gpt_neoxs_reason_for_exiting_is_shown(pair, tmp_path):
    assert "set 'pipe_parallel_size' to 0" in pair(refusal, tmp_path)[0]


def drop_in():
    engine, config = DeepSpeedEngine(), NeoxConfig(read_configs([*CONFIGS, *MUP])[1])
    with gpt_neox(FOLDER, engine.device) as training:
        checkout = Checkout(training, Proxy(config, widths=[32, 128, 512], ranks=2))
        checkout.args.checkpoint_activations = True
        timers = training.Timers(use_wandb=False, tensorboard_writer=None, comet_experiment=None)
        with checkout.models() as models, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            arguments = (checkout.args, timers, None, models, checkout.batches())
            with mock.patch.object(
                training, "train_step_pipe", wraps=training.train_step_pipe
            ) as own:
                frame = get_coord_data(*arguments, mup=True, show_progress=False)
            report = check(*arguments, steps=2, seeds=2, progress=False, method="statistical")
    return frame, own.call_count, [str(w.message) for w in caught], cases.summary(report)


def test_the_drop_in_runs_gpt_neoxs_own_step(pair):
    (frame, steps, warned, (verdict, findings)), _ = pair(drop_in)
    assert steps == 3 * 4
    assert sorted(set(frame["t"])) == [1, 2, 3, 4]
    assert frame[["optimizer", "lr"]].drop_duplicates().to_numpy().tolist() == [["adam", 6e-4]]
    assert any("`optimizer` can have no effect" in message for message in warned)
    assert verdict == "fail"
    assert {kind for kind, _ in findings} >= ITS_FAULTS


def repaired(*keys):
    """gpt-neox with its faults mended from outside, which must then pass."""
    keys = (*keys, "weight_decay=0.0")  # MuAdam adds it to the gradient, which it swamps.
    engine, config = DeepSpeedEngine(), NeoxConfig(read_configs([*CONFIGS, *MUP, *keys])[1])

    def mended(factory):
        built = factory()
        for name, module in built.module.named_modules():
            if name.endswith("final_linear"):
                module.use_mup = True
            if hasattr(module, "norm_factor"):
                module.norm_factor = module.hidden_size_per_attention_head
        return built

    with gpt_neox(FOLDER, engine.device) as training:
        checkout = Checkout(training, Proxy(config, widths=[32, 128, 512], ranks=2))
        timers = training.Timers(use_wandb=False, tensorboard_writer=None, comet_experiment=None)
        unscheduled = mock.patch.object(training, "get_learning_rate_scheduler", return_value=None)
        with checkout.models() as models, unscheduled:
            models = {width: lambda made=made: mended(made) for width, made in models.items()}
            arguments = (checkout.args, timers, None, models, checkout.batches(), "adam")
            return str(check(*arguments, steps=2, progress=False, method="statistical"))


@pytest.mark.parametrize(
    "keys", [["model_parallel_size=2"], ["pipe_parallel_size=2", "no_weight_tying=false"]]
)
def test_once_repaired_it_passes(pair, keys):
    report, _ = pair(repaired, *keys)
    assert report.startswith("PASS"), report
