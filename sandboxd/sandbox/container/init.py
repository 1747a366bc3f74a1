"""The program that is PID 1 in every container: a copy of the launcher."""

import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path

from sandboxd.base.paths import Dirs
from sandboxd.launcher import PROGRAM


def program(dirs: Dirs) -> Path:
    """A copy, which any user of an image may run, and which an upgrade leaves alone."""
    content, version = _launcher()
    path = dirs.state / f"container-init-{version}"
    if not path.exists():
        with tempfile.NamedTemporaryFile(dir=dirs.state, delete=False, buffering=0) as draft:
            draft.write(content)
            os.fchmod(draft.fileno(), 0o555)
            os.fsync(draft)
        os.replace(draft.name, path)
    return path


@cache
def _launcher() -> tuple[bytes, str]:
    content = Path(PROGRAM).read_bytes()
    return content, hashlib.sha256(content).hexdigest()[:16]
