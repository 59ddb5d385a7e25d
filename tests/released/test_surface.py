"""A program written against a release keeps working: its names, arguments, flags and keys stay.

`surface.json` has what the manual of the last release showed. A release may only add to it.
"""

import inspect
import json
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import typer

from mupcheck.cli.app import app
from mupcheck.configs.keys import all_keys
from mupcheck.configs.schema import Config
from mupcheck.hf_adapter import CoordCheckCallback
from mupcheck.models import moe

PACKAGES = ["coord_check", "coord_check.probes", "hf_adapter", "megatron_adapter", "models"]
PACKAGES += ["parametrization", "plots", "transfer"]


def arguments(function):
    """Each argument as [name, kind, default], where a default that is no plain value is "..."."""

    def default(value):
        if value is inspect.Parameter.empty:
            return None
        return repr(value) if isinstance(value, int | float | str | tuple | None) else "..."

    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, default(p.default)] for p in parameters]


def members(name, value):
    if inspect.ismodule(value):
        name, value = f"{name}.build", value.build
    is_called = inspect.isclass(value) or inspect.isroutine(value)
    yield name, arguments(value) if is_called else None
    for owner in value.__mro__ if inspect.isclass(value) else ():
        for key in vars(owner) if owner.__module__.startswith("mupcheck") else ():
            member = getattr(value, key)
            if key[0] != "_" and (isinstance(member, property) or inspect.isroutine(member)):
                yield f"{name}.{key}", arguments(member) if callable(member) else None


def surface():
    found = {f"key {key}": None for key in all_keys(Config)}
    found |= {f"engine {entry.name}": None for entry in entry_points(group="mupcheck.engines")}
    for package in PACKAGES:
        module = import_module(f"mupcheck.{package}")
        for name in module.__all__:
            found |= members(f"{package}.{name}", getattr(module, name))
    root = typer.main.get_command(app)
    for name, command in {"mupcheck": root, **root.commands}.items():
        found |= {f"flag {name} {flag}": None for p in command.params for flag in p.opts}
    return found


def breaks(old, new):
    """The arguments through which a call that fits `old` would fail under `new`, or differ."""
    in_order = [[a[0] for a in given if a[1].startswith("POSITIONAL")] for given in (old, new)]
    moved = [name for at, name in enumerate(in_order[0]) if in_order[1][at : at + 1] != [name]]
    defaults = {name: default for name, _, default in new}
    lost = [n for n, _, d in old if n not in defaults or d not in (None, defaults[n])]
    known = {name for name, _, _ in old}
    required = [n for n, kind, d in new if n not in known and d is None and kind[:3] != "VAR"]
    return sorted({*moved, *lost, *required})


def test_all_that_was_released_is_still_there():
    released, now = json.loads(Path(__file__).with_name("surface.json").read_text()), surface()
    # The Trainer's hooks take any keywords, and a callback may leave one to its base class.
    for name in (name for name in list(released) if ".on_" in name and name not in now):
        assert callable(getattr(CoordCheckCallback, name.rpartition(".")[2]))
        del released[name]
    assert sorted(released.keys() - now.keys()) == []
    broken = {name: breaks(old, now[name]) for name, old in released.items() if old is not None}
    assert {name: found for name, found in broken.items() if found} == {}


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda a, b=1, d=0, *, c=2, e=3: None, []),
        (lambda b=1, a=0, *, c=2: None, ["a", "b"]),
        (lambda a, b=2, *, c=2: None, ["b"]),
        (lambda a, b=1: None, ["c"]),
        (lambda a, b=1, *, c=2, d: None, ["d"]),
    ],
)
def test_a_changed_signature_is_noticed(new, broken):
    assert breaks(arguments(lambda a, b=1, *, c=2: None), arguments(new)) == broken


def test_a_mixture_still_has_two_experts_for_a_token():
    assert moe.build(32).blocks[0].mlp.top_k == 2
