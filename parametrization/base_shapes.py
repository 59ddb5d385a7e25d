"""mup's ``.bsh`` files: YAML with each tensor's base sizes, and null for those that are fixed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path

import torch
import yaml
from torch import nn

from .initialization import private_rng
from .names import listed
from .roles import TensorRole

BaseShapes = dict[str, list[int | None]]


def write_base_shapes(roles: Mapping[str, TensorRole], path: str | PathLike[str]) -> None:
    header = "# Base shapes: a number is the base size of an axis that grows, null a fixed axis.\n"
    Path(path).write_text(header + yaml.safe_dump(_base_shapes(roles)), encoding="utf-8")


def read_base_shapes(path: str | PathLike[str]) -> BaseShapes:
    content = Path(path).read_bytes()  # YAML tells the encoding from the bytes.
    try:
        shapes, tree = yaml.safe_load(content), yaml.compose(content, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not a base-shapes file: {error}") from error
    if not isinstance(shapes, dict) or not shapes:
        raise ValueError(f"{path} is not a base-shapes file: expected a list of sizes by name.")
    if len(tree.value) > len(shapes):
        raise ValueError(f"{path} lists a tensor twice; keep one entry for each.")
    for name, shape in shapes.items():
        if not isinstance(shape, list) or not all(map(_is_size, shape)):
            raise ValueError(f"{path}: {name} must list positive sizes or null, not {shape!r}.")
    # A file saved from a data-parallel model has the wrapper's prefix on every name.
    wrapped = all(str(name).startswith("module.") for name in shapes)
    return {str(name).removeprefix("module." * wrapped): shape for name, shape in shapes.items()}


def find_base_width(
    build: Callable[[int], nn.Module], shapes: BaseShapes, path: str | PathLike[str]
) -> int:
    """The file holds no width, but the width is one of its sizes or divides one."""
    sizes = sorted({size for shape in shapes.values() for size in shape if size})
    divisors = [n for n in range(max(sizes, default=0), 0, -1) if any(s % n == 0 for s in sizes)]
    for width in dict.fromkeys(sizes + divisors):
        try:
            with private_rng(), torch.device("meta"):
                built = {name: tensor.shape for name, tensor in build(width).named_parameters()}
        except Exception:  # The model's code may refuse a width in any way.
            continue
        if odd := sorted(built.keys() ^ shapes.keys()):
            raise ValueError(f"{path} is for another model: the two differ in {listed(odd)}.")
        pairs = (pair for name in built for pair in zip(shapes[name], built[name], strict=False))
        if all(base in (None, size) for base, size in pairs):
            return width
    raise ValueError(f"At no width does build, on the meta device, have the base sizes in {path}.")


def require_same_axes(
    roles: Mapping[str, TensorRole], shapes: BaseShapes, path: str | PathLike[str]
) -> None:
    if odd := [name for name, shape in _base_shapes(roles).items() if shape != shapes[name]]:
        raise ValueError(
            f"{path} and build disagree on which axes of {listed(odd)} grow: the file has "
            f"{shapes[odd[0]]}, and build gives {_base_shapes(roles)[odd[0]]}."
        )


def _base_shapes(roles: Mapping[str, TensorRole]) -> BaseShapes:
    return {
        name: [size if axis in role.growing else None for axis, size in enumerate(role.shape)]
        for name, role in roles.items()
    }


def _is_size(value: object) -> bool:
    return value is None or (type(value) is int and value > 0)
