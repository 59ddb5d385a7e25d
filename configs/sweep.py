"""The ``sweep`` section."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from .documents import parse
from .keys import merge
from .validation import require_at_least, require_choice, require_positive

LR_KEY = "optimizer.lr"
SCHEDULES = ("constant", "warmup_constant", "linear", "cosine")

DEFAULTS = {"steps": 100, "seeds": 2}
"""What a sweep starts from, where that differs from a check."""
STAND_INS = {
    "sweep.widths": "widths",
    "sweep.depths": "depths",
    "sweep.experts": "experts",
    "sweep.base_width": "base_width",
    "sweep.steps": "steps",
    "sweep.seeds": "seeds",
    "sweep.batch_size": "data.batch_size",
}
"""Keys that give a sweep other values than the check in the same file has."""

_POWER = r"(\d{1,2})\^([+-]?\d{1,2}(?:\.\d+)?)"


@dataclass(kw_only=True)
class SweepConfig:
    """Longer training, for `sweep`, `tune` and `transfer`. `run` and `compare` pass over it.

    Attributes:
        key: Any setting of a single run but `loss`.
        values: By default 1/8 to 8 times `optimizer.lr`; without one, 2^-10 to 2^-4, or under SGD
            2^-6 to 1.
        parametrizations: By default the config's and its `control`. The first gives the verdict.
        batch_sizes: Sizes to go along in place of the widths, at the same tokens.
        tokens: Likewise, at the same batch size.
        rules: The empirical rules to compare along those, on the smallest model: by default
            `sqrt_timescale` (SGD: `linear`) and `none`. Under `none`, the exponent is the rule that
            your runs follow.
        widths: In place of `widths`, so that one file serves a check and a sweep.
        depths: In place of `depths`.
        experts: In place of `experts`.
        base_width: In place of `base_width`.
        steps: In place of `steps`; by default 100.
        seeds: In place of `seeds`; by default 2.
        batch_size: In place of `data.batch_size`.
        epochs: In place of steps. Each is shuffled, and drops its last short batch.
        schedule: `linear` or `cosine`, which end at 0, `constant` or `warmup_constant`.
        warmup: A fraction if below 1, or else steps; by default 0.1.
        validation_batches: With 0 there is no validation, and a run's loss is the mean training
            loss of its last tenth.
        validate_every: Steps between validations; by default only at the end.
        log_every: Steps between rows of the log; by default 1/25 of the run, and at most 100.
        divergence: A run has diverged after 10 steps above this multiple of its first loss. `null`
            turns that off.
        tolerance: The drift of the optimum that passes, in octaves.
        extend: How often the grid may grow past an optimum on its edge.
        checkpoint_every: Steps between a run's checkpoints; by default five minutes. One
            resumes only with the same number of ranks.
        threads: Torch's CPU threads, on which rounding depends. `null` leaves them.
        wandb: A Weights & Biases `project` or `entity/project`. It needs the extra `wandb`.
    """

    key: str = LR_KEY
    values: list[Any] = field(default_factory=list)
    parametrizations: list[str] = field(default_factory=list)
    batch_sizes: list[Any] = field(default_factory=list)
    tokens: list[Any] = field(default_factory=list)
    rules: list[str] = field(default_factory=list)

    widths: list[int] | None = None
    depths: list[int] | None = None
    experts: list[int] | None = None
    base_width: int | None = None
    steps: int | None = None
    seeds: int | None = None
    batch_size: int | None = None

    epochs: float | None = None
    schedule: str = "linear"
    warmup: float | None = None
    validation_batches: int = 16
    validate_every: int | None = None
    log_every: int | None = None
    divergence: float | None = 10.0

    tolerance: float = 0.5
    extend: int = 3
    checkpoint_every: int | None = None
    threads: int | None = 1
    wandb: str | None = None

    def __post_init__(self) -> None:
        self.key = {"lr": LR_KEY, **STAND_INS}.get(self.key, self.key)
        self.values = [value for written in self.values for value in listed_values(written)]
        self.batch_sizes = _counts("sweep.batch_sizes", self.batch_sizes)
        self.tokens = _counts("sweep.tokens", self.tokens)
        self._check_run_axis()
        self.schedule = self.schedule.lower().replace("-", "_")
        require_choice("sweep.schedule", self.schedule, SCHEDULES)
        intervals = ("validate_every", "log_every", "checkpoint_every")
        for name in ("epochs", "divergence", "tolerance", "threads", *intervals):
            require_positive(f"sweep.{name}", getattr(self, name))
        for name in ("warmup", "validation_batches", "extend"):
            require_at_least(f"sweep.{name}", getattr(self, name), 0)
        if self.validate_every and not self.validation_batches:
            raise ValueError("sweep.validate_every needs sweep.validation_batches above 0.")
        if len(set(self.parametrizations)) < len(self.parametrizations):
            raise ValueError(f"sweep.parametrizations lists one twice: {self.parametrizations}.")

    @property
    def run_axis(self) -> str | None:
        """The size of the run that the sweep goes along, if it does not go along the model's."""
        return "batch_size" if self.batch_sizes else "tokens" if self.tokens else None

    def _check_run_axis(self) -> None:
        if self.batch_sizes and self.tokens:
            raise ValueError("A sweep has one axis. Set sweep.batch_sizes or sweep.tokens.")
        if self.rules and not self.run_axis:
            raise ValueError("sweep.rules needs sweep.batch_sizes or sweep.tokens to go along.")
        if len(set(self.rules)) < len(self.rules):
            raise ValueError(f"sweep.rules lists one twice: {self.rules}.")
        if self.run_axis and self.parametrizations:
            raise ValueError(
                f"A sweep along {self.run_axis} compares sweep.rules, under one parametrization. "
                "Remove sweep.parametrizations."
            )
        if self.tokens and self.epochs:
            raise ValueError("sweep.tokens sets the length of a run. Remove sweep.epochs.")


def as_sweep(layer: dict[str, Any]) -> dict[str, Any]:
    """A preset, a file or an override, with the sweep's stand-ins moved to their keys.

    It is done layer by layer, so that ``steps=20`` on the command line beats a preset's
    ``sweep.steps``, as any later layer beats an earlier one.
    """
    section = dict(layer.get("sweep") or {})
    if section.get("steps") is not None and section.get("epochs") is not None:
        raise ValueError("Set sweep.steps or sweep.epochs, not both.")
    for stand_in, key in STAND_INS.items():
        if (value := section.pop(stand_in.partition(".")[2], None)) is not None:
            for name in reversed(key.split(".")):
                value = {name: value}
            layer = merge(layer, value)
    if "steps" in layer:
        section.setdefault("epochs", None)
    if layer.get("parametrization") == "none":
        layer = {"base_width": None} | layer
    if section.get("schedule") == "constant":
        section.setdefault("warmup", None)
    return layer | {"sweep": section}


def listed_values(written: Any) -> list[Any]:
    """A value as it is, a power such as ``2^-7``, or all the powers in ``2^-10..2^-3``."""
    if not isinstance(written, str):
        return [written]
    text = written.replace(" ", "").replace("**", "^")
    if power := re.fullmatch(_POWER, text):
        return _powers(power[1], float(power[2]), float(power[2]))
    if span := re.fullmatch(rf"{_POWER}\.\.\1\^([+-]?\d{{1,2}}(?:\.\d+)?)", text):
        return _powers(span[1], *sorted([float(span[2]), float(span[3])]))
    if "^" in text or re.fullmatch(r"[\d.e+-]+\.\.[\d.e+-]+", text):
        raise ValueError(f"A sweep's list cannot hold {written!r}. Write a range as 2^-10..2^-3.")
    return [parse(written)]


def _counts(key: str, written: list[Any]) -> list[int]:
    counts = [value for item in written for value in listed_values(item)]
    if not all(type(n) in (int, float) and 1 <= n < 2**63 and n == int(n) for n in counts):
        raise ValueError(f"{key} must be whole numbers above 0, not {counts}.")
    if len(set(counts)) < len(counts):
        raise ValueError(f"{key} lists a value twice: {counts}.")
    return sorted(map(int, counts))


def _powers(base: str, first: float, last: float) -> list[float]:
    if int(base) < 2:
        raise ValueError(f"In a sweep's list, a power needs a base of 2 or more, not {base}.")
    exponents = [first + step for step in range(int(last - first) + 1)]
    return [int(base) ** (int(e) if e.is_integer() else e) for e in exponents]
