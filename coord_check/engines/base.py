"""The contract between the recorder and whatever trains the model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..._base.names import unwrapped
from ..._base.sharding import read_parameter, write_parameter
from ..._base.tensors import map_batch

T = TypeVar("T")

# A loss scale that starts at 2**32 and halves at each overflow has run out well before this.
_MOST_OVERFLOWS = 64

ModelFactory = Callable[[], Any]
OptimizerFactory = Callable[[nn.Module], Any]
"""Returns an optimizer, or a tuple or list of optimizers and their schedulers."""
Objective = Callable[[Callable[..., Any], Any], Tensor]
"""``objective(model, batch)`` runs the model on the batch and returns the scalar loss."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """What one training step did.

    Attributes:
        loss: The mean over the global batch, where the engine knows it.
        skipped: The weights were left alone, as after an fp16 overflow.
        gradient_norm: The global norm before clipping, where the engine computed it.
    """

    loss: Tensor | None
    skipped: bool = False
    gradient_norm: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class PendingUpdate:
    """One parameter just before its optimizer steps.

    Attributes:
        parameter: The parameter as ``Run.model`` holds it.
        gradient: Averaged over the global batch and free of loss scaling. It may be this rank's
            shard, since the ranks' statistics are pooled.
        optimizer: The innermost optimizer, which applies the update rule, or None if the engine
            applies a part of it.
        group: The parameter's group in it.
        loss_scale: What the loss was multiplied by, and so every signal of the backward pass.
    """

    parameter: Tensor
    gradient: Tensor | None
    optimizer: Any
    group: Mapping[str, Any]
    loss_scale: float = 1.0


Observer = Callable[[PendingUpdate], None]
AfterStep = Callable[[Any, bool], None]
"""``after(optimizer, skipped)``."""


def retry_overflow(attempt: Callable[[], Step]) -> Step:
    """Repeat a step that fp16 skipped, so that all runs see the same batches.

    Where no lower loss scale can help, the step stays skipped and its loss is NaN.
    """
    for _ in range(_MOST_OVERFLOWS):
        if not (step := attempt()).skipped:
            return step
        if step.loss is not None and not step.loss.isfinite():
            break
    return replace(step, loss=torch.tensor(torch.nan))


class OtherEngineError(TypeError):
    """The factory returned a model that only the engine of this ``name`` can train."""

    def __init__(self, name: str) -> None:
        super().__init__(f"The model factory returns a {name} engine. Use the engine {name!r}.")
        self.name = name


class Run(ABC):
    """One model in training. Batches are global: a run takes its own rank's share."""

    model: nn.Module
    """The user's model, without the engine's wrapper. The recorder hooks it."""
    optimizers: Sequence[Any] = ()
    """Its torch optimizers. Probes need them."""
    schedulers: Sequence[Any] | None = None
    """All that changes a group's settings between steps, so that a check can run the schedule to
    its end without training. With None, it trains for some tens of steps to follow the schedule."""

    @abstractmethod
    def step(self, batch: Any, observe: Observer | None = None) -> Step:
        """Train on one batch, calling ``observe`` with each parameter's gradient and settings."""

    @abstractmethod
    def forward(self, batch: Any) -> Tensor | None:
        """Run the forward passes of a step, in the model's current mode, and return the loss.

        No weight changes. It spares a check its last backward pass, and serves for validation.
        """

    def micro_batches(self, batch: Any) -> list[Any]:
        """The parts of a batch that this rank's forward passes get, on the model's device."""
        device = next(self.model.parameters()).device
        return [map_batch(lambda tensor: tensor.to(device, copy=True), batch)]

    def probed(self, objective: Objective) -> Objective:
        """The loss that probes differentiate, given the check's."""
        return objective

    def name(self, name: str) -> str | None:
        """The user's spelling of a name in ``self.model``, or None to leave it unrecorded."""
        return unwrapped(name)

    def master(self, parameter: Tensor) -> Tensor | None:
        """The whole fp32 original of a parameter that the model holds in half precision.

        A small update is lost in the rounded copy. Every rank must call this, in the same order.
        """
        return None

    def read(self, parameter: Tensor) -> Tensor:
        """A copy of a parameter's whole value, unsharded and in the master weights' precision.

        Every rank must call this, in the same order.

        Raises:
            NotImplementedError: If no rank can reach the whole model, as in a pipeline.
        """
        return read_parameter(parameter)

    def write(self, parameter: Tensor, value: Tensor) -> None:
        """Set a parameter, master and working copies alike, between steps or before the first.

        Every rank must call this, in the same order and with the same whole value.
        """
        write_parameter(parameter, value)

    def renumber(self, ranks: list[dict[Any, T]]) -> list[dict[Any, T]]:
        """Each rank's measurements as those of the whole model, where a rank has only a stage."""
        return ranks

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the model, optimizer and schedule, for ``torch.save``."""
        raise NotImplementedError(f"{type(self).__name__} cannot be checkpointed.")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        raise NotImplementedError(f"{type(self).__name__} cannot be checkpointed.")

    def close(self) -> None:  # noqa: B027 - most runs hold nothing but memory
        """Release whatever would keep the model alive."""


class Engine(ABC):
    """Prepares models for training. Engines differ only here; the recorder is shared.

    To be found by name, register the class under the entry point ``mupcheck.engines``. It is then
    called with ``device``, and with those of the config's other ``engine`` keys that were set.
    """

    device: torch.device
    rank: int = 0
    world_size: int = 1
    splits_batch: bool = False
    """A module's output arrives in pieces: micro-batches, ranks or shards."""
    can_forward: bool = True
    """``Run.forward`` works. A user's own step cannot be run in part."""
    whole_model: bool = False
    """``Run.model`` is an ordinary module with whole parameters, for a probe to differentiate."""

    @abstractmethod
    def start(
        self, model: ModelFactory, optimizer: OptimizerFactory | None, objective: Objective
    ) -> Run:
        """Build the model and its optimizer. The random generators are already seeded."""

    def draw(self, batches: Iterator[Any]) -> Any:
        """Take what one step consumes from the user's data."""
        return next(batches)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        return [value]

    def broadcast(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        return self.gather(value)[0]

    def session(self) -> AbstractContextManager[object]:
        """Encloses all the runs of one job. Across ranks, it spreads one rank's failure."""
        return nullcontext()
