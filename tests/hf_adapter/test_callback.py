"""CoordCheckCallback in real training, alone and on two ranks."""

import json
import os
from contextlib import contextmanager
from unittest.mock import patch

import pandas as pd
import pytest
import torch
from accelerate.state import AcceleratorState
from torch.testing import assert_close
from trainers import LADDER, ROWS, arguments, mup
from transformers import Trainer, TrainerCallback, set_seed
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from typer.testing import CliRunner

from mupcheck.cli.app import app
from mupcheck.coord_check import read_table
from mupcheck.hf_adapter import CoordCheckCallback, MupTrainer, check_trainer

KEYS = ["width", "seed", "t", "quantity", "module", "call"]
ONE_RUN = {
    "seeds": 1,
    "max_seeds": 1,
    "progress": False,
    "fix_data": False,
    "method": "statistical",
}


def make(folder, *callbacks, width=32, seed=0, scaled=True, options=None, **settings):
    set_seed(seed)
    model, args = mup().model(width), arguments(folder / "out", seed=seed, **settings)
    options = {"train_dataset": ROWS, "callbacks": list(callbacks), **(options or {})}
    if scaled:
        return MupTrainer(model, args, parametrization=mup(), **options)
    return Trainer(model, args, **options)


@pytest.mark.parametrize(("scaled", "status"), [(True, 0), (False, 1)], ids=["muP", "one rate"])
def test_judge_combines_the_widths(tmp_path, scaled, status):
    callback = CoordCheckCallback(tmp_path / "check", first=3)
    for width in LADDER:
        for seed in range(2 if scaled else 1):
            options = {"width": width, "seed": seed, "scaled": scaled}
            make(tmp_path, callback, max_steps=3, warmup_steps=1, **options).train()
    result = CliRunner().invoke(app, ["judge", str(tmp_path / "check"), "--json"])
    assert result.exit_code == status, result.output
    kinds = [finding["kind"] for finding in json.loads(result.stdout)["findings"]]
    assert kinds[:1] == ([] if scaled else ["hidden-rate-unscaled"])


def assert_same_rows(recorded, expected, quantities):
    """A check makes no update at its last step."""
    chosen = f"t < 3 and quantity in {quantities}"
    ours, theirs = (f.query(chosen).set_index(KEYS).sort_index() for f in (recorded, expected))
    assert set(ours.index.get_level_values("quantity")) == set(quantities)
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-5, atol=1e-7, check_index_type=False)


@pytest.mark.parametrize(
    ("accumulation", "quantities"),
    [(1, ["activation", "attention", "update", "gradient", "lr"]), (2, ["gradient", "lr"])],
)
def test_it_records_what_check_trainer_does_and_changes_no_weight(
    tmp_path, accumulation, quantities
):
    settings = {"gradient_accumulation_steps": accumulation, "max_steps": 7}
    callback = CoordCheckCallback(tmp_path / "check", 3, first=2, statistics=["mean"])
    evaluating = {"options": {"eval_dataset": ROWS[:2]}, "eval_strategy": "steps", "eval_steps": 1}
    (recorded := make(tmp_path, callback, **settings, **evaluating)).train()
    (plain := make(tmp_path, **settings)).train()
    assert_close(recorded.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    frame = read_table(tmp_path / "check")
    assert frame["t"].unique().tolist() == [1, 2, 4, 7]
    report = check_trainer(recorded, mup().models([32]), steps=3, statistics=["mean"], **ONE_RUN)
    assert_same_rows(frame, report.data, quantities)
    assert not report.warnings


class Crash(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 3:
            raise KeyboardInterrupt


def hook_count(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def test_a_crash_keeps_the_rows_and_a_resumed_run_goes_on(tmp_path):
    folder = tmp_path / "check"
    saving = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    trainer = make(tmp_path, callback := CoordCheckCallback(folder), Crash(), **saving)
    hooks = hook_count(trainer.model)
    with pytest.raises(KeyboardInterrupt), callback:
        trainer.train()
    assert hook_count(trainer.model) == hooks
    before = read_table(folder)
    assert before["t"].max() == 3

    make(tmp_path, CoordCheckCallback(folder), **saving).train(resume_from_checkpoint=True)
    after = read_table(folder)
    pd.testing.assert_frame_equal(after.query("t < 3"), before.query("t < 3"))
    repeated = "t == 3 and quantity in ('activation', 'attention', 'lr', 'step_spectral_norm')"
    assert after.query(repeated)["l1"].tolist() == before.query(repeated)["l1"].tolist()
    assert after.query("quantity == 'update'")["t"].max() == 2 < after["t"].max() == 4


def test_depth_can_be_the_axis(tmp_path):
    make(tmp_path, CoordCheckCallback(tmp_path / "check", depth=1), max_steps=1).train()
    frame = read_table(tmp_path / "check" / "depth1_seed0")
    assert frame[["depth", "t"]].drop_duplicates().to_numpy().tolist() == [[1, 1]]


def test_a_strangers_folder_is_refused_before_training(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    trainer = make(tmp_path, CoordCheckCallback(tmp_path))
    with pytest.raises(FileExistsError, match="not empty"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("options", [{"every": 0}, {"first": 1}, {"width": 64, "depth": 2}])
def test_bad_options_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        CoordCheckCallback(tmp_path, **options)


@contextmanager
def own_accelerate_state():
    """The ranks go on to serve other tests."""
    with patch.dict(os.environ, LOCAL_WORLD_SIZE=os.environ.get("WORLD_SIZE", "1")):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            unset_hf_deepspeed_config()


def record_with_child_tuning(folder, batch_size, fisher_batches):
    settings = {"per_device_train_batch_size": batch_size, "max_steps": 3}
    tuning = {"child_tuning": {"batches": fisher_batches, "parameters": "*.mlp.*"}}
    with own_accelerate_state():
        trainer = make(folder, CoordCheckCallback(folder / "check"), options=tuning, **settings)
        trainer.train()
        masks = trainer.optimizer.state_dict()["child_tuning"]["masks"]
        data = check_trainer(trainer, mup().models([32]), steps=3, **ONE_RUN).data
        if trainer.args.world_size > 1:
            with pytest.raises(ValueError, match="whole model and batch"):
                check_trainer(trainer, mup().models([32]), probes=["fisher"], **ONE_RUN)
        return data.query("quantity != 'kept'"), {name: m.tolist() for name, m in masks.items()}


def test_two_ranks_share_their_masks_and_their_gradients(tmp_path, two_ranks):
    (data, masks), (_, others) = two_ranks(record_with_child_tuning, tmp_path / "two", 2, 2)
    assert masks == others
    assert_same_rows(read_table(tmp_path / "two" / "check"), data, ["gradient", "lr"])

    alone, _ = record_with_child_tuning(tmp_path / "one", 4, 2)
    first = "t == 1 and quantity in ('activation', 'attention', 'gradient')"
    at_init = [frame.query(first).set_index(KEYS).sort_index() for frame in (data, alone)]
    pd.testing.assert_frame_equal(*at_init, rtol=1e-5, atol=1e-7)
    assert torch.tensor(next(iter(masks.values()))).float().mean() < 1


def refuse_under_deepspeed(folder):
    import deepspeed

    def sharded(options=None, **sections):
        config = {"zero_optimization": {"stage": 1}, "train_batch_size": "auto", **sections}
        return make(folder, options=options, deepspeed=config, use_cpu=False, max_steps=2)

    uncompiled = patch.dict(deepspeed.ops.__compatible_ops__, deepspeed_shm_comm=False)
    with own_accelerate_state(), uncompiled:
        with pytest.raises(ValueError, match="scheduler in the DeepSpeed config"):
            sharded(scheduler={"type": "WarmupLR"})
        with pytest.raises(ValueError, match="whole parameters"):
            sharded({"child_tuning": {}})
        trainer = sharded()
        trainer.add_callback(CoordCheckCallback(folder / "check"))
        trainer.train()


def test_deepspeed_is_watched_and_what_it_would_spoil_is_refused(tmp_path, two_ranks):
    two_ranks(refuse_under_deepspeed, tmp_path)
    steps = read_table(tmp_path / "check").groupby("quantity")["t"].max()
    assert steps[["update", "gradient", "step_spectral_norm"]].tolist() == [2, 2, 2]
