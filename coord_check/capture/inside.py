"""One launch of a script, seen from inside: waiting for training, recording it, and stopping."""

from __future__ import annotations

import gc
import io
import traceback
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial, wraps
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks, register_optimizer_step_pre_hook

from ..._base.isolation import Uncopied, eager, replaced
from ..._base.ranks import broadcast, gather, rank_and_size
from ..._base.sharding import full_shape, master_reader
from ..._base.wrappers import is_wrapper
from ...launch.notes import Notes
from ..runs.listener import Training
from ..runs.task import Task
from .calls import is_training
from .checkpoints import Checkpoints
from .discovery import find_loop, is_in_a_module
from .limits import PIPELINE, is_capturing, on_receiving, require_one_replica
from .loop import HOLDS_NONE, Loop, are_zeros, before_calls, parameters_of
from .seeding import inits_drawn_apart, realign_generators, shift_seeds

# A loss scale that starts at 2**32 and halves at each overflow has run out well before this.
_MOST_UPDATES = 100
_RESUMED = (
    "It resumes from {}, and a check needs the first steps from a fresh init. Turn resuming off, "
    "or set its output folder to {{scratch}}."
)
_UNSEEN = (
    "Its optimizer stepped, but no nn.Module with those parameters had run in training mode. "
    "Call model.train() after an evaluation, and build the optimizer before the first step."
)
_GRAPHED = (
    "It captures its forward pass in a CUDA graph, whose replays run no Python and so cannot be "
    "followed. Turn graphs off for the check, as torchtitan's --training.disable_cuda_graphs does."
)


def attach(
    notes: Notes,
    request: dict[str, Any],
    after_import: Callable[[str, Callable[[Any], None]], None],
) -> None:
    """Called once torch is imported, in every process: also in launchers and in data loaders."""
    checkpoints = Checkpoints(request["time"])
    checkpoints.install()
    after_import("safetensors.torch", checkpoints.install_safetensors)
    _never_compile()
    shift_seeds(request["seed"])
    _Capture(notes, request, checkpoints).wait_for_training()


def _never_compile() -> None:
    """Compiled code hides its operations, and compiling takes longer than the steps."""
    compile_ = torch.compile

    @wraps(compile_)
    def uncompiled(*args: Any, **kwargs: Any) -> Any:
        with suppress(RuntimeError):  # Not allowed inside compiled code, where it is set already.
            torch.compiler.set_stance("force_eager")
        return compile_(*args, **kwargs)

    torch.compile = uncompiled


class Waiting(ABC):
    """Finds the script's loop. It lives from the import of torch to the end of the process."""

    def __init__(self, notes: Notes) -> None:
        self._notes, self._is_following = notes, False
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._built_lrs: dict[int, float] = {}
        self._waiting, self._following = ExitStack(), ExitStack()

    def wait_for_training(self) -> None:
        self._report(0, "it never built a torch optimizer.")
        add_param_group = torch.optim.Optimizer.add_param_group

        def added(optimizer: Any, param_group: dict[str, Any]) -> None:
            add_param_group(optimizer, param_group)
            self._note(optimizer)

        self._waiting.enter_context(replaced(torch.optim.Optimizer, "add_param_group", added))
        self._waiting.enter_context(before_calls(self._before_call))
        self._waiting.enter_context(on_receiving(self._before_receiving))
        self._waiting.callback(register_optimizer_step_pre_hook(self._before_early_step).remove)

    def _note(self, optimizer: Any) -> None:
        """A scheduler will overwrite the learning rates that the groups are built with."""
        if id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = optimizer
            self._report(1, "it built an optimizer, but never ran the model in training mode.")
        if (group := optimizer.param_groups[-1]).get("lr") is not None:
            self._built_lrs |= dict.fromkeys(map(id, group["params"]), float(group["lr"]))

    def _before_receiving(self) -> None:
        """A later stage would wait for the first, and that one for us."""
        if self._optimizers:
            self._notes.stop(f"A rank waits for another's tensor before its first pass. {PIPELINE}")

    def _before_early_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """A step before any forward pass is in order if its closure has that pass, or on zeros."""
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._catching_up(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (optimizer, self._catching_up(optimizer, args[1]), *args[2:]), kwargs
        if are_zeros(parameter.grad for parameter in parameters_of(optimizer)):
            return None  # It only makes the optimizer's state, as for a checkpoint at step 0.
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        if "deepspeed" not in callers:  # Its `initialize` may take a step without gradients.
            self._notes.stop(_UNSEEN if is_in_a_module(optimizer) else HOLDS_NONE)
        return None

    def _catching_up(self, optimizer: Any, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The model is found inside the closure, too late for the hooks that precede the step."""
        shown = set(_global_optimizer_pre_hooks)

        def then_hooks() -> Any:
            loss = closure()
            if not self._is_following:
                self._notes.stop(_UNSEEN)
            for key in _global_optimizer_pre_hooks.keys() - shown:
                shown.add(key)
                _global_optimizer_pre_hooks[key](optimizer, (optimizer,), {})
            return loss

        return then_hooks

    def _before_call(self, module: nn.Module) -> None:
        if not self._optimizers or not is_training(module):
            return
        try:
            if is_wrapper(module):
                require_one_replica(module)
            elif find_loop(module, self._optimizers.values()):
                gc.collect()  # An optimizer that the script has dropped is not one of its own.
                if loop := find_loop(module, self._optimizers.values()):
                    self._waiting.close()
                    self._is_following = True
                    self._follow(loop)
        except (NotImplementedError, ValueError) as error:
            self._notes.stop(str(error))

    @abstractmethod
    def _follow(self, loop: Loop) -> None:
        """Called just before the model's first forward pass in training."""

    def _report(self, stage: int, text: str) -> None:
        self._notes.leave(f"stage-{stage}", text)


class _Capture(Waiting):
    """Shows the first steps to a check's task, and stops the script."""

    def __init__(self, notes: Notes, request: dict[str, Any], checkpoints: Checkpoints) -> None:
        super().__init__(notes)
        self._request, self._checkpoints = request, checkpoints
        self._has_left_result, self._updates = False, 0

    def wait_for_training(self) -> None:
        self._following.enter_context(before_calls(self._refuse_graph))
        super().wait_for_training()
        self._waiting.enter_context(inits_drawn_apart(self._trained))

    def _refuse_graph(self, module: nn.Module) -> None:
        if (
            is_capturing()
            and is_training(module)
            and any(p.requires_grad for p in module.parameters())
        ):
            self._notes.stop(_GRAPHED)

    def _trained(self) -> list[torch.Tensor]:
        return [p for optimizer in self._optimizers.values() for p in parameters_of(optimizer)]

    def _note(self, optimizer: Any) -> None:
        if id(optimizer) not in self._optimizers:
            realign_generators()
        super()._note(optimizer)

    def _follow(self, loop: Loop) -> None:
        source = self._checkpoints.source_of(p for p in loop.model.parameters() if p.requires_grad)
        if source or loop.steps_taken:
            self._notes.stop(_RESUMED.format(source or f"step {loop.steps_taken}"))
        self._report(2, "it ran the model, but never stepped the optimizer.")
        task: Task[Any] = torch.load(self._notes.folder / "task.pt", weights_only=False)
        attached = ExitStack()
        attached.enter_context(eager())
        attached.enter_context(task.attached(_training(loop.model)))

        def between() -> None:
            self._updates += 1
            self._report(2 + self._updates, f"it took only {self._updates} optimizer steps.")
            if task.done:
                attached.close()
                self._leave(task, loop.model)
                self._finish()
            if task.listener.done:  # The script may end before its schedule has been followed.
                self._leave(task, loop.model)
            elif self._updates > _MOST_UPDATES + self._request["steps"]:
                self._notes.stop("Its gradients overflow at every step. Try it in fp32 or bf16.")
            realign_generators()

        def after_forward(module: nn.Module, *_: Any) -> None:
            if is_training(module):  # The next batch may be drawn before the step.
                realign_generators()

        loop.model.register_forward_hook(Uncopied(after_forward))
        realign_generators()
        following = loop.followed_by(task, built_lrs=self._built_lrs, between=between)
        self._following.enter_context(following)

    def _leave(self, task: Task[Any], model: nn.Module) -> None:
        """Each node gets rank 0's results. The latest of the numbered notes counts."""
        if not self._has_left_result:
            self._has_left_result = True
            self._notes.leave("shapes", str(list(map(full_shape, model.parameters()))))
            self._notes.leave("result", broadcast(_pickled(task.listener)))
            if rank_and_size()[0] == 0:
                self._notes.leave("leader")
        lrs = task.schedule.found if task.schedule else None
        self._notes.leave(f"rest-{self._updates}", _pickled((task.fixes, lrs)))

    def _finish(self) -> NoReturn:
        with suppress(RuntimeError):  # A node that is through first may end this exchange.
            gather(None)
        self._notes.leave("done")
        self._notes.halt()


def _training(model: nn.Module) -> Training:
    """On one rank, the script's latest call of the model can be repeated in eval mode."""
    calls: list[Callable[[], object]] = []

    def remember(module: nn.Module, args: Any, kwargs: Any) -> None:
        if is_training(module):
            calls[:] = [partial(module, *args, **kwargs)]

    training = Training(model=model, master=master_reader(model))
    if rank_and_size()[1] > 1:
        return training
    model.register_forward_pre_hook(Uncopied(remember), with_kwargs=True, prepend=True)
    return replace(training, forward=lambda _: [call() for call in calls])


def _pickled(value: Any) -> bytes:
    torch.save(value, saved := io.BytesIO())
    return saved.getvalue()
