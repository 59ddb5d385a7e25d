"""What the narrow and the wide run have in common: taking a model through its steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..._base.isolation import replaced
from ..._base.names import unwrapped
from ..._base.random_state import seeded
from ..._base.sharding import (
    device_in_use,
    forget_pass,
    full_shape,
    is_dtensor,
    is_plain,
    local,
    shard_of,
    whole_of,
)
from ..._base.tensors import activations, map_tensors, widened
from ..engines.base import PendingUpdate
from ..runs.hyperparameters import class_name, settings_of
from ..runs.listener import Listener, Training
from ..schema.twin import Cause, Obstacle
from ..tracing.graph import Call, Node, Site
from ..tracing.interceptor import Interceptor, Pass
from ..tracing.operations import Operation
from .details import StepDetails
from .measuring import TwinPass
from .moments import Moments, moments
from .rehearsal import FirstCall, Head

T = TypeVar("T")

# At exactly zero decay, some LAMBs drop their trust ratio. Decay that Adam adds to a gradient of
# zero must still be nothing beside epsilon.
_NEXT_TO_NONE = {"eps": 1e-20, "weight_decay": 1e-30}


@dataclass
class StepRecord:
    """What one training step showed.

    Attributes:
        inputs, outputs: Of the step's first forward pass, and of its head's first call.
        head_input: The l1 of what that call gets, or else of the head's gradient, which follows it.
        signals: The l1 of the loss's gradient at each of those outputs.
        gradients: As backpropagated on this rank, before clipping.
        applied: The l1 of each gradient as the optimizer got it.
        settings: Each parameter's optimizer settings, by quantity.
        coarse: The parameters whose optimizer began the step with a state of 8 bits or fewer.
    """

    inputs: list[Moments] | None = None
    outputs: dict[str, Moments] | None = None
    head_input: float = 0.0
    signals: dict[str, float] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    applied: dict[str, float] = field(default_factory=dict)
    settings: dict[str, dict[str, float]] = field(default_factory=dict)
    coarse: set[str] = field(default_factory=set)
    details: StepDetails = field(default_factory=StepDetails)


class ObstacleError(Exception):
    """Ends a run of the exact check."""

    def __init__(self, place: str, reason: str, cause: Cause = Cause.NO_TWIN) -> None:
        self.obstacle = Obstacle(cause, place, reason)


class TwinRun(Listener, TwinPass, ABC):
    """One of the runs of an exact check. It overwrites the model's weights.

    Attributes:
        is_under_way: The model has been called, so an error from here on may be ours.
        obstacle: Where and why it gave up, if it did.
        head: The part of the model that the loop calls on the model's output, if it does.
        is_split: Its operations get slices of the weights, so the ranks compute each pass together.
    """

    repeats_noise = True

    def __init__(self) -> None:
        self.is_under_way = self._is_prepared = self._is_skipped = False
        self.is_split = self._is_finishing = False
        self.head: Head | None = None
        self.obstacle: Obstacle | None = None
        self.skipped = 0
        self.model_class = ""
        self.optimizer_classes: dict[str, None] = {}
        self._record: StepRecord | None = None

    @contextmanager
    def attached(self, training: Training) -> Iterator[None]:
        self._live = live = _Live(
            training, Interceptor(training.model, self._choose, training.name)
        )
        self.model_class = class_name(training.model)
        try:
            with live.interceptor.attached(), live.hooks:
                for module in training.model.modules():
                    if isinstance(module, nn.RNNBase):  # Its dropout is inside the kernel.
                        live.hooks.enter_context(replaced(module, "dropout", 0.0))
                yield
            self._reconcile()
        finally:
            del self._live

    @contextmanager
    def step(self, batch: Any = None) -> Iterator[None]:
        self._record, self._is_skipped = StepRecord(), False
        if not self._live.postponed:
            self._begin_step()
        backward = partial(self._record.details.note_backward, torch.autograd.backward)
        try:
            with self._live.restore, replaced(torch.autograd, "backward", backward):
                yield
        finally:
            record, self._record = self._record, None
            self._live.groups.clear()
        if not self._is_prepared:
            self.give_up("the training step never called it with gradients on")
        elif not (self.done or self._is_skipped or self._live.postponed):
            with torch.no_grad(), self._giving_up():
                self._find_head(record)
                if self.head and self.head.weight in record.gradients:
                    record.head_input = moments(record.gradients[self.head.weight]).l1
                self._end_step(record)
            self._is_finishing = self.broadcast(self.done)
            self.done = self._is_finishing and not self._live.postponed

    def skip(self) -> None:
        self._is_skipped = True
        self.skipped += 1

    def overflowed(self) -> None:
        self.give_up("its gradients overflow")

    def observe(self, update: PendingUpdate, built_lr: float | None = None) -> None:
        """Note a parameter's settings, and take epsilon and weight decay out of its step.

        Both differ slightly between widths in correct models. They are judged from their values.
        """
        if self._record is None or self.done:
            return
        if (name := self._live.interceptor.names.of(update.parameter)) is None:
            if update.gradient is not None:
                reason = "a trained tensor is not among its parameters"
                self.obstacle = Obstacle(Cause.NO_TWIN, "", reason)
            return
        group = self._original_group(update)
        settings = settings_of(replace(update, group=group))
        if built_lr:
            settings["built_lr"] = built_lr
        self._record.settings[name] = {key: float(value) for key, value in settings.items()}
        self._record.details.note_group(name, group)
        if update.gradient is not None:
            self._record.applied[name] = moments(local(update.gradient)).l1
        state = getattr(update.optimizer, "state", {})
        if _is_coarse(state.get(update.parameter)):
            self._record.coarse.add(name)
        if self._starts_afresh(name, self._record):
            state.pop(update.parameter, None)

    def _starts_afresh(self, name: str, record: StepRecord) -> bool:
        """A state of few bits is rounded in blocks, which hold other entries in a twin. So in both
        runs, each step of such a parameter is a first one."""
        return name in record.coarse

    def _original_group(self, update: PendingUpdate) -> dict[str, Any]:
        live, group = self._live, update.group
        if id(group) not in live.groups:
            live.groups[id(group)] = group, dict(group)
            self.optimizer_classes[class_name(update.optimizer)] = None
            settings = settings_of(update)
            is_guard = "eps" in settings and "sized_by_eps" not in settings
            for key in ("weight_decay", "eps") if is_guard else ("weight_decay",):
                if group.get(key) and isinstance(group, MutableMapping):
                    live.restore.callback(group.__setitem__, key, group[key])
                    group[key] = _NEXT_TO_NONE[key]
        return live.groups[id(group)][1]

    def give_up(self, reason: str) -> None:
        self._stop(Obstacle(Cause.NO_TWIN, "", reason))

    def _stop(self, obstacle: Obstacle) -> None:
        self.obstacle, self.done = self.obstacle or obstacle, True

    def broadcast(self, value: T) -> T:
        """Ranks see different batches, but must all do what rank 0 does."""
        return self._live.training.broadcast(value)

    def _reconcile(self) -> None:
        """Take rank 0's results, since which run comes next depends on them."""
        self.obstacle = self.broadcast(self.obstacle)

    def read(self, name: str) -> Tensor:
        return widened(self._live.training.read(self._live.parameters[name]))

    def write(self, name: str, value: Tensor) -> None:
        self._live.training.write(self._live.parameters[name], value)
        torch.clear_autocast_cache()

    def rehearse(self, chosen: Pass) -> None:
        """Run the first forward pass again, as the step ran it, and leave the model as it was."""
        live = self._live
        buffers = {name: buffer.clone() for name, buffer in live.buffers().items()}
        with seeded(0, live.device):
            live.first_call.repeat(live.interceptor, chosen, self.head)
        torch.clear_autocast_cache()
        forget_pass(live.training.model)
        live.load_buffers(buffers)

    @contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except ObstacleError as error:
            self._stop(error.obstacle)
        except NotImplementedError as error:  # The engine cannot read or write whole parameters.
            self.give_up(str(error).rstrip("."))

    def _choose(self, module: nn.Module, args: Any, kwargs: Any) -> Pass | None:
        live, record = self._live, self._record
        if record is None or not torch.is_grad_enabled():
            return None
        if not self._is_prepared:
            self.is_under_way = True
            with torch.no_grad(), self._giving_up():
                live.first_call = FirstCall(module, args, kwargs)
                self._prepare()
            self._is_prepared = True
            self._begin_step()
            for name, parameter in live.parameters.items():
                self._watch(name, parameter)
        elif live.postponed:
            self._catch_up(live.postponed)
        if self.done:
            return None
        if record.inputs is None:
            record.inputs = []
            map_tensors(lambda x: record.inputs.append(moments(x)), (args, kwargs))  # type: ignore[union-attr]
        elif not record.head_input and torch._C._current_graph_task_id() == -1:
            self._note_later_call(module, args, kwargs)
            if self.head and module is live.training.model.get_submodule(self.head.path):
                record.head_input = moments(args[0]).l1
        return self

    def _postpone(self, action: Callable[[], None]) -> None:
        """A rehearsal waits for the loop's next call, since it needs all that is in force there:
        autocast, a device mesh, a choice of kernels."""
        self._live.postponed = action

    def _catch_up(self, action: Callable[[], None]) -> None:
        self._live.postponed = None
        with torch.no_grad(), self._giving_up():
            action()
        self.done |= self._is_finishing
        self._begin_step()

    def _watch(self, name: str, parameter: Tensor) -> None:
        if id(parameter) not in self._live.watched and parameter.requires_grad:
            self._live.watched.add(id(parameter))
            hook = parameter.register_hook(partial(self._add_gradient, name))
            self._live.hooks.callback(hook.remove)

    def _add_gradient(self, name: str, gradient: Tensor | None) -> None:
        if self._record is None or gradient is None or self.done:
            return
        parameter: Any = self._live.parameters[name]
        earlier = self._record.gradients.get(name, 0)
        if hasattr(parameter, "main_grad") and getattr(parameter, "grad_added_to_main_grad", True):
            earlier, gradient = 0, parameter.main_grad.clone()  # Autograd has only a placeholder.
        gradient = widened(whole_of(parameter, gradient.detach()).to_dense())
        self._record.gradients[name] = earlier + self._narrow_gradient(name, gradient).cpu()

    def execute(self, node: Node, operation: Operation) -> Any:
        for tensor, value in zip(operation.tensors, node.operands, strict=False):
            if value.is_parameter:
                self._watch(value.parameters[0], tensor)
            if value.is_parameter and node.uses:
                is_slice = value.shape != full_shape(self._live.parameters[value.parameters[0]])
                self.is_split |= is_slice or is_dtensor(tensor)
        if self._record:
            self._record.details.note_operation(node.site, operation)
        return self._run(node.site, operation)

    def leave(self, call: Call, output: Any) -> None:
        record, is_outermost = self._record, len(self._live.interceptor.stack) == 1
        if not is_outermost or output is None or record is None:
            return
        if record.outputs is not None and not (self.head and call.name == self.head.name):
            return
        record.outputs = record.outputs or {}
        for name, tensor in activations(output, call.name, ":out"):
            if name not in record.outputs:
                record.outputs[name] = moments(tensor)
                if tensor.requires_grad:
                    tensor.register_hook(partial(_note_signal, record.signals, name))

    @abstractmethod
    def _prepare(self) -> None:
        """Called just before the first forward pass, which ``rehearse`` can then run."""

    def _begin_step(self) -> None:
        pass

    def _note_later_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """The loop calls the model or a part of it, and not for the first time in this step."""

    def _find_head(self, record: StepRecord) -> None:
        """A step is over."""

    def _run(self, site: Site, operation: Operation) -> Any:
        return operation.run()

    def _narrow_gradient(self, name: str, gradient: Tensor) -> Tensor:
        return gradient

    def _end_step(self, record: StepRecord) -> None:
        pass


class _Live:
    """All that belongs to the live model, and so cannot be pickled."""

    first_call: FirstCall
    postponed: Callable[[], None] | None = None

    def __init__(self, training: Training, interceptor: Interceptor) -> None:
        self.training, self.interceptor = training, interceptor
        self.parameters = interceptor.names.held
        self.device = next(map(device_in_use, self.parameters.values()), torch.device("cpu"))
        self.hooks, self.restore = ExitStack(), ExitStack()
        self.watched: set[int] = set()
        self.groups: dict[int, tuple[Any, dict[str, Any]]] = {}

    def buffers(self) -> dict[str, Tensor]:
        held = self.training.model.named_buffers()
        return {unwrapped(n): shard_of(b) for n, b in held if not torch.nn.parameter.is_lazy(b)}

    def load_buffers(self, values: dict[str, Tensor]) -> None:
        for name, buffer in self.buffers().items():
            if name in values and values[name].shape == buffer.shape:
                buffer.detach().copy_(values[name])


def _is_coarse(state: Any) -> bool:
    """bitsandbytes keeps bytes, and torchao tensors of its own class."""
    values = state.values() if isinstance(state, Mapping) else []
    tensors = [shard_of(own) for own in values if isinstance(own, Tensor) and not own.is_sparse]
    return any(own.dtype in (torch.uint8, torch.int8) or not is_plain(own) for own in tensors)


def _note_signal(signals: dict[str, float], name: str, gradient: Tensor | None) -> None:
    if gradient is not None:
        signals[name] = moments(gradient).l1
