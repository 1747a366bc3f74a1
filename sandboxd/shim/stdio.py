"""MCP over standard input and output, which front ends (front.py) relay through a unix socket."""

import asyncio
import json
import logging
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import closing, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import anyio
from mcp.server.stdio import stdio_server

from sandboxd.base.paths import Dirs
from sandboxd.client.asynchronous import AsyncConnector
from sandboxd.client.connector import Connector
from sandboxd.rpc.v1.caller_pb2 import Caller
from sandboxd.shim import framing, front
from sandboxd.shim.payloads import Json
from sandboxd.shim.server import Shim, log_to

log = logging.getLogger(__name__)

_front: ContextVar[asyncio.StreamWriter] = ContextVar("front")


def serve_all(dirs: Dirs, listener: socket.socket) -> None:
    """Returns when the last front end has left."""

    async def accept_all() -> None:
        present = 0

        async def serve(connection: socket.socket) -> None:
            nonlocal present
            await _serve_front(dirs, connection)
            if not (present := present - 1):
                tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            while True:
                await anyio.wait_readable(listener)
                present += 1
                tasks.start_soon(serve, listener.accept()[0])

    log_to(_FrontsStderr())
    anyio.run(accept_all)


def serve_one(dirs: Dirs, connection: socket.socket) -> None:
    log_to(sys.stderr)
    anyio.run(_serve_front, dirs, connection)


async def _serve_front(dirs: Dirs, connection: socket.socket) -> None:
    """Raises nothing, since one front end's trouble must not end the others."""
    reader, writer = await asyncio.open_unix_connection(sock=connection)
    _front.set(writer)
    incoming = _read_lines(reader)
    with closing(writer):
        try:
            if hello := await anext(incoming, b""):
                writer.write(front.READY)
                caller = Caller.FromString(bytes.fromhex(hello.decode()))
                await _serve(AsyncConnector(Connector(dirs)), caller, _Lines(incoming, writer))
                writer.write(front.DONE)
        except* ConnectionError:
            pass  # the front end has gone
        except* Exception:
            log.exception("the shim failed")
    with suppress(OSError):
        await writer.wait_closed()


async def _serve(daemon: AsyncConnector, caller: Caller, lines: Any) -> None:
    shim = Shim(daemon, caller)
    try:
        async with stdio_server(lines, lines) as (incoming, outgoing):
            await shim.run(incoming, outgoing, shim.create_initialization_options())
    finally:
        shim.close()
        await daemon.aclose()


async def _read_lines(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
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


class _FrontsStderr:
    """The standard error of the front end whose request is being served."""

    def write(self, text: str) -> None:
        if (writer := _front.get(None)) and not writer.is_closing():
            lines = text.encode(errors="backslashreplace").splitlines()
            writer.write(b"".join(front.LOG + line + b"\n" for line in lines))
        else:
            sys.stderr.write(text)


@dataclass
class _Batch:
    unanswered: list[object]
    replies: list[Json]


class _Lines:
    """Standard input and output as the SDK's transport uses them: one valid message a line."""

    def __init__(self, incoming: AsyncIterator[bytes], writer: asyncio.StreamWriter) -> None:
        self._incoming, self._writer = incoming, writer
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
        self._writer.write(framing.with_surrogates(line))
        await self._writer.drain()
