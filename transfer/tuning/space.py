"""What a search may choose from, and the space that suits a model in muP."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..grid import is_number, label, spell

if TYPE_CHECKING:
    from ...parametrization import Parametrization

_EDGE = 0.05
_NEARBY_FACTOR, _NEARBY_SHARE = 4, 0.25
# How far each range reaches on either side of where it starts.
_LR_REACH = 16
_REACH = {
    "init_scale": 4,
    "embedding_multiplier": 16,
    "output_multiplier": 8,
    "attention_multiplier": 8,
}
# At a narrow base, embeddings often want a far higher learning rate than the matrices.
_INPUT_LR_FACTOR = (1 / 4, 64)
_WEIGHT_DECAY = (1e-3, 1.0)


@dataclass(frozen=True)
class Range:
    """Real numbers from ``low`` to ``high``, drawn evenly in octaves if ``low`` is above 0."""

    low: float
    high: float

    def __post_init__(self) -> None:
        are_finite = all(is_number(end) and math.isfinite(end) for end in (self.low, self.high))
        if not are_finite or self.low >= self.high:
            raise ValueError(f"A range needs two rising numbers, not {self.low} and {self.high}.")

    @property
    def is_log(self) -> bool:
        return self.low > 0

    def position(self, value: float) -> float:
        """0 at the low end and 1 at the high end."""
        place = math.log if self.is_log else float
        return (place(value) - place(self.low)) / (place(self.high) - place(self.low))

    def edge(self, value: float) -> str:
        """The end that a value lies at, "low" or "high", or "" for neither. 0 is no edge."""
        position = self.position(value)
        return "low" if position < _EDGE and self.low else "high" if position > 1 - _EDGE else ""

    def around(self, value: float) -> list[float]:
        """A quarter of the value and four times it, or else a quarter of the range to each side."""
        step = _NEARBY_SHARE * (self.high - self.low)
        both = (
            (value / _NEARBY_FACTOR, value * _NEARBY_FACTOR)
            if self.is_log
            else (value - step, value + step)
        )
        return [inside for end in both if (inside := min(max(end, self.low), self.high)) != value]

    @property
    def middle(self) -> float:
        return math.sqrt(self.low * self.high) if self.is_log else (self.low + self.high) / 2

    def __contains__(self, value: Any) -> bool:
        return is_number(value) and self.low <= value <= self.high

    def __str__(self) -> str:
        return f"{spell(self.low)} to {spell(self.high)}"


Space = dict[str, Range | list[Any]]

COLUMNS = ("trial", "state", "seed", "steps", "loss")


def as_space(given: Mapping[str, Range | Sequence[Any]]) -> Space:
    """A pair in a tuple is a range, and a list holds choices."""
    if not isinstance(given, Mapping) or not given:
        raise ValueError('`space` must name something to search, as in {"lr": (1e-4, 1e-1)}.')
    space: Space = {}
    for name, values in given.items():
        if not isinstance(name, str) or not name.strip() or name in COLUMNS:
            raise ValueError(f"A key of `space` names a column, so it cannot be {name!r}.")
        if isinstance(values, tuple) and len(values) == 2:
            values = Range(*values)
        are_choices = isinstance(values, list) and 1 < len(values) == len({*map(label, values)})
        if not isinstance(values, Range) and not are_choices:
            raise ValueError(
                f"{name} needs a range (low, high), or a list of two or more different choices, "
                f"not {values!r}."
            )
        space[name] = values  # type: ignore[assignment]
    return space


def first_values(space: Space, start: Mapping[str, Any]) -> dict[str, Any]:
    """The first trial: ``start``, and elsewhere the middle of a range or the first choice."""
    for name, value in start.items():
        if name not in space or value not in space[name]:
            raise ValueError(f"`start` has {name}={value}, which is not in the space.")
    middles = {n: v.middle if isinstance(v, Range) else v[0] for n, v in space.items()}
    return middles | dict(start)


def nearby(space: Space, values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Each change of one value that shows how much it matters."""
    return [
        (name, other)
        for name, span in space.items()
        for other in (span.around(values[name]) if isinstance(span, Range) else span)
        if other != values[name]
    ]


def default_space(
    mup: Parametrization | None,
    lr: float = 2**-7,
    *,
    weight_decay: bool = True,
    adamw_lr: float | None = None,
) -> Space:
    """The learning rate, the weight decay, and those of muP's tunables that the model has.

    Args:
        mup: The model's parametrization. Its ``tuned`` takes the tunables of a trial.
        lr: The middle of the learning rate's range.
        weight_decay: Whether to search it. The range suits decoupled decay, as in AdamW.
        adamw_lr: Under Muon and its like, the middle of the range for AdamW's own learning rate.
    """
    space: Space = {"lr": Range(lr / _LR_REACH, lr * _LR_REACH)}
    if adamw_lr is not None:
        space["adamw_lr"] = Range(adamw_lr / _LR_REACH, adamw_lr * _LR_REACH)
    if weight_decay:
        space["weight_decay"] = Range(*_WEIGHT_DECAY)
    if mup:
        for name in mup.tunables:
            space[name] = Range(1 / _REACH[name], _REACH[name])
    if "embedding_multiplier" in space:
        space["lr_factors.input"] = Range(*_INPUT_LR_FACTOR)
    return space


def as_arguments(values: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords, in which a name such as ``lr_factors.input`` has become a key of a dict."""
    arguments: dict[str, Any] = {}
    for name, value in values.items():
        outer, dot, inner = name.partition(".")
        arguments[outer] = arguments.get(outer, {}) | {inner: value} if dot else value
    return arguments
