"""The sizes along which a model is scaled."""

from __future__ import annotations

from dataclasses import dataclass
from types import MappingProxyType


@dataclass(frozen=True, kw_only=True)
class Axis:
    """A size along which models are compared. Whatever takes an axis also takes its name.

    Attributes:
        name: The column of recorded data, the placeholder of a script, and the word in messages.
        key: The config's key and the command's flag that list the sizes.
        plural: What those sizes are called in a message.
        larger: What a model with more of it is called.
        adds_blocks: A larger model has more layers or experts, which are judged in families, and
            must together move the stream as the fewer did. Otherwise it only has larger tensors.
        has_twin: A larger model can be made of copies of a smaller one.
    """

    name: str
    key: str
    plural: str
    larger: str
    adds_blocks: bool
    has_twin: bool

    def __str__(self) -> str:
        return self.name


WIDTH = Axis(
    name="width", key="widths", plural="widths", larger="wider", adds_blocks=False, has_twin=True
)
DEPTH = Axis(
    name="depth", key="depths", plural="depths", larger="deeper", adds_blocks=True, has_twin=False
)
EXPERTS = Axis(
    name="experts",
    key="experts",
    plural="expert counts",
    larger="larger",
    adds_blocks=True,
    has_twin=True,
)
AXES = MappingProxyType({axis.name: axis for axis in (WIDTH, DEPTH, EXPERTS)})


def axis_named(axis: Axis | str) -> Axis:
    if str(axis) not in AXES:
        raise ValueError(f"`axis` must be one of {', '.join(map(repr, AXES))}, not {axis!r}.")
    return AXES[str(axis)]
