"""Find the blocks that repeat with depth, and the branches that they add to the stream."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode

from .names import is_within
from .trace import call, tensors_in, watch_modules


def find_stacks(base: nn.Module, deeper: nn.Module) -> dict[str, int]:
    """The containers that gain children with depth, and how many each has in ``base``."""
    others = dict(deeper.named_modules())
    counts = {name: len(list(module.children())) for name, module in base.named_modules()}
    return {
        name: count
        for name, count in counts.items()
        if name in others and len(list(others[name].children())) > count
    }


def blocks_of(model: nn.Module, stack: str) -> list[str]:
    """The children of a stack that are of a repeated kind: a flat one also holds stem and head."""
    children = dict(model.get_submodule(stack).named_children())
    return [
        f"{stack}.{name}".lstrip(".") for name, child in children.items() if any(child.children())
    ]


def trace_stream(
    model: nn.Module, blocks: Collection[str], example: Any
) -> tuple[list[str], list[str]]:
    """The branches of ``blocks``, and the norms that their stream itself runs through.

    A branch is an outermost module whose output is added to the block's input.
    """
    watcher = _StreamAdditions(model, blocks)
    with watch_modules(model, watcher.enter, watcher.leave), watcher:
        call(model, example)
    names = [name for name, _ in model.named_modules()]
    return [n for n in names if n in watcher.branches], [n for n in names if n in watcher.norms]


class _StreamAdditions(TorchDispatchMode):
    def __init__(self, model: nn.Module, blocks: Collection[str]) -> None:
        super().__init__()
        self.model, self.blocks = model, blocks
        self.branches: set[str] = set()
        self.norms: set[str] = set()
        # What may be the stream, each with the norms that it has been through.
        self.stream: WeakKeyDictionary[UntypedStorage, set[str]] = WeakKeyDictionary()
        self.makers: WeakKeyDictionary[UntypedStorage, set[str]] = WeakKeyDictionary()
        self.read: dict[str, set[str] | None] = {}
        self.block: str | None = None

    def enter(self, name: str, arguments: Any) -> None:
        first = [tensor.untyped_storage() for tensor in tensors_in(arguments)[:1]]
        if name in self.blocks:
            self.block, self.stream = name, WeakKeyDictionary({own: set() for own in first})
        self.read[name] = self.stream.get(first[0]) if first else None

    def leave(self, name: str, output: Any) -> None:
        first = [tensor.untyped_storage() for tensor in tensors_in(output)[:1]]
        if name == self.block:
            self.block = None
            self.norms.update(*(self.stream.get(storage, ()) for storage in first))
        if self.block is None or not is_within(name, self.block):
            return
        dims = [tensor.ndim for tensor in self.model.get_submodule(name).parameters()]
        for storage in first:
            if (before := self.read[name]) is not None and max(dims, default=0) < 2:
                self.stream[storage] = before | {name} if dims else before
            elif dims:
                self.makers[storage] = {name}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        op = func.overloadpacket.__name__.rstrip("_")
        if self.block is not None and isinstance(output, Tensor) and not func.is_view:
            self._follow(op, [tensor.untyped_storage() for tensor in tensors_in(args)], output)
        return output

    def _follow(self, op: str, inputs: list[UntypedStorage], output: Tensor) -> None:
        sides = [self.makers.get(own, set()) for own in inputs if own not in self.stream]
        makers, on_stream = set().union(*sides), len(sides) < len(inputs)
        is_copy = op in ("clone", "_to_copy")
        # A constant, a gain or a drop-path mask keeps a branch linear in its last module's output.
        is_scaling = op in ("mul", "div") and sum(map(bool, sides)) <= 1
        if on_stream and (op == "add" or is_copy or (is_scaling and len(inputs) == 1)):
            passed = (self.stream.get(own, ()) for own in inputs)
            self.stream[output.untyped_storage()] = set().union(*passed)
            self.branches |= makers
        else:
            is_linear = not on_stream and (op == "add" or is_copy or is_scaling)
            self.makers[output.untyped_storage()] = makers if is_linear else set()
