"""From a preset or a file, and ``key=value`` overrides, to a checked config."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import MISSING, asdict, fields, is_dataclass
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
from .tune import with_proxy_width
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
# With no name given, the optimizer's follows from whether it has a factory.
_BLANK = {"model": {}, "optimizer": {"name": None}}


def load_config(
    source: str | PathLike[str] | dict[str, Any],
    overrides: Iterable[str] = (),
    *,
    for_sweep: bool = False,
    for_search: bool = False,
) -> Config:
    """Read a preset, a YAML file or its content, apply ``key=value`` overrides, and check it."""
    given = [conform(source, Config)] if isinstance(source, dict) else _layers(str(source))
    layers = [_BLANK, *given]
    first_of_the_users = len(layers) - (str(source) not in PRESETS)
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not key.strip():
            raise ValueError(f"Expected key=value, with no spaces around =, not {override!r}.")
        layers.append(conform({key: Typed(value.strip())}, Config))
    if not for_sweep and not for_search:
        config = _build(reduce(merge, layers))
        if len(config.sizes) == 1:
            raise ValueError(
                f"{config.sizes_key} needs at least two values, and best five, each twice the last."
            )
        return config
    layers = [as_sweep(layer) for layer in layers]
    tree = reduce(merge, layers, as_sweep(DEFAULTS))
    users: dict[str, Any] = reduce(merge, layers[first_of_the_users:], {})
    return _build(with_proxy_width(tree, users) if for_search else tree)


def revise(config: Config, changes: Mapping[str, Any]) -> Config:
    """A checked copy of ``config`` with some keys, dotted or nested, changed."""
    tree = merge(_BLANK, _without_defaults(config))
    return _build(merge(tree, conform(dict(changes), Config)))


def value_of(config: Config, key: str) -> Any:
    """The value under a dotted key, or None if it is not set."""
    value: Any = asdict(config)
    while isinstance(value, dict) and key and key not in value:
        name, _, key = key.partition(".")
        value = value.get(name)
    return value.get(key) if isinstance(value, dict) else None


def to_document(config: Config) -> dict[str, Any]:
    """What a YAML file must hold to give this config from any working directory."""
    tree = _without_defaults(config)
    _locate_files(tree, Path.cwd())
    return tree


def _without_defaults(section: Any) -> dict[str, Any]:
    tree = {}
    for item in fields(section):
        value = getattr(section, item.name)
        default = item.default if item.default_factory is MISSING else item.default_factory()
        if value != default:
            tree[item.name] = _without_defaults(value) if is_dataclass(value) else deepcopy(value)
    return tree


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
