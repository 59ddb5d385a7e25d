"""``check_trainer``: the check, with the data, loss, optimizer and settings of a ``Trainer``."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from transformers import Trainer, TrainerCallback

from .._base.isolation import isolated
from ..coord_check import Finding, Report, check
from ..coord_check.engines.base import ModelFactory, OptimizerFactory
from .callback import CoordCheckCallback
from .trainer_engine import TrainerEngine

_FROM_TRAINER = ("data", "loss", "step", "engine", "device")
_SETTINGS = (
    "optim",
    "learning_rate",
    "weight_decay",
    "lr_scheduler_type",
    "warmup_steps",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "max_grad_norm",
    "bf16",
    "fp16",
)
_STEP_EVENTS = ("on_step_begin", "on_substep_end", "on_pre_optimizer_step", "on_optimizer_step")
_EVENTS = ("on_train_begin", "on_epoch_begin", *_STEP_EVENTS, "on_step_end")


@isolated()
def check_trainer(
    trainer: Trainer,
    models: Mapping[Any, ModelFactory],
    *,
    optimizer: OptimizerFactory | None = None,
    scheduler: Callable[[Any], Any] | None = None,
    **options: Any,
) -> Report:
    """Train each model for a few steps as ``trainer`` would, and judge whether it is in muP.

    The Trainer, its model and its output folder are left as they are, and no callback runs.

    Args:
        trainer: A ``Trainer`` or a subclass, before or after training.
        models: Each width's factory, called with no arguments.
        optimizer: Takes a model and returns its optimizer. Needed only where the Trainer was
            given a finished one, which belongs to its own model.
        scheduler: Takes an optimizer and returns its scheduler; likewise.
        options: Those of ``check``, such as ``steps``, ``seeds`` and ``probes``.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"`trainer` must be a transformers Trainer, not {type(trainer).__name__}.")
    if given := [name for name in _FROM_TRAINER if name in options]:
        raise TypeError(f"The Trainer decides `{given[0]}`. Leave it out, or use `check`.")
    settings = trainer.args.to_dict()
    stored = {"class": type(trainer).__name__} | {key: settings.get(key) for key in _SETTINGS}
    options["config"] = {"trainer": stored, **(options.get("config") or {})}
    with tempfile.TemporaryDirectory(prefix="mupcheck-") as scratch:
        engine = TrainerEngine(trainer, scratch, optimizer, scheduler)
        with engine.batches() as data:
            report = check(models, data, engine=engine, **options)
    if optimizer is None and type(trainer).create_optimizer is Trainer.create_optimizer:
        report.findings = [_blaming_the_default(finding) for finding in report.findings]
    report.warnings += _idle_callbacks(trainer)
    return report


def _blaming_the_default(finding: Finding) -> Finding:
    if {fix.setting for fix in finding.fixes} != {"lr"}:
        return finding
    return replace(
        finding,
        summary="Trainer's default optimizer gives all parameters one learning rate. "
        + finding.summary,
        advice="Train with mupcheck.hf_adapter.MupTrainer, or override `create_optimizer`. "
        + finding.advice,
    )


def _idle_callbacks(trainer: Trainer) -> list[Finding]:
    """A warning about the user's own callbacks that could change a step."""
    kinds = [type(callback) for callback in trainer.callback_handler.callbacks]
    names = [
        kind.__name__
        for kind in kinds
        if not kind.__module__.startswith("transformers.")
        and kind is not CoordCheckCallback
        and any(
            getattr(kind, event, None) is not getattr(TrainerCallback, event) for event in _EVENTS
        )
    ]
    warning = Finding(
        kind="callbacks-not-run",
        summary=f"The check did not run these callbacks: {', '.join(names)}.",
        advice="If one changes learning rates, gradients or weights, use CoordCheckCallback.",
    )
    return [warning] if names else []
