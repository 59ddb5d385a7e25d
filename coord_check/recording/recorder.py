"""The measurements of one model, step by step. Its hooks exist only inside the ``with`` block."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.names import unwrapped
from ..engines.base import PendingUpdate
from ..runs.hyperparameters import Decayed, class_name, settings_of
from ..tracing.interceptor import Interceptor, Pass
from .gradients import GradientSizes
from .operation_pass import OperationPass
from .output_pass import OutputPass
from .parameters import Keeping, Parameters
from .plan import RecordingPlan
from .rows import Collector, Key
from .state import State
from .targets import TargetsPass, without_targets
from .unlisted import UnlistedTensors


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
        self._model, self._plan, self._training_only = model, plan, training_only
        self._interceptor = interceptor = Interceptor(model, self._choose, rename)
        same_batch = plan.diagnose and plan.same_batch
        self._state = state = State(self.collector, interceptor.stack, same_batch, watching)
        self._parameters = Parameters(interceptor.names, initial) if plan.diagnose else None
        self._in_training = (
            OperationPass(state, plan, self._parameters, interceptor)
            if self._parameters
            else OutputPass(state, plan, "activation")
        )
        self._in_training.spans_parts = training_only
        self._is_recording = self._is_evaluating = self._has_loss_scale = False
        self._gradients = GradientSizes(self.collector)
        self._unlisted = UnlistedTensors(model)
        self._decayed: dict[str, Decayed] = {}
        self._hooks = ExitStack()

    def __enter__(self) -> Recorder:
        self._hooks.enter_context(self._interceptor.attached())
        return self

    def __exit__(self, *exception: object) -> None:
        self._hooks.close()

    @property
    def failure(self) -> Exception | None:
        """What ended the measurements of this step, in a watched run."""
        return self._state.failure

    def begin(self, *, at_init: bool, evaluating: bool = False) -> None:
        """Start a step, dropping anything unfetched. When evaluating, only outputs are measured."""
        self._interceptor.reset()
        self._is_recording, self._is_evaluating, self._has_loss_scale = True, evaluating, False
        self._gradients.clear()
        self._state.begin_step(at_init)

    def follow_masters(self, master: Callable[[Tensor], Tensor | None]) -> None:
        """Before a step, look at the fp32 originals of half-precision parameters."""
        if self._parameters:
            self._parameters.follow_masters(master)

    def observe(self, update: PendingUpdate, built_lr: float | None = None) -> None:
        """Record a parameter's gradient and optimizer settings, just before it moves."""
        self._interceptor.end_parts()
        if self._parameters is None:
            return
        self._has_loss_scale |= update.loss_scale != 1
        if (name := self._interceptor.names.of(update.parameter)) is None:
            self._observe_unlisted(update)
            return
        if self._state.at_init:
            self.collector.add(Key("optimizer_class", class_name(update.optimizer)), 1.0)
        values: dict[str, Any] = settings_of(update)
        self._decayed[name] = self._parameters.decayed[name].after(update, values)
        if update.gradient is not None:
            values["gradient"] = self._gradients.of(update, update.gradient)
        if built_lr is not None:
            values["built_lr"] = built_lr
        for spelling in self._interceptor.names.spellings(name):
            for quantity, value in values.items():
                self.collector.add(Key(quantity, spelling), value)

    def _observe_unlisted(self, update: PendingUpdate) -> None:
        """A tensor that trains outside ``model.parameters()`` must not go unnoticed."""
        if update.gradient is None or (name := self._unlisted.name(update.parameter)) is None:
            return
        values = {"outside_model": 1.0, "size": update.parameter.numel()}
        values |= {"lr": update.group["lr"]} if update.group.get("lr") is not None else {}
        for quantity, value in values.items():
            self.collector.add(Key(quantity, name), value)
        self.collector.add(Key("gradient", name), update.gradient)

    def end(self, gather: Callable[[Any], list[Any]] = lambda own: [own]) -> list[dict[str, Any]]:
        """Finish the step and return its rows. Every rank must call this."""
        self._is_recording = False
        if self._has_loss_scale:  # It is in every backward signal, and may differ between widths.
            self.collector.drop("layer_gradient")
            self.collector.drop("output_gradient")
        if self._parameters:  # Only now, since a step that overflows is observed more than once.
            self._parameters.decayed.update(self._decayed)
        if self._parameters and self._state.at_init:
            self.collector.add(Key("model_class", class_name(self._model)), 1.0)
            shapes = {"size": self._parameters.sizes, "stack": self._parameters.stacks}
            for quantity, counts in shapes.items():
                for name, count in counts.items():
                    for spelling in self._interceptor.names.spellings(name):
                        self.collector.add(Key(quantity, spelling), count)
        return list(self.collector.rows(gather))

    def _choose(self, module: nn.Module, args: Any, kwargs: Any) -> Pass | None:
        # A forward pass inside a backward pass is activation checkpointing repeating itself.
        if not self._is_recording or torch._C._current_graph_task_id() != -1:
            return None
        if not self._is_evaluating:
            is_wanted = not self._training_only or (module.training and torch.is_grad_enabled())
            return self._in_training if is_wanted else None
        if module is self._model and (call := without_targets(module, args, kwargs)):
            return TargetsPass(self._state, self._plan, self._interceptor, call)
        return OutputPass(self._state, self._plan, "eval_activation")
