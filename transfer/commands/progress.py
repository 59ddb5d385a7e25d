"""A line for each finished run, with the time left. Lines also suit the log of a long job."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Progress:
    """The seconds of the runs so far, by size."""

    seconds: dict[float, list[float]] = field(default_factory=dict)

    def add(self, size: float, seconds: float) -> None:
        self.seconds.setdefault(size, []).append(seconds)

    def line(self, done: int, left: Sequence[float], at_once: int, noun: str) -> str:
        """``left`` has the size of each unfinished run."""
        count = f"{done} of {done + len(left)} {noun}"
        if not left or not self.seconds:
            return count
        each = [self._expected(size) for size in left]
        return f"{count}, about {_duration(max(sum(each) / at_once, *each))} left"

    def _expected(self, size: float) -> float:
        """The mean at that size, or at the nearest one that has been timed."""
        nearest = min(self.seconds, key=lambda known: abs(math.log(known / size)))
        return statistics.fmean(self.seconds[nearest])


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
