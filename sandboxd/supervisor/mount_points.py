"""Keeps a mask from being removed or renamed.

The kernel refuses that only within the mount namespace, which a container's supervisor is not in.
"""

import errno
from collections.abc import Collection

from sandboxd.supervisor.files import error
from sandboxd.supervisor.made import NotingResolver
from sandboxd.supervisor.notifications import Syscall
from sandboxd.supervisor.resolver import Location

REMOVING = frozenset({"unlink", "unlinkat", "rmdir", "rename", "renameat", "renameat2"})


class PinningResolver(NotingResolver):
    pinned: Collection[str] = ()  # what the current syscall must not name

    def find(self, syscall: Syscall, spelt: str, follow: bool) -> Location:
        found = super().find(syscall, spelt, follow)
        if found.path in self.pinned:
            raise error(errno.EBUSY)
        return found
