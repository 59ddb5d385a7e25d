"""Undoing whatever a forward pass writes: statistics, counters, caches and collected losses."""

from __future__ import annotations

import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._base.sharding import is_plain, shard_of

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_ABSENT = object()
_LONGEST_SEARCH = 10_000
"""A longer list is data. It is restored as a list, but its items are not looked into."""


class Preserved:
    """The state that a module's ``forward`` can reach, as it is now.

    That is the attributes of the module and of its parts, and whatever their code and their hooks
    name. The objects and the code of other libraries, such as a trainer or a logger, are not
    entered, since other threads may be changing them. Tensors are copied to the host.
    """

    def __init__(self, module: nn.Module) -> None:
        self._packages = {_package(type(part).__module__) for part in module.modules()} - {"torch"}
        self._undo: list[Callable[[], object]] = []
        self._seen: dict[int, Any] = {}
        self._queue: list[Any] = [module]
        while self._queue:
            value = self._queue.pop()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._keep(value)

    def restore(self) -> None:
        """Only what has changed is written to, and every object keeps its identity."""
        for undo in self._undo:
            undo()

    def _keep(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._keep_tensor(value)
        elif isinstance(value, dict | list | set | deque | tuple):
            self._keep_container(value)
        elif isinstance(value, torch.Generator | np.random.RandomState):
            self._undo.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            self._undo.append(partial(setattr, bits, "state", bits.state))
        elif type(value) is random.Random:
            self._undo.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, np.ndarray) and value.flags.writeable and value.flags.owndata:
            self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, partial):
            self._queue += [value.func, value.args, *value.keywords.values()]
        elif isinstance(value, MethodType):
            self._queue.append(value.__self__)
            self._keep_function(value.__func__, type(value.__self__))
        elif isinstance(value, FunctionType):
            self._keep_function(value, None)
        elif isinstance(value, nn.Module | SimpleNamespace) or self._is_own(type(value).__module__):
            self._keep_object(value)

    def _is_own(self, name: str | None) -> bool:
        """Whether a Python module is the user's, or of a package that the model is made of."""
        if name is None or name.startswith(__name__.rsplit(".", 2)[0]):
            return False
        return _package(name) in self._packages or not _is_installed(name)

    def _keep_object(self, value: Any) -> None:
        attributes = getattr(value, "__dict__", {})
        if isinstance(value, nn.Module):
            # FSDP swaps a module's parameters as it goes, and keeps track of that by itself.
            self._seen[id(value._parameters)] = value._parameters
            self._queue += dict.values(value._parameters)
        if isinstance(attributes, dict):
            self._queue.append(attributes)
        for name in ("forward", "__call__"):
            self._keep_member(type(value), name)

    def _keep_container(self, value: Any) -> None:
        items = _items(value)
        if not isinstance(value, tuple):
            self._undo.append(partial(_refill, value, items))
        if len(items) <= _LONGEST_SEARCH:
            self._queue += items

    def _keep_tensor(self, tensor: Any) -> None:
        tensor = shard_of(tensor)
        if is_plain(tensor) and _has_values(tensor):
            self._undo.append(
                partial(_rewrite, tensor, tensor.data, tensor.data.to("cpu", copy=True))
            )

    def _keep_function(self, function: Any, owner: type | None) -> None:
        """A function reaches its closure, and the globals, methods and attributes that it names."""
        if not isinstance(function, FunctionType):
            return
        self._queue.append(getattr(function, "__wrapped__", None))
        if not self._is_own(function.__globals__.get("__name__")):
            return
        for cell in function.__closure__ or ():
            self._keep_cell(cell)
        names, scope = function.__code__.co_names, function.__globals__
        owners = [owner] if owner else []
        for name in filter(scope.__contains__, names):
            self._keep_name(sys.modules.get(scope["__name__"]), name)
            self._queue.append(scope[name])
            if isinstance(scope[name], type | ModuleType):
                owners.append(scope[name])
        for holder in owners:
            for name in names:
                self._keep_member(holder, name)

    def _keep_cell(self, cell: CellType) -> None:
        with suppress(ValueError):  # It is empty.
            self._queue.append(contents := cell.cell_contents)
            self._undo.append(partial(setattr, cell, "cell_contents", contents))

    def _keep_member(self, holder: Any, name: str) -> None:
        """An attribute of a class or of a Python module."""
        is_class = isinstance(holder, type)
        for base in holder.__mro__ if is_class else [holder]:
            if name not in vars(base) or not self._is_own(
                base.__module__ if is_class else base.__name__
            ):
                continue
            member = vars(base)[name]
            if (key := hash((id(holder), id(base), name))) not in self._seen:
                self._seen[key] = member
                self._keep_name(base, name)
                if isinstance(member, FunctionType):
                    self._keep_function(member, holder if is_class else None)
                else:
                    self._queue.append(member)

    def _keep_name(self, holder: Any, name: str) -> None:
        if holder is not None and name in vars(holder):
            self._undo.append(partial(_rebind, holder, name, vars(holder)[name]))


def _package(name: str) -> str:
    return name.partition(".")[0]


@cache
def _is_installed(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_packaged = "site-packages" in file or "dist-packages" in file
    return is_packaged or file.startswith(_INSTALLED) or _package(name) in sys.stdlib_module_names


def _items(container: Any) -> list[Any]:
    """A dict's keys and values in turn."""
    if isinstance(container, dict):
        return [part for pair in container.items() for part in pair]
    return list(container)


def _refill(container: Any, items: list[Any]) -> None:
    if list(map(id, _items(container))) == list(map(id, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _rebind(holder: Any, name: str, value: Any) -> None:
    if vars(holder).get(name, _ABSENT) is not value:
        setattr(holder, name, value)


def _has_values(tensor: Tensor) -> bool:
    """FSDP frees the memory of a gathered weight, and keeps the tensor."""
    return not tensor.is_meta and (not tensor.numel() or tensor.untyped_storage().nbytes() > 0)


def _rewrite(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    if not _has_values(data):
        return
    if (tensor.data_ptr(), tensor.shape) != (data.data_ptr(), data.shape):
        tensor.data = data
    if not torch.equal(data.cpu(), values):
        data.copy_(values)
