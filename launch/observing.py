"""Inside a script that runs to its end: another seed, and notes on what the run rests on."""

from __future__ import annotations

import json
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Sequence
from functools import wraps
from types import ModuleType
from typing import Any

from .notes import Notes

# Far apart, because scripts add the rank or the step to their seeds.
_BETWEEN_SEEDS = 1_000_003
_NOTED_STEPS = 4
_INSTALLED = re.compile("/(site|dist)-packages/")


def shift_seeds(torch: Any, seed: int) -> None:
    """Shift any seed that the script gives to torch."""

    def shifted(function: Callable[[int], Any]) -> Any:
        return wraps(function)(lambda own: function((int(own) + seed * _BETWEEN_SEEDS) % 2**64))

    shift = shifted(torch.manual_seed)
    torch.manual_seed = torch.random.manual_seed = shift
    for name in ("manual_seed", "manual_seed_all"):
        setattr(torch.cuda, name, shifted(getattr(torch.cuda, name)))


def note_rates(optimizer_module: Any, notes: Notes) -> None:
    """Leave the note "rates": the groups' learning rates at the first steps that have any."""
    steps: list[list[float]] = []

    def before_step(optimizer: Any, *_: Any) -> None:
        if len(steps) == _NOTED_STEPS:
            return
        rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        if any(rates):
            steps.append(rates)
        if len(steps) == _NOTED_STEPS:
            notes.leave("rates", json.dumps(steps))

    optimizer_module.register_optimizer_step_pre_hook(before_step)


def note_sources(notes: Notes, writable: Sequence[str]) -> None:
    """Leave a note "sources-PID": the files of the user's own modules, one on each line."""
    others = tuple(f"{folder}/" for folder in (sysconfig.get_path("stdlib"), *writable))
    # Through vars(), since a lazy module imports things when asked for an attribute.
    files = [
        vars(module).get("__file__")
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType) and not name.startswith(("mupcheck", "__editable__"))
    ]
    paths = [os.path.abspath(file) for file in files if isinstance(file, str)]
    own = [path for path in paths if not path.startswith(others) and not _INSTALLED.search(path)]
    notes.leave(f"sources-{os.getpid()}", "\n".join(own))
