"""What the narrow and the wide run have in common: taking a model through its steps."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..._base.isolation import replaced
from ..._base.names import unwrapped
from ..._base.random_state import seeded
from ..._base.sharding import reshard, whole
from ..._base.tensors import activations, map_batch, map_tensors, widened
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

T = TypeVar("T")

# At exactly zero decay, some LAMBs drop their trust ratio.
_NEXT_TO_NONE = 1e-20


@dataclass
class StepRecord:
    """What one training step showed.

    Attributes:
        inputs, outputs: Of the step's first forward pass.
        signals: The l1 of the loss's gradient at each of those outputs.
        gradients: As backpropagated on this rank, before clipping.
        applied: The l1 of each gradient as the optimizer got it.
        settings: Each parameter's optimizer settings, by quantity.
    """

    inputs: list[Moments] | None = None
    outputs: dict[str, Moments] | None = None
    signals: dict[str, float] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    applied: dict[str, float] = field(default_factory=dict)
    settings: dict[str, dict[str, float]] = field(default_factory=dict)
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
    """

    repeats_noise = True

    def __init__(self) -> None:
        self.is_under_way = self._is_prepared = self._is_skipped = False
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
        elif not self.done and not self._is_skipped:
            with torch.no_grad(), self._giving_up():
                self._end_step(record)
            self.done = self.broadcast(self.done)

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
            self._record.applied[name] = moments(update.gradient).l1

    def _original_group(self, update: PendingUpdate) -> dict[str, Any]:
        live, group = self._live, update.group
        if id(group) not in live.groups:
            live.groups[id(group)] = group, dict(group)
            self.optimizer_classes[class_name(update.optimizer)] = None
            keys = ["weight_decay"]
            if settings_of(update).get("eps") == group.get("eps"):
                keys.append("eps")  # Not so Adadelta's, which is the size of its steps.
            for key in keys:
                if group.get(key) and isinstance(group, MutableMapping):
                    live.restore.callback(group.__setitem__, key, group[key])
                    group[key] = _NEXT_TO_NONE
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
        with live.interceptor.under(chosen), seeded(0, live.device):
            live.first_call()
        torch.clear_autocast_cache()
        reshard(live.training.model)
        for name, buffer in live.buffers().items():
            if name in buffers and buffers[name].shape == buffer.shape:
                buffer.detach().copy_(buffers[name])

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
                live.first_call = _RepeatedCall(module, args, kwargs, live.device)
                self._prepare()
            self._is_prepared = True
            self._begin_step()
            for name, parameter in live.parameters.items():
                self._watch(name, parameter)
        if record.inputs is None:
            record.inputs = []
            map_tensors(lambda x: record.inputs.append(moments(x)), (args, kwargs))  # type: ignore[union-attr]
        return None if self.done else self

    def _watch(self, name: str, parameter: Tensor) -> None:
        if id(parameter) not in self._live.watched and parameter.requires_grad:
            self._live.watched.add(id(parameter))
            hook = parameter.register_hook(partial(self._add_gradient, name))
            self._live.hooks.callback(hook.remove)

    def _add_gradient(self, name: str, gradient: Tensor | None) -> None:
        if self._record is None or gradient is None or self.done:
            return
        narrow = self._narrow_gradient(name, widened(whole(gradient).detach().to_dense())).cpu()
        self._record.gradients[name] = self._record.gradients.get(name, 0) + narrow

    def execute(self, node: Node, operation: Operation) -> Any:
        for tensor, value in zip(operation.tensors, node.operands, strict=False):
            if value.is_parameter:
                self._watch(value.parameters[0], tensor)
        if self._record:
            self._record.details.note_operation(node.site, operation)
        return self._run(node.site, operation)

    def leave(self, call: Call, output: Any) -> None:
        record, is_outermost = self._record, len(self._live.interceptor.stack) == 1
        if not is_outermost or output is None or record is None or record.outputs is not None:
            return
        tensors = dict(activations(output, call.name, ":out"))
        record.outputs = {name: moments(tensor) for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            if tensor.requires_grad:
                tensor.register_hook(partial(_note_signal, record.signals, name))

    @abstractmethod
    def _prepare(self) -> None:
        """Called just before the first forward pass, which ``rehearse`` can then run."""

    def _begin_step(self) -> None:
        pass

    def _run(self, site: Site, operation: Operation) -> Any:
        return operation.run()

    def _narrow_gradient(self, name: str, gradient: Tensor) -> Tensor:
        return gradient

    def _end_step(self, record: StepRecord) -> None:
        pass


class _RepeatedCall:
    """A call of a module that can be made again: on copies, with gradients, under its autocast."""

    def __init__(self, module: nn.Module, args: Any, kwargs: Any, device: torch.device) -> None:
        self.module, self._inputs = module, map_batch(torch.clone, (args, kwargs))
        self._autocast: Callable[[], AbstractContextManager[object]] = nullcontext
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
            self._autocast = partial(torch.autocast, device.type, dtype)

    def __call__(self) -> None:
        args, kwargs = map_batch(torch.clone, self._inputs)
        with torch.enable_grad(), self._autocast(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The real pass gives its own.
            self.module(*args, **kwargs)


class _Live:
    """All that belongs to the live model, and so cannot be pickled."""

    first_call: _RepeatedCall

    def __init__(self, training: Training, interceptor: Interceptor) -> None:
        self.training, self.interceptor = training, interceptor
        self.parameters = interceptor.names.held
        self.device = next((p.device for p in self.parameters.values()), torch.device("cpu"))
        self.hooks, self.restore = ExitStack(), ExitStack()
        self.watched: set[int] = set()
        self.groups: dict[int, tuple[Any, dict[str, Any]]] = {}

    def buffers(self) -> dict[str, Tensor]:
        held = self.training.model.named_buffers()
        return {unwrapped(n): b for n, b in held if not torch.nn.parameter.is_lazy(b)}


def _note_signal(signals: dict[str, float], name: str, gradient: Tensor | None) -> None:
    if gradient is not None:
        signals[name] = moments(gradient).l1
