"""Discarding writes: a mount namespace whose file systems are overlays of the real ones.

Its tree is built up from nothing. So whatever cannot be overlaid is read-only or, failing that,
absent. Only the devices and the writable paths are the real thing.
"""

from __future__ import annotations

import itertools
import os
import re
import shutil
import stat
import struct
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from .linux import call

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 1 << 12, 1 << 14, 1 << 18
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _READ_ONLY, _DETACH = 442, -100, 0x8000, 1, 2
_ROOT = Path("/")
_KERNELS_OWN = (Path("/dev"), Path("/proc"), Path("/sys"))
_MOST_REBUILT = 256  # Entries of a folder, each of which may cost a mount.
_MOST_COPIED = 2**20  # Bytes of a file in such a folder.
_MOST_SEARCHED = 5000  # Entries beneath a place, for folders of other owners.


def enter(
    stage: Path, writable: Iterable[str], places: Iterable[str], staged: Iterable[str]
) -> None:
    """Move this process into the namespace. After an OSError the process is of no further use.

    Args:
        stage: An empty folder, for what is written.
        writable: Paths whose changes are real.
        places: Folders in which the script is likely to write.
        staged: Folders among the devices that hold the user's data.
    """
    if sys.platform != "linux":
        raise OSError("Overlays are Linux's.")
    here = os.getcwd()
    # Looking at them also mounts what an automounter holds back.
    folders = [Path(place) for place in places if os.path.isdir(f"{place}/.")]
    _unshare()
    tree = _Tree(stage, folders)
    tree.cover(_ROOT)
    for path in _KERNELS_OWN:
        tree.expose(path)
    for path in map(Path, staged):
        with suppress(OSError):
            tree.cover(path.resolve())
    for path in _sockets():  # One cannot connect through an overlay.
        with suppress(OSError):
            if path.is_socket():
                tree.expose(path.resolve())
    for path in sorted(map(Path, writable)):
        tree.expose(path)
    os.chdir(tree.root)
    call("pivot_root", ".", ".")
    call("umount2", ".", _DETACH)
    os.chdir(here)


def _unshare() -> None:
    """Root needs no user namespace. Anyone else keeps their own ids inside one."""
    user, group = os.geteuid(), os.getegid()
    try:
        call("unshare", _NEW_MOUNTS)
    except PermissionError:
        call("unshare", _NEW_USERS | _NEW_MOUNTS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount(None, _ROOT, flags=_PRIVATE | _RECURSIVE)


class _Tree:
    """The script's view of the file system, while it is built."""

    def __init__(self, stage: Path, places: Sequence[Path]) -> None:
        self._mounts, self._places, self._numbers = _mounts(), places, itertools.count()
        self._foreign = {folder for place in places for folder in _foreign_folders(place)}
        os.chdir(stage)
        self._options = self._working_options()
        if not self._options:  # The temporary folder is itself on an overlay, or on NFS.
            _mount("tmpfs", stage, "tmpfs")
            os.chdir(stage)
            self._options = self._working_options()
        if not self._options:
            raise OSError("The kernel mounts no overlay.")
        self.root = stage / "root"
        self.root.mkdir()

    def cover(self, path: Path) -> None:
        """Show the path, and all that is mounted beneath it, without letting it be changed."""
        beneath = [mount for mount in self._mounts if path in mount.parents]
        if not self._is_worth_overlaying(path) or not self._overlay(path):
            if beneath and self._mounts.get(path) != "autofs" and self._rebuild(path):
                return
            self._expose_read_only(path)
            beneath += [place for place in self._places if path in place.parents]
        self._cover_all(inner for inner in set(beneath) if set(inner.parents).isdisjoint(beneath))

    def expose(self, path: Path) -> None:
        _mount(path, self._inside(path), flags=_BIND | _RECURSIVE)

    def _inside(self, path: Path) -> Path:
        return self.root / path.relative_to(_ROOT)

    def _cover_all(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path not in _KERNELS_OWN:
                with suppress(OSError):  # Such as another user's mount.
                    self.cover(path)

    def _is_worth_overlaying(self, path: Path) -> bool:
        if self._mounts.get(path) == "autofs" or not path.is_dir():
            return False
        return not os.statvfs(path).f_flag & os.ST_RDONLY

    def _expose_read_only(self, path: Path) -> None:
        self.expose(path)
        inside, attributes = self._inside(path), struct.pack("=4Q", _READ_ONLY, 0, 0, 0)
        try:
            call("syscall", _MOUNT_SETATTR, _AT_CWD, inside, _AT_RECURSIVE, attributes, 32)
        except OSError as error:  # It is writable now, so this error must not be passed over.
            raise RuntimeError(f"Cannot make {path} read-only.") from error

    def _working_options(self) -> str:
        """Only root may have ``redirect_dir``, without which no old folder can be renamed."""
        is_root = Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]
        options = "volatile,redirect_dir=on" if is_root else "volatile,userxattr"
        probe, layer = self._new_folder(), self._new_folder()
        (probe / "old").mkdir()
        with suppress(OSError):
            _mount_overlay(probe, layer, probe, options)
            (probe / "old").rmdir()
            (probe / "old").mkdir()  # This needs extended attributes.
            return options
        return ""

    def _new_folder(self) -> Path:
        """Relative to the stage, so that a mount's options need no escaping."""
        (folder := Path(str(next(self._numbers)))).mkdir()
        return folder

    def _overlay(self, path: Path) -> bool:
        layer = self._new_folder()
        # The kernel cannot copy up a folder whose owner or group the namespace lacks.
        for folder in sorted({path, *(f for f in self._foreign if path in f.parents)}):
            (upper := layer / "upper" / folder.relative_to(path)).mkdir(parents=True)
            _copy_mode(folder, upper)
        try:
            _mount_overlay(path, layer, self._inside(path), self._options)
        except OSError:
            return False
        return True

    def _rebuild(self, path: Path) -> bool:
        """In a user namespace, a folder with a mount beneath it is overlaid entry by entry."""
        try:
            entries = list(itertools.islice(path.iterdir(), _MOST_REBUILT + 1))
        except OSError:
            return False
        if len(entries) > _MOST_REBUILT:
            return False
        _mount(self._new_folder(), self._inside(path), flags=_BIND)
        self._cover_all([entry for entry in entries if self._stand_in(entry)])
        return True

    def _stand_in(self, entry: Path) -> bool:
        """Copy the entry or make a mount point for it. Returns whether it awaits a mount."""
        inside = self._inside(entry)
        with suppress(OSError):
            status = entry.lstat()
            if stat.S_ISDIR(status.st_mode):
                inside.mkdir()
                return True
            is_small = stat.S_ISREG(status.st_mode) and status.st_size <= _MOST_COPIED
            if stat.S_ISLNK(status.st_mode) or (is_small and os.access(entry, os.W_OK)):
                shutil.copy2(entry, inside, follow_symlinks=False)
                return False
            inside.touch()
            return True
        return False


def _mount(
    source: Path | str | None, target: Path, kind: str = "", flags: int = 0, options: str = ""
) -> None:
    call("mount", source, target, kind, flags, options)


def _mount_overlay(lower: Path, layer: Path, target: Path, options: str) -> None:
    for name in ("upper", "work"):
        (layer / name).mkdir(exist_ok=True)
    handle = os.open(lower, os.O_PATH)  # Its name may have commas and colons.
    try:
        layers = f"lowerdir=/proc/self/fd/{handle},upperdir={layer}/upper,workdir={layer}/work"
        _mount("overlay", target, "overlay", options=f"{layers},{options}")
    finally:
        os.close(handle)


def _copy_mode(source: Path, target: Path) -> None:
    status = source.stat()
    target.chmod(stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
    with suppress(OSError):
        os.chown(target, status.st_uid, status.st_gid)


def _foreign_folders(place: Path) -> Iterator[Path]:
    """Those of another owner or group, above the place and not far beneath it."""
    folders, queue, budget = [place, *place.parents], deque([place]), _MOST_SEARCHED
    while queue and budget:
        with suppress(OSError), os.scandir(queue.popleft()) as entries:
            for entry in itertools.islice(entries, budget):
                budget -= 1
                if entry.is_dir(follow_symlinks=False) and is_foreign(entry.path):
                    folders.append(Path(entry.path))
                    queue.append(folders[-1])
    return filter(is_foreign, folders)


def is_foreign(path: Path | str) -> bool:
    """Whether the user namespace, if there is one, lacks the path's owner or group."""
    with suppress(OSError):
        status = os.stat(path)
        if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
            return Path("/proc/self/uid_map").read_text().split()[2] == "1"
    return False


def _mounts() -> dict[Path, str]:
    """The type of the topmost file system at each mount point."""
    types = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, escaped, kind, *_ = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), escaped)
        types[Path(os.fsdecode(point))] = kind.decode()
    return types


def _sockets() -> set[Path]:
    """Those of services such as Slurm's munge, an ssh agent, or NVIDIA's daemons."""
    listed = re.findall(rb" (/.*)", Path("/proc/net/unix").read_bytes())
    return {Path(os.fsdecode(name)) for name in listed}
