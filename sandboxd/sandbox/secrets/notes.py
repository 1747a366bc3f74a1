"""What sandboxd remembers about a project's secrets, where no tool can change it."""

import hashlib
import os
from pathlib import Path
from typing import Literal

# A tree that is searched; a path that git tracks; the SHA-256 of a file that a tool wrote.
Fact = Literal["searched", "tracked", "made"]


def place(state: Path, fact: Fact, subject: str) -> Path:
    """The fact holds if this file exists."""
    return state / "project-secrets" / fact / hashlib.sha256(os.fsencode(subject)).hexdigest()[:32]


def keep(note: Path) -> None:
    if not note.exists():
        note.parent.mkdir(0o700, parents=True, exist_ok=True)
        note.touch()
