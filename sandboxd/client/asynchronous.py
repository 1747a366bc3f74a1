"""The asyncio client."""

import asyncio
import inspect
import json
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

import grpc

from sandboxd.client import requests
from sandboxd.client.link import Link, converted_errors
from sandboxd.client.requests import RunOptions, StrPath
from sandboxd.client.results import (
    CallCollector,
    CallResult,
    OnOutput,
    OnProgress,
    RunCollector,
    RunResult,
)
from sandboxd.places import Places
from sandboxd.rpc.v1 import sandboxd_pb2 as wire
from sandboxd.rpc.v1.sandboxd_pb2_grpc import SandboxServiceStub

if TYPE_CHECKING:
    from sandboxd.rpc.v1.sandboxd_pb2_grpc import SandboxServiceAsyncStub


class AsyncLink:
    """A channel on the event loop that first uses it."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._channel: grpc.aio.Channel | None = None

    async def channel(self) -> grpc.aio.Channel:
        if not self.link.is_up():
            await asyncio.to_thread(self.link.ensure)
        if not self._channel:
            self._channel = self.link.async_channel()
            self._stub = SandboxServiceStub(self._channel)
        return self._channel

    async def stub(self) -> "SandboxServiceAsyncStub":
        await self.channel()
        return self._stub

    async def aclose(self) -> None:
        channel, self._channel = self._channel, None
        self.link.close()
        if channel:
            await channel.close()


class AsyncClient:
    """`Client` for asyncio. Cancelling a call kills its sandbox. Callbacks may be async."""

    def __init__(
        self,
        *,
        name: str | None = None,
        project: StrPath | None = None,
        home: StrPath | None = None,
        start: bool = True,
    ) -> None:
        self._caller = requests.caller(name, project)
        self._daemon = AsyncLink(Link(Places.under(home) if home else None, start=start))

    async def run(
        self,
        argv: Sequence[StrPath | bytes],
        *,
        stdin: bytes | str | AsyncIterable[bytes] | None = None,
        on_stdout: OnOutput | None = None,
        on_stderr: OnOutput | None = None,
        **options: Unpack[RunOptions],
    ) -> RunResult:
        """Runs a command to its end."""
        command = requests.command(self._caller, argv, options)
        command.command.no_input = stdin is None
        output = RunCollector(on_stdout, on_stderr)
        stub = await self._daemon.stub()
        input_errors: list[Exception] = []

        async def feed() -> AsyncIterator[wire.RunRequest]:
            # No signal is ever sent, so the stream's own flow control is enough.
            yield command
            try:
                if isinstance(stdin, AsyncIterable):
                    async for piece in stdin:
                        for chunk in requests.stdin_chunks(piece):
                            yield chunk
                elif stdin:
                    for chunk in requests.stdin_chunks(stdin):
                        yield chunk
            except Exception as error:
                input_errors.append(error)
                raise

        try:
            await drain(stub.Run(feed()), output)
        except asyncio.CancelledError:
            # grpc cancels a call whose requests raise, and keeps the cause to itself.
            if input_errors:
                raise input_errors[0] from None
            raise
        return output.result()

    async def call(
        self,
        tool: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        meta: Mapping[str, Any] | None = None,
        idempotency_key: str | None = None,
        timeout: float | None = None,  # noqa: ASYNC109
        explain: bool = False,
        on_progress: OnProgress | None = None,
    ) -> CallResult:
        """Calls a tool. Past `timeout` seconds it is killed, and TimeoutError is raised."""
        request = requests.tool_call(self._caller, tool, arguments, meta, idempotency_key, explain)
        reply = CallCollector(on_progress)
        stub = await self._daemon.stub()
        await drain(stub.CallTool(request, timeout=timeout), reply)
        return reply.result()

    async def tools(self) -> list[dict[str, Any]]:
        """The MCP definitions of the tools that this client may call."""
        stub = await self._daemon.stub()
        with converted_errors():
            listing = await stub.ListTools(wire.ListToolsRequest(caller=self._caller))
        return [json.loads(tool) for tool in listing.tools_json]

    async def aclose(self) -> None:
        """Kills the calls that are still running. The daemon stays."""
        await self._daemon.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


async def drain(responses: Any, collector: RunCollector | CallCollector) -> None:
    try:
        with converted_errors():
            async for response in responses:
                if inspect.isawaitable(pending := collector.add(response)):
                    await pending
    finally:
        responses.cancel()
