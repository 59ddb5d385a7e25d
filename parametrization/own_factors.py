"""Run a model at two widths, to learn which numbers in its own code change with the width."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import nn

from .._base.names import is_within
from .builtin_factors import FactorPlace, LayerFactors, builtin_exponents
from .empty import fill_with_zeros
from .heads import attention_with_growing_heads
from .names import starred
from .roles import TensorRole
from .trace import Event, Trace, scaling_of, trace

_PRODUCTS = ("mul", "mm", "bmm", "baddbmm", "sdpa")


class Term(NamedTuple):
    """An activation, as the numbers since the last layer or norm have left it.

    Attributes:
        is_readout: Whether it was made by a readout, and not by queries and keys.
        argument: The part of ``factor`` that is the scale in a call of sdpa.
        readouts: The readouts whose outputs have been added up in it, each with its own factor.
    """

    factor: float = 1.0
    is_readout: bool = False
    argument: float = 1.0
    readouts: tuple[tuple[str, float], ...] = ()


class _Pass(NamedTuple):
    layers: LayerFactors
    logits: dict[str, Term]
    sums: dict[str, int]


@dataclass(kw_only=True)
class OwnFactors:
    """The passes are made only if they are needed, and once."""

    base: nn.Module
    wide: nn.Module
    width_ratio: float
    example: Any
    seen: Trace
    roles: Mapping[str, TensorRole]
    _doubled: dict[str, _Pass | None] = field(default_factory=dict, init=False)

    def on_parameters(self) -> dict[FactorPlace, float]:
        """The power of the width that multiplies each use of a parameter, where that is not 0."""
        if not self._narrow.layers.found:
            return {}
        wider = self._wider.layers if self._wider else None
        return builtin_exponents(
            self._narrow.layers, wider, self.wide, width_ratio=self.width_ratio, roles=self.roles
        )

    def has_learned_queries(self, name: str) -> bool:
        """Whether a module's logits are the output of a readout, whose rule scales them."""
        return self._narrow.logits.get(name, Term()).is_readout

    def learned_keys(self) -> list[str]:
        """The tables that queries meet beside their keys, and under the same attention scale."""
        return [
            name
            for logits in self._narrow.logits.values()
            for name, factor in logits.readouts
            if not logits.is_readout and factor != 1 and math.isclose(factor, logits.factor)
        ]

    def growing_products(self, known: Collection[str]) -> list[str]:
        """The modules outside these that sum a product of two activations over a growing size."""
        sums = self._narrow.sums
        names = [name for name in sums if not any(is_within(name, own) for own in known)]
        if not names or not self._wider:
            return []
        return [name for name in names if self._wider.sums.get(name, 0) > sums[name]]

    def on_logits(self, name: str) -> tuple[Term, Term] | None:
        """A module's products of queries and keys, in the base and the wide model."""
        if name not in self._narrow.logits:
            return None
        if not self._wider or name not in self._wider.logits:
            warnings.warn(
                f"The wider model could not be run, so {starred(name)} is taken to scale its "
                "logits in one place, and in the usual way. Confirm that with a check.",
                stacklevel=2,
            )
            return None
        return self._narrow.logits[name], self._wider.logits[name]

    def power_of(self, name: str, attribute: str) -> float | None:
        """The power with which a float attribute enters a module's logits, by doubling it."""
        if name not in self._narrow.logits:
            return None
        if attribute not in self._doubled:
            with ExitStack() as restore:
                for module in map(self.base.get_submodule, self._growing):
                    if isinstance(value := vars(module).get(attribute), float):
                        restore.callback(setattr, module, attribute, value)
                        setattr(module, attribute, 2 * value)
                self._doubled[attribute] = self._run(self.base)
        if (doubled := self._doubled[attribute]) is None or name not in doubled.logits:
            return None
        return round(math.log2(doubled.logits[name].factor / self._narrow.logits[name].factor), 2)

    @cached_property
    def _growing(self) -> set[str]:
        return attention_with_growing_heads(self.base, self.wide)

    @cached_property
    def _narrow(self) -> _Pass:
        return self._read(self.seen)

    @cached_property
    def _wider(self) -> _Pass | None:
        return self._run(fill_with_zeros(self.wide).eval())

    def _run(self, model: nn.Module) -> _Pass | None:
        try:
            seen = trace(model, self.example)
        except Exception:  # The model's code may refuse these values in any way.
            return None
        return self._read(seen)

    def _read(self, seen: Trace) -> _Pass:
        layers = LayerFactors(seen, self.roles, self._growing)
        return _Pass(layers, _logits(seen, layers, self.roles, self._growing), _sums(seen))


def _sums(seen: Trace) -> dict[str, int]:
    """By module, the summed size of its first batched product of two activations."""
    activations, found = {value.storage for value in seen.inputs}, dict[str, int]()
    for event in seen.events:
        are_active = [value.storage in activations for value in event.inputs]
        if event.op == "bmm" and all(are_active):
            found.setdefault(event.module, event.inputs[0].shape[-1])
        if any(are_active):
            activations.update(value.storage for value in event.outputs)
    return found


def _logits(
    seen: Trace, layers: LayerFactors, roles: Mapping[str, TensorRole], attention: Collection[str]
) -> dict[str, Term]:
    """What goes into the softmax of each of these modules."""
    terms: dict[int, Term] = {}
    found: dict[str, Term] = {}
    is_in_sdpa = False
    for index, event in enumerate(seen.events if attention else ()):
        if not event.inputs or event.op == "enter" or event.is_view:
            continue
        term: Term | None
        if names := layers.layers.get(index):
            carried = math.prod(terms.get(own.storage, Term()).factor for own in event.inputs)
            readouts = tuple((name, carried) for name in names if roles[name].role == "readout")
            term = Term(is_readout=bool(readouts), readouts=readouts)
        elif index in layers.norms:
            term = Term(layers.norms[index])
        else:
            term = _term(event, terms, is_claimed=index in layers.claimed)
        if event.op == "sdpa" or event.attends:
            name = next((own for own in reversed(event.running) if own in attention), None)
            if name and term and (event.op == "sdpa" or "softmax" in event.op):
                # A gate takes a softmax too. And only the parts of an sdpa show learned queries.
                is_new = name not in found or found[name].is_readout
                if is_new or (is_in_sdpa and term.is_readout):
                    found[name] = term
            is_in_sdpa = event.op == "sdpa"
        if term and event.outputs:
            terms[event.outputs[0].storage] = Term() if event.attends else term
    return found


def _term(event: Event, terms: Mapping[int, Term], *, is_claimed: bool) -> Term | None:
    """A product takes the factors of both sides, and a sum that of its queries and keys."""
    inputs = event.inputs[event.op == "baddbmm" :]
    known = [terms[own.storage] for own in inputs if own.storage in terms]
    if not known:
        return None
    term = min(known, key=lambda own: own.is_readout)
    if number := scaling_of(event)[1]:
        readouts = tuple((name, factor * number) for name, factor in term.readouts)
        return term._replace(factor=term.factor * (1 if is_claimed else number), readouts=readouts)
    if event.op not in _PRODUCTS or (len(known) == 1 and event.op != "sdpa"):
        return term._replace(readouts=tuple({pair for own in known for pair in own.readouts}))
    number = 1.0
    if event.op in ("sdpa", "baddbmm"):
        number = event.args[-1] or event.inputs[0].shape[-1] ** -0.5
    return Term(abs(number) * math.prod(own.factor for own in known), argument=abs(number))
