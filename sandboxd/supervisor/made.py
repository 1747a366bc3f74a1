"""Notes the files that a tool writes under the name of a secret, so that it can go on using them.

One that is hidden cannot be written, so the tool could have read any file that is noted here.
"""

import hashlib
from collections.abc import Iterable
from contextlib import suppress

from sandboxd.policy import secret_files
from sandboxd.supervisor.files import Files

_MAX_FILES = 256


class MadeSecrets:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._made: set[str] = set()

    def note(self, paths: Iterable[str]) -> bool:
        """After a syscall has succeeded. Returns whether there is now something to collect."""
        if len(self._made) < _MAX_FILES:
            self._made.update(filter(self._files.kind, paths))
        return bool(self._made)

    def collect(self) -> list[str]:
        """The SHA-256 of each."""
        digests = []
        for path in self._made:
            with suppress(OSError):
                content = self._files.read(path, secret_files.MAX_BYTES)
                digests.append(hashlib.sha256(content).hexdigest())
        self._made.clear()
        return digests
