"""What a run needs of DeepSpeed's optimizer: repairs, checkpoints, and several schedulers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._base.isolation import replaced
from ..coord_check.engines.deepspeed_optimizer import DeepSpeedOptimizer

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")


def with_loss_scale(engine: Any, loss: Tensor) -> Tensor:
    """In fp16 without ZeRO, DeepSpeed 0.20 unscales gradients that it never scaled."""
    if engine.zero_optimization() or not hasattr(engine, "scale") or not loss.requires_grad:
        return loss
    with replaced(engine, "_manual_backward_expected", False):
        applied = engine.scale(torch.ones((), requires_grad=True) * 1).item()
    missing = DeepSpeedOptimizer(engine).loss_scale / applied
    loss = loss.float()
    loss.register_hook(lambda gradient: gradient * missing)
    return loss


class Optimization(DeepSpeedOptimizer):
    clears_gradients = _clips_itself = False

    def repair(self) -> None:
        """Make an engine of ours train as torch does. A user's own is checked as it is."""
        if any(hasattr(parameter, "main_param") for parameter in self.groups):
            # Half precision without ZeRO steps once on zeros, which shrinks the real first update.
            self.inner.state.clear()
            self.clears_gradients = True  # In bf16, version 0.18.0 leaves them to pile up.
            for group in self.inner.param_groups:
                group.pop("step", None)  # Where Apex's FusedAdam counts.
        # An fp32 pipeline without ZeRO clips by the norm of its first stage alone.
        self._clips_itself = self.engine.pipeline_parallelism

    @contextmanager
    def clipping(self) -> Iterator[None]:
        """Note the gradient norm of an engine without a wrapper, and clip it rightly."""
        clip, self.gradient_norm = self.engine.clip_fp32_gradients, None

        def watched() -> None:
            self.gradient_norm = self._unwrapped_norm()
            if self._clips_itself:
                limit = self.engine.gradient_clipping()
                torch.nn.utils.clip_grads_with_norm_(self.groups, limit, self.gradient_norm)
            else:
                clip()

        with replaced(self.engine, "clip_fp32_gradients", watched):
            yield

    def _unwrapped_norm(self) -> Tensor:
        own = [p for p in self.groups if not getattr(p, "ds_pipe_replicated", False)]
        square = torch.nn.utils.get_total_norm([p.grad for p in own if p.grad is not None]).square()
        if self.engine.pipeline_parallelism:
            square = square.to(self.engine.device)
            torch.distributed.all_reduce(square, group=self.engine.grid.get_pipe_parallel_group())
        return square.sqrt()

    def _tensors(self) -> list[Tensor]:
        """This rank's weights, buffers and fp32 originals."""
        module = self.engine.module
        weights = [getattr(parameter, "ds_tensor", parameter) for parameter in module.parameters()]
        masters = self.masters() if self.is_wrapped else []
        return [tensor.detach() for tensor in (*weights, *module.buffers(), *masters)]

    def state_dict(self) -> dict[str, Any]:
        """Tensors and numbers only. DeepSpeed's own checkpoints are pickles that run code."""
        scaler = vars(self.scaler)
        return {
            "tensors": self._tensors(),
            "moments": [dict(self.inner.state.get(master, {})) for master in self.masters()],
            "groups": [_settings(group) for group in self.inner.param_groups],
            "scaler": {k: v for k, v in scaler.items() if k.startswith(("cur_", "last_overflow"))},
            "autocast": self.autocast_scaler and self.autocast_scaler.state_dict(),
            "counters": {name: getattr(self.engine, name) for name in _COUNTERS},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.engine.zero_optimization_partition_weights():
            self.engine.empty_partition_cache()  # Gathered copies would outlive their shards.
        for tensor, saved in zip(self._tensors(), state["tensors"], strict=True):
            tensor.copy_(saved)
        for master, moments in zip(self.masters(), state["moments"], strict=True):
            self.inner.state[master] = {
                key: value.to(master.device, copy=True) if getattr(value, "ndim", 0) else value
                for key, value in moments.items()
            }
        for group, saved in zip(self.inner.param_groups, state["groups"], strict=True):
            group.update(saved)
        vars(self.scaler).update(state["scaler"])
        if state.get("autocast"):
            self.autocast_scaler.load_state_dict(state["autocast"])
        vars(self.engine).update(state["counters"])


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


class Schedules:
    """Several schedulers as the one that DeepSpeed takes.

    DeepSpeed drops empty groups, such as MuAdam makes and a pipeline stage is left with. A
    scheduler counts on their positions, so they are back while it steps.
    """

    def __init__(self, optimizer: Any, schedulers: Sequence[Any]) -> None:
        self.optimizer, self._schedulers = optimizer, schedulers
        self._empty = {i: g for i, g in enumerate(optimizer.param_groups) if not g["params"]}

    def step(self) -> None:
        groups = list(self.optimizer.param_groups)
        for index, group in self._empty.items():
            groups.insert(index, group)
        with replaced(self.optimizer, "param_groups", groups):
            for scheduler in self._schedulers:
                scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return {"schedulers": [scheduler.state_dict() for scheduler in self._schedulers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for scheduler, saved in zip(self._schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(saved)
