"""TCP connections as byte streams that hold no more than one chunk."""

import socket
import struct
from collections.abc import Callable
from contextlib import suppress

import anyio
from anyio.abc import ByteStream
from anyio.lowlevel import checkpoint

CHUNK_BYTES = 128 * 1024
# How a connection fails, with or without TLS.
BROKEN = (OSError, anyio.EndOfStream, anyio.BrokenResourceError, anyio.BusyResourceError)


class TcpStream(ByteStream):
    """Raises OSError as the socket does. `on_send` may raise to stop bytes from leaving."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connected
        self.on_send: Callable[[int], None] = lambda size: None
        self.on_receive: Callable[[int], None] = lambda size: None
        self.last_used = anyio.current_time()
        self.delivered = False  # all that the peer is expected to send has been passed on
        self._waiting = False
        self._unread = b""

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread
        self.delivered = False

    async def receive(self, max_bytes: int = CHUNK_BYTES) -> bytes:
        self.delivered = False
        await checkpoint()  # or a fast peer would keep every other call waiting
        data, self._unread = self._unread, b""
        while not data:
            try:
                if not (data := self.socket.recv(max_bytes)):
                    self.delivered = True
                    raise anyio.EndOfStream
                self.on_receive(len(data))
            except BlockingIOError:
                await self.wait_readable()
        self.last_used = anyio.current_time()
        return data

    async def wait_readable(self) -> None:
        self._waiting = True
        try:
            await anyio.wait_readable(self.socket)
        finally:
            self._waiting = False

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

    def is_drained(self) -> bool:
        """Whether nothing that the peer has sent is still on its way."""
        return self.delivered or (self._waiting and not self.is_readable())


def reset(connected: socket.socket) -> None:
    """Closes with a TCP reset, so that the peer cannot take a partial stream for a whole one."""
    with suppress(OSError), connected:
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


Filter = Callable[[bytes], bytes]


async def splice(
    client: ByteStream,
    server: ByteStream,
    first: tuple[bytes, bytes] = (b"", b""),
    filters: tuple[Filter | None, Filter | None] = (None, None),
) -> None:
    """Copies both ways until both end. In each pair, the client's side is first."""

    async def copy(source: ByteStream, sink: ByteStream, data: bytes, by: Filter | None) -> None:
        try:
            while True:
                data = data or await source.receive()
                try:
                    await sink.send(by(data) if by else data)
                except BROKEN:
                    return  # what the sink already sent must still be relayed
                data = b""
        except anyio.EndOfStream:
            try:
                await sink.send_eof()
            except NotImplementedError:  # TLS cannot close one direction
                both.cancel_scope.cancel()
            except OSError:
                pass

    async with anyio.create_task_group() as both:
        both.start_soon(copy, client, server, first[0], filters[0])
        both.start_soon(copy, server, client, first[1], filters[1])
