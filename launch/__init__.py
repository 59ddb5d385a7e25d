"""Starting someone else's command safely. It imports no torch."""

from .attempts import Attempt, Call
from .executor import Executor, Resources
from .launching import Launch, Request, ScriptError, Session
from .notes import Notes
from .placeholders import fill, fix, names_in
from .protection import Protection
from .slurm import is_typed_in_step

__all__ = [
    "Attempt",
    "Call",
    "Executor",
    "Launch",
    "Notes",
    "Protection",
    "Request",
    "Resources",
    "ScriptError",
    "Session",
    "fill",
    "fix",
    "is_typed_in_step",
    "names_in",
]
