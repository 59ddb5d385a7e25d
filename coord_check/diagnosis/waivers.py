"""Findings that the user has chosen to accept."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase

from ..._base.names import module_of
from . import kinds
from .observations import Observation, observed
from .readings import Reading


def validate_waivers(waive: Iterable[str]) -> tuple[str, ...]:
    waivers = (waive,) if isinstance(waive, str) else tuple(waive)
    if not all(isinstance(waiver, str) for waiver in waivers):
        raise TypeError(
            "`waive` takes kinds of finding, or patterns of names such as 'blocks.*.gate*'."
        )
    return waivers


class Waivers:
    """A waiver is a finding's kind, or a shell-style pattern that takes names out of findings.

    ``members`` has the real names behind each name that stands for a family of blocks.
    """

    def __init__(self, waive: Iterable[str], members: dict[str, list[str]]) -> None:
        self._members = members
        self.waived: list[Observation] = []
        self._waivers = validate_waivers(waive)
        self._used: set[str] = set()

    def covers(self, name: str) -> bool:
        """A module's name covers everything inside it."""
        matches = {w for w in self._waivers if fnmatchcase(name, w) or fnmatchcase(name, f"{w}.*")}
        self._used |= matches
        return bool(matches)

    def remaining(self, observations: Iterable[Observation]) -> list[Observation]:
        kept = []
        for found in observations:
            if not found.kind.is_waivable:
                kept.append(found)
                continue
            names, is_waived = self._real(found.names), found.kind.label in self._waivers
            self._used.add(found.kind.label)
            covered = names if is_waived else tuple(filter(self.covers, names))
            left = tuple(name for name in names if name not in covered)
            if is_waived or covered:
                self.waived.append(self._about(found, covered))
            if left or not (is_waived or covered):
                kept.append(self._about(found, left))
        return kept

    def _real(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(member for name in names for member in self._members.get(name, [name]))

    def _about(self, found: Observation, names: tuple[str, ...]) -> Observation:
        own = [(fix, tuple(n for n in self._real(fix.names) if n in names)) for fix in found.fixes]
        fixes = tuple(replace(fix, names=own_names) for fix, own_names in own if own_names)
        return replace(found, names=names, symptoms=self._real(found.symptoms), fixes=fixes)

    def unexcused(self, readings: Iterable[Reading]) -> list[Reading]:
        """Leave out the waived findings' own readings, and the growth that they can cause.

        A wrong learning rate cannot explain growth before any update.
        """
        names = {name for found in self.waived for name in found.names}
        growing = [found for found in self.waived if found.grows]
        from_start = any(map(_acts_at_init, growing))

        def is_excused(reading: Reading) -> bool:
            name = module_of(reading.name)
            follows = bool(growing) and (from_start or not reading.is_at_init)
            is_named = names.issuperset(self._members.get(name, [name]))
            return is_named or (follows and reading.is_output)

        return [reading for reading in readings if not is_excused(reading)]

    def unused(self) -> list[Observation]:
        unused = (waiver for waiver in self._waivers if waiver not in self._used)
        return [observed(kinds.UNUSED_WAIVER, waiver=waiver) for waiver in unused]


def _acts_at_init(found: Observation) -> bool:
    in_model = ("init", "multiplier", "attention_scale")
    is_measured_there = any(reading.is_at_init for reading in found.readings[:1])
    return is_measured_there or any(fix.setting in in_model for fix in found.fixes)
