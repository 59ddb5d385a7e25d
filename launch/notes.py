"""The files through which the two sides of a launch talk. They also work from another node."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn


class Notes:
    """Small files in the launch's folder, each written once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __contains__(self, name: str) -> bool:
        return (self.folder / name).exists()

    def read(self, name: str) -> str:
        """A note's text, or "" if it has not been written."""
        if name not in self:
            return ""
        return (self.folder / name).read_text(encoding="utf-8", errors="replace")

    def names(self, prefix: str) -> list[str]:
        """What follows the prefix in the names that have it."""
        return [path.name.removeprefix(prefix) for path in self.folder.glob(f"{prefix}*")]

    def leave(self, name: str, content: str | bytes = "") -> None:
        """Of several processes, the first one's note is kept."""
        if isinstance(content, str):
            content = content.encode(errors="backslashreplace")
        try:
            with suppress(FileExistsError), (self.folder / name).open("xb") as file:
                file.write(content)
        except FileNotFoundError:  # The launch is over, and this process is on another node.
            os._exit(1)

    def stop(self, reason: str) -> NoReturn:
        """From inside the script: end the launch with an error."""
        self.leave("stopped", reason)
        self.halt()

    def halt(self) -> NoReturn:
        """Wait to be killed. An exit would let a shell go on, or a launcher start us again."""
        while self.folder.exists():
            time.sleep(0.2)
        os._exit(1)
