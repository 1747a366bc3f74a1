"""Tells whether a daemon uses a state directory, and where it listens."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from sandboxd.base.paths import Dirs


def exists(dirs: Dirs) -> bool:
    """Whether a daemon is starting, serving or stopping."""
    return _held(dirs.lock) or _held(dirs.socket_lock) or bool(lockless_daemon(dirs))


def socket_of_daemon(dirs: Dirs) -> Path | None:
    if _held(dirs.lock) and (named := dirs.lock.read_bytes()):
        return Path(os.fsdecode(named))
    if process := lockless_daemon(dirs):
        for path in _open_files(process):
            if path.name == dirs.socket_lock.name and path.parent != dirs.state.resolve():
                return path.with_name(dirs.socket.name)
    return None


def lockless_daemon(dirs: Dirs) -> Path | None:
    """The /proc directory of a daemon that has the audit record open, found by SQLite's own lock.

    It may not hold `dirs.lock`: the file was deleted, or the daemon is of the first release.
    """
    with suppress(OSError):
        inode = f":{dirs.database.stat().st_ino}"
        for line in Path("/proc/locks").read_text().splitlines():
            *_, pid, file, _, _ = line.split()
            if file.endswith(inode) and _serves(process := Path("/proc", pid), dirs):
                return process
    return None


def _serves(process: Path, dirs: Dirs) -> bool:
    with suppress(OSError):
        is_daemon = (process / "cmdline").read_bytes().endswith(b"\0serve\0")
        return is_daemon and dirs.database.resolve() in _open_files(process)
    return False


def _open_files(process: Path) -> list[Path]:
    paths = []
    for descriptor in (process / "fd").iterdir():
        with suppress(OSError):
            paths.append(descriptor.readlink())
    return paths


def _held(path: Path) -> bool:
    try:
        with path.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
