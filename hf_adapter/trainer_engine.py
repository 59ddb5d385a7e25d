"""The engine behind ``check_trainer``. Each model trains in a copy of the user's ``Trainer``."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import MethodType
from typing import Any, TypeVar

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers import Trainer, TrainerControl, TrainerState
from transformers.integrations.neftune import activate_neftune

from .._base.isolation import replaced
from .._base.random_state import seeded
from .._base.sharding import read_master
from ..coord_check.engines import Engine, Run, Step, observe_steps
from ..coord_check.engines.base import ModelFactory, Objective, Observer, OptimizerFactory
from ..coord_check.engines.batches import kept
from ..coord_check.engines.deepspeed_optimizer import DeepSpeedOptimizer
from ..coord_check.engines.optimizers import unpack_optimizers
from ..coord_check.engines.plain import build_on

T = TypeVar("T")

_DATASETS = ("train_dataset", "eval_dataset")


class TrainerEngine(Engine):
    """A step is the Trainer's own ``training_step`` on each micro-batch, then its optimizer's.

    Args:
        scratch: The folder that the copies take for their output folder.
        optimizer, scheduler: Factories that take the place of the Trainer's own.
    """

    splits_batch = True

    def __init__(
        self,
        trainer: Trainer,
        scratch: str,
        optimizer: OptimizerFactory | None,
        scheduler: Callable[[Any], Any] | None,
    ) -> None:
        if trainer.is_fsdp_enabled:
            raise ValueError(
                "check_trainer cannot copy a Trainer that uses FSDP. Check its script with "
                "`mupcheck script`, or give it a Trainer without FSDP."
            )
        if trainer.is_deepspeed_enabled and (optimizer or scheduler):
            raise ValueError(
                "Under DeepSpeed a Trainer builds its own optimizer and scheduler. Leave out "
                "`optimizer` and `scheduler`, and override `create_optimizer` instead."
            )
        for name, factory in {"optimizer": optimizer, "scheduler": scheduler}.items():
            if factory is not None and not callable(factory):
                raise TypeError(f"`{name}` must be a function, since each model needs its own.")
        self._trainer, self._scratch = trainer, scratch
        self._optimizer, self._scheduler = optimizer, scheduler
        args = trainer.args
        self.device, self.rank, self.world_size = args.device, args.process_index, args.world_size
        self.can_forward = not trainer.is_deepspeed_enabled  # Its backward pass also steps.
        self.whole_model = self.world_size == 1 and self.can_forward
        self._total_steps = 0
        if optimizer is None and trainer.optimizer is not None and self.can_forward:
            self._require_own_optimizer()

    @contextmanager
    def batches(self) -> Iterator[Iterable[Any]]:
        """This rank's micro-batches, in the order in which the Trainer starts on them."""
        with seeded(self._trainer.args.seed, self.device):
            twin = self._twin(self._trainer.model)
            loader = twin.get_train_dataloader()
        self._total_steps = twin.set_initial_training_values(twin.args, loader)[-1]
        try:
            yield loader
        finally:
            if hasattr(loader, "end"):  # Accelerate would go on taking it for the active loader.
                loader.end()

    def draw(self, batches: Iterator[Any]) -> list[Any]:
        return [next(batches) for _ in range(self._trainer.args.gradient_accumulation_steps)]

    def gather(self, value: T) -> list[T]:
        return gather_object([value]) if self.world_size > 1 else [value]

    def start(
        self, model: ModelFactory, optimizer: OptimizerFactory | None, objective: Objective
    ) -> Run:
        twin = self._twin(build_on(self.device, model).to(self.device).train())
        if hasattr(getattr(twin.model, "config", None), "use_cache"):
            twin.model.config.use_cache = twin.args.use_cache
        if twin.neftune_noise_alpha is not None:
            activate_neftune(twin.model, twin.neftune_noise_alpha)
        if twin.is_deepspeed_enabled:
            return DeepSpeedTrainerRun(twin, self._total_steps)
        if self._optimizer:
            twin.optimizer, twin.lr_scheduler = _one_of_each(self._optimizer(twin.model))
        else:
            twin.create_optimizer()
        _require_plain_head(twin)
        inner = twin.optimizer
        twin.model_wrapped, twin.optimizer = twin.accelerator.prepare(twin.model, inner)
        self._schedule(twin, inner)
        return TrainerRun(twin, inner)

    def _schedule(self, twin: Trainer, optimizer: Any) -> None:
        if self._scheduler and twin.lr_scheduler is not None:
            raise ValueError("`optimizer` returns a scheduler already. Leave out `scheduler`.")
        if self._scheduler:
            twin.lr_scheduler = self._scheduler(optimizer)
        if twin.lr_scheduler is not None:
            return
        trainer = self._trainer
        is_overridden = type(trainer).create_scheduler is not Trainer.create_scheduler
        if trainer.lr_scheduler is not None and not (
            trainer._created_lr_scheduler or is_overridden
        ):
            raise ValueError(
                "This Trainer was given a finished scheduler, which belongs to its own optimizer. "
                "Say how to build one: check_trainer(..., scheduler=lambda optimizer: ...)."
            )
        twin.create_scheduler(num_training_steps=self._total_steps)

    def _require_own_optimizer(self) -> None:
        """After training, only its groups tell a given optimizer from one the Trainer built."""
        trainer = self._trainer
        with seeded(0, self.device):
            twin = self._twin(trainer.model)
            twin.create_optimizer()
        if not _is_alike(
            twin.optimizer, getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        ):
            raise ValueError(
                "This Trainer was given a finished optimizer, which belongs to its own model. "
                "Say how to build one: check_trainer(..., optimizer=lambda model: ...)."
            )

    def _twin(self, model: nn.Module) -> Trainer:
        """The Trainer as it was before training, around another model, with no callbacks.

        A subclass's constructor may take anything and do anything, so it is not called again.
        """
        trainer = self._trainer
        twin = copy.copy(trainer)
        for name, value in vars(trainer).items():
            if isinstance(value, MethodType) and value.__self__ is trainer:
                vars(twin)[name] = MethodType(value.__func__, twin)
            elif name not in _DATASETS:
                vars(twin)[name] = _unshared(value)
        twin.args = copy.copy(trainer.args)
        twin.args.output_dir = self._scratch
        twin.args._n_gpu = min(trainer.args.n_gpu, 1)  # One device takes DataParallel's batch.
        # The first accelerator wrote into these, and a second would take that for a conflict.
        config = trainer.args.accelerator_config
        twin.args.accelerator_config = replace(config, gradient_accumulation_kwargs=None)
        if trainer.is_deepspeed_enabled:  # A second accelerator must share the first one's plugin.
            twin.args.deepspeed_plugin = None
            twin.args.hf_deepspeed_config = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
        twin.model = twin.model_wrapped = model
        twin.optimizer = twin.lr_scheduler = None
        twin.state, twin.control = TrainerState(max_steps=self._total_steps), TrainerControl()
        twin.callback_handler = copy.copy(trainer.callback_handler)
        twin.callback_handler.callbacks = []
        twin.create_accelerator_and_postprocess()
        return twin


class TrainerRun(Run):
    """A batch is this rank's list of micro-batches."""

    def __init__(self, trainer: Trainer, optimizer: Any) -> None:
        self._trainer = trainer
        self.model, self.optimizers = trainer.model, [optimizer]
        self.schedulers = [getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)]

    def step(self, batch: Any, observe: Observer | None = None) -> Step:
        trainer = self._trainer
        parts, items = self._prepare(batch)
        trainer.accelerator.sync_gradients = True
        losses = [trainer.training_step(trainer.model_wrapped, part, items) for part in parts]
        # Clipping is also what removes an fp16 loss scale.
        limit = trainer.args.max_grad_norm if trainer.args.max_grad_norm > 0 else torch.inf
        norm = trainer.accelerator.clip_grad_norm_(self.model.parameters(), limit)
        with observe_steps(self.optimizers, observe):
            trainer.optimizer.step()
        return self._finish(losses, trainer.accelerator.optimizer_step_was_skipped, norm)

    def _finish(self, losses: list[Tensor], skipped: bool, norm: Tensor | None) -> Step:
        trainer = self._trainer
        if not skipped and not _follows_a_metric(trainer.lr_scheduler):
            trainer.lr_scheduler.step()
        self.model.zero_grad()
        trainer.state.global_step += 1
        loss = trainer.accelerator.reduce(torch.stack(losses).sum(), "mean")
        return Step(loss=loss, skipped=skipped, gradient_norm=norm)

    def forward(self, batch: Any) -> Tensor | None:
        """The weight that a micro-batch's loss has in a step is decided in ``training_step``."""
        trainer = self._trainer
        parts, items = self._prepare(batch)
        if self.model.training:
            losses = [trainer.training_step(trainer.model_wrapped, part, items) for part in parts]
            self.model.zero_grad()
            return torch.stack(losses).sum()
        return torch.stack([loss_of(trainer, self.model, part) for part in parts]).mean()

    def _prepare(self, batch: Any) -> tuple[list[Any], Any]:
        trainer = self._trainer
        trainer.current_gradient_accumulation_steps = len(batch)
        # A copy, since compute_loss pops the labels.
        return trainer.get_batch_samples(iter(kept(batch)), len(batch), trainer.args.device)

    def micro_batches(self, batch: Any) -> list[Any]:
        return list(batch)

    def probed(self, objective: Objective) -> Objective:
        return self._loss_without_autocast

    def _loss_without_autocast(self, model: Callable[..., Any], batch: Any) -> Tensor:
        """accelerate has wrapped the model's ``forward``, and keeps the original beside it."""
        if (plain := vars(self.model).get("_original_forward")) is None:
            return loss_of(self._trainer, model, batch)
        mixed, vars(self.model)["forward"] = self.model.forward, plain
        try:
            return loss_of(self._trainer, model, batch)
        finally:
            vars(self.model)["forward"] = mixed


class DeepSpeedTrainerRun(TrainerRun):
    """The Trainer makes the engine itself, so "auto" in its config means what it will mean."""

    def __init__(self, trainer: Trainer, total_steps: int) -> None:
        with ExitStack() as undo:
            # The Trainer fills this model's sizes into the config, which is the user's too.
            plugin = trainer.accelerator.state.deepspeed_plugin
            config = copy.deepcopy(plugin.hf_ds_config)
            undo.enter_context(replaced(plugin, "hf_ds_config", config))
            undo.enter_context(replaced(plugin, "deepspeed_config", config.config))
            with replaced(nn.functional, "linear", nn.functional.linear):  # ZeRO-3 swaps it.
                engine, _ = trainer._prepare_for_training(total_steps, None, None)
            undo.callback(engine.destroy)
            self._optimizer = DeepSpeedOptimizer(engine)
            super().__init__(trainer, engine.basic_optimizer)
            self._undo = undo.pop_all()

    def step(self, batch: Any, observe: Observer | None = None) -> Step:
        trainer, losses, skips = self._trainer, [], []
        parts, items = self._prepare(batch)
        with self._optimizer.observe_steps(observe, after=lambda _, skip: skips.append(skip)):
            for count, part in enumerate(parts, 1):
                trainer.accelerator.sync_gradients = count == len(parts)
                losses.append(trainer.training_step(trainer.model_wrapped, part, items))
        return self._finish(losses, any(skips), self._optimizer.gradient_norm)

    def master(self, parameter: Tensor) -> Tensor | None:
        return read_master(parameter) if parameter.element_size() < 4 else None

    def close(self) -> None:
        self._undo.close()


def loss_of(trainer: Trainer, model: Callable[..., Any], batch: Any) -> Tensor:
    """The Trainer's loss on one micro-batch, as if that were a whole step."""
    (inputs,), items = trainer.get_batch_samples(iter([dict(batch)]), 1, trainer.args.device)
    return trainer.compute_loss(model, trainer._prepare_inputs(inputs), num_items_in_batch=items)


def fuses_loss(trainer: Trainer) -> bool:
    """Whether ``train`` will put Liger's fused loss in the place of the head."""
    options = trainer.args.liger_kernel_config or {}
    return trainer.args.use_liger_kernel and options.get("fused_linear_cross_entropy", True)


def _require_plain_head(trainer: Trainer) -> None:
    """The check calls the head, so it would vouch for a multiplier that the real run skips."""
    if not fuses_loss(trainer):
        return
    head = getattr(trainer.model, "get_output_embeddings", lambda: None)()
    if head is None:
        return
    if head._forward_pre_hooks or head._forward_hooks or type(head).forward != nn.Linear.forward:
        raise ValueError(
            "Liger's fused loss does not call the head, so it would skip the head's multiplier. "
            'Train with MupTrainer, or set liger_kernel_config={"fused_linear_cross_entropy": '
            "False}."
        )


def _one_of_each(built: Any) -> tuple[Any, Any]:
    optimizers, schedulers = unpack_optimizers(built)
    if len(optimizers) > 1 or len(schedulers) > 1:
        raise ValueError("A Trainer steps one optimizer and one scheduler. `optimizer` gave more.")
    return optimizers[0], next(iter(schedulers), None)


def _follows_a_metric(scheduler: Any) -> bool:
    """The Trainer steps these at an evaluation only."""
    return any(
        kind.__name__ in ("ReduceLROnPlateau", "GreedyLR") for kind in type(scheduler).__mro__
    )


def _is_alike(fresh: Any, used: Any) -> bool:
    """Whether two optimizers were built with the same parameters and settings."""

    def settings(group: dict[str, Any]) -> dict[str, Any]:
        scheduled = {"lr": group.get("initial_lr", group["lr"])}
        return group | scheduled | {"params": [id(p) for p in group["params"]]}

    return (
        type(fresh) is type(used)
        and len(fresh.param_groups) == len(used.param_groups)
        and all(
            settings(ours).items() <= settings(theirs).items()
            for ours, theirs in zip(fresh.param_groups, used.param_groups, strict=True)
        )
    )


def _unshared(value: Any) -> Any:
    """New containers around the same items, for a subclass that collects metrics as it trains."""
    if not isinstance(value, dict | list | set):
        return value
    copied: Any = copy.copy(value)
    if not isinstance(value, set):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            copied[key] = _unshared(value[key])
    return copied
