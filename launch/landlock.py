"""Refusing writes with Landlock, which Linux has since 5.13. See ``man 7 landlock``."""

from __future__ import annotations

import os
import struct
import sys
from collections.abc import Iterable

from .linux import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))


def enter(writable: Iterable[str]) -> None:
    """Let this thread, and all that it starts, write nowhere else. OSError if there is no way."""
    if sys.platform != "linux":
        raise OSError("Landlock is Linux's.")
    version = call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    rights = _WRITE_FILE | _REMOVE_AND_MAKE
    if version >= 2:
        rights |= _REFER
    if version >= 3:
        rights |= _TRUNCATE
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    try:
        for path in filter(os.path.exists, ["/dev", "/proc", *writable]):
            granted = rights if os.path.isdir(path) else rights & (_WRITE_FILE | _TRUNCATE)
            place = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", granted, place)
            call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
            os.close(place)
        call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)
