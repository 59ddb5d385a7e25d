"""A forward pass of our own beside the real one: uncompiled, on a copy of its input, and undone."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from ..._base.isolation import eager, without_cudnn
from ..._base.random_state import random_state_kept
from ..._base.sharding import device_in_use
from ..._base.tensors import map_batch
from ..._base.wrappers import is_a
from .preserving import Preserved

_MOST_SCORES = 2**24


class SidePass:
    """One call of a module. Making it takes the copies, and so may fail before anything runs."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._module = module
        with _disable_current_modes():
            self._args, self._kwargs = map_batch(_copy, (args, kwargs))
            self._state = Preserved(module)

    def run(self, recording: Any) -> None:
        """Call the module inside the context ``recording``."""
        module = self._module
        with self._apart():
            try:
                with recording:
                    module(*self._args, **self._kwargs)
            except Exception:
                if is_a(module, "FSDPModule") and hasattr(module, "reset_iter_state"):
                    module.reset_iter_state()  # type: ignore[operator]
                raise

    @contextmanager
    def _apart(self) -> Iterator[None]:
        device = next(map(device_in_use, self._module.parameters()), torch.device("cpu"))
        with ExitStack() as stack:
            # A mode of the caller's, such as selective checkpointing's, would count our products.
            stack.enter_context(_disable_current_modes())
            stack.callback(self._state.restore)
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")  # The real pass gives its own.
            stack.enter_context(random_state_kept(device))
            stack.enter_context(eager())
            # The real pass would take our casts of the weights from autocast's cache.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            # The graph shows the recorder what trains, but nothing needs to be saved for it.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_drop, _no_backward))
            stack.enter_context(_FlexInChunks())
            if any(isinstance(part, nn.RNNBase) for part in self._module.modules()):
                stack.enter_context(without_cudnn())
            yield


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def _drop(tensor: Tensor) -> None:
    return None


def _no_backward(_: None) -> NoReturn:
    raise RuntimeError("The model takes gradients inside its forward pass.")


class _FlexInChunks(TorchFunctionMode):
    """Uncompiled flex attention holds all its scores, so it gets a few queries at a time."""

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        is_flex = getattr(function, "__name__", "") == "flex_attention"
        if not (is_flex and isinstance(function, torch._ops.HigherOrderOperator)):
            return function(*args, **(kwargs or {}))
        query, key, value, score_mod, (*mask, mask_mod), *rest = args
        size = max(1, _MOST_SCORES // (query.shape[:-2].numel() * key.shape[-2]))

        def attend(start: int) -> tuple[Tensor, ...]:
            return function(
                query[..., start : start + size, :].detach(),
                key.detach(),
                value.detach(),
                lambda score, b, h, q, *more: score_mod(score, b, h, q + start, *more),
                (*mask, lambda b, h, q, *more: mask_mod(b, h, q + start, *more)),
                *rest,
            )

        with torch.no_grad():
            chunks = [attend(start) for start in range(0, query.shape[-2], size)]
        return tuple(torch.cat(parts, dim=2) for parts in zip(*chunks, strict=True))
