"""DeepSpeed driven by a step in gpt-neox's form, on the micro-batches of this rank."""

from __future__ import annotations

import inspect
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..coord_check import Finding, Report, check
from ..coord_check.engines import Run
from ..coord_check.engines.base import ModelFactory, Objective, OptimizerFactory
from ..coord_check.engines.batches import kept
from ..coord_check.engines.optimizers import unpack_optimizers
from ..coord_check.mup_compat.coord_data import ChosenOptimizer
from . import step
from .engine import DeepSpeedEngine, Names

if TYPE_CHECKING:
    from .runs import EngineRun

TrainStep = Callable[..., tuple[Mapping[str, Tensor], Any]]

_PRECISIONS = {"bfloat16": "bf16", None: "fp32"}
_TENSOR_PARALLEL = Finding(
    kind="tensor-parallel-parts",
    summary="The layers are split Megatron-style, so a row-parallel weight's update, and every "
    "fan, is that of one rank's part. That changes sizes by a constant, and exponents not at all.",
    advice="Use the same model_parallel_size at every width. For exact sizes, set it to 1.",
)


@dataclass(frozen=True)
class OptimizerArguments:
    """The optimizer and schedule that the caller asked for."""

    optimizer: str | OptimizerFactory
    lr: float | None
    mup: bool
    trainable: Callable[[str], bool] | None
    scheduler: Any


class NeoxEngine(DeepSpeedEngine):
    """Takes its settings from ``neox_args``, and its step from gpt-neox if they are gpt-neox's.

    Attributes:
        ran: The name and base learning rate of the optimizer that really ran.
    """

    can_forward = False

    def __init__(
        self,
        neox_args: Any,
        timers: Any,
        asked: OptimizerArguments | None = None,
        train_step: TrainStep | None = None,
        *,
        objective: Objective | None = None,
        device: str | None = None,
    ) -> None:
        super().__init__(device, **_settings(neox_args))
        self._was_asked, asked = (
            asked is not None,
            asked or OptimizerArguments("sgd", None, True, None, None),
        )
        self._args, self._timers, self._asked, self._objective = neox_args, timers, asked, objective
        self._chosen = ChosenOptimizer(asked.optimizer, asked.lr, asked.mup, asked.trainable)
        self._neox = _gpt_neox(neox_args)
        self._step = train_step or getattr(self._neox, "train_step", step.train_step)
        self._warned: set[str] = set()
        self.ran: tuple[str, float | None] = (self._chosen.name, self._chosen.lr)
        self._cautions: list[Finding] = []
        self._has_run = False
        if hasattr(asked.scheduler, "step"):
            self._warn("`lr_scheduler` has no effect: it drives another model's optimizer.")

    def check(self, models: Any, data: Iterable[Any], **options: Any) -> Report:
        report = check(models, data, engine=self, **options)
        if self._has_run:  # A resumed check may have found all its runs finished.
            report.config |= dict(zip(("optimizer", "lr"), self.ran, strict=True))
        report.warnings += self._cautions
        return report

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def draw(self, batches: Iterator[Any]) -> MicroBatches:
        return MicroBatches(batches)

    def start(
        self, model: ModelFactory, optimizer: OptimizerFactory | None, objective: Objective
    ) -> Run:
        with ExitStack() as seeding:
            if self._neox is not None:
                seeding.enter_context(_seeded_tracker(self._neox.mpu))
            run: Any = super().start(model, self._build_optimizer, objective)
            run.cleanup.push(seeding.pop_all())
        self._has_run = True
        return run

    def _build_optimizer(self, module: nn.Module) -> Any:
        optimizers, schedulers = unpack_optimizers(self._chosen(module))
        self.ran = (self._chosen.name, self._chosen.lr)
        if self._is_scheduled():
            schedulers += map(self._asked.scheduler, optimizers)
        return [*optimizers, *schedulers]

    def _is_scheduled(self) -> bool:
        return callable(self._asked.scheduler) and not hasattr(self._asked.scheduler, "step")

    def _adopt(self, engine: Any, optimizer: OptimizerFactory | None) -> None:
        own, asked = engine.basic_optimizer, self._asked
        name, lr = type(own).__name__.lower(), getattr(own, "defaults", {}).get("lr")
        self.ran = (name, lr)
        has_shapes = any(hasattr(p, "infshape") for p in engine.module.parameters())
        overruled = {
            "optimizer": asked.optimizer != name,
            "lr": asked.lr not in (None, lr),
            "mup": not asked.mup and has_shapes,
            "filter_trainable_by_name": asked.trainable is not None,
            "lr_scheduler": self._is_scheduled(),
        }
        unused = [f"`{argument}`" for argument, differs in overruled.items() if differs]
        if unused and self._was_asked:
            self._warn(
                f"The factory returns a DeepSpeed engine, so {', '.join(unused)} can have no "
                f"effect. Its own optimizer is checked: {name}, with lr={lr}."
            )

    def _run(
        self, engine: Any, cleanup: ExitStack, objective: Objective, names: Names | None
    ) -> EngineRun:
        from .runs import NeoxRun

        take_step = self._step
        if self._objective is not None:
            if take_step is step.train_step and not engine.pipeline_parallelism:
                take_step = partial(take_step, objective=self._on_pairs)
            else:
                self._warn("The arguments that set the loss have no effect: the step has its own.")
        bound = partial(take_step, neox_args=self._args, timers=self._timers)
        run = NeoxRun(engine, cleanup, bound)
        if run.model_parallel_size > 1:
            self._cautions = [_TENSOR_PARALLEL]
        return run

    def _on_pairs(self, model: Callable[..., Any], batch: Any) -> Tensor:
        return self._objective(model, step.as_pair(batch))  # type: ignore[misc]


class MicroBatches:
    """As many micro-batches as a step asks for, and the same ones whenever it is repeated."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source = source
        self._drawn: list[Any] = []

    def __deepcopy__(self, memo: Any) -> MicroBatches:
        return self  # It only ever hands out copies.

    def __iter__(self) -> Iterator[Any]:
        for index in itertools.count():
            if index == len(self._drawn):
                self._drawn.append(next(self._source))
            yield kept(self._drawn[index])


def _settings(neox_args: Any) -> dict[str, Any]:
    """The arguments of the engine that a bare module gets."""
    if config := getattr(neox_args, "deepspeed_config", None):
        # gpt-neox names its optimizer there too, and then overrules it just like this.
        return {"config": {key: value for key, value in config.items() if key != "optimizer"}}
    precision = getattr(neox_args, "precision", None)
    return {
        "accumulation": getattr(neox_args, "gradient_accumulation_steps", None) or 1,
        "clip": getattr(neox_args, "gradient_clipping", None) or None,
        "zero_stage": getattr(neox_args, "zero_stage", None) or 0,
        "precision": _PRECISIONS.get(precision, precision),
    }


def _gpt_neox(neox_args: Any) -> Any:
    """gpt-neox's training module, if these are its arguments. Megatron-LM's has the same name."""
    if not any(kind.__module__.startswith("megatron.") for kind in type(neox_args).__mro__):
        return None
    training = import_module("megatron.training")
    return training if "neox_args" in inspect.signature(training.train_step).parameters else None


@contextmanager
def _seeded_tracker(mpu: Any) -> Iterator[None]:
    """gpt-neox draws its weights from generators of its own, which the run's seed must reach."""
    tracker = mpu.get_cuda_rng_tracker()
    states = tracker.get_states()
    mpu.model_parallel_cuda_manual_seed(torch.initial_seed())
    try:
        yield
    finally:
        tracker.set_states(states)
