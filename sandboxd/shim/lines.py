"""Serves MCP over a stream that has one message, or one batch, on each line."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from mcp.server.stdio import stdio_server

from sandboxd.client.asynchronous import AsyncConnector
from sandboxd.rpc.v1.caller_pb2 import Caller
from sandboxd.shim import framing
from sandboxd.shim.payloads import Json
from sandboxd.shim.server import Shim

Send = Callable[[bytes], Awaitable[None]]


async def serve(
    daemon: AsyncConnector, caller: Caller, given: AsyncIterator[bytes], send: Send
) -> None:
    lines: Any = _Lines(given, send)
    shim = Shim(daemon, caller)
    try:
        async with stdio_server(lines, lines) as (incoming, outgoing):
            await shim.run(incoming, outgoing, shim.create_initialization_options())
    finally:
        shim.close()
        await daemon.aclose()


async def read(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    """Of any length, which `readline` does not allow."""
    pieces: list[bytes] = []
    while data := await reader.read(1 << 16):
        *ends, rest = data.split(b"\n")
        for end in ends:
            line, pieces = b"".join([*pieces, end, b"\n"]), []
            yield line
        pieces.append(rest)
    if any(pieces):
        yield b"".join(pieces)


@dataclass
class _Batch:
    unanswered: list[object]
    replies: list[Json]


class _Lines:
    """Standard input and output as the SDK's transport uses them: one valid message a line."""

    def __init__(self, incoming: AsyncIterator[bytes], send: Send) -> None:
        self._incoming, self._send = incoming, send
        self._revision: object = None
        self._batches: list[_Batch] = []

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for line in self._incoming:
            if line.isspace():
                continue
            frame = framing.read(line.decode(errors="replace").encode(), self._revision)
            if frame.is_batch:
                ids = [message["id"] for message in frame.messages if framing.is_request(message)]
                self._batches.append(_Batch(ids, frame.errors))
            elif frame.errors:
                await self._write(framing.encode(frame.errors[0]) + b"\n")
            for message in frame.messages:
                method, params = message.get("method"), message.get("params")
                if method == "initialize" and params:
                    self._revision = params.get("protocolVersion")
                elif method == "notifications/cancelled" and params:
                    self._settle(params.get("requestId"))  # it will get no reply
                yield framing.encode(message)
            await self.flush()

    async def write(self, line: str) -> None:
        if self._batches:
            message = json.loads(line)
            if "method" not in message and (batch := self._settle(message.get("id"))):
                batch.replies.append(message)
                return
        await self._write(line.encode())

    async def flush(self) -> None:
        """Sends the replies of each batch that has them all."""
        done = [batch for batch in self._batches if not batch.unanswered]
        self._batches = [batch for batch in self._batches if batch.unanswered]
        for batch in done:
            if batch.replies:
                await self._write(framing.encode(batch.replies) + b"\n")

    def _settle(self, request_id: object) -> _Batch | None:
        for batch in self._batches:
            if request_id in batch.unanswered:
                batch.unanswered.remove(request_id)
                return batch
        return None

    async def _write(self, line: bytes) -> None:
        await self._send(framing.with_surrogates(line))
