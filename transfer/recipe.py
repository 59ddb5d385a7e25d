"""How to train a model of each size at one value of the swept setting."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from .._base.arguments import require_count
from ..coord_check.engines import Engine
from ..coord_check.engines.arguments import validate_models
from ..coord_check.engines.base import ModelFactory, OptimizerFactory
from ..coord_check.engines.objective import Loss, make_objective
from ..coord_check.engines.optimizers import unpack_optimizers
from ..coord_check.engines.plain import TorchEngine
from .scaling_rules import scale_settings
from .schedules import Schedule

Metrics = Callable[[Any, Any], Mapping[str, Tensor]]

_POINTS_ON_A_CURVE = 25
_LONGEST_LOG_INTERVAL = 100


@dataclass(frozen=True, kw_only=True, eq=False)
class Recipe:
    """All that the runs at one value of the swept setting have in common.

    Attributes:
        models: Each size's factory, called with no arguments.
        data: Batches that can be gone through again and again, such as a list or a ``DataLoader``;
            or a function ``data(seed, step)`` that returns one batch.
        optimizer: Takes a model and returns its optimizer, or a list of them.
        loss: ``loss(output, target)``. Leave it out if the model returns its own loss.
        steps: Updates in a run.
        epochs: Passes over ``data``, in place of ``steps``.
        schedule: "constant", "warmup_constant", "linear" or "cosine". The last two end at 0.
        warmup: A fraction of the steps if below 1, or a number of steps. By default a tenth.
        validation: Held-out batches. A run's loss is their loss after the last step; without them,
            it is the mean training loss of the last tenth of the steps.
        validate_every: Steps between validations. By default, only the last step has one.
        log_every: Steps between rows of the log. By default about 25 rows, or one in 100 steps.
        metrics: ``metrics(output, target)`` gives further tensors to log, by name. Those with two
            axes are kept from the end of the run alone.
        divergence: A run stops once its loss is not finite, or has been this many times its first
            value for ten steps. None turns the second rule off.
        engine: What trains the models, with its accumulation, clipping and precision.
    """

    models: Mapping[Any, ModelFactory]
    data: Iterable[Any] | Callable[[int, int], Any]
    optimizer: OptimizerFactory
    loss: Loss | None = None
    steps: int | None = None
    epochs: float | None = None
    schedule: str = "linear"
    warmup: float | None = None
    validation: Iterable[Any] | None = None
    validate_every: int | None = None
    log_every: int | None = None
    metrics: Metrics | None = None
    divergence: float | None = 10.0
    engine: Engine = field(default_factory=TorchEngine)

    def __post_init__(self) -> None:
        validate_models(self.models, "size")
        make_objective(self.loss)
        if not callable(self.optimizer):
            raise TypeError("`optimizer` must be a function from a model to its optimizer.")
        if not isinstance(self.engine, Engine):
            raise TypeError(f"`engine` must be an engine such as TorchEngine(), not {self.engine}.")
        if not callable(self.data):
            _require_batches("data", self.data)
        self._check_validation()
        for name in ("steps", "validate_every", "log_every"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), 1)
        if self.divergence is not None and not self.divergence > 1:
            raise ValueError(f"`divergence` must be above 1, or None, not {self.divergence}.")
        if self.plan.name != "constant" and not self.engine.can_forward:
            raise ValueError("A `step` of your own steps its own scheduler. Use 'constant'.")

    @cached_property
    def plan(self) -> Schedule:
        """The schedule, with the length of the run and of the warm-up in steps."""
        return Schedule.of(self.schedule, self._steps(), self.warmup)

    @property
    def log_interval(self) -> int:
        usual = min(max(self.plan.steps // _POINTS_ON_A_CURVE, 1), _LONGEST_LOG_INTERVAL)
        return self.log_every or usual

    def under_rule(
        self, rule: str, *, batch_ratio: float = 1.0, token_ratio: float = 1.0
    ) -> Recipe:
        """A copy whose optimizer's groups are scaled by one of ``RULES``.

        The ratios are this recipe's batch size and tokens over those that its settings are for.
        """

        def optimizer(model: Any) -> Any:
            built = self.optimizer(model)
            optimizers, schedulers = unpack_optimizers(built)
            if schedulers and rule != "none":
                raise ValueError("The optimizer's own scheduler would undo the rule. Leave it out.")
            for group in (group for one in optimizers for group in one.param_groups):
                group |= scale_settings(
                    group, rule, batch_ratio=batch_ratio, token_ratio=token_ratio
                )
            return built

        return replace(self, optimizer=optimizer)

    def _steps(self) -> int:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("Give the length of a run as `steps` or as `epochs`, and not both.")
        if self.epochs is None:
            return int(self.steps or 0)
        if not isinstance(self.data, Sized):
            raise ValueError("`epochs` needs data with a length. Give `steps` instead.")
        if not 1 <= self.epochs * len(self.data) < float("inf"):
            raise ValueError(f"{self.epochs} epochs of {len(self.data)} batches are not one step.")
        return round(self.epochs * len(self.data))

    def _check_validation(self) -> None:
        if self.validation is None:
            if self.validate_every is not None:
                raise ValueError("`validate_every` needs `validation` data.")
            return
        _require_batches("validation", self.validation)
        if not isinstance(self.validation, Sized):
            raise TypeError("`validation` must have a length, so that it ends. Pass a list.")
        if not self.engine.can_forward:
            raise ValueError("A `step` of your own cannot run without training: drop `validation`.")


def _require_batches(name: str, data: Any) -> None:
    if isinstance(data, Iterator):
        raise TypeError(
            f"`{name}` is an iterator, which the first run would use up. Pass a list, a DataLoader "
            "or, for training, a function data(seed, step)."
        )
    is_pair = isinstance(data, tuple) and len(data) == 2 and isinstance(data[0], Tensor)
    if is_pair or isinstance(data, Tensor | Mapping | str) or not isinstance(data, Iterable):
        raise TypeError(f"`{name}` must hold batches. For a single batch, pass [batch].")
    if isinstance(data, list | tuple) and not data:
        raise ValueError(f"`{name}` has no batches.")
