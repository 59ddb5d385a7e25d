"""The model ``hf``: a transformers architecture, and data in the form that it reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .. import hf_adapter, models
from ..configs.schema import Config
from ..models import Data
from .datasets import make_data, reading_options
from .user_code import UserCode


class _AsArguments(Data):
    """Pairs of input and target, as the keywords for which the model returns its own loss."""

    def __init__(self, pairs: Data, build: Any) -> None:
        self.pairs, self.build = pairs, build
        self.sizes, self.seed = pairs.sizes, pairs.seed

    def sample(self, rng: np.random.Generator, size: int, split: Any) -> Any:
        return self._arguments(*self.pairs.sample(rng, size, split))

    def examples(self) -> Sequence[Any]:
        return self.pairs.examples()

    def collate(self, examples: list[Any]) -> Any:
        return self._arguments(*self.pairs.collate(examples))

    def _arguments(self, inputs: Any, targets: Any) -> Any:
        return self.build.batch(inputs, targets if _reads_images(self.build) else None)


def architecture(config: Config, code: UserCode) -> tuple[Any, Data]:
    """The adapter's builder, shrunk unless the config says otherwise, and its data."""
    options = {"shrink": True, **config.model.options}
    build = hf_adapter.builder(config.model.config, **options)
    data = _data(config, build, code)
    if isinstance(data.batch(0, 1), dict):
        return build, data
    # Shrinking must leave room for the data's own tokens or classes.
    size, field = (
        ("outputs", "num_labels") if _reads_images(build) else ("vocabulary", "vocab_size")
    )
    needed = data.sizes.get(size, 0)
    if needed > getattr(build.config(build.widths[0]), field) and field not in options:
        roomier: dict[str, Any] = {**options, field: needed}
        build = hf_adapter.builder(config.model.config, **roomier)
    if data.sizes.get("context", 0) > build.input_shape[0]:
        raise ValueError(f"This model needs data.sequence_length={build.input_shape[0]} or less.")
    return build, _AsArguments(data, build)


def notes_on(build: Any) -> list[str]:
    """What was changed in the architecture, and what a check of it covers."""
    full_size = " model.options.shrink=false keeps the full sizes."
    changes = [note + full_size * note.startswith("Shrunk") for note in build.notes]
    return [*changes, *build.coverage.sentences()]


def _data(config: Config, build: Any, code: UserCode) -> Data:
    given = config.data
    if given.path or given.factory or given.name not in (None, "images"):
        return make_data(given, code)
    if not _reads_images(build):
        return make_data(replace(given, name=given.name or "text"), code)
    reading_options(replace(given, name="images"), accepted=())
    channels, side, _ = build.input_shape
    data = models.images(side, channels)
    data.seed = given.seed
    return data


def _reads_images(build: Any) -> bool:
    return build.task == "image_classification"
