"""Process-wide state that a run sets for itself, and gives back to the caller."""

from __future__ import annotations

import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

# The random generators and the compiler's stance belong to the process, not to a thread.
_ONE_AT_A_TIME = threading.RLock()
_OUTERMOST = threading.Lock()
_ABSENT = object()


@contextmanager
def isolated() -> Iterator[None]:
    """Encloses a job: gradients on, none of the caller's autocast, and no other thread's job."""
    with _ONE_AT_A_TIME, torch.inference_mode(False), torch.enable_grad(), ExitStack() as undo:
        for kind in ("cpu", "cuda", "mps"):
            undo.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, False)
        # Inside any autocast block, even a disabled one, ours would reuse casts of old weights.
        torch.autocast_increment_nesting()
        for _ in range(torch.autocast_decrement_nesting()):
            torch.autocast_decrement_nesting()
            undo.callback(torch.autocast_increment_nesting)
        if _OUTERMOST.acquire(blocking=False):  # Counting what is frozen takes long.
            undo.callback(_OUTERMOST.release)
            if not gc.get_freeze_count():  # Collections then skip the million objects of imports.
                gc.freeze()
                undo.callback(gc.unfreeze)
        yield


class Uncopied:
    """A module's hook that does nothing in a copy or a pickle of the module, such as an EMA."""

    def __init__(self, hook: Callable[..., Any] | None = None) -> None:
        self._hook = hook

    def __call__(self, *args: Any) -> Any:
        return self._hook(*args) if self._hook else None

    def __reduce__(self) -> tuple[type[Uncopied], tuple[()]]:
        return Uncopied, ()


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Its RNNs round to TF32 by default, and draw dropout from a state that cannot be restored."""
    enabled = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(enabled)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode without gradients, after which each module is back in its own mode."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the length of the block."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def release(remains: Sequence[weakref.ref[Any]]) -> None:
    """Free a finished model that a cycle would keep in memory beside the next one."""
    # A full collection takes longer than a small run, so only when it is needed.
    for generation in (1, 2):
        if any(reference() is not None for reference in remains):
            gc.collect(generation)


def unseen_by_checkpointing() -> AbstractContextManager[object]:
    """Selective checkpointing would cache our products, and hand them to the backward pass."""
    modes = _get_current_dispatch_mode_stack()
    if any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes):
        return _disable_current_modes()
    return nullcontext()


def eager() -> Any:
    """Compiled code skips hooks added since, so a compiled model runs uncompiled here."""
    compiler_in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if compiler_in_use else nullcontext()
