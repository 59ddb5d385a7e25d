"""Where the power of k on a twin's activation may have come from."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..tracing.graph import Site
from ..tracing.names import Application
from .moments import rounded


@dataclass(eq=False)
class Source:
    """What may put a power of k on an activation: a weight, an attention or a lone multiplier.

    Attributes:
        weights: The uses of the parameters in the operand.
        gain: The power that the operation adds, with any multiplier on its input.
        error: What is left of that after the multipliers that follow. None until it is known.
        taken_out: What was divided out at once, and so is no part of ``error``.
        is_summed: It had joined other terms before its error was known, which is then theirs too.
    """

    site: Site
    weights: tuple[Application, ...] = ()
    gain: float = 0.0
    error: float | None = None
    is_attention: bool = False
    taken_out: float = 0.0
    is_summed: bool = False

    @property
    def whole_error(self) -> float:
        return rounded((self.error or 0.0) + self.taken_out)


@dataclass(frozen=True)
class Trail:
    """An activation's latest sources, and its power before the multipliers since.

    Attributes:
        scaled_in: The module that applied the latest of those multipliers.
        on_entry: The power before that module's, if the narrow model has them too.
    """

    sources: tuple[Source, ...] = ()
    power: float = 0.0
    scaled_in: str | None = None
    on_entry: float | None = None

    @property
    def open(self) -> list[Source]:
        return [source for source in self.sources if source.error is None]


def joined(trails: list[Trail], power: float | None = None) -> Trail:
    sources = dict.fromkeys(source for trail in trails for source in trail.sources)
    # A residual stream would otherwise list every block before it.
    kept = tuple(source for source in sources if source.error is None) or tuple(sources)[-1:]
    if power is None and trails:
        return replace(trails[0], sources=kept)
    return Trail(kept, power or 0.0)
