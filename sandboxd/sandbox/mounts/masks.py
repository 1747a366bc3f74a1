"""Tells whether a sandbox that has been running for a while still hides what a new one would."""

import os
from contextlib import suppress

from sandboxd.sandbox.mounts.table import MountTable


class Masks:
    """A mask is a mount. It comes off when the file beneath it is replaced."""

    def __init__(self, table: MountTable) -> None:
        # Held open, so that no new file can get the inode number of a masked one.
        self._files: dict[str, int] = {}
        self._contents = {entry.target: entry.content for entry in table.entries.values()}
        for entry in table.entries.values():
            if entry.access == "hidden":
                with suppress(OSError):
                    self._files[entry.target] = os.open(entry.target, os.O_PATH | os.O_NOFOLLOW)

    def cover(self, table: MountTable) -> bool:
        return all(
            entry.target in self._files
            and os.path.samestat(os.fstat(self._files[entry.target]), entry.info)
            and self._contents[entry.target] == entry.content
            for entry in table.entries.values()
            if entry.access == "hidden"
        )

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])
