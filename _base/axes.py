"""The sizes along which a model is scaled."""

from __future__ import annotations

from dataclasses import dataclass
from types import MappingProxyType


@dataclass(frozen=True, kw_only=True)
class Axis:
    """A size along which models are compared. Whatever takes an axis also takes its name.

    Attributes:
        name: The column of recorded data, the placeholder of a script, and the word in messages.
        larger: What a model with more of it is called.
        adds_blocks: A larger model has more modules, which are judged in families, and must
            together move the stream as the fewer did. Otherwise it has the same modules with
            larger tensors, and so has a twin.
    """

    name: str
    larger: str
    adds_blocks: bool

    def __str__(self) -> str:
        return self.name


WIDTH = Axis(name="width", larger="wider", adds_blocks=False)
DEPTH = Axis(name="depth", larger="deeper", adds_blocks=True)
AXES = MappingProxyType({axis.name: axis for axis in (WIDTH, DEPTH)})


def axis_named(axis: Axis | str) -> Axis:
    if str(axis) not in AXES:
        raise ValueError(f"`axis` must be {' or '.join(map(repr, AXES))}, not {axis!r}.")
    return AXES[str(axis)]
