"""Copies of files in the sandbox's /dev/shm, and the mounts that put them over the originals."""

import errno
import os
import stat
from itertools import count

from sandboxd.launcher import linux
from sandboxd.supervisor.files import Files, error

MAX_NAMES, MAX_BYTES = 4096, 16 << 20

# By path beneath the top ("" or "/name/name"): the mode, and the content or a link's target.
Tree = dict[str, tuple[int, bytes]]


class Shadows:
    def __init__(self, files: Files, can_mount: bool) -> None:
        self._files, self.can_mount = files, can_mount
        self.directory = "/dev/shm/.sandboxd-held"
        self.git_ignore = "/etc/gitignore"  # which `core.excludesFile` names
        self._numbers = count()

    def new_location(self) -> str:
        if not self._files.kind(self.directory):
            self._files.create(self.directory, stat.S_IFDIR, b"")
        return f"{self.directory}/{next(self._numbers)}"

    def scan(self, top: str, most: int) -> dict[str, os.stat_result]:
        """Stops once it has more than `most` names."""
        found, pending = dict[str, os.stat_result](), [""]
        while pending and len(found) <= most:
            if info := self._files.lstat(top + (name := pending.pop())):
                found[name] = info
                if stat.S_ISDIR(info.st_mode):
                    pending += (f"{name}/{inner}" for inner in self._files.listing(top + name))
        return found

    def read(self, top: str, room: int, left_out: set[str] | None = None) -> Tree:
        """Raises EFBIG. Or, with `left_out`, leaves out the largest files and lists them there."""
        found = self.scan(top, most := MAX_NAMES if left_out is None else 4 * MAX_NAMES)
        if len(found) > most:
            raise error(errno.EFBIG)
        tree: Tree = {}
        for name, info in sorted(found.items(), key=lambda item: item[1].st_size):
            mode = info.st_mode & (stat.S_IFMT(info.st_mode) | 0o777)
            if stat.S_ISDIR(mode):
                tree[name] = mode | stat.S_IRWXU, b""
            elif stat.S_ISLNK(mode):
                tree[name] = mode, os.fsencode(self._files.readlink(top + name))
            elif left_out is not None and info.st_size > room:
                left_out.add(name)
            elif stat.S_ISREG(mode):
                tree[name] = mode, self._files.read(top + name, room)
                room -= len(tree[name][1])
        return tree

    def write(self, top: str, tree: Tree) -> None:
        for name in sorted(tree):
            self._files.create(top + name, *tree[name])

    def bind(self, source: str, target: str) -> None:
        fds = [self._files.open(source, os.O_PATH)]
        try:
            fds.append(self._files.open(target, os.O_PATH))
            fds.append(linux.open_tree(fds[0]))
            linux.move_mount(fds[2], fds[1])
        finally:
            for fd in fds:
                os.close(fd)

    def moved(self, old: str, new: str) -> None:
        """A directory was renamed. The kernel takes the mounts beneath it along."""

    def unbind(self, target: str, mounted: os.stat_result) -> None:
        """Unless the mount has come off, as it does when the machine's file is replaced."""
        if (shown := self._files.lstat(target)) and os.path.samestat(mounted, shown):
            fd = self._files.open(target, os.O_PATH)
            try:
                linux.umount2(b"self/fd/%d" % fd, linux.MNT_DETACH)  # from /proc
            finally:
                os.close(fd)
