"""TCP connections as byte streams that hold no more than one chunk."""

import math
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

import anyio
from anyio.abc import ByteStream
from anyio.lowlevel import checkpoint

from sandboxd.egress.splice_pipe import SinkError, SplicePipe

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

    async def pass_on(self, sink: "TcpStream", limit: float = math.inf) -> bool:
        """Moves `limit` bytes, or all, inside the kernel. False, and nothing moved, if it cannot.

        Raises EndOfStream, and SinkError.
        """
        if self._unread or not (pipe := SplicePipe.take()):
            return False
        with pipe:
            while limit:
                await checkpoint()
                try:
                    size = pipe.fill(self.socket, limit)
                except BlockingIOError:
                    await self.wait_readable()
                    continue
                if not size:
                    self.delivered = True
                    raise anyio.EndOfStream
                self.on_receive(size)
                sink.on_send(size)
                await pipe.empty(sink.socket, size)
                self.last_used = sink.last_used = anyio.current_time()
                limit -= size
        return True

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


async def copy_both_ways(
    client: ByteStream,
    server: ByteStream,
    first: tuple[bytes, bytes] = (b"", b""),
    filters: tuple[Filter | None, Filter | None] = (None, None),
) -> None:
    """Until both ways have ended. In each pair, the client's side is first."""

    async def copy(source: ByteStream, sink: ByteStream, data: bytes, by: Filter | None) -> None:
        try:
            while True:
                data = data or await source.receive()
                try:
                    await sink.send(by(data) if by else data)
                except BROKEN:
                    return  # what the sink already sent must still be relayed
                is_bulk, data = len(data) >= CHUNK_BYTES // 2 and not by, b""
                if is_bulk and isinstance(source, TcpStream) and isinstance(sink, TcpStream):
                    await source.pass_on(sink)
        except SinkError:
            return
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
