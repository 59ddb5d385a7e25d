"""Inside a launched script: which of its modules is the model, and which optimizers train it."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from ..._base.sharding import reshard, stepped_for
from ..._base.wrappers import is_deepspeed, is_wrapper
from .loop import Loop, parameters_of


def find_loop(called: nn.Module, optimizers: Iterable[Any]) -> Loop | None:
    """The loop that this call begins, or None if the module is not trained, as a teacher is."""
    reshard(called)
    own = _ids(called)
    if not own:
        return None
    optimizers = with_engines(list(optimizers))
    trained = [id(p) for optimizer in optimizers for p in parameters_of(optimizer)]
    if own.isdisjoint(trained):
        return None
    return Loop(called if own.issuperset(trained) else _enclosing(called, trained), optimizers)


def _ids(module: nn.Module) -> set[int]:
    return {id(own) for p in module.parameters() for own in (p, stepped_for(p))}


def is_in_a_module(optimizer: Any) -> bool:
    """Whether any module has a parameter that this optimizer trains."""
    trained = set(map(id, parameters_of(optimizer)))
    return any(not trained.isdisjoint(_ids(module)) for module in live_modules())


def live_modules() -> list[nn.Module]:
    modules = [value for value in gc.get_objects() if issubclass(type(value), nn.Module)]
    return [module for module in modules if "_modules" in vars(module)]


def with_engines(optimizers: list[Any]) -> list[Any]:
    """DeepSpeed steps flat copies of the parameters, so its engine stands for its optimizer."""
    modules: list[Any] = live_modules() if "deepspeed" in sys.modules else []
    engines = {id(own.basic_optimizer): own for own in modules if is_deepspeed(own)}

    def engine_of(optimizer: Any) -> Any:
        inner = None if is_deepspeed(optimizer) else optimizer
        while inner is not None and id(inner) not in engines:
            inner = vars(inner).get("optimizer")
        return optimizer if inner is None else engines[id(inner)]

    return list({id(found): found for found in map(engine_of, optimizers)}.values())


def _enclosing(called: nn.Module, trained: list[int]) -> nn.Module:
    """The smallest module that holds the parameters, or a new one around the few that do."""
    wanted = _ids(called).union(trained)
    held = {module: _ids(module) for module in live_modules() if not is_wrapper(module)}

    def merit(module: nn.Module) -> tuple[int, bool, int]:
        parts = list(module.modules())
        return len(held[module] & wanted), called in parts, -len(parts)

    roots = []
    while held[best := max(held, key=merit)] & wanted:
        roots.append(best)
        wanted = wanted - held[best]
    if len(roots) == 1:
        return roots[0]
    # The names must be the same in every launch, as the order in the optimizers is.
    roots.sort(key=lambda root: [at for at, key in enumerate(trained) if key in held[root]])
    names = [type(root).__name__ for root in roots]
    keys = [f"{name}{i}" if names.count(name) > 1 else name for i, name in enumerate(names)]
    return nn.ModuleDict(dict(zip(keys, roots, strict=True)))
