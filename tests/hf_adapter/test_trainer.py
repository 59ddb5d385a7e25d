"""check_trainer and MupTrainer, on the real Trainer."""

import copy
import os
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import pandas as pd
import pytest
import torch
from torch.testing import assert_close
from trainers import LADDER, ROWS, arguments, mup, sp
from transformers import Trainer, TrainerCallback, default_data_collator

from mupcheck._base.random_state import seeded
from mupcheck.coord_check import TorchEngine, check
from mupcheck.coord_check.probes import fisher_diagonal, kept_fractions
from mupcheck.hf_adapter import MupTrainer, check_trainer
from mupcheck.hf_adapter.trainer_engine import TrainerEngine

CPU = torch.device("cpu")
QUICK = {"seeds": 1, "max_seeds": 1, "progress": False, "method": "statistical"}
KEYS = ["width", "seed", "t", "quantity", "module", "call"]


def mup_trainer(folder, width=64, *, options=None, **settings):
    with seeded(0, CPU):
        model = mup().model(width)
    args = arguments(folder, **settings)
    return MupTrainer(model, args, train_dataset=ROWS, parametrization=mup(), **options or {})


def plain_optimizer(model):
    optimizer = mup().optimizer(model, "adamw", lr=3e-3, weight_decay=0.0)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 8)


def batches(size):
    return [default_data_collator(ROWS[start : start + size]) for start in range(0, 32, size)]


def test_the_trainer_path_agrees_with_the_plain_loop(tmp_path):
    """Both clip, follow a linear schedule, and accumulate two micro-batches."""
    trainer = mup_trainer(tmp_path, gradient_accumulation_steps=2, max_grad_norm=0.5)
    options = QUICK | {"statistics": ["mean"], "fix_data": False, "steps": 3}
    options["probes"] = {"gradients": {"statistics": ["mean"]}}
    models = mup().models([64])
    ours = check_trainer(trainer, models, **options).data
    # A Trainer's last pass has a backward pass too.
    ours = ours.query("t < 3 or quantity != 'layer_gradient'").set_index(KEYS)
    engine = TorchEngine("cpu", accumulation=2, clip=0.5)
    plain = check(models, batches(8), optimizer=plain_optimizer, engine=engine, **options).data
    plain = plain.set_index(KEYS)
    assert (plain.xs("activation", level="quantity")["mean"] < -1e-3).any()
    assert (plain.xs("raw_gradient", level="quantity")["mean"] < -1e-5).any()
    pd.testing.assert_frame_equal(ours.sort_index(), plain.sort_index(), rtol=1e-5, atol=1e-7)


class Gradients(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.seen.append({name: p.grad.clone() for name, p in model.named_parameters()})


@pytest.mark.parametrize(
    "settings",
    [
        {"max_grad_norm": 0.5, "warmup_steps": 2, "weight_decay": 0.1},
        {"max_grad_norm": 0, "bf16": True, "label_smoothing_factor": 0.2, "optim": "sgd"},
        {
            "train_sampling_strategy": "random",
            "lr_scheduler_type": "cosine",
            "accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}},
        },
    ],
    ids=["warm-up", "bf16", "shuffled"],
)
def test_each_gradient_entry_equals_that_of_real_training(tmp_path, settings):
    """Rows have labels of different lengths, which the Trainer weighs over the whole step."""
    trainer = mup_trainer(tmp_path, gradient_accumulation_steps=2, max_steps=3, **settings)
    hidden = [torch.arange(12) < index % 7 for index in range(len(ROWS))]
    trainer.train_dataset = [
        row | {"labels": row["labels"].masked_fill(mask, -100)}
        for row, mask in zip(ROWS, hidden, strict=True)
    ]
    start = copy.deepcopy(trainer.model)
    trainer.add_callback(real := Gradients())
    trainer.train()

    engine = TrainerEngine(trainer, str(tmp_path), None, None)
    with engine.batches() as data:
        run, source = engine.start(lambda: start, None, None), iter(data)
        names = {p: name for name, p in start.named_parameters()}
        for expected in real.seen:
            seen = {}
            run.step(
                engine.draw(source),
                lambda u, seen=seen: seen.update({names[u.parameter]: u.gradient.clone()}),
            )
            assert_close(seen, expected, rtol=0, atol=0)
    assert len(real.seen) == 3
    assert_close(start.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)


def test_mup_trainer_passes(tmp_path):
    report = check_trainer(mup_trainer(tmp_path), mup().models(LADDER), steps=2, progress=False)
    assert report.verdict == "pass", str(report)
    assert report.config["trainer"]["class"] == "MupTrainer"


def test_the_default_optimizer_is_caught_and_named(tmp_path):
    trainer = Trainer(
        model_init=lambda: mup().model(32), args=arguments(tmp_path), train_dataset=ROWS
    )
    report = check_trainer(trainer, mup().models(LADDER), steps=2, **QUICK)
    first = report.findings[0]
    assert (report.verdict, first.kind) == ("fail", "hidden-rate-unscaled")
    assert "Trainer's default optimizer" in first.summary
    assert "MupTrainer" in first.advice
    assert "model.layers.0.mlp.down_proj.weight" in first.names


def test_a_model_in_sp_is_not_blamed_on_the_optimizer(tmp_path):
    trainer = Trainer(sp().model(32), arguments(tmp_path), train_dataset=ROWS)
    report = check_trainer(trainer, sp().models(LADDER), steps=2, **QUICK)
    assert report.findings[0].kind == "standard-parametrization"
    assert "Trainer" not in str(report)


class Doubling(Trainer):
    def __init__(self, folder, factor):
        args = arguments(folder, max_steps=2, save_strategy="steps", save_steps=1)
        super().__init__(mup().model(32), args, train_dataset=ROWS, callbacks=[Gradients()])
        self.factor, self.metrics = factor, {"train": []}

    def compute_loss(self, model, inputs, **options):
        self.metrics["train"].append(None)
        self.log({"calls": 1.0})
        return self.factor * super().compute_loss(model, inputs, **options)


def test_a_subclass_gives_its_loss_and_is_left_untouched(tmp_path):
    trainer = Doubling(tmp_path, 2.0)
    trainer.train()

    def tensors():
        state = trainer.optimizer.state_dict()["state"]
        return copy.deepcopy([trainer.model.state_dict(), state, torch.get_rng_state()])

    def others():
        files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
        seen = len(trainer.callback_handler.callbacks[1].seen)
        held = {name: id(value) for name, value in vars(trainer).items()}
        states = [trainer.state, trainer.args.to_dict(), trainer.lr_scheduler.state_dict()]
        return copy.deepcopy([files, seen, held, states, trainer.metrics])

    before, rest = tensors(), others()
    report = check_trainer(trainer, mup().models([32]), steps=2, **QUICK)
    assert_close(tensors(), before, rtol=0, atol=0)
    assert others() == rest
    assert "Gradients" in report.warnings[-1].summary
    with seeded(0, CPU):
        expected = 2 * mup().model(32)(**batches(4)[0]).loss.item()
    assert report.data.query("quantity == 'loss'")["l1"].iloc[0] == pytest.approx(expected)


def test_a_finished_optimizer_or_scheduler_needs_its_factory(tmp_path):
    model, models = mup().model(64), mup().models([64])
    args = arguments(tmp_path, max_steps=1)
    trainer = Trainer(model, args, train_dataset=ROWS, optimizers=plain_optimizer(model))
    trainer.train()
    muon = partial(mup().optimizer, name="muon", lr=0.02)
    with pytest.raises(ValueError, match="optimizer=lambda model"):
        check_trainer(trainer, models)
    with pytest.raises(ValueError, match="scheduler=lambda optimizer"):
        check_trainer(trainer, models, optimizer=muon, **QUICK)
    halving = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    data = check_trainer(trainer, models, optimizer=muon, scheduler=halving, steps=3, **QUICK).data
    assert data.query("quantity == 'lr' and module == 'lm_head.weight'")["l1"].tolist() == [
        0.02,
        0.01,
    ]
    assert (data["quantity"] == "ns_steps").any()


def test_what_the_trainer_decides_cannot_be_given(tmp_path):
    with pytest.raises(TypeError, match="decides `loss`"):
        check_trainer(mup_trainer(tmp_path), mup().models([32]), loss=torch.nn.MSELoss())


def test_probes_run_without_the_trainers_autocast(tmp_path):
    def fisher(**settings):
        trainer, models = mup_trainer(tmp_path, **settings), mup().models([32])
        data = check_trainer(trainer, models, steps=1, probes=["fisher"], **QUICK).data
        return [data.query(f"quantity == '{q}'")["l1"].tolist() for q in ("fisher", "activation")]

    mixed, full = fisher(bf16=True), fisher()
    assert mixed[0] == full[0]
    assert mixed[1] != full[1]


def test_mup_trainers_groups_follow_the_rules_and_the_trainers_decay_list(tmp_path):
    trainer = mup_trainer(tmp_path, 128, weight_decay=0.1, adam_beta2=0.9)
    groups = {
        p: group for group in trainer.create_optimizer().param_groups for p in group["params"]
    }

    def settings(name):
        return [groups[trainer.model.get_parameter(name)][key] for key in ("lr", "weight_decay")]

    assert settings("model.layers.0.mlp.up_proj.weight") == pytest.approx([3e-3 / 4, 0.4])
    assert settings("model.embed_tokens.weight") == pytest.approx([3e-3, 0.1])
    assert settings("model.norm.weight") == pytest.approx([3e-3, 0])
    assert {group["betas"] for group in groups.values()} == {(0.9, 0.9)}


def test_mup_trainer_scales_the_trainers_other_optimizers(tmp_path):
    """Adafactor without parameter scaling steps each entry by the learning rate, as Adam does."""
    trainer = mup_trainer(tmp_path, optim="adafactor")
    lrs = {
        p: group["lr"] for group in trainer.create_optimizer().param_groups for p in group["params"]
    }
    named = dict(trainer.model.named_parameters())
    assert lrs[named["model.layers.0.mlp.up_proj.weight"]] == pytest.approx(3e-3 / 2)
    assert lrs[named["model.embed_tokens.weight"]] == pytest.approx(3e-3)


def test_mup_trainer_refuses_what_it_cannot_scale(tmp_path):
    with pytest.raises(ValueError, match="use a plain Trainer"):
        mup_trainer(tmp_path, options={"optimizers": plain_optimizer(mup().model(64))})
    with pytest.raises(ValueError, match="reserve_p"):
        mup_trainer(tmp_path, options={"child_tuning": {"reserve": 0.1}})


def test_child_tuning_in_a_trainer(tmp_path):
    options = {"child_tuning": {"reserve_p": 0.1, "parameters": "*.mlp.*", "batches": 2}}
    trainer = mup_trainer(tmp_path, 32, options=options, max_steps=2)
    start = copy.deepcopy(trainer.model)
    fisher = fisher_diagonal(start, batches(4)[:2], parameters="*.mlp.*")
    threshold = torch.cat([values.flatten() for values in fisher.values()]).quantile(0.9)
    trainer.train()
    for name, values in fisher.items():
        moved = trainer.model.get_parameter(name) != start.get_parameter(name)
        assert torch.equal(moved, values >= threshold)
    data = check_trainer(trainer, mup().models([32]), steps=2, **QUICK).data
    kept = data.query("quantity == 'kept'")
    assert dict(zip(kept["module"], kept["l1"], strict=True)) == kept_fractions(trainer.optimizer)


def under_deepspeed(folder, stage):
    """The losses of a check, and then those of the same Trainer's real training."""
    from accelerate.state import AcceleratorState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    from mupcheck.megatron_adapter import DeepSpeedEngine

    config = dict.fromkeys(["gradient_accumulation_steps", "gradient_clipping"], "auto")
    config |= {"zero_optimization": {"stage": stage, "reduce_bucket_size": "auto"}}
    config |= {"train_micro_batch_size_per_gpu": "auto"}
    settings = {"gradient_accumulation_steps": 2, "logging_steps": 1, "max_steps": 3}
    with DeepSpeedEngine().session(), patch.dict(os.environ), ExitStack() as undo:
        AcceleratorState._reset_state(reset_partial_state=True)
        undo.callback(AcceleratorState._reset_state, reset_partial_state=True)
        undo.callback(unset_hf_deepspeed_config)
        undo.callback(setattr, torch.nn.functional, "linear", torch.nn.functional.linear)
        trainer = mup_trainer(folder, deepspeed=config, use_cpu=False, **settings)
        rows = check_trainer(trainer, mup().models([64]), steps=3, fix_data=False, **QUICK).data
        bucket = trainer.args.hf_deepspeed_config.get_value("zero_optimization.reduce_bucket_size")
        trainer.train()
        trainer.deepspeed.destroy()
    return rows, bucket, trainer.state.log_history[:3]


def test_under_deepspeed_a_check_trains_as_the_trainer_does(tmp_path):
    rows, bucket, log = under_deepspeed(tmp_path, stage=3)
    assert bucket == "auto"
    losses = rows.query("quantity == 'loss'").l1
    assert list(losses) == pytest.approx([line["loss"] for line in log], rel=1e-5)
    rates = rows.query("quantity == 'lr'").groupby("t").l1
    assert list(rates.max()) == pytest.approx([3e-3, 2e-3, 1e-3])
    assert list(rates.min()) == pytest.approx([1.5e-3, 1e-3, 0.5e-3])
