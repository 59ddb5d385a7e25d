"""Inside a launched script: noticing that it has loaded its weights from a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any

import torch
from torch import Tensor


class Checkpoints:
    """Remembers the matrices that came from files older than the launch.

    A newer file is the script's own, as when one rank saves its init for the others.
    """

    def __init__(self, launched_at: float) -> None:
        self._launched_at = launched_at
        self._loaded: dict[tuple[float, ...], str] = {}

    def install(self) -> None:
        torch.load = self._loading(torch.load, "f")

    def install_safetensors(self, module: Any) -> None:
        module.load_file = self._loading(module.load_file, "filename")

    def source_of(self, parameters: Iterable[Tensor]) -> str | None:
        """The file that most of these matrices were loaded from, if there is one."""
        sources = [self._loaded.get(mark) for mark in map(_mark, parameters) if mark]
        found = [source for source in sources if source]
        return found[0] if 2 * len(found) > len(sources) else None

    def _loading(self, function: Callable[..., Any], keyword: str) -> Any:
        @wraps(function)
        def load(*args: Any, **kwargs: Any) -> Any:
            loaded = function(*args, **kwargs)
            source = args[0] if args else kwargs[keyword]
            path = source if isinstance(source, str | os.PathLike) else getattr(source, "name", "")
            if os.path.isfile(path) and os.path.getmtime(path) < self._launched_at:
                self._note(loaded, str(path))
            return loaded

        return load

    def _note(self, loaded: Any, path: str) -> None:
        if isinstance(loaded, torch.nn.Module):
            loaded = loaded.state_dict()
        if isinstance(loaded, Mapping):
            for value in loaded.values():
                if not isinstance(value, Tensor):
                    self._note(value, path)
                elif mark := _mark(value):
                    self._loaded[mark] = path


def _mark(tensor: Tensor) -> tuple[float, ...]:
    """A random matrix's first entries, which identify it. A cast to bf16 leaves them the same."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta or tensor.is_sparse:
        return ()
    if tensor.ndim < 2 or not tensor.is_floating_point():
        return ()
    entries = tuple(tensor.detach().flatten()[:16].bfloat16().tolist())
    return entries if len(set(entries)) > 2 else ()
