"""Find the blocks that repeat with depth, and the branches that they add to the stream."""

from __future__ import annotations

from collections.abc import Collection

from torch import nn

from .._base.names import is_within
from .trace import Event, Trace


def find_stacks(base: nn.Module, deeper: nn.Module) -> list[str]:
    """The containers that gain children with depth."""
    others = {name: len(list(module.children())) for name, module in deeper.named_modules()}
    return [n for n, own in base.named_modules() if others.get(n, 0) > len(list(own.children()))]


def blocks_of(model: nn.Module, stack: str) -> list[str]:
    """The children of a stack that are of a repeated kind: a flat one also holds stem and head."""
    children = dict(model.get_submodule(stack).named_children())
    return [
        f"{stack}.{name}".lstrip(".") for name, child in children.items() if any(child.children())
    ]


def find_branches(
    model: nn.Module, blocks: Collection[str], trace: Trace
) -> tuple[list[str], list[str]]:
    """The branches of ``blocks``, and the norms that their stream itself runs through.

    A branch is an outermost module whose output is added to the block's input.
    """
    stream = _Stream(model, blocks)
    for event in trace.events:
        if event.op == "enter":
            stream.enter(event.module, [value.storage for value in event.inputs[:1]])
        elif event.op == "leave":
            stream.leave(event.module, [value.storage for value in event.outputs[:1]])
        elif stream.block is not None and len(event.outputs) == 1 and not event.is_view:
            stream.follow(event)
    names = [name for name, _ in model.named_modules()]
    return [n for n in names if n in stream.branches], [n for n in names if n in stream.norms]


class _Stream:
    def __init__(self, model: nn.Module, blocks: Collection[str]) -> None:
        self.model, self.blocks = model, blocks
        self.branches: set[str] = set()
        self.norms: set[str] = set()
        # The storages that may hold the stream, each with the norms that it has been through.
        self.stream: dict[int, set[str]] = {}
        self.makers: dict[int, set[str]] = {}
        self.read: dict[str, set[str] | None] = {}
        self.block: str | None = None

    def enter(self, name: str, first: list[int]) -> None:
        if name in self.blocks:
            self.block, self.stream = name, {storage: set() for storage in first}
        self.read[name] = self.stream.get(first[0]) if first else None

    def leave(self, name: str, first: list[int]) -> None:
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

    def follow(self, event: Event) -> None:
        op, inputs = event.op, [value.storage for value in event.inputs]
        sides = [self.makers.get(own, set()) for own in inputs if own not in self.stream]
        makers, on_stream = set().union(*sides), len(sides) < len(inputs)
        is_copy = op in ("clone", "_to_copy")
        # A constant, a gain or a drop-path mask keeps a branch linear in its last module's output.
        is_scaling = op in ("mul", "div") and sum(map(bool, sides)) <= 1
        if on_stream and (op == "add" or is_copy or (is_scaling and len(inputs) == 1)):
            passed = (self.stream.get(own, ()) for own in inputs)
            self.stream[event.outputs[0].storage] = set().union(*passed)
            self.branches |= makers
        else:
            is_linear = not on_stream and (op == "add" or is_copy or is_scaling)
            self.makers[event.outputs[0].storage] = makers if is_linear else set()
