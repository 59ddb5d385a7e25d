"""What a check found that is no table: its twin, its schedule and the trial of its fixes.

It travels with the table, in the frame's ``attrs``, and is saved beside it.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field

import pandas as pd

from ..._base.storage.json_files import from_json_value, to_json_value
from .fixes import Fix
from .twin import Pair, TwinResult

FILE = "supplement.json"
_ATTRIBUTE = "mupcheck"


@dataclass(frozen=True, kw_only=True)
class Track:
    """The learning rates that some tensors share, at each step of a schedule.

    Attributes:
        start: The first step at which they have both a gradient and a learning rate, if any.
        rule: Their optimizer's, by quantity.
    """

    names: tuple[str, ...]
    lrs: tuple[Pair, ...]
    start: int | None = None
    rule: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The learning rates in the smallest and the largest model, as far as they were followed."""

    sizes: Pair
    steps: tuple[int, ...]
    tracks: tuple[Track, ...]
    is_constant: bool = False
    """Nothing is there to change them later."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The check was made again with all these fixes. Those of the ``failed`` names did not work."""

    fixes: tuple[Fix, ...]
    failed: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Supplement:
    twin: TwinResult | None = None
    schedule: Schedule | None = None
    trial: Trial | None = None

    def attach_to(self, frame: pd.DataFrame) -> pd.DataFrame:
        """As text, which pandas copies for nothing and can write to Parquet."""
        frame.attrs[_ATTRIBUTE] = json.dumps(to_json_value(self))
        return frame

    @classmethod
    def of(cls, frame: pd.DataFrame) -> Supplement:
        return from_json_value(cls, json.loads(frame.attrs.get(_ATTRIBUTE, "{}")))
