"""The ``tune`` section."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from .documents import parse
from .keys import merge
from .sweep import LR_KEY, STAND_INS
from .validation import require_at_least, require_positive

_END = r"\d{1,2}\^[+-]?\d{1,2}(?:\.\d+)?|[+-]?\d*\.?\d+(?:e[+-]?\d+)?"


@dataclass(kw_only=True)
class TuneConfig:
    """What only `tune` reads.

    Attributes:
        width: The proxy's width; by default `base_width`, or the smallest. It is the base width
            too, unless you set `base_width`.
        space: By key, a range such as `0..0.5`, a list of choices, or `null` to keep the config's
            value.
        default_space: Also search those of these that the model and optimizer have, as multiples of
            the config's value: `optimizer.lr` (1/16 to 16), `scaling.init_scale` (1/4 to 4),
            `scaling.embedding_multiplier` (1/16 to 16), `scaling.lr_factors.input` (1/4 to 64),
            `scaling.attention_multiplier` and `scaling.output_multiplier` (1/8 to 8); and
            `optimizer.weight_decay` from 0.001 to 1.
            Under Muon and its like, `optimizer.options.adamw_lr` is searched as `optimizer.lr` is.
        trials: The budget of the search.
        minutes: Begin no trial after this long.
        finalists: The best trials, which run again on fresh seeds.
        seeds: The number of those seeds.
        prune: Stop poor trials early.
        check: Run a coordinate check first.
        seed: Seeds the sampler.
    """

    width: int | None = None
    space: dict[str, Any] = field(default_factory=dict)
    default_space: bool = True
    trials: int = 100
    minutes: float | None = None
    finalists: int = 4
    seeds: int = 3
    prune: bool = True
    check: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("width", "trials", "minutes", "finalists", "seeds"):
            require_positive(f"tune.{name}", getattr(self, name))
        require_at_least("tune.seed", self.seed, 0)
        self.ranges  # noqa: B018 - a mistake is reported when the config is read

    @property
    def ranges(self) -> dict[str, tuple[float, float] | list[Any] | None]:
        """``space`` by dotted key: a range, a list of choices, or None for a key left alone."""
        names = {"lr": LR_KEY, **STAND_INS}
        return {names.get(k, k): _range(k, v) for k, v in _flat(self.space).items()}


def with_proxy_width(tree: dict[str, Any], users: dict[str, Any]) -> dict[str, Any]:
    """A width that the user gave, under whichever key, beats the ``tune.width`` of a preset.

    A preset's base width is its sweep's. That of a search is the user's, or else the proxy's.
    """
    if tree.get("axis", "width") == "width":
        tree = tree | {"base_width": users.get("base_width")}
    widths = [int(width) for width in users.get("widths") or () if str(width).isdecimal()]
    own = (
        (users.get("tune") or {}).get("width") or users.get("base_width") or min(widths, default=0)
    )
    return merge(tree, {"tune": {"width": own}}) if own else tree


def _flat(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        is_section = isinstance(value, dict)
        flat |= _flat(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value}
    return flat


def _range(key: str, written: Any) -> tuple[float, float] | list[Any] | None:
    if written is None:
        return None
    if isinstance(written, list) and len(written) > 1:
        return written
    if ends := rising_range(str(written)):
        return ends
    if isinstance(written, str) and "," in written and ".." not in written:
        choices = [choice.strip() for choice in written.split(",")]
        return [_number(c) if "^" in c and re.fullmatch(_END, c) else parse(c) for c in choices]
    raise ValueError(
        f"tune.space.{key} cannot be {written!r}. Write a rising range as 0.01..1 or 2^-10..2^-4, "
        f"choices as [a, b], or null. To hold it at one value, also set {key} itself."
    )


def rising_range(written: str) -> tuple[float, float] | None:
    """The ends of ``0.01..1`` or ``2^-10..2^-4``, or None for any other text."""
    span = re.fullmatch(rf"({_END})\.\.({_END})", written.replace(" ", "").replace("**", "^"))
    if span and (low := _number(span[1])) < (high := _number(span[2])):
        return low, high
    return None


def _number(text: str) -> float:
    base, _, power = text.partition("^")
    return float(base) ** float(power or 1)
