"""The one training loop: build a model, step it, record it, and let it go."""

from __future__ import annotations

import gc
import inspect
import random
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from .engines.base import Engine, ModelFactory, Objective, OptimizerFactory, PendingUpdate, Run
from .recording.recorder import Plan, Recorder
from .recording.settings import rates_as_built
from .recording.tally import Key

if TYPE_CHECKING:
    from .probes.probing import Probing

T = TypeVar("T")
Rows = list[dict[str, Any]]

# A loss scale that starts at 2**32 and halves at each overflow has run out well before this.
_MOST_OVERFLOWS = 64


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that the runs of one check have in common."""

    engine: Engine
    optimizer: OptimizerFactory | None
    objective: Objective
    plan: Plan
    probing: Probing | None = None

    def record(
        self, model: ModelFactory, batches: Sequence[Any], seed: int, *, evaluate: bool = False
    ) -> Rows:
        """Train one model on a batch a step. ``evaluate`` adds a last pass in eval mode."""
        with seeded(seed, self.engine.device):
            rows, remains = self._record(model, batches, evaluate)
        # A full collection takes longer than a small run, so only when a cycle makes it needed.
        for generation in (1, 2):
            if any(reference() is not None for reference in remains):
                gc.collect(generation)
        return rows

    def _record(
        self, model: ModelFactory, batches: Sequence[Any], evaluate: bool
    ) -> tuple[Rows, list[weakref.ref[Any]]]:
        if self.probing:
            self.probing.require_workable(self.engine)
        with rates_as_built() as rates:
            run = self.engine.start(model, self.optimizer, self.objective)
        with closing(run), eager():
            if self.probing:
                self.probing.start(run)
            in_pieces = self.engine.splits_batch

            def gather(own: Any) -> list[Any]:
                return run.renumber(self.engine.gather(own))

            with Recorder(run.model, self.plan, rename=run.name, in_pieces=in_pieces) as recorder:
                rows: Rows = []
                for t, batch in enumerate(batches, 1):
                    probed = self.probing.measure(run, batch) if self.probing else []
                    self._step(run, recorder, batch, rates if t == 1 else {}, t, len(batches))
                    if self.probing and t < len(batches):
                        probed += self.probing.kept(run)
                    rows += [row | {"t": t} for row in recorder.end(gather) + probed]
                if evaluate and self.engine.can_forward:
                    recorder.begin(at_init=False, evaluating=True)
                    with evaluating(run.model):
                        run.forward(batches[-1])
                    rows += [row | {"t": len(batches)} for row in recorder.end(gather)]
            return rows, [weakref.ref(part) for part in (run.model, *run.model.parameters())]

    def _step(
        self, run: Run, recorder: Recorder, batch: Any, rates: dict[int, float], t: int, last: int
    ) -> None:
        def observe(update: PendingUpdate) -> None:
            recorder.observe(update, rates.get(id(update.parameter)))

        recorder.follow_masters(run.master)
        for _ in range(_MOST_OVERFLOWS):
            recorder.begin(at_init=t == 1)
            if t == last and self.engine.can_forward:
                loss = run.forward(batch)  # Nothing would ever see the last update.
                break
            step = run.step(batch, observe if self.plan.diagnose else None)
            loss = step.loss
            if not step.skipped:
                break
        else:
            loss = torch.tensor(float("nan"))
        if self.plan.diagnose and loss is not None:
            recorder.tally.add(Key("loss", ""), loss)


def validate_models(models: Any, axis: str = "width") -> None:
    example = f"{{{axis}: lambda: Model({axis})}}"
    if not isinstance(models, Mapping) or not models:
        raise TypeError(f"`models` must map each {axis} to a factory: {example}.")
    for size, factory in models.items():
        if isinstance(size, bool) or not isinstance(size, Real) or not 0 < float(size) < np.inf:
            raise ValueError(f"The keys of `models` must be positive {axis}s, not {size!r}.")
        if isinstance(factory, torch.nn.Module) or not _takes_no_arguments(factory):
            raise TypeError(f"models[{size}] must build a model from no arguments: {example}.")


def _takes_no_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    except ValueError:  # Some built-in callables have no signature.
        pass
    return True


def require_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch, NumPy and Python for the block, and give the caller's random state back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        if on_cpu:
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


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


def eager() -> Any:
    """Compiled code skips hooks added since, so a compiled model runs uncompiled here."""
    compiler_in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if compiler_in_use else nullcontext()


def with_progress(items: Sequence[T], label: Callable[[T], str], show: bool) -> Iterable[T]:
    """Iterate with a progress bar on standard error."""
    if not show:
        yield from items
        return
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    quiet = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=Console(stderr=True), **quiet) as bar:  # type: ignore[arg-type]
        task = bar.add_task("", total=len(items))
        for item in items:
            bar.update(task, description=label(item), refresh=True)
            yield item
            bar.advance(task)
