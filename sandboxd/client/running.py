"""Tells whether a daemon uses a state directory, and where it listens."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from sandboxd.places import Places


def exists(places: Places) -> bool:
    """Whether there is a daemon, be it starting, serving or stopping."""
    return _held(places.lock) or _held(places.socket_lock) or bool(lockless_daemon(places))


def socket_of_daemon(places: Places) -> Path | None:
    if _held(places.lock) and (named := places.lock.read_bytes()):
        return Path(os.fsdecode(named))
    if process := lockless_daemon(places):
        for path in _open_files(process):
            if path.name == places.socket_lock.name and path.parent != places.state.resolve():
                return path.with_name(places.socket.name)
    return None


def lockless_daemon(places: Places) -> Path | None:
    """The /proc directory of a daemon that has the audit record open, found by SQLite's own lock.

    It may not hold `places.lock`: the file was deleted, or the daemon is of the first release.
    """
    with suppress(OSError):
        inode = f":{places.database.stat().st_ino}"
        for line in Path("/proc/locks").read_text().splitlines():
            *_, pid, file, _, _ = line.split()
            if file.endswith(inode) and _serves(process := Path("/proc", pid), places):
                return process
    return None


def _serves(process: Path, places: Places) -> bool:
    with suppress(OSError):
        is_daemon = (process / "cmdline").read_bytes().endswith(b"\0serve\0")
        return is_daemon and places.database.resolve() in _open_files(process)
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
