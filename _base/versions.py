"""The versions of the libraries behind a result."""

from __future__ import annotations

import platform
from contextlib import suppress
from functools import cache
from importlib import metadata

_LIBRARIES = ("mupcheck", "torch", "mup", "numpy", "pandas", "deepspeed", "transformers")


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[library] = metadata.version(library)
    return found
