"""A TCP connection as a byte stream that holds no buffer of its own."""

import socket
import struct
from collections.abc import Callable
from contextlib import suppress

import anyio
from anyio.abc import ByteStream
from anyio.lowlevel import checkpoint

CHUNK_BYTES = 128 * 1024


class Wire(ByteStream):
    """Raises OSError as the socket does. `on_send` may raise to stop bytes from leaving."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connected
        self.on_send: Callable[[int], None] = lambda size: None
        self.on_receive: Callable[[int], None] = lambda size: None
        self.last_used = anyio.current_time()
        self.in_hand = True  # whether bytes taken from here may still be on their way
        self._unread = b""

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    async def receive(self, max_bytes: int = CHUNK_BYTES) -> bytes:
        await checkpoint()  # or a fast peer would keep every other call waiting
        data, self._unread = self._unread, b""
        while not data:
            self.in_hand = False
            try:
                if not (data := self.socket.recv(max_bytes)):
                    raise anyio.EndOfStream
                self.on_receive(len(data))
            except BlockingIOError:
                await anyio.wait_readable(self.socket)
        self.in_hand, self.last_used = True, anyio.current_time()
        return data

    async def send(self, item: bytes) -> None:
        self.on_send(len(item))
        rest = memoryview(item)
        while rest:
            try:
                rest = rest[self.socket.send(rest, socket.MSG_NOSIGNAL) :]
                self.last_used = anyio.current_time()
            except BlockingIOError:
                await anyio.wait_writable(self.socket)

    async def send_eof(self) -> None:
        self.socket.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        self.socket.close()

    def is_readable(self) -> bool:
        """Whether bytes, the end of the stream or an error are waiting."""
        try:
            self.socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return bool(self._unread) or not isinstance(error, BlockingIOError)
        return True


def reset(connected: socket.socket) -> None:
    """Closes so that the peer sees an error, and cannot take what it got for the whole."""
    with suppress(OSError), connected:
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
