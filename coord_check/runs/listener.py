"""What listens to a short run, whoever takes its steps: our driver, or a script's own loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..._base import ranks
from ..._base.names import unwrapped
from ..._base.sharding import read_master, read_parameter, write_parameter
from ..engines.base import Engine, Objective, PendingUpdate, Run


@dataclass(frozen=True, kw_only=True)
class Training:
    """A model in training. The functions are those of ``Run`` and ``Engine``.

    The defaults suit a loop that is not ours, which has no ``run`` and no ``objective``.
    """

    model: nn.Module
    run: Run | None = None
    objective: Objective | None = None
    forward: Callable[[Any], object] | None = None
    schedulers: Sequence[Any] | None = None
    splits_batch: bool = True
    name: Callable[[str], str | None] = unwrapped
    read: Callable[[Tensor], Tensor] = read_parameter
    write: Callable[[Tensor, Tensor], None] = write_parameter
    master: Callable[[Tensor], Tensor | None] = read_master
    gather: Callable[[Any], list[Any]] = ranks.gather
    broadcast: Callable[[Any], Any] = ranks.broadcast

    @classmethod
    def of(cls, engine: Engine, run: Run, objective: Objective) -> Training:
        return cls(
            model=run.model,
            run=run,
            objective=run.probed(objective),
            forward=run.forward if engine.can_forward else None,
            schedulers=run.schedulers,
            splits_batch=engine.splits_batch,
            name=run.name,
            read=run.read,
            write=run.write,
            master=run.master,
            gather=engine.gather,
            broadcast=engine.broadcast,
        )


class Listener:
    """It can be pickled while it is not attached, to go to a launched script and back.

    Attributes:
        seed: Of the model's init.
        done: It needs no more steps.
        needs_update: Otherwise the forward passes of the next step will do.
        observes: Otherwise it is shown no gradients, which a sharded engine must gather.
        repeats_noise: Each step must draw the same random numbers at every width.
    """

    seed = 0
    done = False
    needs_update = True
    observes = True
    repeats_noise = False

    def attached(self, training: Training) -> AbstractContextManager[object]:
        """Encloses all the steps."""
        return nullcontext()

    def batch_number(self, t: int) -> int:
        """Which of the user's batches the step gets, both counted from 0."""
        return t

    def step(self, batch: Any = None) -> AbstractContextManager[object]:
        """Encloses one attempt at an update: its passes, and the optimizers' steps."""
        return nullcontext()

    def observe(self, update: PendingUpdate, built_lr: float | None = None) -> None:
        """A parameter is about to move."""

    def note_loss(self, loss: Tensor) -> None:
        """Of the running step, where it is known."""

    def skip(self) -> None:
        """The running attempt overflowed, and left the weights alone."""

    def overflowed(self) -> None:
        """So did every attempt at the latest step."""
        self.done = True


class Idle(Listener):
    """The model and its optimizer are built, and no step is taken."""

    done = True
