"""The stdio transport: a line of JSON for each message, read in bounded time and memory."""

import json
import logging
from collections.abc import AsyncIterator
from contextlib import suppress

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream

from sandboxd.base.text import printable
from sandboxd.call.connection import Json
from sandboxd.sandbox.pipes import PIPE_CLOSED
from sandboxd.servers.failure import ProtocolError
from sandboxd.servers.protocol.messages import Throttle, extended, parse

_MAX_UNSENT = 1024
_MAX_NOISE_LOGGED = 20

log = logging.getLogger(__name__)


class StdioTransport:
    """Run `write` in a task of its own."""

    def __init__(self, name: str, stdin: ByteSendStream, stdout: ByteReceiveStream) -> None:
        self._name, self._stdin, self._stdout = name, stdin, stdout
        self._outbox, self._unsent = anyio.create_memory_object_stream[bytes](_MAX_UNSENT)
        self._noise = self._last_size = 0
        self._throttle = Throttle()

    def send(self, message: Json) -> None:
        try:
            self._outbox.send_nowait(json.dumps(message).encode() + b"\n")
        except anyio.WouldBlock:
            raise ProtocolError("does not read its input") from None
        except PIPE_CLOSED:
            pass

    async def write(self) -> None:
        with self._unsent, self._outbox, suppress(*PIPE_CLOSED):
            async for line in self._unsent:
                await self._stdin.send(line)

    async def messages(self) -> AsyncIterator[Json]:
        pending = bytearray()
        with suppress(*PIPE_CLOSED):
            async for chunk in self._stdout:
                *ends, rest = chunk.split(b"\n")
                for end in ends:
                    line, pending = bytes(extended(pending, end)), bytearray()
                    if message := self._read(line):
                        yield message
                    await self._throttle.wait()
                extended(pending, rest)
            if message := self._read(bytes(pending)):
                yield message

    def wasted(self) -> None:
        self._throttle.charge(self._last_size)

    def _read(self, line: bytes) -> Json | None:
        noise, message = parse(line)
        if noise.strip() and self._noise < _MAX_NOISE_LOGGED:
            self._noise += 1
            text = printable(noise[:200].decode(errors="replace").strip())
            log.warning("server %r printed noise on stdout: %s", self._name, text)
        self._last_size = len(line)
        if message is None:
            self.wasted()
        return message
