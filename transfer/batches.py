"""A run's batches: the same at every size and value, and the same again after a resume."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from .._base.random_state import seeded
from ..models import CrossEntropy
from .recipe import Recipe

_CPU = torch.device("cpu")
_END = object()


class Feed:
    """The training batches of one seed, without end.

    Each batch is drawn under a seed of its own. Otherwise a loader that shuffles or augments would
    depend on how many random numbers the model had used, and so on the width.

    Attributes:
        position: The epoch, and the number of batches taken from it. A checkpoint keeps it.
    """

    def __init__(self, recipe: Recipe, seed: int, position: tuple[int, int] = (0, 0)) -> None:
        self._recipe, self._seed = recipe, seed
        self._batches: Iterator[Any] = iter(())
        epoch, taken = position
        self.position = (epoch, taken if callable(recipe.data) else 0)
        while self.position[1] < taken:
            self._draw()

    def __iter__(self) -> Feed:
        return self

    def __next__(self) -> Any:
        batch = self._draw()
        if batch is _END and self.position[1] > 1:
            self.position = (self.position[0] + 1, 0)
            batch = self._draw()
        if batch is _END:
            raise ValueError("`data` has no batches.")
        return _prepared(self._recipe, batch)

    def _draw(self) -> Any:
        data, (epoch, taken) = self._recipe.data, self.position
        self.position = (epoch, taken + 1)
        seed = int(np.random.SeedSequence([self._seed, epoch, taken]).generate_state(1)[0])
        with seeded(seed, _CPU):
            if callable(data):
                return data(self._seed, taken)
            if taken == 0:
                self._batches = _begin(data, seed)
            return next(self._batches, _END)


def held_out(recipe: Recipe) -> Iterator[Any]:
    """The validation batches, which are the same for every run."""
    batches: Iterator[Any] = iter(())
    for index in range(len(recipe.validation or ())):  # type: ignore[arg-type]
        with seeded(index, _CPU):
            batches = batches if index else _begin(recipe.validation or (), 0)
            batch = next(batches, _END)
        if batch is _END:
            return
        yield _prepared(recipe, batch)


def _begin(data: Iterable[Any], seed: int) -> Iterator[Any]:
    # A loader's own generator would carry its state from one run into the next.
    for owner in (data, getattr(data, "sampler", None)):
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            generator.manual_seed(seed)
    return iter(data)


def _prepared(recipe: Recipe, batch: Any) -> Any:
    return recipe.loss.prepare(batch) if isinstance(recipe.loss, CrossEntropy) else batch
