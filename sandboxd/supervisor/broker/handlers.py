"""The syscalls that only a sandbox without namespaces sends to its supervisor."""

import errno
import os
import socket
import struct
from collections.abc import Callable, Mapping
from typing import Any

from sandboxd.launcher import linux
from sandboxd.supervisor.broker import redirects
from sandboxd.supervisor.broker.dns import DnsRelay
from sandboxd.supervisor.broker.reading import Reading
from sandboxd.supervisor.broker.rights import Rights
from sandboxd.supervisor.broker.sockets import Sockets
from sandboxd.supervisor.files import Files, error
from sandboxd.supervisor.notifications import Syscall
from sandboxd.supervisor.operations import Handler, Operations

_CWD, _NOFOLLOW, _INT = linux.AT_FDCWD, 0x100, 0x7FFFFFFF


class Broker:
    def __init__(self, settings: Mapping[str, Any], dns: int, gateway: int) -> None:
        """`settings` are from sandbox/landlock/backend.py."""
        self.root: str = settings["root"]
        self.supervised: dict[int, str] = settings["supervised"]
        access = settings["access"] | {redirects.DIRECTORY: "write"}
        self.rights = Rights(self.root, access, settings["hidden_files"])
        self.dns = DnsRelay(socket.socket(fileno=dns))
        self._settings, self._gateway = settings, socket.socket(fileno=gateway)

    def handlers(self, files: Files, closing: Callable[[int], int]) -> dict[str, Handler]:
        settings, reading = self._settings, Reading(self.rights, closing)
        sources = {t: s or self.root + t for t, s in settings["sources"].items()} | {"": self.root}
        network = settings["loopback"], settings["ports"], self._gateway, self.dns
        sockets = Sockets(self.rights, files, sources, *network, closing)

        def open_(ops: Operations, call: Syscall, at: int, name: int, flags: int, mode: int) -> Any:
            opened = reading.open(call, call.path(at, name), flags & _INT)
            return opened or ops.open(call, at, name, flags, mode)

        return {
            "open": lambda ops, call, a: open_(ops, call, _CWD, *a[:3]),
            "openat": lambda ops, call, a: open_(ops, call, *a[:4]),
            "socket": lambda _, call, a: sockets.create(*a[:3]),
            "bind": lambda _, call, a: sockets.bind(call, *a[:3]),
            "listen": lambda _, call, a: sockets.listen(call, *a[:2]),
            "connect": lambda _, call, a: sockets.connect(call, *a[:3]),
            "chown": lambda ops, call, a: _chown(ops.to_change(call, _CWD, a[0], 0), *a[1:3]),
            "lchown": lambda ops, call, a: _chown(
                ops.to_change(call, _CWD, a[0], _NOFOLLOW), *a[1:3]
            ),
            "fchown": lambda ops, call, a: _chown(ops.to_change(call, a[0], None, 0), *a[1:3]),
            "fchownat": lambda ops, call, a: _chown(ops.to_change(call, *a[:2], a[4]), *a[2:4]),
            "utime": lambda ops, call, a: _touch(
                ops.to_change(call, _CWD, a[0], 0), _seconds(call, a[1])
            ),
            "utimes": lambda ops, call, a: _touch(
                ops.to_change(call, _CWD, a[0], 0), _times(call, a[1], 1000)
            ),
            "futimesat": lambda ops, call, a: _touch(
                ops.to_change(call, a[0], a[1] or None, 0), _times(call, a[2], 1000)
            ),
            "utimensat": lambda ops, call, a: _touch(
                ops.to_change(call, a[0], a[1] or None, a[3]), _times(call, a[2], 1)
            ),
            "removexattr": lambda ops, call, a: os.removexattr(
                ops.to_change(call, _CWD, a[0], 0), call.text(a[1])
            ),
            "lremovexattr": lambda ops, call, a: os.removexattr(
                ops.to_change(call, _CWD, a[0], _NOFOLLOW), call.text(a[1])
            ),
            "fremovexattr": lambda ops, call, a: os.removexattr(
                ops.to_change(call, a[0], None, 0), call.text(a[1])
            ),
        }


def _chown(link: str, *ids: int) -> None:
    uid, gid = (-1 if one & 0xFFFFFFFF == 0xFFFFFFFF else one & 0xFFFFFFFF for one in ids)
    os.chown(link, uid, gid)


def _numbers(call: Syscall, pointer: int, count: int) -> tuple[int, ...]:
    if len(data := call.read(pointer, 8 * count)) < 8 * count:
        raise error(errno.EFAULT)
    return struct.unpack(f"{count}q", data)


def _seconds(call: Syscall, pointer: int) -> list[int] | None:
    return [part for one in _numbers(call, pointer, 2) for part in (one, 0)] if pointer else None


def _times(call: Syscall, pointer: int, nanoseconds: int) -> list[int] | None:
    if not pointer:
        return None
    accessed, fraction, modified, other = _numbers(call, pointer, 4)
    return [accessed, fraction * nanoseconds, modified, other * nanoseconds]


def _touch(link: str, times: list[int] | None) -> None:
    try:
        linux.utimensat(link, struct.pack("4q", *times) if times else None)
    except struct.error:
        raise error(errno.EINVAL) from None
