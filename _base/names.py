"""How modules and parameters are named in frames and in messages."""

from __future__ import annotations

import re
from collections.abc import Iterable

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_SCHEMES = {"mup": "muP", "sp": "SP", "completep": "CompleteP", "depth_mup": "Depth-muP"}
_TENSOR_SUFFIX = re.compile(r":(out|in|param)\[.*$")
_INDEX = re.compile(r"(?<![^.])\d+(?![^.:])")
_EXPERT = re.compile(r"(?<=experts\.)\d+(?![^.:])")


def unwrapped(name: str) -> str:
    """Drop the parts that ``torch.compile``, checkpointing and FSDP insert into a name."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def module_of(name: str) -> str:
    """The module behind a recorded tensor: ``attn:out[0]`` is an output of ``attn``."""
    return _TENSOR_SUFFIX.sub("", name)


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def layer_of(name: str) -> str:
    """The module that a parameter belongs to, also if torch's ``parametrize`` has moved it."""
    return f".{parent_of(name)}".partition(".parametrizations.")[0][1:]


def matrix_of(name: str) -> str:
    """The matrix that a bias is added to, as in a layer or beside a stack; else the name itself."""
    return f"{parent_of(name)}.weight" if name.endswith(".bias") else name.removesuffix("_bias")


def is_weight(name: str) -> bool:
    """Whether a module is one of ``parametrize``'s, whose output is a weight."""
    return ".parametrizations." in f".{name}"


def family(name: str) -> str:
    """The name with its first index starred, which is the same in every block."""
    return _INDEX.sub("*", name, count=1)


def pattern_of(name: str) -> str:
    """The name that is the same in every block and in every expert."""
    return _EXPERT.sub("*", family(name))


def display(name: str) -> str:
    """The name for a reader: the root module's own is empty."""
    return f"(model){name}" if not module_of(name) else name


def scheme_title(name: str) -> str:
    return _SCHEMES.get(name, name)


def abbreviate(names: Iterable[str], limit: int = 6) -> str:
    """List names in order, folding those that differ only in their block or expert."""
    families: dict[str, list[str]] = {}
    for name in names:
        # The numbered layers of a bare Sequential are no repeated block.
        pattern = pattern_of(name) if name[:1].isalpha() else name
        families.setdefault(pattern, []).append(name)
    parts = [
        display(members[0]) if len(members) == 1 else f"{pattern} (x{len(members)})"
        for pattern, members in families.items()
    ]
    rest = sum(len(members) for members in list(families.values())[limit:])
    return ", ".join(parts[:limit]) + (f" and {rest} more" if rest else "")


def is_within(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(module + ".")
