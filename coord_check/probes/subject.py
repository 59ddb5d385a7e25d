"""A model on loan to a probe: differentiated in at least fp32, and given back as it was."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._base.arguments import require_count
from ..._base.isolation import eager, isolated
from ..._base.names import unwrapped
from ..._base.random_state import seeded
from ..._base.sharding import is_sharded
from ..._base.tensors import is_half, map_batch, widened
from ..engines.base import Objective
from ..engines.batches import require_batches

Patterns = str | Sequence[str]
"""Names, in which ``*`` stands for anything."""
Parts = Sequence[Any]
"""The micro-batches of one batch. Its loss is the mean of theirs."""


@dataclass(frozen=True)
class Subject:
    """A model's loss as a function of the chosen parameters."""

    model: nn.Module
    objective: Objective
    parameters: dict[str, Tensor]
    seed: int

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def loss(self, batch: Any) -> Tensor:
        device = self.device
        batch = map_batch(lambda tensor: widened(tensor.to(device, copy=True)), batch)
        with _fresh_buffers(self.model):
            loss = self.objective(self.model, batch)
        if not loss.requires_grad:
            raise ValueError(
                "The loss depends on no trainable parameter. Look for a detach or a no_grad."
            )
        if graph_holds([loss], "CheckpointFunctionBackward"):
            raise ValueError(
                "Re-entrant activation checkpointing hides its layers' gradients from a probe. "
                "Checkpoint with use_reentrant=False, or not at all."
            )
        return loss

    def differentiate(self, loss: Tensor, *, twice: bool = False) -> list[Tensor]:
        """The gradient of each chosen parameter, with no write to any ``.grad``."""
        parameters = list(self.parameters.values())
        return list(
            torch.autograd.grad(loss, parameters, create_graph=twice, materialize_grads=True)
        )

    def gradient(self, parts: Parts) -> dict[str, Tensor]:
        gradients = (self.differentiate(self.loss(part) / len(parts)) for part in parts)
        return dict(zip(self.parameters, summed(gradients), strict=True))


@contextmanager
def borrowed(
    model: nn.Module, objective: Objective, parameters: Patterns = "*", seed: int = 0
) -> Iterator[Subject]:
    """Inside the block the model runs on copies of its weights, under a seed of the probe's own."""
    require_count("seed", seed, 0)
    subject = Subject(model, objective, choose_parameters(model, parameters), seed)
    device = subject.device
    with ExitStack() as undo:
        undo.enter_context(isolated())
        undo.enter_context(seeded(substream(seed), device))
        undo.enter_context(eager())
        for parameter in model.parameters():
            # The parameter itself stays, since a loss may hold it and mup keeps its shapes on it.
            undo.callback(setattr, parameter, "data", parameter.data)
            parameter.data = (
                parameter.data.float() if is_half(parameter) else parameter.data.clone()
            )
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
                undo.callback(setattr, module, "sparse", True)
                module.sparse = False
        yield subject


@contextmanager
def _fresh_buffers(model: nn.Module) -> Iterator[None]:
    """Give one forward pass buffers of its own, so that the next finds them unchanged."""
    copies = {id(buffer): widened(buffer).clone() for buffer in model.buffers()}
    with ExitStack() as undo:
        for module in model.modules():
            for key, buffer in module._buffers.items():
                undo.callback(module._buffers.__setitem__, key, buffer)
                module._buffers[key] = copies.get(id(buffer))
        yield


def choose_parameters(model: nn.Module, patterns: Patterns) -> dict[str, Tensor]:
    """The trainable parameters that match. A tied one matches by any name and goes by its first."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be an nn.Module, not a {type(model).__name__}.")
    if any(map(is_sharded, model.parameters())):
        raise ValueError(
            "This model's parameters are sharded, and a probe needs them whole. "
            "Probe the model before FSDP or DeepSpeed wraps it."
        )
    trainable = {n: p for n, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
    chosen = {id(trainable[name]) for name in matching(trainable, patterns, "trainable parameter")}
    return {name: p for name, p in model.named_parameters() if id(p) in chosen}


def matching(names: Iterable[str], patterns: Patterns, kind: str) -> list[str]:
    """The names that match, refusing a pattern that matches none."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, Sequence) or {type(pattern) for pattern in patterns} != {str}:
        raise TypeError(f"Choose each {kind} by its name, or by a pattern such as '*.mlp.*'.")
    names, found = list(names), set()
    for pattern in patterns:
        own = {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(unwrapped(n), pattern)}
        if not own:
            examples = f" Some names are {', '.join(names[:3])}." if names else ""
            raise ValueError(f"{pattern!r} matches no {kind} of the model.{examples}")
        found |= own
    return [name for name in names if name in found]


def whole(data: Iterable[Any]) -> Iterator[Parts]:
    """Each batch as a single part."""
    require_batches(data)
    is_empty = True
    for batch in data:
        is_empty = False
        yield [batch]
    if is_empty:
        raise ValueError("The data has no batches. If it is a generator, it may have been used up.")


def graph_holds(tensors: Iterable[Tensor], name: str) -> bool:
    """Whether the tensors' autograd graph has a node of this name."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        if node.name() == name:
            return True
        seen.add(node)
        pending += [following for following, _ in node.next_functions]
    return False


def summed(terms: Iterable[list[Tensor]]) -> list[Tensor]:
    total: list[Tensor] = []
    for term in terms:
        # Never in place: autograd may return one tensor for two parameters, or an expanded one.
        total = [a + b for a, b in zip(total, term, strict=True)] if total else term
    return total


def substream(*keys: int) -> int:
    """A seed unrelated to the keys. The same seed would repeat the draws of the weights."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


def require_positive(name: str, value: Any, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= most:
        limit = "" if most == math.inf else f" and at most {most:g}"
        raise ValueError(f"`{name}` must be a number above 0{limit}, not {value!r}.")
