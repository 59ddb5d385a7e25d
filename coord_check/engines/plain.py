"""Training in plain torch, in this process."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.sharding import read_master, require_readable
from ..._base.tensors import map_batch, map_tensors
from .base import (
    Engine,
    ModelFactory,
    Objective,
    Observer,
    OptimizerFactory,
    OtherEngineError,
    PendingUpdate,
    Run,
    Step,
)
from .batches import split_batch
from .observer import for_parameters, observe_steps
from .optimizers import set_mode, unpack_optimizers

StepFunction = Callable[[nn.Module, Any, Any], Any]
"""``step(model, optimizer, batch)``: the body of the user's own training loop."""

_TAKES_AN_ARGUMENT = (torch.optim.LBFGS, torch.optim.lr_scheduler.ReduceLROnPlateau)
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(device: str | torch.device | None = None) -> torch.device:
    """The device asked for, or else CUDA, MPS or the CPU, whichever is there first."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if device is None or device == "auto":
        return torch.device(next((name for name, there in present.items() if there), "cpu"))
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(
            f"Unknown device {device!r}. Use 'cpu', 'cuda', 'cuda:1' or 'mps'."
        ) from None
    if not present.get(device.type, True):
        raise ValueError(
            f"There is no {device.type} device here. Leave `device` unset, or use 'cpu'."
        )
    return device


class TorchEngine(Engine):
    """One process and one device.

    Args:
        device: By default CUDA, MPS or the CPU, whichever is there first.
        accumulation: The number of micro-batches that each batch is split into.
        clip: The largest global gradient norm.
        precision: ``"bf16"`` and ``"fp16"`` run under autocast, the latter with loss scaling.
        step: ``step(model, optimizer, batch)`` replaces the built-in training step, and may return
            the loss. It receives whatever the optimizer factory returned.
    """

    whole_model = True

    def __init__(
        self,
        device: str | torch.device | None = None,
        *,
        accumulation: int = 1,
        clip: float | None = None,
        precision: str = "fp32",
        step: StepFunction | None = None,
    ) -> None:
        if precision not in PRECISIONS:
            raise ValueError(
                f"Unknown precision {precision!r}. Use one of: {', '.join(PRECISIONS)}."
            )
        if accumulation < 1:
            raise ValueError(f"`accumulation` must be at least 1, not {accumulation}.")
        if clip is not None and not clip > 0:
            raise ValueError(f"`clip` must be positive, or None for no clipping, not {clip}.")
        if step and (accumulation, clip, precision) != (1, None, "fp32"):
            raise ValueError(
                "A `step` of your own does its own accumulation, clipping and autocast."
            )
        self.device = choose_device(device)
        self.accumulation, self.clip, self.precision, self.step = (
            accumulation,
            clip,
            precision,
            step,
        )
        self.splits_batch = accumulation > 1 or step is not None
        self.can_forward = step is None

    def start(
        self, model: ModelFactory, optimizer: OptimizerFactory | None, objective: Objective
    ) -> Run:
        module = build_on(self.device, model).to(self.device).train()
        run = UserRun if self.step else TorchRun
        return run(self, module, require_optimizer(optimizer)(module), objective)


def require_optimizer(optimizer: OptimizerFactory | None) -> OptimizerFactory:
    if optimizer is None:
        raise TypeError(
            "Pass `optimizer`: a function that takes a model and returns its optimizer."
        )
    return optimizer


def build_on(device: torch.device, factory: ModelFactory) -> nn.Module:
    """Call the factory with this default device, since drawing large weights on a CPU is slow."""
    if device.type == "cpu":
        return require_module(factory())
    try:
        with device:
            model = factory()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):  # It uses NumPy or a CPU's generator. Any other error recurs.
        model = factory()
    return require_module(model)


def require_module(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"A model factory must return an nn.Module, not {type(model).__name__}.")
    if any(kind.__module__ == "deepspeed.runtime.engine" for kind in type(model).__mro__):
        model.destroy()  # type: ignore[operator]
        raise OtherEngineError("deepspeed")
    for parameter in model.parameters():
        require_readable(parameter)
    return model


class TorchRun(Run):
    def __init__(self, engine: TorchEngine, model: nn.Module, built: Any, objective: Objective):
        self.engine, self.model, self.built, self.objective = engine, model, built, objective
        self.optimizers, self._schedulers = unpack_optimizers(built)
        self.schedulers = self._schedulers
        for part in (*self.optimizers, *self._schedulers):
            if isinstance(part, _TAKES_AN_ARGUMENT) and engine.step is None:
                raise TypeError(
                    f"The step of {type(part).__name__} takes an argument. Call it in a loop body "
                    "of your own, passed as `step`."
                )
        for optimizer in self.optimizers:
            set_mode(optimizer, training=True)
        self.scaler = torch.amp.GradScaler(engine.device.type, enabled=engine.precision == "fp16")

    def master(self, parameter: Tensor) -> Tensor | None:
        return read_master(parameter)

    def on_device(self, batch: Any) -> Any:
        # Always a copy: a model that works in place must not alter what the next one sees.
        return map_batch(lambda tensor: tensor.to(self.engine.device, copy=True), batch)

    def micro_batches(self, batch: Any) -> list[Any]:
        return split_batch(self.on_device(batch), self.engine.accumulation)

    def loss(self, micro_batch: Any) -> Tensor:
        with self._autocast():
            return self.objective(self.model, micro_batch)

    def _autocast(self) -> AbstractContextManager[object]:
        if self.engine.precision == "fp32":
            return nullcontext()
        return torch.autocast(self.engine.device.type, PRECISIONS[self.engine.precision])

    def forward(self, batch: Any) -> Tensor | None:
        with ExitStack() as undo:
            if not self.model.training:
                for optimizer in self.optimizers:
                    set_mode(optimizer, training=False)
                    undo.callback(set_mode, optimizer, training=True)
            losses = [self.loss(part).detach() for part in self.micro_batches(batch)]
        return torch.stack(losses).mean()

    def step(self, batch: Any, observe: Observer | None = None) -> Step:
        seen: set[int] = set()
        skips: list[bool] = []

        def show(update: PendingUpdate) -> None:
            # An optimizer that has stepped in the backward pass finds no gradient the second time.
            if observe and (update.gradient is not None or id(update.parameter) not in seen):
                seen.add(id(update.parameter))
                observe(update)

        def after(_: Any, skipped: bool) -> None:
            skips.append(skipped)

        shown = observe and for_parameters(self.model, show)
        with observe_steps(self.optimizers, shown, after=after, model=self.model):
            step = self._train(batch)
        if len(set(skips)) > 1:
            raise ValueError(
                "After an fp16 overflow, some optimizers stepped and others did not, so the step "
                "cannot be repeated. Lower the GradScaler's init_scale, or check in bf16."
            )
        return replace(step, skipped=step.skipped or any(skips))

    def _train(self, batch: Any) -> Step:
        parts, losses = self.micro_batches(batch), []
        for part in parts:
            loss = self.loss(part)
            if loss.requires_grad:
                self.scaler.scale(loss / len(parts)).backward()
            losses.append(loss.detach())
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        norm = None if self.engine.clip is None else self.clip_gradients(self.engine.clip)
        skipped = self._update()
        return Step(loss=torch.stack(losses).mean(), skipped=skipped, gradient_norm=norm)

    def clip_gradients(self, limit: float) -> Tensor:
        return nn.utils.clip_grad_norm_(self.model.parameters(), limit)

    def _update(self) -> bool:
        """Move the weights, unless the gradients overflowed. Returns whether they did overflow."""
        # The scaler alone would skip only the optimizer whose own gradients overflowed.
        found = (self.scaler._found_inf_per_device(own).values() for own in self.optimizers)
        skipped = self.scaler.is_enabled() and any(flag for flags in found for flag in flags)
        if not skipped:
            for optimizer in self.optimizers:
                self.scaler.step(optimizer)
            for scheduler in self._schedulers:
                scheduler.step()
        self.scaler.update()
        for owner in (self.model, *self.optimizers):
            owner.zero_grad()
        return skipped

    def _stateful(self) -> list[Any]:
        return [self.model, self.scaler, *self.optimizers, *self._schedulers]

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in self._stateful()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for part, saved in zip(self._stateful(), state["parts"], strict=True):
            part.load_state_dict(saved)


class UserRun(TorchRun):
    """The user's own loop body."""

    def __init__(self, engine: TorchEngine, model: nn.Module, built: Any, objective: Objective):
        super().__init__(engine, model, built, objective)
        self.schedulers = None  # Its loop may change the groups in any way.

    def step(self, batch: Any, observe: Observer | None = None) -> Step:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        settings = [map_tensors(torch.clone, group | {"params": None}) for group in groups]
        schedules = [(own, own.state_dict()) for own in self._schedulers if _is_schedule(own)]
        step = super().step(batch, observe)
        if step.skipped:  # Most loops step the schedule anyway, which would part the widths.
            for group, saved in zip(groups, settings, strict=True):
                group.update(saved, params=group["params"])
            for scheduler, state in schedules:
                scheduler.load_state_dict(state)
        return step

    def _train(self, batch: Any) -> Step:
        loss = self.engine.step(self.model, self.built, self.on_device(batch))  # type: ignore[misc]
        is_loss = isinstance(loss, float) or (isinstance(loss, Tensor) and loss.numel() == 1)
        return Step(loss=torch.as_tensor(loss).detach() if is_loss else None)


def _is_schedule(part: Any) -> bool:
    """A factory may hand its loop other things that step, such as a ``GradScaler``."""
    return hasattr(part, "optimizer") and hasattr(part, "state_dict")
