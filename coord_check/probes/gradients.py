"""Statistics of each parameter's gradient, and of the signal that flows back into each module."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from ..._base.names import unwrapped
from ..._base.tensors import activations
from ..engines.objective import Loss, make_objective
from ..recording.rows import Collector, Key, Rows
from ..recording.statistics import L1, Choices, resolve
from .subject import Parts, Patterns, Subject, borrowed, whole

DEFAULT_STATISTICS = ("l2", "max")

OnGradient = Callable[[str, int, Any, Any], None]
"""Takes a module's name, the number of the call within its forward pass, its inputs and output."""


def gradient_statistics(
    model: nn.Module,
    data: Iterable[Any],
    loss: Loss | None = None,
    *,
    statistics: Choices = DEFAULT_STATISTICS,
    parameters: Patterns = "*",
    seed: int = 0,
) -> pd.DataFrame:
    """Statistics of the gradients of each batch's loss, pooled over the batches.

    The columns are ``quantity, module, call, l1`` and one for each of ``statistics``. The quantity
    is ``raw_gradient`` for a parameter, and ``backward`` for a module's output. The other
    arguments are those of ``fisher_diagonal``.
    """
    with borrowed(model, make_objective(loss), parameters, seed) as subject:
        return pd.DataFrame(gradient_rows(subject, whole(data), statistics))


def gradient_rows(subject: Subject, batches: Iterable[Parts], statistics: Choices) -> Rows:
    columns = L1 | resolve(statistics)
    collector = Collector(dict.fromkeys(("raw_gradient", "backward"), columns), in_pieces=False)

    def listen(module: str, call: int, inputs: Any, output: Any) -> None:
        for name, tensor in activations(output, module, ":out"):
            if tensor.ndim:  # The loss's gradient with respect to itself says nothing.
                on_gradient(tensor, partial(collector.add, Key("backward", name, call)))

    with listening(subject.model, named_modules(subject.model), listen):
        for parts in batches:
            for name, gradient in subject.gradient(parts).items():
                collector.add(Key("raw_gradient", name), gradient)
    return list(collector.rows(lambda own: [own]))


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that take hooks. A wrapper and what it wraps share a name; the inner one wins."""
    modules = {unwrapped(name): module for name, module in model.named_modules()}
    return {n: m for n, m in modules.items() if not isinstance(m, torch.jit.ScriptModule)}


def on_gradient(tensor: Tensor, take: Callable[[Tensor], None]) -> None:
    """Call ``take`` with the gradient of a computed tensor, when a backward pass reaches it."""
    # A hook on a leaf, such as a parameter that a module returns, would outlive the probe.
    if tensor.grad_fn is not None:
        tensor.register_hook(lambda gradient: None if gradient is None else take(gradient))


@contextmanager
def listening(
    model: nn.Module, modules: Mapping[str, nn.Module], listen: OnGradient
) -> Iterator[None]:
    calls: Counter[str] = Counter()

    def leave(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if isinstance(output, Tensor) and output.requires_grad and output._base is not None:
            output = output.clone()  # A later in-place operation on a view would drop its hooks.
        # A forward pass inside a backward pass is activation checkpointing repeating itself.
        if torch._C._current_graph_task_id() == -1:
            listen(name, calls[name], (args, kwargs), output)
            calls[name] += 1
        return output

    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(lambda *_: calls.clear()))
        for name, module in modules.items():
            hooks.enter_context(
                module.register_forward_hook(partial(leave, name), with_kwargs=True)
            )
        yield
