"""The daemon's ends of a tool's standard streams."""

import asyncio
import os
from collections.abc import Callable

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream

from sandboxd.egress.redact import Redactor

PIPE_CLOSED = (anyio.BrokenResourceError, anyio.ClosedResourceError)
TAIL_BYTES = 8192


class _End:
    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._fd = fd
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._unwatch: Callable[[int], object] | None = None
        self._tool_is_dead = False

    def tool_died(self) -> None:
        """From now on nothing waits, whoever else may have come to hold the other end."""
        self._tool_is_dead = True
        self._wake()

    def close(self) -> None:
        if self._fd >= 0:
            self._wake()
            os.close(self._fd)
            self._fd = -1

    async def aclose(self) -> None:
        self.close()

    async def _wait(self, watch: Callable[..., object], unwatch: Callable[[int], object]) -> None:
        self._waiter, self._unwatch = self._loop.create_future(), unwatch
        watch(self._fd, self._wake)
        try:
            await self._waiter
        finally:
            self._wake()

    def _wake(self) -> None:
        if self._unwatch:
            self._unwatch(self._fd)
            self._unwatch = None
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Reader(_End, ByteReceiveStream):
    redactor: Redactor | None = None
    received_bytes = 0
    tail = b""  # the end of what was received, which may say why the tool failed
    _flowing = False

    async def receive(self, max_bytes: int = 65536) -> bytes:
        while chunk := await self._read(max_bytes):
            self.received_bytes += len(chunk)
            if chunk := self.redactor.feed(chunk) if self.redactor else chunk:
                self.tail = (self.tail + chunk[-TAIL_BYTES:])[-TAIL_BYTES:]
                return chunk
        if self.redactor and (rest := self.redactor.flush()):
            return rest
        raise anyio.EndOfStream

    async def _read(self, max_bytes: int) -> bytes:
        if self._flowing:  # a flood must leave other calls their turn
            await anyio.lowlevel.checkpoint()
        self._flowing = True
        while self._fd >= 0:
            try:
                return os.read(self._fd, max_bytes)
            except BlockingIOError:
                if self._tool_is_dead:
                    return b""
            await self._wait(self._loop.add_reader, self._loop.remove_reader)
        raise anyio.ClosedResourceError


class Writer(_End, ByteSendStream):
    async def send(self, item: bytes) -> None:
        rest = memoryview(item)
        while rest:
            if self._fd < 0:
                raise anyio.ClosedResourceError
            if self._tool_is_dead:
                raise anyio.BrokenResourceError
            try:
                rest = rest[os.write(self._fd, rest) :]
            except BlockingIOError:
                await self._wait(self._loop.add_writer, self._loop.remove_writer)
            except BrokenPipeError:
                raise anyio.BrokenResourceError from None
