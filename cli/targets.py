"""From a config and the target's sizes to the target's settings."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .._base.axes import DEPTH
from .._base.storage.json_files import read_document
from ..configs.schema import Config
from ..parametrization import empty_weights, private_rng
from ..transfer import Target, target_settings
from .experiment import Experiment
from .scaling import axes_given, own_size


def target_of(
    config: Config, width: int, *, depth: int | None, experts: int | None = None, **run: Any
) -> Target:
    """``run`` holds the target's ``batch_size`` and ``tokens``, and the ``rule`` for them."""
    with private_rng():
        experiment = Experiment(config, varies=axes_given(depth, experts), trains=False)
    if (mup := experiment.parametrization) is None:
        raise ValueError("parametrization=none has no rules to transfer by.")
    if config.optimizer.options:  # Only the optimizer itself knows which values it takes.
        with private_rng():
            experiment.rehearse({mup.base_width: partial(mup.model, mup.base_width)})
    # On a path the proxy is the base model. Otherwise it has the config's one depth and count.
    proxy = next(
        (own for own in experiment.path if own.width == mup.base_width), experiment.path[0]
    )
    depth, experts = depth or proxy.depth, experts or proxy.experts
    target = target_settings(
        mup,
        width,
        config.optimizer.name or "",
        base_batch_size=config.data.batch_size,
        base_steps=_steps(experiment),
        depth=depth,
        experts=experts,
        sequence_length=_sequence_length(experiment),
        **run,
        **config.optimizer.arguments,
    )
    # A factory that is given no depth still has one.
    fixed = {} if depth else {"depth": own_size(DEPTH, experiment.build)}
    shrunk = [note for note in experiment.notes if note.startswith("Shrunk")]
    remarks = [f"{note} So is the target, without model.options.shrink=false." for note in shrunk]
    schedule = {"schedule": config.sweep.schedule, "warmup": _warmup(config, target)}
    return replace(
        target,
        base=target.base | fixed,
        target=target.target | fixed,
        warnings=target.warnings + remarks,
        model=_model(experiment, width, {"depth": depth, "experts": experts}),
        training=schedule | {"clip": config.engine.clip},
    )


def search_warnings(folder: Path) -> list[str]:
    """What the search or sweep in this folder said against its own result."""
    if not (folder / "report.json").is_file():
        return []
    report = read_document(folder / "report.json")
    said = [*report.get("findings", ()), *report.get("warnings", ())]
    return [
        f"From the {report.get('kind', 'search')}: {own['summary']} [{own['kind']}]" for own in said
    ]


def _steps(experiment: Experiment) -> int:
    config = experiment.config
    if config.sweep.epochs:
        batches = len(experiment.data.examples()) // config.data.batch_size
        return round(config.sweep.epochs * batches)
    if config.steps is None:
        raise ValueError("Set steps to the length of the run that the settings were tuned on.")
    return config.steps


def _sequence_length(experiment: Experiment) -> int:
    """An example that is no row of tokens counts as one."""
    batch = experiment.data.batch(0, 2)
    inputs = batch.get("input_ids") if isinstance(batch, Mapping) else batch[0]
    if isinstance(inputs, torch.Tensor) and inputs.ndim == 2 and not inputs.is_floating_point():
        return inputs.shape[1]
    return 1


def _warmup(config: Config, target: Target) -> float | None:
    """As a share of the run. None is a sweep's default."""
    warmup = config.sweep.warmup
    return warmup / target.base["steps"] if warmup and warmup >= 1 else warmup


def _model(experiment: Experiment, width: int, sizes: dict[str, int | None]) -> dict[str, Any]:
    sizes = {name: size for name, size in sizes.items() if size}
    model, build = experiment.config.model, experiment.build
    if model.name == "hf":
        with empty_weights():
            empty: Any = build(width, **sizes)
        if not hasattr(empty, "config"):
            return {}
        fields = json.loads(empty.config.to_json_string(use_diff=False))
        return {"transformers": type(empty).__name__, "config": fields}
    if model.name == "editor":  # It is built around a target model, which no file can hold.
        return {}
    options = getattr(build, "keywords", {}) | sizes
    return ({"factory": model.factory} if model.factory else {"name": model.name}) | {
        "options": options
    }
