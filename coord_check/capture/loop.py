"""Finding where each update begins and ends in a training loop that is not ours."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

from torch import Tensor, nn

from ..._base.isolation import replaced
from ..._base.ranks import exchanging_through
from ..._base.sharding import device_in_use, reshard, shard_of, stepped_for
from ..._base.wrappers import is_deepspeed
from ..engines import PendingUpdate, observe_steps
from ..engines.deepspeed_optimizer import DeepSpeedOptimizer
from ..engines.observer import for_parameters
from .calls import before_training_calls
from .limits import require_supported

HOLDS_NONE = (
    "The optimizer holds none of the model's parameters. Build it after wrapping or sharding the "
    "model. If it holds fp32 copies, set each as its parameter's `main_param`."
)


class LoopListener(Protocol):
    """What follows the updates: a watched run, or a check's task."""

    def step(self) -> AbstractContextManager[object]:
        """Encloses one update: its forward and backward passes, and the optimizers' steps."""

    def observe(self, update: PendingUpdate, built_lr: float | None = None) -> None: ...

    def skip(self) -> None:
        """The running update overflowed, and left the weights alone."""


class Loop:
    """A model and its optimizers, some of which may be DeepSpeed engines.

    An update ends once every parameter has been stepped or, if an optimizer sits one out, at the
    next forward pass. The next update begins at once.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[Any]) -> None:
        self.model, self.optimizers = model, optimizers
        reshard(model)
        require_supported(model)
        self._engines = [DeepSpeedOptimizer(own) for own in optimizers if is_deepspeed(own)]
        self._held = {id(own): frozenset(map(id, parameters_of(own))) for own in optimizers}
        self._trained = frozenset().union(*self._held.values())
        if self._trained.isdisjoint(id(q) for p in model.parameters() for q in (p, stepped_for(p))):
            raise ValueError(f"{HOLDS_NONE} Under DeepSpeed, give the engine as the optimizer.")

    @property
    def steps_taken(self) -> int:
        """How many updates the optimizers remember, as after loading a checkpoint."""
        counts = [own.engine.global_steps for own in self._engines]
        counts += [_steps_in_state(own) for own in self.optimizers if not is_deepspeed(own)]
        return max(counts, default=0)

    @contextmanager
    def followed_by(
        self,
        listener: LoopListener,
        *,
        built_lrs: Mapping[int, float] | None = None,
        wanted: Callable[[], bool] = lambda: True,
        between: Callable[[], None] = lambda: None,
        guard: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> Iterator[None]:
        """Show the listener each update, while it is ``wanted``, and call ``between`` after it.

        ``guard`` encloses the reading of DeepSpeed's gradients.
        """
        step, waiting, pending = ExitStack(), ExitStack(), set(self._trained)

        def observe(update: PendingUpdate) -> None:
            built = (built_lrs or {}).get(id(update.parameter), update.group.get("initial_lr"))
            listener.observe(update, built)

        def advance() -> None:
            waiting.close()
            step.close()
            between()
            pending.update(self._trained)
            step.enter_context(listener.step())

        def after(optimizer: Any, skipped: bool) -> None:
            if skipped:
                listener.skip()
            pending.difference_update(
                self._held.get(id(optimizer)) or map(id, parameters_of(optimizer))
            )
            waiting.close()
            if pending:
                waiting.enter_context(before_training_calls(self.model, lambda *_: advance()))
            else:
                advance()

        plain = [own for own in self.optimizers if not is_deepspeed(own)]
        with ExitStack() as stack:
            stack.enter_context(exchanging_through(device_in_use(next(self.model.parameters()))))
            for engine in self._engines:
                stack.enter_context(
                    engine.observe_steps(observe, after=after, wanted=wanted, guard=guard)
                )
            if plain:
                shown = for_parameters(self.model, observe)
                stack.enter_context(observe_steps(plain, shown, after=after, wanted=wanted))
            with waiting, step:
                step.enter_context(listener.step())
                yield


def before_calls(function: Callable[[nn.Module], None]) -> AbstractContextManager[Any]:
    """Call the function before any module runs. Unlike a hook, it may change the module's hooks."""
    call = nn.Module._call_impl

    def preceded(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        function(module)
        return call(module, *args, **kwargs)

    return replaced(nn.Module, "_call_impl", preceded)


def parameters_of(optimizer: Any) -> list[Tensor]:
    if is_deepspeed(optimizer):
        return list(optimizer.module.parameters())
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def are_zeros(values: Iterable[Any]) -> bool:
    """Whether there are tensors among them, scalars aside, and this rank's parts are all zero."""
    tensors: list[Any] = [value for value in values if isinstance(value, Tensor) and value.ndim]
    parts = list(map(shard_of, tensors))
    return bool(parts) and not any(part.any() for part in parts)


def _steps_in_state(optimizer: Any) -> int:
    """To save a fresh optimizer, torch makes its state by a step on zeros. That is no update."""
    states = [state for state in optimizer.state.values() if isinstance(state, Mapping)]
    counters = [*states, *optimizer.param_groups]  # Apex's FusedAdam counts in its groups.
    steps = max((int(counter.get("step") or 0) for counter in counters), default=0)
    is_blank = steps == 1 and are_zeros(value for state in states for value in state.values())
    return 0 if is_blank else steps
