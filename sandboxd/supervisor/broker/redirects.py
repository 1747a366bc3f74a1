"""Shows a tool its held changes where nothing can be mounted: a table takes the place of mounts.

The tracer translates the tool's paths by it (see tracer/redirects.c), and the supervisor its own.
"""

import os
import stat
from typing import NamedTuple

from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.launcher import linux
from sandboxd.supervisor.files import Files
from sandboxd.supervisor.shadows import Shadows

DIRECTORY = ".held"  # in the sandbox's own directory
_MAX_RETIRED = 4


class _Redirect(NamedTuple):
    source: str
    covered: int  # held open, so that no other file gets its inode


class RedirectedFiles(Files):
    def __init__(self, root: int) -> None:
        super().__init__(root, self._shown)
        self.plain = Files(root)
        self.table: dict[str, _Redirect] = {}  # by target

    def as_the_tool_sees(self, path: str) -> str:
        for target, (source, _) in self.table.items():
            if is_within(path, source):
                return target + path[len(source) :]
        return path

    def _shown(self, path: str) -> str:
        """Like a mount, a redirect ends when the file that it covers is replaced."""
        for target in (path, *ancestors(path)) if self.table else ():
            if (one := self.table.get(target)) and (info := self.plain.lstat(target)):
                is_in_place = os.path.samestat(info, os.fstat(one.covered))
                return one.source + path[len(target) :] if is_in_place else path
        return path


class Redirects(Shadows):
    def __init__(self, files: RedirectedFiles, root: str) -> None:
        super().__init__(files, can_mount=True)
        self.directory, self.git_ignore = f"{root}/{DIRECTORY}", root + self.git_ignore
        self._plain, self._table = files.plain, files.table
        self._retired: list[str] = []  # a thread may be about to open one

    def bind(self, source: str, target: str) -> None:
        covered = self._plain.open(target, os.O_PATH)
        try:
            if self._plain.kind(source) != stat.S_IFDIR:  # a mount outlasts its source's name
                source = self._second_name(source)
        except OSError:
            os.close(covered)
            raise
        self._forget(target)
        self._table[target] = _Redirect(source, covered)
        self._save()

    def unbind(self, target: str, mounted: os.stat_result) -> None:
        self._forget(target)
        self._save()

    def moved(self, old: str, new: str) -> None:
        if targets := [target for target in self._table if is_within(target, old)]:
            for target in targets:
                self._table[new + target[len(old) :]] = self._table.pop(target)
            self._save()

    def _second_name(self, source: str) -> str:
        fd = self._plain.open(source, os.O_PATH)
        try:
            with self._plain.parent(location := self.new_location()) as (directory, name):
                linux.linkat(f"self/fd/{fd}", directory, name)
        finally:
            os.close(fd)
        return location

    def _forget(self, target: str) -> None:
        if one := self._table.pop(target, None):
            os.close(one.covered)
            if self._plain.kind(one.source) != stat.S_IFDIR:
                self._retired.append(one.source)
        if len(self._retired) > _MAX_RETIRED:
            self._plain.remove(self._retired.pop(0))

    def _save(self) -> None:
        rows = (
            f"{target}\0{source}\0{os.fstat(covered).st_ino}\0"
            for target, (source, covered) in self._table.items()
        )
        self._plain.replace(f"{self.directory}/table", 0o400, os.fsencode("".join(rows)))
