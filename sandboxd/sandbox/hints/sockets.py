"""Notes the unix sockets that a tool connects to, and the ports that it serves on."""

import os
import socket
import sys
from collections.abc import Callable

from cachetools import LRUCache

from sandboxd.policy.advice import set_list
from sandboxd.sandbox.syscalls.file_syscalls import absolute, peek
from sandboxd.sandbox.syscalls.seccomp import Attempt

SYSCALLS = frozenset({"bind", "connect", "listen"})
_MAX_NOTED = 64


def unreachable(port: int, inside: str = "run the client in the same call") -> str:
    return (
        "the tool listens there, but the sandbox has a network of its own, which nothing outside "
        f"can reach; {inside}. To open it to this machine, {set_list('publish', str(port))}"
    )


class Sockets:
    """This only watches, and each syscall goes on as it would."""

    def __init__(self, publish: Callable[[int], bool]) -> None:
        """`publish` is told of each port that is bound, and says whether it has a grant."""
        self._publish = publish
        self.on_listen: Callable[[int], object] | None = None
        self._bound: LRUCache[tuple[int, int], int] = LRUCache(_MAX_NOTED)  # by thread, descriptor
        # By port or path: whether the tool both serves and uses it.
        self._own: LRUCache[int | str, bool] = LRUCache(4 * _MAX_NOTED)
        self._ports: list[int] = []
        self._paths: list[str] = []

    def observe(self, attempt: Attempt) -> None:
        """Raises OSError."""
        key = attempt.pid, attempt.arguments[0]
        if attempt.name == "listen":
            port = self._bound.pop(key, 0)
            if port and port not in self._ports and len(self._ports) < _MAX_NOTED:
                self._ports.append(port)
                if self.on_listen:
                    self.on_listen(port)
            return
        address = peek(attempt.pid, attempt.arguments[1])[: min(attempt.arguments[2], 110)]
        family = int.from_bytes(address[:2], sys.byteorder)
        if family in (socket.AF_INET, socket.AF_INET6):
            port = int.from_bytes(address[2:4], "big")
            if attempt.name == "bind":
                self._bound[key] = 0 if self._publish(port) else port
            elif port in self._ports:
                self._own[port] = True
        elif family == socket.AF_UNIX and (name := address[2:].partition(b"\0")[0]):
            path = os.path.normpath(absolute(attempt.pid, None, os.fsdecode(name)))
            if attempt.name == "bind":
                self._own[path] = True
            elif path not in self._paths:
                self._paths = [*self._paths[-_MAX_NOTED:], path]

    def is_own(self, address: int | str) -> bool:
        """Of a path that the tool serves on, or a port of its own that it has connected to."""
        return address in self._own

    def forget_ports(self) -> None:
        self._ports.clear()

    def drain(self) -> tuple[list[str], list[int]]:
        """Since the last time: others' sockets that it tried, and ports that had no client."""
        paths, ports, self._paths, self._ports = self._paths, self._ports, [], []
        return [p for p in paths if not self.is_own(p)], [p for p in ports if not self.is_own(p)]
