"""Which programs may run where an audit hook is the only protection."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

# Launchers, and what libraries run to learn about the machine or to compile into a cache.
_TRUSTED = re.compile(
    r"(torchrun|accelerate|deepspeed|srun|mpirun|mpiexec|pdsh|scontrol show"
    r"|uname|hostname|lscpu|sysctl|ldconfig|file|which|df|nvidia-smi|rocm-smi|torch_shm_manager"
    r"|nvcc|ptxas|ninja|cc|c\+\+|gcc|g\+\+|clang|ld|objdump"
    r"|git (version|rev-parse|describe|log|show|diff|status))( .*)?",
    re.DOTALL,
)
_PYTHON = re.compile(r"[Pp]ython[\d.]*t?")
_WITHOUT_SITECUSTOMIZE = re.compile(r"(-[a-zA-Z]+ )*?-[a-zA-Z]*[EIS]")
_SHELL_SYNTAX = re.compile(r"[;&|<>`$()\n]")
_ASSIGNMENT = re.compile(r"(?!PYTHONPATH=)\w+=")


def unseen_program(command: Sequence[str], allowed: Sequence[str], keeps_path: bool = True) -> str:
    """The program that the command starts, if it may write where no audit hook sees it.

    Args:
        keeps_path: Whether it gets our ``PYTHONPATH``.
    """
    name, *rest = _unwrapped(list(command))
    program = shutil.which(name)
    if not program or os.path.realpath(program) in allowed:
        return ""
    if _TRUSTED.fullmatch(" ".join([Path(name).name, *rest])):
        return ""
    if _PYTHON.fullmatch(Path(name).name):
        is_entered = not _WITHOUT_SITECUSTOMIZE.match(" ".join(rest))
    else:
        is_entered = _is_python_script(program)
    return "" if is_entered and keeps_path else program


def _unwrapped(command: list[str]) -> list[str]:
    """Without an `sh -c` or an `env` that does nothing but start the rest."""
    name, *rest = command
    if Path(name).name == "env":
        while rest and _ASSIGNMENT.match(rest[0]):
            del rest[0]
    elif Path(name).name == "sh" and len(rest) == 2 and rest[0] == "-c":
        rest = [] if _SHELL_SYNTAX.search(rest[1]) else rest[1].split()
    else:
        return command
    return _unwrapped(rest) if rest and shutil.which(rest[0]) else command


def _is_python_script(program: str) -> bool:
    with suppress(OSError), open(program, "rb") as file:
        return bool(re.match(rb"#!.*python", file.read(256)))
    return False
