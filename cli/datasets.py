"""From the config's ``data`` section to batches."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from .. import models
from ..configs.schema import DataConfig
from ..models import Data, Examples, accepted_options
from .user_code import UserCode

_BUILT_IN: dict[str, Callable[..., Data]] = {
    "text": models.text,
    "vectors": models.vectors,
    "images": models.images,
}


def make_data(config: DataConfig, code: UserCode) -> Data:
    if config.factory:
        reading_options(config, accepted=())
        data: Data = Examples(code.load("data.factory", config.factory)())
        _require_pairs_or_dicts(data.batch(0, 1))
    elif config.path:
        data = models.read(config.path, **reading_options(config, accepted_options(config.path)))
    elif config.name:
        accepted = ("context",) if config.name == "text" else ()
        data = _BUILT_IN[config.name](**reading_options(config, accepted))
    else:
        names = ", ".join(_BUILT_IN)
        raise ValueError(f"There are no data. Set data.path, data.factory, or data.name ({names}).")
    data.seed = config.seed
    return data


def reading_options(config: DataConfig, accepted: Collection[str]) -> dict[str, Any]:
    """The keyword arguments for a source of data, which must have a use for all that are set."""
    options = {}
    for key in ("sequence_length", "field", "dtype", "inputs", "targets"):
        value, argument = getattr(config, key), "context" if key == "sequence_length" else key
        if value is None:
            continue
        if argument not in accepted:
            source = config.factory or config.path or config.name
            raise ValueError(f"data.{key} has no effect on {source}. Remove it.")
        options[argument] = value
    return options


def _require_pairs_or_dicts(batch: Any) -> None:
    if not isinstance(batch, Mapping) and not (isinstance(batch, tuple) and len(batch) == 2):
        raise ValueError(
            "Each example of data.factory must be a pair (input, target), "
            "or a dict of arguments for a model that returns its own loss."
        )
