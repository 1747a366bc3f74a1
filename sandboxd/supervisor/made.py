"""Notes the files that a tool writes under the name of a secret, so that it can go on using them.

One that is hidden cannot be written, so the tool could have read any file that is noted here.
"""

import hashlib
from contextlib import suppress

from sandboxd.policy import secret_files
from sandboxd.supervisor.notifications import Syscall
from sandboxd.supervisor.resolver import Location, Resolver

_MAX_FILES = 256


class NotingResolver(Resolver):
    _named: tuple[str, ...] = ()  # by the current syscall
    _made: frozenset[str] = frozenset()

    def begin(self, exclusive: bool) -> None:
        self._named = ()
        super().begin(exclusive)

    def is_known_ordinary(self, spelt: str) -> bool:
        is_known = super().is_known_ordinary(spelt)
        return is_known and not secret_files.kind_of(spelt.rpartition("/")[2])

    def find(self, syscall: Syscall, spelt: str, follow: bool) -> Location:
        found = super().find(syscall, spelt, follow)
        if secret_files.kind_of(found.name) not in (None, "git"):
            self._named += (found.path,)
        return found

    def note_success(self) -> bool:
        """Returns whether there is now something to collect."""
        if self._named and len(self._made) < _MAX_FILES:
            self._made |= {path for path in self._named if self._files.kind(path)}
        return bool(self._made)

    def collect(self) -> list[str]:
        """The SHA-256 of each."""
        digests = []
        for path in self._made:
            with suppress(OSError):
                content = self._files.read(path, secret_files.MAX_BYTES)
                digests.append(hashlib.sha256(content).hexdigest())
        self._made = frozenset()
        return digests
