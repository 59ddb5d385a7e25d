"""Describing what a run's factories build, so that a resume can tell if that has changed."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.sharding import full_size
from ..._base.storage.fingerprints import fingerprint
from ..._base.storage.finished_runs import require_same
from ..._base.storage.json_files import to_json_value
from ..._base.tensors import map_batch
from .base import Engine, ModelFactory, OptimizerFactory
from .optimizers import unpack_optimizers

_ENGINE_OPTIONS = ("accumulation", "clip", "precision")


class Setup:
    """Stands in for a run's two factories, and notes what they build.

    Args:
        functions: More of the user's functions that the run depends on, such as the loss.
        facts: Whatever else is known about the run.
    """

    def __init__(
        self,
        engine: Engine,
        model: ModelFactory,
        optimizer: OptimizerFactory | None,
        functions: Iterable[Any],
        facts: dict[str, Any],
    ) -> None:
        self._engine, self._model, self._optimizer = engine, model, optimizer
        self._functions = [model, optimizer, *functions]
        self.optimizer = optimizer and self._build_optimizer
        options = {name: getattr(engine, name, None) for name in _ENGINE_OPTIONS}
        self.facts = to_json_value(facts | {"engine": {"name": type(engine).__name__, **options}})

    def model(self) -> Any:
        model = self._model()
        if isinstance(model, nn.Module):
            layers = [(name, type(module).__name__) for name, module in model.named_modules()]
            count = sum(map(full_size, model.parameters()))
            self.facts["model"] = {"parameters": count, "layers": fingerprint(layers, length=8)}
            classes = dict.fromkeys(c for module in model.modules() for c in type(module).__mro__)
            methods = [method for one in classes for method in vars(one).values()]
            code = map(_source_in_script, [*self._functions, *methods])
            self.facts["code in your script"] = fingerprint(*code, length=8)
        return model

    def require_as(self, stored: dict[str, Any], folder: Path | None) -> None:
        """Refuse to go on from a run that was set up otherwise, in whatever was noted of it."""
        require_same(stored, {key: self.facts.get(key) for key in stored}, folder)

    def _build_optimizer(self, model: nn.Module) -> Any:
        built = self._optimizer(model)  # type: ignore[misc]
        settings, learning_rates = set(), set()
        for optimizer in unpack_optimizers(built)[0]:
            settings.add(("class", type(optimizer).__name__))
            for group in optimizer.param_groups:
                plain = {k: v for k, v in group.items() if isinstance(v, int | float | str | tuple)}
                settings |= {(name, str(value)) for name, value in plain.items() if value}
                learning_rates |= {(full_size(p), str(plain.get("lr"))) for p in group["params"]}
        # A pipeline's stages hold the groups between them.
        ranks = zip(*self._engine.gather((settings, learning_rates)), strict=True)
        pooled, by_size = (sorted(set().union(*parts)) for parts in ranks)
        self.facts["optimizer"] = {n: ", ".join(v for k, v in pooled if k == n) for n, _ in pooled}
        self.facts["learning rates of the tensors"] = fingerprint(by_size, length=8)
        return built


def batch_fingerprint(batch: Any) -> str:
    parts = []

    def add(tensor: Tensor) -> None:
        # Reals differ in their last digits from one machine to the next.
        values = tensor.detach().flatten()[:256].cpu()
        values = values.to(torch.bfloat16).float() if values.is_floating_point() else values
        parts.append(f"{tuple(tensor.shape)}{values.tolist()}")

    map_batch(add, batch)
    return fingerprint(*parts, length=8)


def _source_in_script(function: Any) -> str:
    """Imported modules are compared as files, but a script or a notebook only by its functions."""
    function = function.func if isinstance(function, partial) else function
    # A lambda's source is its whole line, on which the widths may be listed too.
    is_named = inspect.isfunction(function) and function.__name__ != "<lambda>"
    with suppress(OSError):
        return inspect.getsource(function) if is_named and function.__module__ == "__main__" else ""
    return ""
