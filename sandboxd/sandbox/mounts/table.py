"""A sandbox's mount table: what is mounted where, and with which rights."""

import os
import stat
from dataclasses import dataclass, field
from typing import Literal

from sandboxd.base.pathnames import is_within

Access = Literal["read", "write", "overlay", "device", "hidden"]


@dataclass(frozen=True)
class Entry:
    target: str
    access: Access
    why: str  # completes "it is ..."
    info: os.stat_result
    # None for a mask, and where what an outer entry shows is mounted on itself with other rights.
    source: str | None = None
    as_owner: bool = False  # under a root daemon, the tool acts as the owner of these files
    final: bool = False  # a guard that no grant lifts
    granted: bool = False  # by the profile's `read`, `write` or `overlay`
    content: bytes | None = None  # what a masked file reads as, if it can be opened at all

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.info.st_mode)


@dataclass
class MountTable:
    entries: dict[str, Entry] = field(default_factory=dict)  # by target, which holds no link
    links: dict[str, str] = field(default_factory=dict)

    def add(self, entry: Entry) -> None:
        self.entries[entry.target] = entry

    def at(self, path: str) -> Entry | None:
        """The entry that decides about a path that holds no link. With none, it is not there."""
        while path and path not in self.entries:
            path = path.rpartition("/")[0]
        return self.entries.get(path)

    def access(self, path: str) -> Access | None:
        entry = self.at(path)
        return entry.access if entry else None

    def shows(self, path: str) -> bool:
        return self.access(path) not in (None, "hidden")

    def beneath(self, directory: str) -> list[str]:
        return [target for target in self.entries if is_within(target, directory)]

    def outermost_first(self) -> list[Entry]:
        return [self.entries[target] for target in sorted(self.entries)]
