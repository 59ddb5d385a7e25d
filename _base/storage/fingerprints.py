"""Telling by content whether settings, data or the user's code have changed."""

from __future__ import annotations

import hashlib
import sys
import sysconfig
from collections.abc import Collection
from pathlib import Path
from types import ModuleType

_BLOCK = 2**20
_MOST_BLOCKS = 1024
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")


def fingerprint(*parts: object, length: int = 16) -> str:
    """Hex digits that change with any part: bytes, text, a file's content, or else a ``repr``.

    A file is given as a ``Path``. One above 1 GiB is read in 1024 blocks spread from end to end.
    """
    digest = hashlib.sha256()
    for part in parts:
        if not isinstance(part, Path):
            text = part if isinstance(part, str | bytes) else repr(part)
            digest.update(text if isinstance(text, bytes) else text.encode(errors="replace"))
            continue
        size = part.stat().st_size
        digest.update(b"%d" % size)
        stride = max(_BLOCK, (size - _BLOCK) / (_MOST_BLOCKS - 1))
        with part.open("rb") as file:
            for block in range(min(_MOST_BLOCKS, size // _BLOCK + 1)):
                file.seek(round(block * stride))
                digest.update(file.read(_BLOCK))
    return digest.hexdigest()[:length]


def imported_sources(among: Collection[str] = sys.modules) -> dict[Path, Path]:
    """The user's own modules that are imported by now: each file, and the folder it is found from.

    The running script is left out, since it is also where widths and seeds are added.
    """
    # By name, since a cluster's modules put the packages of other environments on the path.
    installed = [entry for entry in sys.path if Path(entry).name in _PACKAGE_FOLDERS]
    libraries = tuple(f"{Path(folder)}/" for folder in [sysconfig.get_path("stdlib"), *installed])
    found = {}
    for name in list(among):
        module = sys.modules.get(name)
        # Through vars(), since a lazy module imports things when asked for an attribute.
        spec = vars(module).get("__spec__") if isinstance(module, ModuleType) else None
        is_own = name.partition(".")[0] not in ("mupcheck", "__main__", "__mp_main__")
        if is_own and spec and spec.has_location and not spec.origin.startswith(libraries):
            file = Path(spec.origin).absolute()
            levels = spec.name.count(".") + (spec.submodule_search_locations is not None)
            found[file] = file.parents[min(levels, len(file.parents) - 1)]
    return {file: root for file, root in found.items() if file.is_file()}
