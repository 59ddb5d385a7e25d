"""From a preset or a file, and ``key=value`` overrides, to a checked config."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import reduce
from os import PathLike
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from .documents import read_document
from .keys import Typed, conform, merge
from .schema import Config
from .sweep import DEFAULTS, as_sweep
from .validation import require_choice, suggestion

PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("presets/*.yaml"))}

_FILE_KEYS = [("data", "path"), ("model", "config")]
_FUNCTION_KEYS = [
    ("model", "factory"),
    ("model", "options", "target"),
    ("data", "factory"),
    ("optimizer", "factory"),
    ("loss",),
    ("teacher",),
]


def load_config(
    source: str | PathLike[str], overrides: Iterable[str] = (), *, for_sweep: bool = False
) -> Config:
    """Read a preset's name or a YAML file, apply ``key=value`` overrides, and check the result."""
    # With no name given, the optimizer's follows from whether it has a factory.
    layers = [{"model": {}, "optimizer": {"name": None}}, *_layers(str(source))]
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not key.strip():
            raise ValueError(f"Expected key=value, with no spaces around =, not {override!r}.")
        layers.append(conform({key: Typed(value.strip())}, Config))
    return _build(reduce(merge, map(as_sweep, [DEFAULTS, *layers]) if for_sweep else layers))


def revise(config: Config, changes: Mapping[str, Any]) -> Config:
    """A checked copy of ``config`` with some keys, dotted or nested, changed."""
    return _build(merge(asdict(config), conform(dict(changes), Config)))


def _layers(source: str) -> list[dict[str, Any]]:
    """The presets that a config starts from, and then the config itself."""
    path = PRESETS.get(source) or Path(source).expanduser()
    if not path.exists() or path.is_dir():
        raise ValueError(
            f"{source} is neither a YAML file nor a preset. {suggestion(source, PRESETS)}"
        )
    try:
        document = read_document(path)
        parent = document.pop("preset", None)
        tree = conform(document, Config)
        if parent is not None:
            require_choice("preset", str(parent), PRESETS)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    if source not in PRESETS:
        _locate_files(tree, path.parent)
    return [tree] if parent is None else [*_layers(parent), tree]


def _locate_files(tree: dict[str, Any], folder: Path) -> None:
    """A file that a config names is looked for beside it first, so the two can move together."""
    for key in _FILE_KEYS + _FUNCTION_KEYS:
        section = reduce(lambda outer, name: outer.get(name) or {}, key[:-1], tree)
        value = section.get(key[-1])
        if isinstance(value, str):
            file = value if key in _FILE_KEYS else value.rpartition(":")[0]
            if file and (folder / file).exists():
                section[key[-1]] = str(folder / value)


def _build(tree: dict[str, Any]) -> Config:
    try:
        return cast(Config, OmegaConf.to_object(OmegaConf.merge(Config, tree)))
    except OmegaConfBaseException as error:
        key = f"{error.full_key}: " if error.full_key else ""
        raise ValueError(f"{key}{str(error).splitlines()[0]}") from None
