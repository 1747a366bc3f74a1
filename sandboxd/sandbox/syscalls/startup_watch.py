"""Keeps a program that is started ahead of its call the same as one started for that call."""

import asyncio
import os
import socket
import stat
import sys
import time

from sandboxd.base.pathnames import is_within
from sandboxd.sandbox.spec import Spec
from sandboxd.sandbox.syscalls import file_syscalls
from sandboxd.sandbox.syscalls.seccomp import Attempt

MAX_PATHS = 20_000
# File times move in ticks, so a second change within one tick would go unseen.
_TICK_NS = 10_000_000

_Stamp = tuple[int, ...]


def syscalls_to_observe(*, files: bool, network: bool) -> frozenset[str]:
    return (file_syscalls.NAMES if files else frozenset()) | (
        {"connect"} if files or network else set()
    )


class StartupWatch:
    """Notes the granted files that a program reads, and stops it before it first writes or sends.

    A program that has changed nothing can be killed at any time. This protects data from an
    honest program and is no security boundary: a hostile one can race it.
    """

    def __init__(self, spec: Spec, *, hold: bool) -> None:
        profile = spec.profile
        self.hold = hold
        self.held = asyncio.Event()  # a write or a connection waits for the call
        self.had_effect = False  # one was let through
        self._has_network = profile.network.is_enabled
        # By path in the sandbox: the path on this machine, and whether writes there last.
        self._roots = {
            spelling: (path, lasts)
            for paths, lasts in ((profile.read + profile.overlay, False), (profile.write, True))
            for path in paths
            for spelling in (path, os.path.realpath(path))
        } | {mount.target: (mount.source, True) for mount in spec.mounts if mount.writable}
        self._roots = {path: (kept, True) for path, kept in spec.private if kept} | self._roots
        self._stamps: dict[tuple[str, bool], _Stamp] = {}
        self._complete = True

    def observe(self, attempt: Attempt) -> bool:
        """True if the syscall must wait."""
        if attempt.name in ("bind", "listen"):
            return False
        try:
            effect = self._connects(attempt) if attempt.name == "connect" else self._note(attempt)
        except OSError:
            # PID 1 makes these two, and its memory is closed to the daemon.
            self._complete &= attempt.name in ("chdir", "execve")
            return False
        if effect and self.hold:
            self.held.set()
        self.had_effect |= effect and not self.hold
        return effect and self.hold

    def is_current(self) -> bool:
        """Whether all that it has read is as it was."""
        unchanged = (_stamp(*key) == then for key, then in self._stamps.items())
        return self._complete and all(unchanged)

    def _note(self, attempt: Attempt) -> bool:
        writes = False
        for inside, intent in file_syscalls.accesses(attempt):
            if (found := self._locate(inside)) is None:
                continue
            path, lasts = found
            if attempt.name.startswith("mkdir") and os.path.isdir(path):
                intent = "look"
            if lasts and intent in ("change", "name"):
                writes = True
            elif (key := (path, intent != "look")) not in self._stamps:
                self._complete &= len(self._stamps) < MAX_PATHS
                if self._complete:
                    stamp = self._stamps[key] = _stamp(*key)
                    self._complete = not (stamp[3:] and abs(time.time_ns() - stamp[3]) < _TICK_NS)
        return writes

    def _connects(self, attempt: Attempt) -> bool:
        address = file_syscalls.peek(attempt.pid, attempt.arguments[1])
        family = int.from_bytes(address[:2], sys.byteorder)
        if family == socket.AF_UNIX:
            return self._locate(os.fsdecode(address[2:110].partition(b"\0")[0])) is not None
        return self._has_network and family in (socket.AF_INET, socket.AF_INET6)

    def _locate(self, inside: str) -> tuple[str, bool] | None:
        """Where a granted path is on this machine, and whether writes to it last."""
        plain = os.path.normpath(inside)
        around = [root for root in self._roots if is_within(plain, root)]
        if not around or any(is_within(plain, own) for own in ("/proc", "/dev", "/scratch")):
            return None
        source, lasts = self._roots[root := max(around, key=len)]
        # `..` after a link does not lead where normpath says.
        rest = (inside if is_within(inside, root) else plain).removeprefix(root.rstrip("/"))
        return source.rstrip("/") + rest or "/", lasts


def _stamp(path: str, opened: bool) -> _Stamp:
    """A directory's entries count only if it was opened, as for a listing."""
    try:
        info = os.stat(path)
    except OSError as error:
        return error.errno or 0, os.path.islink(path)
    identity = info.st_dev, info.st_ino, info.st_mode
    if stat.S_ISDIR(info.st_mode) and not opened:
        return identity
    return *identity, info.st_ctime_ns, info.st_mtime_ns, info.st_size
