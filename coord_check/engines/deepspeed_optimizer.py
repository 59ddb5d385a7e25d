"""Looking through DeepSpeed's optimizer wrappers, which flatten, partition and scale.

Each wrapper has its own names for the same things. They are all in this module, which is given
DeepSpeed's objects and so does not need it installed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from ..._base.isolation import replaced
from ..._base.sharding import full_shape
from .base import AfterStep, Observer, PendingUpdate
from .observer import observe_steps

_PARAMETERS = ("bit16_groups", "bf16_groups", "fp16_groups")
_MASTERS = (
    "single_partition_of_fp32_groups",
    "fp32_partitioned_groups_flat",
    "fp32_groups_flat_partition",
    "fp32_groups_flat",
    "fp32_groups",
)
_SCALERS = ("loss_scaler", "loss_scale_config")


def _first(wrapper: Any, names: Sequence[str]) -> Any:
    return next((getattr(wrapper, name) for name in names if hasattr(wrapper, name)), None)


class DeepSpeedOptimizer:
    """The optimizer of one DeepSpeed engine, parameter by parameter.

    Without ZeRO, only the wrapper knows a half-precision parameter's fp32 original. Making this
    notes it on the parameter as ``main_param``, as Megatron does, for ``read_parameter``.

    Attributes:
        groups: Each trained parameter's index into ``inner.param_groups``.
        gradient_norm: Before clipping, at the last step, if the wrapper computed it.
    """

    def __init__(self, engine: Any) -> None:
        if engine.basic_optimizer is None:
            raise ValueError(
                "The DeepSpeed engine has no optimizer. Give one to deepspeed.initialize, "
                "or name one in its config."
            )
        self.engine, self.wrapper, self.inner = engine, engine.optimizer, engine.basic_optimizer
        self.is_wrapped = self.wrapper is not self.inner
        self._lists = _first(self.wrapper, _PARAMETERS) or [
            group["params"] for group in self.inner.param_groups
        ]
        group_of = getattr(self.wrapper, "sub_group_to_group_id", {})
        self.groups = {p: group_of.get(i, i) for i, own in enumerate(self._lists) for p in own}
        self.gradient_norm: Tensor | None = None
        self._kind = type(self.wrapper).__name__
        if self._kind == "FP16_UnfusedOptimizer":
            for parameter, master in zip(self.groups, self.masters(), strict=True):
                parameter.main_param = master.detach()
        elif self._kind == "FP16_Optimizer":
            for own, flat in zip(self._lists, self.masters(), strict=True):
                for p, part in zip(own, flat.detach().split([p.numel() for p in own]), strict=True):
                    p.main_param = part.view_as(p)

    def masters(self) -> list[Tensor]:
        """The tensors that the inner optimizer really steps."""
        held = _first(self.wrapper, _MASTERS) or self._lists
        return [t for item in held for t in (item if isinstance(item, list) else [item])]

    @property
    def scaler(self) -> Any:
        """What holds DeepSpeed's own loss scale."""
        return _first(self.wrapper, _SCALERS) or self.wrapper

    @property
    def autocast_scaler(self) -> Any:
        """The separate ``GradScaler`` of the config's ``torch_autocast``, if there is one."""
        unwrapped = getattr(self.engine, "torch_autocast_z0_gradscaler", None)
        return getattr(self.wrapper, "torch_autocast_gradscaler", unwrapped)

    @property
    def loss_scale(self) -> float:
        own = float(getattr(self.scaler, "cur_scale", 1.0))
        return own * (self.autocast_scaler.get_scale() if self.autocast_scaler else 1.0)

    @contextmanager
    def observe_steps(
        self,
        observe: Observer | None,
        *,
        after: AfterStep | None = None,
        wanted: Callable[[], bool] = lambda: True,
        guard: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> Iterator[None]:
        """As the function of this name, whoever calls the engine's step.

        Only the step tells by how much it clipped. So ``observe`` gets the gradients and settings
        from before the move just after it. ``wanted`` must not change during a step's backward
        passes, nor differ between ranks. ``guard`` encloses the copying of the gradients.
        """
        gradients = _Gradients(self, wanted if observe else lambda: False)
        with ExitStack() as stack:
            if observe:
                for parameter in self.groups:
                    if parameter.requires_grad:
                        stack.callback(
                            parameter.register_hook(partial(gradients.note, parameter)).remove
                        )
            if self.is_wrapped:
                step = self._watched_step(gradients, observe, after, guard)
                stack.enter_context(replaced(self.wrapper, "step", step))
            else:
                stack.enter_context(self._observing_torch(gradients, observe, after))
            yield

    def _observing_torch(
        self, gradients: _Gradients, observe: Observer | None, after: AfterStep | None
    ) -> Any:
        def show(update: PendingUpdate) -> None:
            if observe:
                observe(replace(update, gradient=gradients.real(update.parameter, update.gradient)))

        def finish(_: Any, skipped: bool) -> None:
            gradients.clear()
            if after:
                after(self.engine, skipped)

        return observe_steps([self.inner], show, after=finish, wanted=gradients.wanted)

    def _watched_step(
        self,
        gradients: _Gradients,
        observe: Observer | None,
        after: AfterStep | None,
        guard: Callable[[], AbstractContextManager[object]],
    ) -> Callable[..., Any]:
        step = self.wrapper.step

        @wraps(step)
        def watched(*args: Any, **kwargs: Any) -> Any:
            scale, pending = self.loss_scale, []
            if gradients.wanted():
                with guard():
                    pending = list(self._pending(gradients, scale))
            gradients.clear()
            result = step(*args, **kwargs)
            skipped = bool(getattr(self.wrapper, "overflow", False))
            factor = self._clip_factor(scale) / scale
            while pending and observe and not skipped:
                update = pending.pop(0)
                if update.gradient is not None:
                    update.gradient.mul_(1 / scale if self.is_muon(update.parameter) else factor)
                observe(update)
            if after:
                after(self.engine, skipped)
            return result

        return watched

    def is_muon(self, parameter: Tensor) -> bool:
        """Under ZeRO, DeepSpeed's Muon puts the orthogonalized update in the gradient's place."""
        group = self.inner.param_groups[self.groups[parameter]]
        return bool(group.get("use_muon") and self.engine.zero_optimization())

    def _pending(self, gradients: _Gradients, scale: float) -> Iterator[PendingUpdate]:
        """Every rank must go through these, since gathering a gradient is a collective."""
        if self.engine.device.type != "cpu":
            # Offloaded gradients are still being copied. Only the step itself waits for them.
            torch.accelerator.synchronize(self.engine.device)
        settings = [dict(group) for group in self.inner.param_groups]
        for parameter, index in self.groups.items():
            if getattr(parameter, "_hp_mapping", None) and hasattr(
                self.wrapper, "averaged_gradients"
            ):
                # After an overflow, version 0.16 goes on reading the dict that it has replaced.
                parameter._hp_mapping.gradient_dict = self.wrapper.averaged_gradients
            yield PendingUpdate(
                parameter=parameter,
                gradient=gradients.whole(parameter) if parameter.requires_grad else None,
                optimizer=None if self.is_muon(parameter) else self.inner,
                group=settings[index],
                loss_scale=scale,
            )

    def _clip_factor(self, scale: float) -> float:
        """What the wrapper has just multiplied the gradients by."""
        limit = self.engine.gradient_clipping()
        norm = getattr(self.wrapper, "_global_grad_norm", None)
        if not limit or norm is None:
            return 1.0
        norm = float(norm) / (scale if self._kind == "FP16_UnfusedOptimizer" else 1.0)
        self.gradient_norm = torch.tensor(norm)
        return min(1.0, limit / (norm + 1e-6))


class _Gradients:
    """What the backward passes of one step have delivered on this rank."""

    def __init__(self, optimizer: DeepSpeedOptimizer, wanted: Callable[[], bool]) -> None:
        self._optimizer, self.wanted = optimizer, wanted
        self._sums: dict[Tensor, Tensor | None] = {}

    def clear(self) -> None:
        self._sums.clear()

    def note(self, parameter: Tensor, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        total = self._sums.setdefault(parameter, None)
        if self._optimizer.is_muon(parameter) and self.wanted():
            part = gradient.detach().to(torch.float32, copy=True)
            self._sums[parameter] = part if total is None else total.add_(part)

    def real(self, parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
        """DeepSpeed fills in zeros for a parameter that the loss does not depend on."""
        is_real = gradient is not None and (parameter in self._sums or bool(gradient.any()))
        return gradient if is_real else None

    def whole(self, parameter: Any) -> Tensor | None:
        """A copy, averaged over the ranks and still with the loss scale."""
        from deepspeed.utils import safe_get_full_grad

        if not self._optimizer.is_muon(parameter):
            gradient = self.real(parameter, safe_get_full_grad(parameter))
            return None if gradient is None else gradient.detach().to(torch.float32, copy=True)
        engine, total = self._optimizer.engine, self._sums.get(parameter)
        if total is None:
            total = torch.zeros(full_shape(parameter), device=engine.device)
        torch.distributed.all_reduce(total, group=engine.data_parallel_group)
        return self.real(parameter, total.div_(engine.dp_world_size))
