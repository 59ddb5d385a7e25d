"""A use of a parameter, and its role. Both methods describe their uses so."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace

from ..._base.roles import Role
from ..tolerances import HALFWAY


@dataclass(frozen=True, kw_only=True)
class Use:
    """One place where the forward pass applies a parameter.

    Attributes:
        name: The parameter as the module that applies it spells it.
        parameter: Its first name in the model, which a tied one shares with another use.
        fan_in: With ``fan_out``, the exponents of its sizes. A vector has only a fan-out.
        slack: By how much its sizes are rounded, as Llama's MLP is. Scaling for a size's own ratio
            and for the width's then differ by this exponent, and both are right.
        is_added: It is added to activations, as a bias is, so a small init tends to a zero one.
        is_expert: Along experts, it belongs to one, or holds them all.
        is_last: No later layer has an output that grows, or its own is the model's.
        tied: For a last readout, the name of the same tensor's use as an embedding.
    """

    name: str
    parameter: str
    fan_in: float = 0.0
    fan_out: float = 0.0
    slack: float = 0.0
    is_matrix: bool = True
    is_added: bool = False
    is_expert: bool = False
    is_last: bool = False
    tied: str | None = None

    @property
    def role(self) -> Role:
        if self.fan_in > HALFWAY:
            return Role.HIDDEN if self.fan_out > HALFWAY else Role.READOUT
        if self.fan_out > HALFWAY:
            return Role.INPUT if self.is_matrix else Role.VECTOR
        return Role.FIXED

    @property
    def is_head(self) -> bool:
        """It is a readout that makes the model's output."""
        return self.role is Role.READOUT and self.is_last

    @property
    def is_inner(self) -> bool:
        """It is a readout inside the model: a router, fixed K/V heads, an adapter."""
        return self.role is Role.READOUT and not self.is_last


def slack_of(fans: Iterable[float]) -> float:
    """For axes that grow as these powers of width. One far from the width's has its own rule."""
    return sum(abs(fan - 1) for fan in fans if round(abs(fan - 1), 6) < HALFWAY)


def with_ends(uses: Sequence[Use], reaching_output: Container[int]) -> list[Use]:
    """Mark the last uses and the tied ones. ``reaching_output`` has positions in ``uses``."""
    growing = [at for at, use in enumerate(uses) if use.role in (Role.INPUT, Role.HIDDEN)]
    embeddings = {use.parameter: use.name for use in reversed(uses) if use.role is Role.INPUT}
    marked = []
    for at, use in enumerate(uses):
        use = replace(use, is_last=at > max(growing, default=-1) or at in reaching_output)
        marked.append(replace(use, tied=embeddings.get(use.parameter)) if use.is_head else use)
    return marked
