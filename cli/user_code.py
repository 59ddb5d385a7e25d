"""The functions that a config names. They are the only code of the user's that is run."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from .._base.storage.fingerprints import fingerprint, imported_sources
from ..configs.validation import suggestion


class UserCode:
    """Imports ``file.py:function`` or ``package.module:function``, each file once."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}

    def load(self, key: str, reference: str) -> Callable[..., Any]:
        """The function that the config's ``key`` refers to."""
        source, _, name = reference.rpartition(":")
        if not source or not name.isidentifier():
            raise ValueError(f"{key} must look like file.py:function, not {reference!r}.")
        if source.endswith(".py"):
            source = str(Path(source).expanduser().resolve())
        if source not in self._modules:
            importer = _import_file if source.endswith(".py") else _import_module
            self._modules[source] = importer(key, source)
        module = self._modules[source]
        function = getattr(module, name, None)
        if not callable(function):
            names = [name for name, value in vars(module).items() if callable(value)]
            hint = suggestion(name, names) if names else "It defines none."
            raise ValueError(f"{key}: {source} has no function {name}. {hint}")
        return function

    def fingerprint(self) -> str:
        """Changes with the named files, and with whatever they imported from beside them."""
        named = {Path(module.__file__) for module in self._modules.values() if module.__file__}
        sources = imported_sources()
        homes = {sources.get(file) for file in named}
        beside = {file for file, home in sources.items() if home in homes}
        return fingerprint(*(file.read_bytes() for file in sorted(named | beside)), length=8)


def bind(function: Callable[..., Any], key: str, options: Mapping[str, Any]) -> Callable[..., Any]:
    """``function`` with the options under the config's ``key``, all of which it must accept."""
    if not options:
        return function
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in options.keys() - parameters.keys():
            hint = suggestion(name, parameters) if parameters else "It takes none."
            raise ValueError(f"{key}.{name} is not an argument of the function. {hint}")
    for name in options.keys() & parameters.keys():
        # In quotes, "false" would count as true.
        if isinstance(options[name], str) and isinstance(parameters[name].default, int | float):
            kind = type(parameters[name].default).__name__
            raise ValueError(f"{key}.{name} must be {kind}, not the text {options[name]!r}.")
    return partial(function, **options)


def _import_file(key: str, source: str) -> ModuleType:
    path = Path(source)
    # Under its own name, a file called `model.py` or `random.py` could replace another module.
    name = f"_mupcheck_{path.stem.replace('.', '_')}_{fingerprint(bytes(path), length=8)}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or not path.is_file():
        raise ValueError(f"{key}: the file {path} does not exist.")
    _search(path.parent)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Cached bytecode would miss an edit that kept the file's size and second.
    exec(compile(path.read_bytes(), source, "exec", dont_inherit=True), vars(module))
    return module


def _import_module(key: str, source: str) -> ModuleType:
    _search(Path.cwd())
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise
        raise ValueError(f"{key}: there is no module {source}. A file ends in .py.") from None


def _search(folder: Path) -> None:
    """Let the user's code import its neighbours, as it could when run as a script."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
