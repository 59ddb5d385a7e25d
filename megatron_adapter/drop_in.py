"""``get_coord_data`` as gpt-neox has it, and the full check with the same arguments."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd
from torch import Tensor

from .._base.arguments import require_count
from .._base.isolation import isolated
from ..coord_check import Report
from ..coord_check.engines.arguments import validate_models
from ..coord_check.engines.base import ModelFactory, OptimizerFactory
from ..coord_check.engines.batches import Batches
from ..coord_check.engines.objective import make_objective
from ..coord_check.mup_compat.coord_data import device_for, mup_objective, record_like_mup
from ..coord_check.recording.statistics import Choices
from . import step
from .neox_engine import NeoxEngine, OptimizerArguments, TrainStep


@isolated()
def get_coord_data(
    neox_args: Any,
    timers: Any,
    lr_scheduler: Any,
    models: Mapping[Any, ModelFactory],
    dataloader: Iterable[Any] | None,
    optimizer: str | OptimizerFactory = "sgd",
    lr: float | None = None,
    mup: bool = True,
    filter_trainable_by_name: Callable[[str], bool] | None = None,
    *,
    train_step: TrainStep | None = None,
    nsteps: int = 3,
    dict_in_out: bool = False,
    flatten_input: bool = False,
    flatten_output: bool = False,
    output_name: str = "loss",
    lossfn: str | Callable[[Any, Any], Tensor] = "xent",
    filter_module_by_name: Callable[[str], bool] | None = None,
    fix_data: bool = True,
    cuda: bool | None = None,
    nseeds: int = 1,
    output_fdict: Choices | None = None,
    input_fdict: Choices | None = None,
    param_fdict: Choices | None = None,
    show_progress: bool = True,
    one_hot_target: bool = False,
) -> pd.DataFrame:
    """Train each model under DeepSpeed, and return the size of its activations.

    It replaces ``megatron.mup_substitute.get_coord_data``, and like that records ``t`` = 1 to
    ``nsteps + 1``. The arguments that are not listed here are those of
    ``mupcheck.coord_check.get_coord_data``. For a verdict, use ``check``.

    Args:
        neox_args: Handed to the step. A bare module's engine follows its ``deepspeed_config``, or
            else its ``gradient_accumulation_steps``, ``gradient_clipping``, ``zero_stage`` and
            ``precision``.
        timers: Handed to the step.
        lr_scheduler: A function from an optimizer to its scheduler, for a bare module, or None.
        models: Each width's factory. It returns a module, which gets an engine around
            ``optimizer``, or a DeepSpeed engine, which is checked with its own.
        dataloader: This rank's micro-batches, or None on a rank that reads no data.
        train_step: By default gpt-neox's inside gpt-neox, and ``train_step`` elsewhere.
    """
    validate_models(models)
    require_count("nsteps", nsteps, 1)
    require_count("nseeds", nseeds, 1)
    loss = (dict_in_out, output_name, lossfn, flatten_input, flatten_output, one_hot_target)
    is_usual = loss == (False, "loss", "xent", False, False, False)
    asked = OptimizerArguments(optimizer, lr, mup, filter_trainable_by_name, lr_scheduler)
    engine = NeoxEngine(
        neox_args,
        timers,
        asked,
        train_step,
        objective=None if is_usual else mup_objective(*loss),
        device=device_for(cuda),
    )
    drawn = Batches(_or_nothing(dataloader), engine)
    batches = [drawn[0 if fix_data else t] for t in range(nsteps + 1)]
    fdicts, keep = (output_fdict, input_fdict, param_fdict), filter_module_by_name
    frame = record_like_mup(
        engine, None, step.usual_objective, models, batches, nseeds, fdicts, keep, show_progress
    )
    return frame.assign(optimizer=engine.ran[0], lr=engine.ran[1])


def check(
    neox_args: Any,
    timers: Any,
    lr_scheduler: Any,
    models: Mapping[Any, ModelFactory],
    dataloader: Iterable[Any] | None,
    optimizer: str | OptimizerFactory = "sgd",
    lr: float | None = None,
    mup: bool = True,
    filter_trainable_by_name: Callable[[str], bool] | None = None,
    *,
    train_step: TrainStep | None = None,
    loss: Callable[[Any, Any], Tensor] | None = None,
    device: str | None = None,
    **options: Any,
) -> Report:
    """Train as ``get_coord_data`` does, and return the verdict with its diagnosis.

    ``loss``, ``device`` and the other options, such as ``steps``, ``seeds`` and ``waive``, are
    those of ``mupcheck.coord_check.check``.
    """
    for name in options.keys() & {"engine", "step", "scheduler"}:
        raise TypeError(f"`{name}` is set here by neox_args, `train_step` and `lr_scheduler`.")
    asked = OptimizerArguments(optimizer, lr, mup, filter_trainable_by_name, lr_scheduler)
    objective = None if loss is None else make_objective(loss)
    engine = NeoxEngine(neox_args, timers, asked, train_step, objective=objective, device=device)
    return engine.check(models, _or_nothing(dataloader), **options)


def _or_nothing(dataloader: Iterable[Any] | None) -> Iterable[Any]:
    return itertools.repeat(None) if dataloader is None else dataloader
