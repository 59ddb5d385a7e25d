"""What kept a script from the user's files, and what it refused."""

from __future__ import annotations

from dataclasses import dataclass

KINDS = ("overlay", "landlock", "audit")
"""The strongest first."""

REMEDY = "Point the script's output at {scratch}, or let it change a folder with --allow FOLDER."
_EFFECTS = {
    "overlay": "an overlay, which discards the script's writes",
    "landlock": "Landlock, which refuses the script's writes",
    "audit": "an audit hook, which refuses only the writes that Python can see",
}
_SHOWN = 5


@dataclass(frozen=True, kw_only=True)
class Protection:
    """The weakest protection that any process had.

    Attributes:
        kind: ``"overlay"``, ``"landlock"`` or ``"audit"``.
        is_late: Whether a launcher such as srun started a process out of our reach, so that it
            was protected only from the start of its Python or bash.
        allowed: What the user let the script change.
        refused: Each path, or the line of output in which a program complained.
    """

    kind: str
    is_late: bool = False
    allowed: tuple[str, ...] = ()
    refused: tuple[str, ...] = ()

    def __or__(self, other: Protection) -> Protection:
        """That of both launches together."""
        return Protection(
            kind=max(self.kind, other.kind, key=KINDS.index),
            is_late=self.is_late or other.is_late,
            allowed=tuple(dict.fromkeys(self.allowed + other.allowed)),
            refused=tuple(dict.fromkeys(self.refused + other.refused)),
        )

    def __str__(self) -> str:
        lines = [f"Protection: {_EFFECTS[self.kind]}."]
        if self.is_late:
            lines.append("Workers of its launcher had that from the start of Python or bash.")
        if self.allowed:
            lines.append(f"Allowed: {', '.join(self.allowed)}")
        if self.refused:
            lines += [f"Refused: {refusal}" for refusal in self.refused[:_SHOWN]]
            if len(self.refused) > _SHOWN:
                lines.append(f"Refused: {len(self.refused) - _SHOWN} more")
            lines.append(REMEDY)
        return "\n   ".join(lines)
