"""The command line: arguments, wiring and terminal output."""

from .app import main

__all__ = ["main"]
