"""What the narrow and the wide run have in common: following a model through its steps."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..._base.isolation import replaced
from ..._base.names import unwrapped
from ..._base.random_state import seeded
from ..._base.sharding import reshard, whole
from ..._base.tensors import activations, map_batch, map_tensors, widened
from ..engines.base import PendingUpdate
from ..recording.hyperparameters import class_name, lr_floors, settings_of
from ..recording.operations import Operation
from .interception import Handler, Interceptor, Site, named_parameters
from .latent import Signs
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
    signs: Signs = field(default_factory=Signs)


class NoTwinError(Exception):
    """The exact check cannot be made. The arguments are a module or a parameter, and the reason."""


class MismatchError(NoTwinError):
    """The twin computes what the narrow model does, yet does not train like it."""


class Follower(Handler, ABC):
    """Follows one model in training, whoever takes its steps. It can be pickled when not attached.

    Attributes:
        seed: Of the model's init.
        done: It needs no more steps.
        classes: The names of the model and of its optimizers, each after its quantity.
        obstacle: Where and why it gave up, if it did.
    """

    def __init__(self) -> None:
        self.done = self.is_under_way = self._is_prepared = False
        self.obstacle: NoTwinError | None = None
        self.seed = self.skipped = 0
        self.classes: dict[tuple[str, str], None] = {}
        self._record: StepRecord | None = None
        self._is_nested = self._is_skipped = False

    @contextmanager
    def attach(
        self,
        model: nn.Module,
        read: Callable[[Tensor], Tensor],
        write: Callable[[Tensor, Tensor], None],
        gather: Callable[[Any], list[Any]] = lambda own: [own],
    ) -> Iterator[None]:
        """Enter before the first step. Its weights are overwritten, so the run is of no other use.

        Args:
            read, write: Get and set a parameter's whole value, however it is sharded.
            gather: Gives every rank's value, in rank order.
        """
        self._session = session = _Session(model, read, write, gather)
        self.classes["model_class", class_name(model)] = None
        session.interceptor.before_forward = self._before_forward
        try:
            with session.interceptor.attached(), session.hooks:
                yield
            self._reconcile()
        finally:
            del self._session

    @contextmanager
    def step(self) -> Iterator[None]:
        """Encloses one update: its forward and backward passes, and the optimizers' steps."""
        self._record, self._is_skipped = StepRecord(), False
        self._begin_step()
        backward = partial(self._record.signs.note_backward, torch.autograd.backward)
        try:
            with self._session.restore, replaced(torch.autograd, "backward", backward):
                yield
        finally:
            record, self._record = self._record, None
            self._session.groups.clear()
        if not self._is_prepared:
            self.give_up(NoTwinError("", "the training step never called it with gradients on"))
        elif not self.done and not self._is_skipped:
            with torch.no_grad(), self._giving_up():
                self._end_step(record)
            self.done = self.agreed(self.done)

    def skip(self) -> None:
        """The running step overflowed, and left the weights alone."""
        self._is_skipped = True
        self.skipped += 1

    def observe(self, update: PendingUpdate, built_lr: float | None = None) -> None:
        """Note a parameter's settings, and take epsilon and weight decay out of its step.

        Both differ slightly between widths in correct models. They are judged from their values.
        """
        session, group = self._session, cast(Any, update.group)
        name = session.interceptor.parameter_name(update.parameter)
        if self._record is None or self.done:
            return
        if name is None:
            if update.gradient is not None:
                self.obstacle = NoTwinError("", "a trained tensor is not among its parameters")
            return
        if id(group) not in session.groups:
            self.classes["optimizer_class", class_name(update.optimizer)] = None
            if id(update.optimizer) not in session.floors:
                session.floors[id(update.optimizer)] = lr_floors(update.optimizer)
            settings = session.groups[id(group)] = settings_of(update)
            if floor := session.floors[id(update.optimizer)].get(id(group)):
                settings["lr_floor"] = floor
            # Not Adadelta's epsilon, which is the size of its steps.
            keys = ["weight_decay", *["eps"] * (settings.get("eps") == group.get("eps"))]
            for key in keys if isinstance(group, MutableMapping) else ():
                if group.get(key):
                    session.restore.callback(group.__setitem__, key, group[key])
                    group[key] = _NEXT_TO_NONE
        settings = {key: float(value) for key, value in session.groups[id(group)].items()}
        self._record.settings[name] = settings | ({"built_lr": built_lr} if built_lr else {})
        self._record.signs.note_group(name, group)
        if update.gradient is not None:
            self._record.applied[name] = moments(update.gradient).l1

    def give_up(self, error: NoTwinError) -> None:
        self.obstacle, self.done = self.obstacle or error.with_traceback(None), True

    def agreed(self, value: T) -> T:
        """Ranks see different batches, but must all do the same."""
        return self._session.gather(value)[0]

    def _reconcile(self) -> None:
        """Take rank 0's results, since which run comes next depends on them."""
        self.obstacle = self.agreed(self.obstacle)

    def read(self, name: str) -> Tensor:
        return widened(self._session.read(self._session.parameters[name]))

    def write(self, name: str, value: Tensor) -> None:
        self._session.write(self._session.parameters[name], value)
        torch.clear_autocast_cache()

    def rehearse(self, handler: Handler) -> None:
        """Run the first forward pass ahead of time under another handler, and leave no trace."""
        session = self._session
        module, inputs = session.call
        buffers = {name: buffer.clone() for name, buffer in session.buffers().items()}
        session.interceptor.handler, self._is_nested = handler, True
        try:
            with torch.no_grad(), seeded(0, session.device), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Checkpointing minds that nothing needs gradients.
                args, kwargs = map_batch(torch.clone, inputs)
                module(*args, **kwargs)
        finally:
            self._is_nested = False
            torch.clear_autocast_cache()  # Its casts were made without gradients.
        reshard(module)
        for name, buffer in session.buffers().items():
            if name in buffers and buffers[name].shape == buffer.shape:
                buffer.detach().copy_(buffers[name])

    @contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except NoTwinError as error:
            self.give_up(error)
        except NotImplementedError as error:  # The engine cannot read or write whole parameters.
            self.give_up(NoTwinError("", str(error).rstrip(".")))

    def _before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_nested:
            return
        session, record = self._session, self._record
        is_training = record is not None and torch.is_grad_enabled()
        if is_training and not self._is_prepared:
            with torch.no_grad():
                session.call = (module, map_batch(torch.clone, (args, kwargs)))
            self.is_under_way = True
            with torch.no_grad(), self._giving_up():
                self._prepare()
            self._is_prepared = True
            self._begin_step()
            for name, parameter in session.parameters.items():
                self._watch(name, parameter)
        session.interceptor.handler = self if is_training and not self.done else None
        if record and is_training and record.inputs is None:
            record.inputs = []
            map_tensors(lambda x: record.inputs.append(moments(x)), (args, kwargs))  # type: ignore[union-attr]

    def _watch(self, name: str, parameter: Tensor) -> None:
        if id(parameter) not in self._session.watched and parameter.requires_grad:
            self._session.watched.add(id(parameter))
            hook = parameter.register_hook(partial(self._add_gradient, name))
            self._session.hooks.callback(hook.remove)

    def _add_gradient(self, name: str, gradient: Tensor | None) -> None:
        if self._record is None or gradient is None or self.done:
            return
        narrow = self._narrow_gradient(name, widened(whole(gradient).detach().to_dense())).cpu()
        self._record.gradients[name] = self._record.gradients.get(name, 0) + narrow

    def run(self, site: Site, operation: Operation) -> Any:
        for tensor in operation.tensors:
            if name := self._session.interceptor.parameter_name(tensor):
                self._watch(name, tensor)
        if self._record:
            self._record.signs.note_operation(site, operation)
        return self._run(site, operation)

    def leave(self, module: str, output: Any, is_model: bool) -> None:
        record = self._record
        if not is_model or record is None or record.outputs is not None:
            return
        tensors = dict(activations(output, module, ":out"))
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


class _Session:
    """All that belongs to the live model, and so cannot be pickled."""

    def __init__(self, model: nn.Module, read: Any, write: Any, gather: Any) -> None:
        self.model, self.read, self.write, self.gather = model, read, write, gather
        self.interceptor = Interceptor(model)
        self.parameters = named_parameters(model)
        self.device = next((p.device for p in self.parameters.values()), torch.device("cpu"))
        self.call: tuple[nn.Module, Any] = (model, ((), {}))
        self.hooks, self.restore = ExitStack(), ExitStack()
        self.watched: set[int] = set()
        self.groups: dict[int, dict[str, float]] = {}
        self.floors: dict[int, dict[int, float]] = {}

    def buffers(self) -> dict[str, Tensor]:
        held = self.model.named_buffers()
        return {unwrapped(n): b for n, b in held if not torch.nn.parameter.is_lazy(b)}


def _note_signal(signals: dict[str, float], name: str, gradient: Tensor | None) -> None:
    if gradient is not None:
        signals[name] = moments(gradient).l1
