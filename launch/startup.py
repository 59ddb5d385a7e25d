"""What every Python of a launch runs before its script, as ``sitecustomize``.

It imports nothing heavy, since a script may set environment variables before it imports torch.
It runs from a copy of this package, since that Python may not have mupcheck.
"""

from __future__ import annotations

import atexit
import json
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module, machinery, util
from pathlib import Path
from typing import Any

from . import landlock, observing
from .audit import Guard, announcing
from .linux import lineage
from .notes import Notes


def start(folder: str) -> None:
    notes = Notes(Path(folder))
    plan = json.loads(notes.read("plan"))
    sys.addaudithook(Guard(notes, _protect(notes, plan), plan).hook)
    _run_hidden_sitecustomize(folder)
    show = sys.excepthook

    def note_and_show(kind: Any, error: BaseException, trace: Any) -> None:
        notes.leave("exception", "".join(traceback.format_exception_only(kind, error)).strip())
        show(kind, error, trace)

    sys.excepthook = note_and_show
    notes.leave(f"process-{os.getpid()}")
    _after_import("torch", _announce_torch)
    _after_import("safetensors", _announce_safetensors)
    _after_import("wandb", _switch_off)
    if plan["seed"]:
        _after_import("torch", lambda torch: observing.shift_seeds(torch, plan["seed"]))
    if plan["runs_to_end"]:
        _after_import("torch.optim.optimizer", lambda module: observing.note_rates(module, notes))
        atexit.register(observing.note_sources, notes, plan["writable"])
        if "late" in notes:  # The supervisor cannot kill it.
            threading.Thread(target=notes.halt, daemon=True).start()
    if plan["attach"]:
        _after_import("torch", lambda _: _attach(plan["attach"], plan["settings"], notes))


def _protect(notes: Notes, plan: dict[str, Any]) -> str:
    """The protection that this process inherits or, if srun or ssh started it, takes on here.

    That is never an overlay, in which one rank could not read what another has written.
    """
    names = list(lineage())
    for name in names:
        if kind := notes.read(f"guard-{name}"):
            return kind
    os.makedirs(plan["temporary"], mode=0o700, exist_ok=True)
    os.makedirs(plan["caches"], mode=0o700, exist_ok=True)
    os.environ.update(plan["variables"], TMPDIR=plan["temporary"])
    sys.dont_write_bytecode = True
    kind = "audit"
    if plan["protection"] != "audit":
        with suppress(OSError):
            landlock.enter(plan["writable"])
            kind = "landlock"
    if names:
        notes.leave(f"guard-{names[0]}", kind)
        notes.leave("late")
    else:
        notes.leave(f"guard-{kind}", kind)
    return kind


def _run_hidden_sitecustomize(folder: str) -> None:
    path = [entry for entry in sys.path if not entry.startswith(folder)]
    if (hidden := machinery.PathFinder.find_spec("sitecustomize", path)) and hidden.loader:
        try:
            hidden.loader.exec_module(util.module_from_spec(hidden))
        except Exception:  # Python would go on too.
            traceback.print_exc()


class _AfterImport:
    """An import hook that calls a function with a module, as soon as that has been executed."""

    def __init__(self, name: str, function: Callable[[Any], None]) -> None:
        self._name, self._function, self._is_searching = name, function, False

    def find_spec(self, name: str, *_: Any) -> machinery.ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_call(module: Any) -> None:
                execute(module)
                self._function(module)

            spec.loader.exec_module = execute_and_call
        return spec


def _after_import(name: str, function: Callable[[Any], None]) -> None:
    if name in sys.modules:
        function(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, function))


def _attach(target: str, settings: dict[str, Any], notes: Notes) -> None:
    module, _, function = target.partition(":")
    try:
        attach = getattr(import_module(module), function)
    except ImportError as error:
        advice = "Install mupcheck in the environment that the script runs in."
        notes.stop(f"{sys.executable} cannot import mupcheck ({error}). {advice}")
    attach(notes, settings, _after_import)


def _announce_torch(torch: Any) -> None:
    torch.save = torch.serialization.save = announcing(torch.save, 1, "f")
    torch.jit.ScriptModule.save = announcing(torch.jit.ScriptModule.save, 1, "f")


def _announce_safetensors(safetensors: Any) -> None:
    safetensors.serialize_file = announcing(safetensors.serialize_file, 1, "filename")


def _switch_off(wandb: Any) -> None:
    """The argument ``mode="online"`` would override the environment."""
    init = wandb.init
    wandb.init = lambda *args, **kwargs: init(*args, **kwargs | {"mode": "disabled"})
