"""MCP over standard input and output."""

import json
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import anyio
from mcp.server.stdio import stdio_server

from sandboxd.client.asynchronous import AsyncConnector
from sandboxd.client.connector import Connector
from sandboxd.rpc.v1.caller_pb2 import Caller
from sandboxd.shim import framing
from sandboxd.shim.host_process import host_process
from sandboxd.shim.payloads import Json
from sandboxd.shim.server import Shim, log_to_stderr


def serve(connector: Connector, caller: Caller) -> None:
    log_to_stderr()
    caller.host_process = host_process()
    anyio.run(_serve, AsyncConnector(connector), caller)


async def _serve(daemon: AsyncConnector, caller: Caller) -> None:
    shim = Shim(daemon, caller)
    lines: Any = _Lines()
    try:
        async with stdio_server(lines, lines) as (incoming, outgoing):
            await shim.run(incoming, outgoing, shim.create_initialization_options())
    except* BrokenPipeError:
        pass  # the host has gone
    finally:
        shim.close()
        await daemon.aclose()


@dataclass
class _Batch:
    unanswered: list[object]
    replies: list[Json]


class _Lines:
    """Standard input and output as the SDK's transport uses them: one valid message a line."""

    def __init__(self) -> None:
        self._revision: object = None
        self._batches: list[_Batch] = []
        self._writing = anyio.Lock(fast_acquire=True)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for line in anyio.wrap_file(sys.stdin.buffer):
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
        async with self._writing:
            await anyio.to_thread.run_sync(_write_all, framing.with_surrogates(line))


def _write_all(data: bytes) -> None:
    with open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
        stdout.write(data)
