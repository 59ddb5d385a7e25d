"""The check itself: from the user's arguments to a report."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from os import PathLike
from typing import Any

import torch

from .._base.arguments import require_count
from .._base.axes import Axis, axis_named
from .._base.isolation import isolated
from .._base.storage.finished_runs import FinishedRuns
from .._base.storage.folders import locked
from .._base.storage.json_files import to_json_value
from .diagnosis.waivers import validate_waivers
from .engines.arguments import validate_models
from .engines.base import Engine, ModelFactory, OptimizerFactory
from .engines.batches import Batches
from .engines.objective import Loss, make_objective
from .engines.optimizers import unpack_optimizers
from .engines.plain import StepFunction, TorchEngine
from .engines.registry import engine_named
from .factories import FactoryRunner, resumed_warning
from .probes.probing import Probes, Probing
from .procedure import DEFAULT_STEPS, Procedure
from .recording.plan import make_plan
from .recording.statistics import Choices
from .report import Report
from .runs.driver import Driver
from .runs.memory import require_fit

# Dropping a width that did not fit, or adding seeds, leaves the finished runs valid.
_FREE_KEYS = {"seeds", "max_seeds", "waive", "method"}


@isolated()
def check(
    models: Mapping[Any, ModelFactory],
    data: Iterable[Any],
    *,
    optimizer: OptimizerFactory | None = None,
    loss: Loss | None = None,
    scheduler: Callable[[Any], Any] | None = None,
    step: StepFunction | None = None,
    method: str = "auto",
    steps: int | None = None,
    seeds: int = 3,
    max_seeds: int = 24,
    engine: Engine | str | None = None,
    device: str | torch.device | None = None,
    fix_data: bool = True,
    statistics: Choices = (),
    input_statistics: Choices = (),
    parameter_statistics: Choices = (),
    probes: Probes = (),
    axis: Axis | str = "width",
    waive: Iterable[str] = (),
    progress: bool = True,
    memory_limit: float | None = None,
    resume: str | PathLike[str] | None = None,
    config: Mapping[str, Any] | None = None,
) -> Report:
    """Train each model for a few steps, and judge whether it is in muP.

    Args:
        models: Each width's factory, called with no arguments.
        data: Batches of ``(input, ..., target)``, dicts of the model's keyword arguments, or other
            objects, whose target is their ``labels``, ``target`` or ``y``. It is read once, and
            every width gets the same batches.
        optimizer: Takes a model and returns its optimizer, a list of optimizers and schedulers, or
            what Lightning's ``configure_optimizers`` does. Of that, only a scheduler whose
            ``interval`` is ``"step"`` is stepped.
        loss: ``loss(output, target)``. Leave it out if the model returns its own loss.
        scheduler: Takes an optimizer and returns a scheduler, which is stepped after each update.
        step: ``step(model, optimizer, batch)``, the body of your own training loop.
        method: ``"exact"`` trains only a narrow model and a wide twin made of copies of it, which
            must train alike. ``"statistical"`` trains every width with several seeds, and fits
            exponents. ``"auto"`` does both, and lets the twin decide unless real outputs grow.
            The twin is of the narrowest model, at the widest width.
        steps: The number of forward passes recorded; ``t=1`` is before any update. By default
            4, or 8 if zero inits or a warm-up leave some parameter without an update by then.
        seeds: Runs for each width. Each seed has its own init and its own batches.
        max_seeds: The limit up to which seeds are added while noise alone prevents a verdict.
        engine: What trains the models: an engine, or ``"torch"``, ``"ddp"``, ``"fsdp"`` or
            ``"deepspeed"``. By default plain torch, unless the factories return DeepSpeed engines.
        device: By default CUDA, MPS or the CPU, whichever is there first.
        fix_data: Repeat a seed's batch at every step. Changes from init need that.
        statistics: Further statistics of outputs and updates: names, callables, or a dict of them.
            The names are ``l2``, ``mean``, ``std``, ``l0`` (the share that is not zero), ``max``
            (of the absolute value), ``covl1``, ``covl2``, ``covoffdiagl1`` and ``covoffdiagl2``.
        input_statistics: Statistics of each module's inputs.
        parameter_statistics: Statistics of each module's parameters.
        probes: Measurements that inform and are not judged: "gradients", "covariance", "fisher",
            "hessian", "sharpness"; or "child_tuning", which masks the training that is judged.
            Give names, or a dict of each name's options.
        axis: What the keys of ``models`` are: ``"width"``, ``"depth"`` or ``"experts"``. Other
            sizes may grow with them, and the check then judges that path.
        waive: Findings to accept, by kind or by a pattern of names.
        progress: Show a progress bar on standard error.
        memory_limit: Refuse widths that need more bytes than this on a rank's device; by default,
            than are free. The ``MemoryError`` has the estimate as ``needed``.
        resume: A folder that keeps each finished run, from which an interrupted call goes on.
            The exact method keeps nothing to resume from.
        config: Settings of your own, to store in the report.
    """
    axis = axis_named(axis)
    validate_models(models, axis.name)
    counts = {"steps": DEFAULT_STEPS if steps is None else steps, "seeds": seeds}
    for name, count in (counts | {"max_seeds": max_seeds}).items():
        require_count(name, count, 1)
    if method == "exact":
        _require_no_recording(statistics, input_statistics, parameter_statistics, probes)
        if (seeds, max_seeds, fix_data) != (3, 24, True):
            message = "`seeds`, `max_seeds` and `fix_data` have no effect on the exact method."
            warnings.warn(message, stacklevel=3)
    chosen = _engine(engine, device, step, loss, scheduler)
    optimizer, objective = _scheduled(optimizer, scheduler), make_objective(loss)
    plan = make_plan(statistics, input_statistics, parameter_statistics, fix_data)
    batches = Batches(data, chosen)
    driver = Driver(
        engine=chosen, optimizer=optimizer, objective=objective, batch=batches.__getitem__
    )
    probing = Probing(probes, batches)
    probing.require_workable(chosen)
    probed = {"probes": probing.chosen} if probing.chosen else {}
    settings = to_json_value(
        {"steps": counts["steps"], "fix_data": fix_data, **probed, **(config or {})}
    )
    runs = FactoryRunner(driver, plan, probing, models)
    procedure = Procedure(
        sizes=models,
        method=method,
        axis=axis,
        steps=steps,
        seeds=seeds,
        max_seeds=max_seeds,
        waive=validate_waivers(waive),
    )
    with chosen.session(), ExitStack() as held:
        if engine is None and step is None:
            runs.enter_session = held.enter_context
        setup = chosen, models, optimizer, objective, batches[0]
        require_fit(*setup, limit=memory_limit, axis=axis.name, recorded=True)
        if resume is not None and chosen.rank == 0:
            columns = [list(own) for own in plan.by_quantity().values()]
            free = _FREE_KEYS | {axis.key}
            fixed = {key: value for key, value in settings.items() if key not in free}
            folder = held.enter_context(locked(resume, "check"))
            runs.finished = FinishedRuns(folder, "check", fixed | {"columns": columns})
        runs.resumable, runs.functions = resume is not None, [loss, step, scheduler]
        procedure.progress = progress and chosen.rank == 0
        report = procedure.run(runs)
        if runs.finished:
            runs.finished.mark_complete()
    if runs.resumed:
        report.warnings.append(resumed_warning(len(runs.resumed)))
    report.config = settings | {"steps": procedure.steps}
    return report


def assert_mup(models: Mapping[Any, ModelFactory], data: Iterable[Any], **options: Any) -> Report:
    """Run ``check``, and raise AssertionError with the diagnosis unless it passes."""
    __tracebackhide__ = True
    report = check(models, data, **{"progress": False, **options})
    if report.verdict != "pass":
        raise AssertionError(f"muP check: {report}")
    return report


def _require_no_recording(*choices: Any) -> None:
    if any(choices):
        raise ValueError(
            "The exact method records no statistics and no probes. Leave them out, or use the "
            "method 'auto'."
        )


def _engine(engine: Any, device: Any, step: Any, loss: Any, scheduler: Any) -> Engine:
    if step is not None and (loss is not None or scheduler is not None):
        raise ValueError(
            "A `step` of your own computes the loss and steps any scheduler. Leave out `loss` and "
            "`scheduler`; whatever `optimizer` returns, such as (optimizer, scheduler), reaches it."
        )
    if engine in (None, "torch"):
        return TorchEngine(device, step=step)
    if isinstance(engine, str):
        if step is not None:
            raise ValueError(f"A `step` of your own runs in plain torch only, not under {engine}.")
        return engine_named(engine, device)
    if not isinstance(engine, Engine):
        raise TypeError(
            f"`engine` must be a name or an engine such as TorchEngine(), not {engine!r}."
        )
    if device is not None or step is not None:
        raise ValueError("`device` and `step` belong to the engine. Pass them to it instead.")
    return engine


def _scheduled(
    optimizer: OptimizerFactory | None, scheduler: Callable[[Any], Any] | None
) -> OptimizerFactory | None:
    inner = optimizer.func if isinstance(optimizer, partial) else optimizer
    is_class = isinstance(inner, type) and issubclass(inner, torch.optim.Optimizer)
    if is_class or ((optimizer is not None or scheduler is not None) and not callable(optimizer)):
        raise TypeError(
            "`optimizer` must be a function of the model, since each model needs its own: "
            "optimizer=lambda model: torch.optim.Adam(model.parameters(), lr=1e-3)."
        )
    if optimizer is None or scheduler is None:
        return optimizer

    def build(model: torch.nn.Module) -> list[Any]:
        optimizers, schedulers = unpack_optimizers(optimizer(model))
        return [*optimizers, *schedulers, *map(scheduler, optimizers)]

    return build
