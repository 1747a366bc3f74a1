"""Reads which paths a syscall is about, from the memory of the process that waits in it.

This only watches. The tool can change a path after it was read here, and gains nothing by that:
the mounts and Landlock decide.
"""

import os
from collections.abc import Iterator
from typing import Literal, NamedTuple

from sandboxd.launcher import linux
from sandboxd.sandbox.syscalls.seccomp import Attempt

# "look" is stat and the like. "change" needs the file writable, and "name" its directory.
Intent = Literal["look", "read", "change", "name"]


class _Path(NamedTuple):
    intent: Intent | Literal["open"]  # "open" depends on the flags in the next argument
    argument: int
    at: bool = False  # the argument before it is a directory's descriptor


_PATHS: dict[str, tuple[_Path, ...]] = {
    name: paths
    for names, paths in {
        "stat lstat access readlink chdir execve statfs": (_Path("look", 0),),
        "newfstatat statx faccessat faccessat2 readlinkat execveat": (_Path("look", 1, True),),
        "open": (_Path("open", 0),),
        "openat openat2": (_Path("open", 1, True),),
        "creat truncate chmod chown utime utimes": (_Path("change", 0),),
        "fchmodat fchmodat2 fchownat utimensat": (_Path("change", 1, True),),
        "mkdir mknod rmdir unlink": (_Path("name", 0),),
        "mkdirat mknodat unlinkat": (_Path("name", 1, True),),
        "link symlink": (_Path("name", 1),),
        "symlinkat": (_Path("name", 2, True),),
        "linkat": (_Path("name", 3, True),),
        "rename": (_Path("name", 0), _Path("name", 1)),
        "renameat renameat2": (_Path("name", 1, True), _Path("name", 3, True)),
    }.items()
    for name in names.split()
}
NAMES = frozenset(_PATHS)


def accesses(attempt: Attempt) -> Iterator[tuple[str, Intent]]:
    """Each absolute path as the tool spells it, with `..` left in. Raises OSError."""
    for intent, argument, at in _PATHS[attempt.name]:
        name = os.fsdecode(peek(attempt.pid, attempt.arguments[argument]).partition(b"\0")[0])
        if not name:
            continue
        directory = attempt.arguments[argument - 1] & 0xFFFFFFFF if at else None
        path = absolute(attempt.pid, directory, name)
        if intent != "open":
            yield path, intent
            continue
        flags = attempt.arguments[argument + 1]
        if attempt.name == "openat2":
            flags = int.from_bytes(peek(attempt.pid, flags)[:8], "little")
        creates = flags & os.O_CREAT and not os.path.exists(path)
        yield path, "change" if flags & (os.O_ACCMODE | os.O_TRUNC) or creates else "read"


def peek(pid: int, address: int) -> bytes:
    fd = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return os.pread(fd, 4096, address) if 0 < address < 1 << 62 else b""
    finally:
        os.close(fd)


def absolute(pid: int, directory: int | None, name: str) -> str:
    if not name.startswith("/"):
        here = directory in (None, linux.AT_FDCWD & 0xFFFFFFFF)
        name = os.readlink(f"/proc/{pid}/{'cwd' if here else f'fd/{directory}'}") + "/" + name
    return "/" + name.lstrip("/")
