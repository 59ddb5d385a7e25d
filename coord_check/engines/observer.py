"""Watching real optimizer steps, whoever takes them and from wherever."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.compiler import disable
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..._base.isolation import replaced
from ..._base.sharding import stepped_for
from ..._base.tensors import widened
from ..._base.wrappers import inner_optimizers
from .base import AfterStep, Observer, PendingUpdate

_OPEN: list[_Steps] = []
_SCALER_PATCH = ExitStack()
_OPENING = threading.Lock()


@contextmanager
def observe_steps(
    optimizers: Iterable[Any],
    observe: Observer | None,
    *,
    after: AfterStep | None = None,
    wanted: Callable[[], bool] = lambda: True,
    model: nn.Module | None = None,
) -> Iterator[None]:
    """Show each update that these optimizers make inside the block.

    A step is seen from the innermost optimizer: in a backward hook, after a closure, and through
    wrappers and ``GradScaler``. Do not enter or leave the block from a global optimizer hook.

    Args:
        observe: Gets each parameter just before it moves, and none of a step that is skipped.
        after: ``after(optimizer, skipped)`` follows each outermost step, also one that a
            ``GradScaler`` skips without calling the optimizer.
        wanted: Asked before each move. While it says no, no gradient is looked at.
        model: Any other torch optimizer that steps one of its parameters is watched too.
    """
    steps = _Steps(observe, after, wanted, model)
    with ExitStack() as stack:
        for optimizer in steps.learn(optimizers):
            if not _has_hooks(optimizer):
                stack.enter_context(replaced(optimizer, "step", steps.wrapped(optimizer)))
        # A compiled step must not trace its hooks.
        stack.callback(register_optimizer_step_pre_hook(disable(steps.before)).remove)
        stack.callback(register_optimizer_step_post_hook(disable(steps.after)).remove)
        stack.enter_context(_watching_scalers(steps))
        yield


def for_parameters(model: nn.Module, observe: Observer) -> Observer:
    """Shows the update of an fp32 master as that of the parameter which it stands for."""
    owners = {id(stepped_for(p)): p for p in model.parameters() if stepped_for(p) is not p}

    def observe_owner(update: PendingUpdate) -> None:
        if (owner := owners.get(id(update.parameter))) is not None:
            gradient = None if update.gradient is None else update.gradient.view_as(owner)
            update = replace(update, parameter=owner, gradient=gradient)
        observe(update)

    return observe_owner if owners else observe


def _has_hooks(optimizer: Any) -> bool:
    """Torch wraps a class's ``step`` in its constructor, which many wrappers never call."""
    is_wrapped = getattr(type(optimizer).step, "hooked", False)
    return is_wrapped and "_optimizer_step_pre_hooks" in vars(optimizer)


class _Steps:
    """Follows nested steps. Each optimizer shows the parameters that none inside it holds."""

    def __init__(
        self,
        observe: Observer | None,
        after: AfterStep | None,
        wanted: Callable[[], bool],
        model: nn.Module | None,
    ) -> None:
        self._observe, self._after, self._wanted, self._model = observe, after, wanted, model
        self._known: dict[int, tuple[Any, list[Any]]] = {}
        self._reset()

    def _reset(self) -> None:
        self._depth, self._moved, self._skipped = 0, False, False
        self._shown: set[int] = set()
        self._scaler: GradScaler | None = None

    def learn(self, optimizers: Iterable[Any], outer: tuple[int, ...] = ()) -> list[Any]:
        """Returns every optimizer known so far, with those inside others."""
        for optimizer in optimizers:
            if id(optimizer) not in self._known:
                # An optimizer may refer back to its wrapper.
                inner = [o for o in inner_optimizers(optimizer) if id(o) not in outer]
                self._known[id(optimizer)] = (optimizer, inner)
                self.learn(inner, (*outer, id(optimizer)))
        return [optimizer for optimizer, _ in self._known.values()]

    def _is_ours(self, optimizer: Any) -> bool:
        if id(optimizer) not in self._known and self._model is not None:
            own = {id(stepped_for(p)) for p in self._model.parameters()}
            if any(id(p) in own for group in optimizer.param_groups for p in group["params"]):
                self.learn([optimizer])
        return id(optimizer) in self._known

    def before(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """A pre-hook of torch's: ``args`` starts with the optimizer."""
        if not self._is_ours(optimizer):
            return None
        self._depth += 1
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._then_show(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._then_show(optimizer, args[1]), *args[2:]), kwargs
        self._show(optimizer)
        return args, kwargs

    def after(self, optimizer: Any, *_: Any) -> None:
        if id(optimizer) in self._known and self._depth:
            self._show(optimizer)  # In case it never called its closure.
            self._leave(optimizer)

    def _leave(self, optimizer: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            moved, skipped = self._moved, self._skipped
            self._reset()
            if self._after and (moved or skipped):
                self._after(optimizer, not moved)

    def wrapped(self, optimizer: Any) -> Callable[..., Any]:
        step = optimizer.step

        @wraps(step)
        def watched(*args: Any, **kwargs: Any) -> Any:
            (_, *given), kwargs = self.before(optimizer, (optimizer, *args), kwargs)
            with self._reset_on_error():
                result = step(*given, **kwargs)
            self.after(optimizer)
            return result

        return watched

    @contextmanager
    def scaled(self, scaler: GradScaler, optimizer: Any) -> Iterator[None]:
        """Encloses ``scaler.step(optimizer)``, which has skipped the step if nothing moved."""
        if not self._is_ours(optimizer):
            yield
            return
        self._depth, self._scaler = self._depth + 1, scaler
        with self._reset_on_error():
            yield
        self._skipped = True
        self._leave(optimizer)

    @contextmanager
    def _reset_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # A loop may go on after running out of memory.
            self._reset()
            raise

    def _then_show(self, optimizer: Any, closure: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            with self._reset_on_error():
                loss = closure(*args, **kwargs)
            self._show(optimizer)
            return loss

        return watched

    def _show(self, optimizer: Any) -> None:
        if id(optimizer) in self._shown:
            return
        self._shown.add(id(optimizer))
        # A fused optimizer gets these from the scaler, and skips and unscales in its kernel.
        if getattr(optimizer, "found_inf", None):
            self._skipped = True
            return
        inner = self._known[id(optimizer)][1]
        self._moved |= not inner or _has_hooks(optimizer)
        if self._observe is None or not self._wanted():
            return
        divisor = getattr(optimizer, "grad_scale", None)
        loss_scale = self._scaler.get_scale() if self._scaler else 1.0
        theirs = {id(p) for own in inner for group in own.param_groups for p in group["params"]}
        for group in optimizer.param_groups:
            for parameter in (p for p in group["params"] if id(p) not in theirs):
                update = PendingUpdate(
                    parameter=parameter,
                    gradient=_unscaled(parameter.grad, divisor),
                    optimizer=optimizer,
                    group=group,
                    loss_scale=loss_scale,
                )
                self._observe(update)


def _unscaled(gradient: Tensor | None, divisor: Tensor | None) -> Tensor | None:
    if gradient is None or divisor is None:
        return gradient
    return widened(gradient) / float(divisor)


@contextmanager
def _watching_scalers(steps: _Steps) -> Iterator[None]:
    """``GradScaler`` has no hooks. One patch serves all observers, which may end in any order."""
    with _OPENING:
        if not _OPEN:
            _SCALER_PATCH.enter_context(replaced(GradScaler, "step", _watched(GradScaler.step)))
        _OPEN.append(steps)
    try:
        yield
    finally:
        with _OPENING:
            _OPEN.remove(steps)
            if not _OPEN:
                _SCALER_PATCH.close()


def _watched(step: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(step)
    def watched(scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if scaler.is_enabled():
                for steps in list(_OPEN):
                    stack.enter_context(steps.scaled(scaler, optimizer))
            return step(scaler, optimizer, *args, **kwargs)

    return watched
