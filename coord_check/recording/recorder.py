"""The hooks on one model. They exist only inside the ``with`` block."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.isolation import replaced
from ..._base.names import unwrapped
from ..._base.tensors import activations
from ..engines.base import PendingUpdate
from ..schema.quantities import MEASURED
from .gradients import GradientSizes
from .hyperparameters import Decayed, class_name, settings_of
from .outsiders import Outsiders
from .parameters import Keeping, Parameters
from .rows import Collector, Key
from .state import Call, State
from .statistics import L1, Statistic
from .targets import TargetFreeCall
from .tracer import Tracer

Statistics = Mapping[str, Statistic]


@dataclass(frozen=True, kw_only=True)
class RecordingPlan:
    """What to record.

    Attributes:
        outputs, inputs, parameters: The statistics of each module's tensors, by column.
        keep: Which modules to record, by name.
        diagnose: Also record all that the judge needs: updates, attention, optimizer settings.
        same_batch: Every step repeats the first batch, so changes from init can be measured.
    """

    outputs: Statistics = field(default_factory=lambda: L1)
    inputs: Statistics = field(default_factory=dict)
    parameters: Statistics = field(default_factory=dict)
    keep: Callable[[str], bool] | None = None
    diagnose: bool = True
    same_batch: bool = True

    def by_quantity(self) -> dict[str, Statistics]:
        statistics = dict.fromkeys(MEASURED, self.outputs)
        return statistics | {"input": self.inputs, "parameter": self.parameters}


class Recorder:
    """Measures a model between ``begin`` and ``end``, and is silent otherwise.

    Args:
        rename: Gives the user's spelling of a name, or None to leave a module out.
        in_pieces: Whether a step splits its batch over micro-batches, ranks or shards.
        training_only: Pass over calls in eval mode or under ``no_grad``, such as a validation.
        initial: Where the weights at init are kept: beside the weights, on the host or nowhere.
        watching: Follow the constant multipliers at every step, and keep any error of a
            measurement in ``failure``.
    """

    def __init__(
        self,
        model: nn.Module,
        plan: RecordingPlan,
        *,
        rename: Callable[[str], str | None] = unwrapped,
        in_pieces: bool = False,
        training_only: bool = False,
        initial: Keeping = "device",
        watching: bool = False,
    ) -> None:
        self.collector = Collector(plan.by_quantity(), in_pieces)
        self._model, self._plan, self._rename = model, plan, rename
        self._state = State(self.collector, plan.diagnose and plan.same_batch, watching)
        self._parameters = Parameters(model, rename, initial) if plan.diagnose else None
        self._tracer = Tracer(self._state, self._parameters) if self._parameters else None
        self._training_only = training_only
        self._skipping: nn.Module | None = None
        self._target_free: TargetFreeCall | None = None
        self._gradients = GradientSizes(self.collector)
        self._outsiders = Outsiders(model)
        self._quantity: str | None = None
        self._decayed: dict[str, Decayed] = {}
        self._has_loss_scale = False
        self._hooks = ExitStack()
        self._forward, self._unhooked = ExitStack(), ExitStack()

    def __enter__(self) -> Recorder:
        # A wrapper and what it wraps get the same name. The inner one comes later, and wins.
        modules = {self._rename(path): module for path, module in self._model.named_modules()}
        with ExitStack() as hooks:
            for name, module in modules.items():
                if name is None or isinstance(module, torch.jit.RecursiveScriptModule):
                    continue  # TorchScript takes no hooks.
                enter = module.register_forward_pre_hook(
                    partial(self._enter, name), with_kwargs=True
                )
                hooks.callback(enter.remove)
                leave = module.register_forward_hook(self._leave, always_call=True)
                hooks.callback(leave.remove)
            hooks.callback(self._forward.close)
            hooks.callback(self._unhooked.close)
            self._hooks = hooks.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._hooks.close()

    @property
    def failure(self) -> Exception | None:
        """What ended the measurements of this step, in a watched run."""
        return self._state.failure

    def begin(self, *, at_init: bool, evaluating: bool = False) -> None:
        """Start a step, dropping anything unfetched. When evaluating, only outputs are measured."""
        self._quantity = "eval_activation" if evaluating else "activation"
        self._skipping = None
        self._has_loss_scale = False
        self._gradients.clear()
        self._state.begin_step(at_init)

    def follow_masters(self, master: Callable[[Tensor], Tensor | None]) -> None:
        """Before a step, look at the fp32 originals of half-precision parameters."""
        if self._parameters:
            self._parameters.follow_masters(master)

    def observe(self, update: PendingUpdate, built_lr: float | None = None) -> None:
        """Record a parameter's gradient and optimizer settings, just before it moves."""
        self._unhooked.close()
        if self._parameters is None:
            return
        self._has_loss_scale |= update.loss_scale != 1
        if (name := self._parameters.name(update.parameter)) is None:
            self._observe_outsider(update)
            return
        if self._state.at_init:
            self.collector.add(Key("optimizer_class", class_name(update.optimizer)), 1.0)
        values: dict[str, Any] = settings_of(update)
        self._decayed[name] = self._parameters.decayed[name].after(update, values)
        if update.gradient is not None:
            values["gradient"] = self._gradients.of(update, update.gradient)
        if built_lr is not None:
            values["built_lr"] = built_lr
        for spelling in self._parameters.spellings(name):
            for quantity, value in values.items():
                self.collector.add(Key(quantity, spelling), value)

    def _observe_outsider(self, update: PendingUpdate) -> None:
        """A tensor that trains outside ``model.parameters()`` must not go unnoticed."""
        if update.gradient is None or (name := self._outsiders.name(update.parameter)) is None:
            return
        values = {"outside_model": 1.0, "size": update.parameter.numel()}
        values |= {"lr": update.group["lr"]} if update.group.get("lr") is not None else {}
        for quantity, value in values.items():
            self.collector.add(Key(quantity, name), value)
        self.collector.add(Key("gradient", name), update.gradient)

    def end(self, gather: Callable[[Any], list[Any]] = lambda own: [own]) -> list[dict[str, Any]]:
        """Finish the step and return its rows. Every rank must call this."""
        self._quantity = None
        if self._has_loss_scale:  # It is in every backward signal, and may differ between widths.
            self.collector.drop("layer_gradient")
        if self._parameters:  # Only now, since a step that overflows is observed more than once.
            self._parameters.decayed.update(self._decayed)
        if self._parameters and self._state.at_init:
            self.collector.add(Key("model_class", class_name(self._model)), 1.0)
            for name, size in self._parameters.sizes.items():
                for spelling in self._parameters.spellings(name):
                    self.collector.add(Key("size", spelling), size)
        return list(self.collector.rows(gather))

    def _is_recording(self) -> bool:
        if self._state.failure:
            return False
        # A forward pass inside a backward pass is activation checkpointing repeating itself.
        return self._quantity is not None and torch._C._current_graph_task_id() == -1

    def _active_tracer(self) -> Tracer | None:
        return self._tracer if self._quantity == "activation" else None

    def _keeps(self, name: str) -> bool:
        return self._plan.keep is None or self._plan.keep(name)

    def _enter(
        self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if not self._is_recording() or self._skipping is not None:
            return
        state, tracer = self._state, self._active_tracer()
        if not state.stack:
            if self._training_only and self._quantity == "activation" and not _is_training(module):
                self._skipping = module
                return
            if self._training_only and module is not self._model:
                self._enter_model(args, kwargs)
            else:
                self._begin_forward(module, args, kwargs)
        with tracer.paused() if tracer else nullcontext():
            if tracer:
                tracer.before_enter(module, args)
            state.stack.append(call := Call(module, name, state.count(name)))
            if self._plan.inputs and self._quantity == "activation" and self._keeps(name):
                inputs = activations(args, name, ":in")
                call.inputs = [(label, self.collector.measure("input", x)) for label, x in inputs]

    def _enter_model(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A loop may call the model's parts, or ``forward`` itself, which no hook sees.

        What it computes between the parts counts as the model's, until the backward pass.
        """

        def leaving(backward: Callable[..., Any]) -> Callable[..., Any]:
            def leave_first(*args: Any, **kwargs: Any) -> Any:
                self._unhooked.close()
                return backward(*args, **kwargs)

            return leave_first

        self._begin_forward(self._model, args, kwargs)
        self._state.stack.append(Call(self._model, "", self._state.count("")))
        self._unhooked.callback(self._leave, self._model, (), None)
        for owner in (Tensor, torch.autograd):
            self._unhooked.enter_context(replaced(owner, "backward", leaving(owner.backward)))

    def _begin_forward(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._state.begin_forward()
        if tracer := self._active_tracer():
            tracer.begin_forward(module, (args, kwargs))
            self._forward.enter_context(tracer)
        elif self._tracer and module is self._model:
            self._target_free = TargetFreeCall.of(module, args, kwargs, self.collector.reducer)
            if self._target_free:
                self._forward.enter_context(self._target_free)

    def _leave(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if module is self._skipping:
            self._skipping = None
        stack, tracer = self._state.stack, self._active_tracer()
        if not self._is_recording() or not stack or stack[-1].module is not module:
            return
        if len(stack) == 1:
            self._forward.close()
        with tracer.paused() if tracer else nullcontext(), torch.no_grad():
            outputs = list(activations(output, stack[-1].name, ":out"))
            if self._plan.diagnose:
                # A scalar is a loss, which falls in training and says nothing of scale.
                outputs = [(name, tensor) for name, tensor in outputs if tensor.ndim]
            if tracer:
                tracer.before_leave(outputs)
            call = stack.pop()
            if tracer:
                tracer.leave(call, outputs)
            if self._keeps(call.name):
                self._record(call, outputs)
            if tracer and not stack:
                tracer.finish_forward()
        if not stack and self._target_free:
            self._call_without_targets(self._target_free)

    def _call_without_targets(self, call: TargetFreeCall) -> None:
        quantity, self._quantity, self._target_free = self._quantity, None, None
        try:
            if (ratio := call.ratio()) is not None:
                self.collector.add(Key("without_targets", ""), ratio)
        finally:
            self._quantity = quantity

    def _record(self, call: Call, outputs: list[tuple[str, Tensor]]) -> None:
        quantity, state = self._quantity or "", self._state
        # Only under the tracer can we be sure that a tensor measured before is still the same.
        is_shared = self._active_tracer() and self.collector.is_l1(quantity)
        for name, tensor in outputs if self._plan.outputs else ():
            key = Key(quantity, name, call.index)
            self.collector.add(key, state.size(tensor) if is_shared else tensor)
            if quantity == "activation" and (change := state.change((name, call.index), tensor)):
                self.collector.add_difference(Key("change", name, call.index), change)
        if quantity == "eval_activation":
            return
        for name, piece in call.inputs:
            self.collector.add(Key("input", name, call.index), piece)
        for name, parameter in call.module.named_parameters() if self._plan.parameters else ():
            label = f"{call.name}:param[{unwrapped(name)}]"
            self.collector.add(Key("parameter", label, call.index), parameter)


def _is_training(module: nn.Module) -> bool:
    return module.training and torch.is_grad_enabled()
