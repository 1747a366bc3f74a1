"""The stdio transport: a line of JSON for each message, read in bounded time and memory."""

import json
import logging
import math
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream

from sandboxd.base.text import printable
from sandboxd.call.connection import Json
from sandboxd.parsing.arguments import MAX_DEPTH, too_deep
from sandboxd.sandbox.pipes import PIPE_CLOSED
from sandboxd.servers.failure import SECONDS_PER_BYTE, ProtocolError

MAX_MESSAGE_BYTES = 32 << 20

# Parsed, a value takes up to 30 times the space that it takes as text.
_MAX_VALUES = 2_000_000
_MAX_UNSENT = 1024
_MAX_ID_LENGTH = 256
_MAX_NOISE_LOGGED = 20
_SECONDS_PER_LINE = 50e-6
_OBJECT = re.compile(rb'\{\s*"')

log = logging.getLogger(__name__)


class StdioTransport:
    """Run `write` in a task of its own."""

    def __init__(self, name: str, stdin: ByteSendStream, stdout: ByteReceiveStream) -> None:
        self._name, self._stdin, self._stdout = name, stdin, stdout
        self._outbox, self._unsent = anyio.create_memory_object_stream[bytes](_MAX_UNSENT)
        self._noise = self._last_size = 0
        self._owed_seconds = 0.0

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
                    line, pending = bytes(_extended(pending, end)), bytearray()
                    if message := self._read(line):
                        yield message
                    if self._owed_seconds > 0.01:
                        await anyio.sleep(self._owed_seconds)
                        self._owed_seconds = 0.0
                _extended(pending, rest)
            if message := self._read(bytes(pending)):
                yield message

    def wasted(self) -> None:
        self._owed_seconds += _SECONDS_PER_LINE + self._last_size * SECONDS_PER_BYTE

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


def parse(line: bytes) -> tuple[bytes, Json | None]:
    """The noise and the message in a line. Noise with no newline runs into the next message."""
    if not (start := _OBJECT.search(line)) or b'"jsonrpc"' not in line:
        return line, None
    text = line[start.start() :]
    if _too_many_values(text):
        raise ProtocolError(f"sent a message of more than {_MAX_VALUES:,} values")
    if too_deep(text):
        raise ProtocolError(f"sent a message nested more than {MAX_DEPTH} deep")
    try:
        message = json.loads(
            text.decode(errors="replace"), parse_constant=_finite, parse_float=_finite
        )
    except ValueError:
        return line, None
    if "method" in message:
        if not isinstance(message.get("params"), dict):
            message["params"] = {}
        sound = isinstance(message["method"], str) and _is_id(message.get("id", 0))
    else:
        sound = _is_id(message.get("id"))
    return (line[: start.start()], message) if sound else (line, None)


def _extended(pending: bytearray, more: bytes) -> bytearray:
    if len(pending) + len(more) > MAX_MESSAGE_BYTES:
        raise ProtocolError("sent a message over 32 MiB")
    pending += more
    return pending


def _too_many_values(text: bytes) -> bool:
    def marks(data: bytes) -> int:
        return sum(map(data.count, (b",", b"[", b"{", b'"')))

    if marks(text) <= _MAX_VALUES:
        return False
    # With escapes gone, every second piece between quotes lies outside the strings.
    bare = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    if bare.count(b'"') > 2 * _MAX_VALUES:
        return True
    return marks(b"".join(bare.split(b'"')[::2])) > _MAX_VALUES


def _finite(text: str) -> float | None:
    """JSON has no NaN or infinity, though Python writes them. JavaScript writes null."""
    return number if math.isfinite(number := float(text)) else None


def _is_id(value: Any) -> bool:
    return isinstance(value, int | str) and len(str(value)) <= _MAX_ID_LENGTH
