"""Stands in for the tool's UDP sockets, which could otherwise send anywhere."""

import os
import select
import socket
from contextlib import suppress

MAX_SOCKETS = 256
_NAME = b"\0sandboxd-dns"  # the tracer shows this as the name server's address


class DnsRelay:
    """Whatever is sent on a stand-in goes to the daemon's DNS server."""

    def __init__(self, server: socket.socket) -> None:
        self._server, self._count = server, 0
        self._ends: dict[int, tuple[socket.socket, int]] = {}  # ours, and the inode of the tool's
        self._asked: dict[bytes, tuple[socket.socket, bytes]] = {}  # by the id that we gave a query
        self.events = select.epoll()
        self.events.register(server, select.EPOLLIN)

    def __contains__(self, inode: int) -> bool:
        return any(inode == theirs for _, theirs in self._ends.values())

    def stand_in(self) -> socket.socket:
        """On this kind of socket, the kernel ignores the address in a send."""
        if len(self._ends) >= MAX_SOCKETS:
            self._ends.pop(next(iter(self._ends)))[0].close()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        for end in (ours, theirs):
            end.bind(_NAME + os.urandom(12))
        ours.setblocking(False)
        self._ends[ours.fileno()] = ours, os.fstat(theirs.fileno()).st_ino
        self.events.register(ours, select.EPOLLIN | select.EPOLLRDHUP)
        return theirs

    def relay(self) -> None:
        for fd, happened in self.events.poll(0):
            with suppress(OSError):  # as if the datagram were lost
                self._answer() if fd == self._server.fileno() else self._ask(fd, happened)

    def _ask(self, fd: int, happened: int) -> None:
        end, query = self._ends[fd][0], b""
        with suppress(ConnectionError):
            query = end.recv(512)
        if not query:
            if happened & select.EPOLLRDHUP:  # or else it was an empty datagram
                self._ends.pop(fd)[0].close()
            return
        self._count = (self._count + 1) % 4096
        self._asked[ours := self._count.to_bytes(2)] = end, query[:2]
        self._server.send(ours + query[2:], socket.MSG_DONTWAIT)

    def _answer(self) -> None:
        answer = self._server.recv(4096, socket.MSG_DONTWAIT)
        if asked := self._asked.pop(answer[:2], None):
            asked[0].send(asked[1] + answer[2:], socket.MSG_NOSIGNAL)
