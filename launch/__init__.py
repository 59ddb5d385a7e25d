"""Starting someone else's command safely. It imports neither torch nor the rest of mupcheck."""

from .launching import Launch, Request, ScriptError, Session
from .notes import Notes
from .protection import Protection

__all__ = ["Launch", "Notes", "Protection", "Request", "ScriptError", "Session"]
