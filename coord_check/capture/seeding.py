"""Inside a launched script: another init for each seed, and the same batches at every width."""

from __future__ import annotations

import itertools
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..._base.isolation import replaced
from ..._base.sharding import shard_of

# Far apart, because scripts add the rank or the step to their seeds.
_BETWEEN_SEEDS = 1_000_003
_BETWEEN_DRAWS = 1_000_000_007
_BETWEEN_INITS = 998_244_353


def shift_seeds(seed: int) -> None:
    """Seed a script that sets no seed, and shift any seed that it gives to torch."""
    shift = seed * _BETWEEN_SEEDS
    own = (shift + int(os.environ.get("RANK", "0"))) % 2**32

    def shifted(function: Callable[[int], Any]) -> Any:
        return wraps(function)(lambda seed: function((int(seed) + shift) % 2**64))

    torch.manual_seed(own)
    random.seed(own)
    np.random.seed(own)
    torch.manual_seed = torch.random.manual_seed = shifted(torch.manual_seed)
    torch.cuda.manual_seed = shifted(torch.cuda.manual_seed)
    torch.cuda.manual_seed_all = shifted(torch.cuda.manual_seed_all)


def realign_generators() -> None:
    """Forget how many numbers were drawn: the init and dropout draw more in a wider model.

    Each generator's next seed follows from its last, so ranks that differed still differ.
    """
    for generator in _generators():
        generator.manual_seed((generator.initial_seed() + _BETWEEN_DRAWS) % 2**64)


@contextmanager
def inits_drawn_apart(trained: Callable[[], list[Tensor]]) -> Iterator[None]:
    """Weights that are drawn once an optimizer holds them leave the generators as they were."""
    numbers = itertools.count(1)

    def apart(fill: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @wraps(fill)
        def filled(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            weights, caller = trained(), sys._getframe(1).f_globals.get("__name__")
            if not weights or not (caller == "torch.nn.init" or _is_among(tensor, weights)):
                return fill(tensor, *args, **kwargs)
            shift = next(numbers) * _BETWEEN_INITS
            with ExitStack() as undo:
                for generator in _generators():
                    undo.callback(generator.set_state, generator.get_state())
                    generator.manual_seed((generator.initial_seed() + shift) % 2**64)
                return fill(tensor, *args, **kwargs)

        return filled

    with ExitStack() as patches:
        for name in ("normal_", "uniform_"):
            patches.enter_context(replaced(Tensor, name, apart(getattr(Tensor, name))))
        yield


def _is_among(tensor: Tensor, weights: list[Tensor]) -> bool:
    """Also as ``weight.data``, or as a slice."""
    held = (shard_of(weight) for weight in weights if not is_lazy(weight))
    return any(shard_of(tensor).untyped_storage() is weight.untyped_storage() for weight in held)


def _generators() -> list[torch.Generator]:
    of_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *of_gpus]
