"""JSON-RPC over a stranger's pipes, in bounded time and memory."""

import json
import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from sandboxd.policy.arguments import MAX_DEPTH, too_deep
from sandboxd.text import printable
from sandboxd.tools.caller import Json
from sandboxd.tools.execution import PIPE_CLOSED
from sandboxd.tools.servers.failure import SECONDS_PER_BYTE, Fault

MAX_MESSAGE_BYTES = 32 << 20
METHOD_NOT_FOUND = -32601
PROGRESS = "notifications/progress"
# Parsed, a value takes up to 30 times the space that it takes as text.
_MAX_VALUES = 2_000_000
_MAX_UNSENT = 1024
_MAX_ID_LENGTH = 256
_MAX_NOISE_LOGGED = 20
_SECONDS_PER_LINE = 50e-6
_OBJECT = re.compile(rb'\{\s*"')

log = logging.getLogger(__name__)


class Peer:
    """`unclaimed` sees each request and notification first, and says whether it dealt with it.

    The rest go to the exchange that they are about or, since only progress says which that is,
    to the latest call.
    """

    def __init__(self, name: str, unclaimed: Callable[[Json], bool]) -> None:
        self._name = name
        self._unclaimed = unclaimed
        self._ids = count(1)
        self._waiting: dict[int, MemoryObjectSendStream[Json]] = {}
        self._calls: list[int] = []
        self._outbox, self._unsent = anyio.create_memory_object_stream[bytes](_MAX_UNSENT)
        self._noise = 0
        self.ended = anyio.Event()
        self.fault: Fault | None = None

    def send(self, message: Json) -> None:
        """Never waits, so no cancellation can leave half a message in the pipe."""
        try:
            self._outbox.send_nowait(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        except anyio.WouldBlock:
            self.close(Fault("does not read its input"))
        except PIPE_CLOSED:
            pass

    def post(self, method: str, params: Json) -> int:
        """Sends a request whose reply is of no interest."""
        self.send({"id": (number := next(self._ids)), "method": method, "params": params})
        return number

    def cancel(self, number: int) -> None:
        self.send({"method": "notifications/cancelled", "params": {"requestId": number}})

    def refuse(self, request: Json, why: str) -> None:
        self.send({"id": request["id"], "error": {"code": METHOD_NOT_FOUND, "message": why}})

    @contextmanager
    def exchange(
        self, method: str, params: Json, *, is_call: bool = False
    ) -> Iterator[MemoryObjectReceiveStream[Json]]:
        """Sends a request. The stream ends with its reply, or without if the server is gone."""
        number = next(self._ids)
        if is_call:
            self._calls.append(number)
            params = params | {"_meta": params.get("_meta", {}) | {"progressToken": number}}
        sender, messages = anyio.create_memory_object_stream[Json]()
        with sender, messages:
            if self.ended.is_set():
                sender.close()
            self._waiting[number] = sender
            self.send({"id": number, "method": method, "params": params})
            try:
                yield messages
            finally:
                if is_call:
                    self._calls.remove(number)
                if self._waiting.pop(number, None):
                    self.cancel(number)

    def end_input(self) -> None:
        self._outbox.close()

    async def write(self, stdin: ByteSendStream) -> None:
        with self._unsent, self._outbox, suppress(*PIPE_CLOSED):
            async for line in self._unsent:
                await stdin.send(line)
            await stdin.aclose()

    async def read(self, stdout: ByteReceiveStream) -> None:
        pending, owed = bytearray(), 0.0
        try:
            async for chunk in stdout:
                *ends, rest = chunk.split(b"\n")
                for end in ends:
                    line, pending = bytes(_extended(pending, end)), bytearray()
                    if not await self._take(line):
                        owed += _SECONDS_PER_LINE + len(line) * SECONDS_PER_BYTE
                    if owed > 0.01:
                        await anyio.sleep(owed)
                        owed = 0.0
                _extended(pending, rest)
            await self._take(bytes(pending))
        except Fault as fault:
            self.close(fault)
        except PIPE_CLOSED:
            pass
        finally:
            self.close()

    def close(self, fault: Fault | None = None) -> None:
        self.ended.set()
        self.fault = self.fault or fault
        for sender in self._waiting.values():
            sender.close()

    async def _take(self, line: bytes) -> bool:
        """Whether somebody was waiting for it."""
        noise, message = parse(line)
        if noise.strip() and self._noise < _MAX_NOISE_LOGGED:
            self._noise += 1
            text = printable(noise[:200].decode(errors="replace").strip())
            log.warning("server %r printed noise on stdout: %s", self._name, text)
        if message is None:
            return False
        if "method" not in message:
            sender = self._waiting.pop(_number(message["id"]), None)
        elif self._unclaimed(message):
            return False
        elif message["method"] == PROGRESS:
            sender = self._waiting.get(_number(message["params"].pop("progressToken", None)))
        else:
            sender = next(filter(None, map(self._waiting.get, reversed(self._calls))), None)
        if sender:
            with suppress(*PIPE_CLOSED):
                await sender.send(message)
                return True
        if "method" in message and "id" in message:
            self.refuse(message, "no call is in progress, so nobody can be asked")
        return False


def parse(line: bytes) -> tuple[bytes, Json | None]:
    """The noise and the message in a line. Noise with no newline runs into the next message."""
    if not (start := _OBJECT.search(line)) or b'"jsonrpc"' not in line:
        return line, None
    text = line[start.start() :]
    if _too_many_values(text):
        raise Fault(f"sent a message of more than {_MAX_VALUES:,} values")
    if too_deep(text):
        raise Fault(f"sent a message nested more than {MAX_DEPTH} deep")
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
        raise Fault("sent a message over 32 MiB")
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


def _number(value: Any) -> int:
    return value if type(value) is int else 0
