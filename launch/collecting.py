"""Copying a file that a script writes, also out of an overlay that is about to discard it."""

from __future__ import annotations

import glob
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path


class Collector:
    """Follows the newest file that matches a path with ``*``, and was written since the start."""

    def __init__(self, pattern: str, copy: Path) -> None:
        path = os.path.realpath(os.path.expanduser(pattern))
        self._pattern = "*".join(map(glob.escape, re.split(r"\*", path)))
        self._copy = copy
        self._seen = self._versions("")

    def update(self, root: str) -> None:
        """``root`` leads to the script's view of the file system. It is "" if that is ours."""
        with suppress(OSError):  # The script may replace the file at any moment.
            if written := self._versions(root) - self._seen:
                partial = self._copy.with_suffix(".partial")
                shutil.copyfile(root + max(written)[-1], partial)
                partial.replace(self._copy)
                self._seen |= written

    def _versions(self, root: str) -> set[tuple[int, int, str]]:
        files = {path: os.stat(path) for path in glob.glob(root + self._pattern)}
        return {(s.st_mtime_ns, s.st_size, path.removeprefix(root)) for path, s in files.items()}
