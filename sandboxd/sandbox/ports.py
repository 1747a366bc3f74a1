"""Publishes ports of a sandbox on the machine's loopback, and tells which it listens on."""

import asyncio
import errno
import os
import socket
import sys
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any

import anyio

from sandboxd.base.report import DenialKind, Denials
from sandboxd.egress.tcp_stream import BROKEN, TcpStream, reset
from sandboxd.policy.advice import set_list
from sandboxd.sandbox.backend import SandboxHandles

MAX_CONNECTIONS = 128  # for each port; more wait in the kernel's queue
_LISTENING = b"0A"

StartTask = Callable[[Callable[[socket.socket], Coroutine[Any, Any, None]], socket.socket], None]


class PublishedPorts:
    """`grants` are pairs of a port outside and a port inside."""

    def __init__(
        self,
        grants: Sequence[tuple[int, int]],
        connect: Callable[[int], Awaitable[socket.socket]],
        start_task: StartTask,
        denials: Denials,
    ) -> None:
        self._inside = dict(grants)
        self._connect, self._start_task, self._denials = connect, start_task, denials
        self._listeners: dict[int, list[socket.socket]] = {}

    def open(self, port: int) -> bool:
        """Whether a port inside has a grant. Only a sandbox that uses it takes the one outside."""
        wanted = [outside for outside, inside in self._inside.items() if inside == port]
        for outside in wanted:
            if outside not in self._listeners:
                self._listen(outside, port)
        return bool(wanted)

    def open_all(self) -> None:
        for port in self._inside.values():
            self.open(port)

    def outside(self, port: int) -> list[int]:
        return [outside for outside in self._listeners if self._inside[outside] == port]

    def close(self) -> None:
        """Frees the ports at once, for the next call. Open connections go on."""
        self._inside = {}
        while self._listeners:
            for listener in self._listeners.popitem()[1]:
                anyio.notify_closing(listener)
                listener.close()

    def _listen(self, outside: int, inside: int) -> None:
        made = []
        try:
            made.append(socket.create_server(("127.0.0.1", outside)))
            made.append(socket.create_server(("::1", outside), family=socket.AF_INET6))
        except OSError as error:
            # Without IPv6 one is enough. But `localhost` must not lead to another program.
            if not made or error.errno == errno.EADDRINUSE:
                for listener in made:
                    listener.close()
                other = set_list("publish", f"{outside % 10000 + 20000}:{inside}")
                cause = os.strerror(error.errno or 0)
                hint = f"port {outside} outside cannot be used ({cause}); free it, or {other}"
                return self._denials.add(DenialKind.NETWORK, f"port {inside}", hint)
        self._listeners[outside] = made
        for listener in made:
            listener.setblocking(False)
            self._start_task(self._accept, listener)
        return None

    async def _accept(self, listener: socket.socket) -> None:
        room = asyncio.Semaphore(MAX_CONNECTIONS)
        async with anyio.create_task_group() as tasks:
            while listener.fileno() >= 0:
                try:
                    port = self._inside[listener.getsockname()[1]]
                    await anyio.wait_readable(listener)
                    client = listener.accept()[0]
                except (OSError, anyio.ClosedResourceError):
                    await anyio.sleep(0.05)  # such as when descriptors have run out
                else:
                    tasks.start_soon(self._relay, client, port, room)
                    await room.acquire()

    async def _relay(self, client: socket.socket, port: int, room: asyncio.Semaphore) -> None:
        with client:
            try:
                with await self._connect(port) as server:
                    near, far = TcpStream(client), TcpStream(server)
                    async with anyio.create_task_group() as both:
                        both.start_soon(_copy, near, far)
                        await _copy(far, near)
            except* BROKEN:
                reset(client)
            finally:
                room.release()


async def _copy(source: TcpStream, sink: TcpStream) -> None:
    async for chunk in source:
        await sink.send(chunk)
    with suppress(OSError):
        await sink.send_eof()


def listening(handles: SandboxHandles) -> set[int]:
    """The TCP ports that are listened on in a sandbox."""
    ports, proc = set(), handles.proc
    # Without a network namespace, only those on its own address.
    own = b"%08X:" % int.from_bytes(socket.inet_aton(handles.loopback), sys.byteorder)
    for name in ("1/net/tcp", "1/net/tcp6") if proc is not None else ():
        with suppress(OSError), open(os.open(name, os.O_RDONLY, dir_fd=proc), "rb") as table:
            table.readline()
            for _, address, _, state, *_ in map(bytes.split, table):
                if state != _LISTENING:  # those come first
                    break
                if own in address or not handles.listeners.brokered:
                    ports.add(int(address.rpartition(b":")[2], 16))
    return ports
