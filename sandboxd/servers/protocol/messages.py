"""Parses a server's messages in bounded time and memory, whichever transport brought them."""

import json
import math
import re
from typing import Any

import anyio

from sandboxd.call.connection import Json
from sandboxd.parsing.arguments import MAX_DEPTH, too_deep
from sandboxd.servers.failure import SECONDS_PER_BYTE, ProtocolError

MAX_MESSAGE_BYTES = 32 << 20

# Parsed, a value takes up to 30 times the space that it takes as text.
_MAX_VALUES = 2_000_000
_MAX_ID_LENGTH = 256
_SECONDS_PER_LINE = 50e-6
_OBJECT = re.compile(rb'\{\s*"')


class Throttle:
    """Slows the reading of what nobody asked for, so that a flood costs the daemon little."""

    def __init__(self) -> None:
        self._owed_seconds = 0.0

    def charge(self, size: int, lines: float = 1) -> None:
        self._owed_seconds += lines * _SECONDS_PER_LINE + size * SECONDS_PER_BYTE

    async def wait(self) -> None:
        if self._owed_seconds > 0.01:
            seconds, self._owed_seconds = self._owed_seconds, 0.0
            await anyio.sleep(seconds)


def extended(pending: bytearray, more: bytes) -> bytearray:
    if len(pending) + len(more) > MAX_MESSAGE_BYTES:
        raise ProtocolError("sent a message over 32 MiB")
    pending += more
    return pending


def parse(line: bytes) -> tuple[bytes, Json | None]:
    """The noise and the message in a line. Noise with no newline runs into the next message."""
    if not (start := _OBJECT.search(line)) or b'"jsonrpc"' not in line:
        return line, None
    message = load(line[start.start() :])
    return (line[: start.start()], message) if _is_message(message) else (line, None)


def parse_body(body: bytes) -> list[Json]:
    """The messages in an HTTP body or an event. 2025-03-26 allows a batch there."""
    found = load(body)
    return list(filter(_is_message, found if isinstance(found, list) else [found]))


def load(text: bytes) -> Any:
    """None if it is not JSON. Raises ProtocolError past a limit."""
    if _too_many_values(text):
        raise ProtocolError(f"sent a message of more than {_MAX_VALUES:,} values")
    if too_deep(text):
        raise ProtocolError(f"sent a message nested more than {MAX_DEPTH} deep")
    try:
        decoded = text.decode("utf-8-sig", "replace")
        return json.loads(decoded, parse_constant=_finite, parse_float=_finite)
    except ValueError:
        return None


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict):
        return False
    if "method" not in message:
        return _is_id(message.get("id"))
    if not isinstance(message.get("params"), dict):
        message["params"] = {}
    return isinstance(message["method"], str) and _is_id(message.get("id", 0))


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
