"""The asyncio client."""

import asyncio
import inspect
import json
from collections.abc import AsyncIterable, Awaitable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

import grpc

from sandboxd.client import requests
from sandboxd.client.connector import (
    RECONNECT_SECONDS,
    AnyConnector,
    Connector,
    cancelled_on_exit,
    connector_for,
    converted_errors,
    lost_status_ignored,
)
from sandboxd.client.remote.target import RemoteOptions, Target, check_names
from sandboxd.client.request_stream import RequestStream
from sandboxd.client.requests import RunOptions, StrPath
from sandboxd.client.results import (
    CallCollector,
    CallResult,
    OnOutput,
    OnProgress,
    RunCollector,
    RunResult,
)
from sandboxd.rpc.v1 import sandboxd_pb2 as wire
from sandboxd.rpc.v1.sandboxd_pb2_grpc import SandboxServiceStub

if TYPE_CHECKING:
    from sandboxd.rpc.v1.sandboxd_pb2_grpc import SandboxServiceAsyncStub

_T = TypeVar("_T")


async def cancellable(work: Awaitable[_T]) -> _T:
    """Awaits an RPC in a task of its own, so that a cancellation keeps its identity.

    grpc.aio raises a new CancelledError in its place. An anyio scope does not catch that one, and
    it ends every task group above.
    """
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task])
    finally:
        task.cancel()
    return task.result()


class AsyncConnector:
    """Opens a gRPC channel on the event loop that first uses it, starting the daemon if needed."""

    def __init__(self, connector: AnyConnector) -> None:
        self.connector = connector
        self._channel: grpc.aio.Channel | None = None

    async def channel(self) -> grpc.aio.Channel:
        if not self.connector.is_up():
            await asyncio.to_thread(self.connector.ensure)
        if not self._channel:
            self._channel = self.connector.async_channel()
            self._stub = SandboxServiceStub(self._channel)
        channel, is_local = self._channel, isinstance(self.connector, Connector)
        if is_local and channel.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            with suppress(TimeoutError):
                await asyncio.wait_for(channel.channel_ready(), RECONNECT_SECONDS)
        return channel

    async def stub(self) -> "SandboxServiceAsyncStub":
        await self.channel()
        return self._stub

    async def aclose(self) -> None:
        channel, self._channel = self._channel, None
        self.connector.close()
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
        **remote: Unpack[RemoteOptions],
    ) -> None:
        target = Target.find(check_names(remote))
        self._caller = requests.caller(name, project, is_remote=target is not None)
        self._daemon = AsyncConnector(connector_for(target, home, start=start))
        self._with_input: set[Any] = set()  # running RPCs, each on a channel of its own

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
        channel = await self._daemon.channel()
        if stdin is None:
            await _drain(channel.unary_stream(*requests.RUN_WITHOUT_INPUT)(command), output)
        else:
            await self._run_with_input(command, stdin, output)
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
        await _drain(stub.CallTool(request, timeout=timeout), reply)
        return reply.result()

    async def tools(self) -> list[dict[str, Any]]:
        """The MCP definitions of the tools that this client may call."""
        stub = await self._daemon.stub()
        with converted_errors():
            listing = await cancellable(stub.ListTools(wire.ListToolsRequest(caller=self._caller)))
        return [json.loads(tool) for tool in listing.tools_json]

    async def aclose(self) -> None:
        """Kills the calls that are still running. The daemon stays."""
        for responses in self._with_input:
            responses.cancel()
        await self._daemon.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _run_with_input(
        self,
        command: wire.RunRequest,
        stdin: bytes | str | AsyncIterable[bytes],
        output: RunCollector,
    ) -> None:
        """Uses threads, because grpc.aio loses a call's end that arrives during a write."""
        loop = asyncio.get_running_loop()
        pieces = _pulled(stdin, loop) if isinstance(stdin, AsyncIterable) else stdin
        stream = RequestStream(wire.RunRequest, command, pieces)
        with self._daemon.connector.channel() as channel, ThreadPoolExecutor(1) as reader:
            responses: Any = SandboxServiceStub(channel).Run(iter(stream))
            self._with_input.add(responses)
            try:
                with stream, cancelled_on_exit(responses):
                    while response := await loop.run_in_executor(reader, next, responses, None):
                        stream.taken(response.stdin_taken)
                        if inspect.isawaitable(pending := output.add(response)):
                            await pending
            finally:
                self._with_input.remove(responses)


def _pulled(pieces: AsyncIterable[bytes], loop: asyncio.AbstractEventLoop) -> Iterator[bytes]:
    iterator = aiter(pieces)

    async def one() -> bytes | None:
        return await anext(iterator, None)

    return iter(lambda: asyncio.run_coroutine_threadsafe(one(), loop).result(), None)


async def _drain(responses: Any, collector: RunCollector | CallCollector) -> None:
    with cancelled_on_exit(responses):
        async for response in (stream := aiter(responses)):
            if inspect.isawaitable(pending := collector.add(response)):
                await pending
            if collector.is_complete:
                with lost_status_ignored():
                    await anext(stream, None)
                return
