"""One host's connection to the daemon, kept up across the daemon's restarts."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc

from sandboxd.base.errors import SandboxdError, UnavailableError
from sandboxd.client.asynchronous import AsyncConnector, cancellable
from sandboxd.client.connector import Connector, NotRunError, UnreachableError, converted_errors
from sandboxd.client.requests import as_json, check_size
from sandboxd.rpc.v1 import sandboxd_pb2 as wire
from sandboxd.rpc.v1.caller_pb2 import Caller, History
from sandboxd.shim.framing import with_surrogates
from sandboxd.shim.payloads import Json, error_object

Event = wire.Notification | wire.Question | wire.Reply | Exception
Listener = Callable[[wire.Notification], Awaitable[None]]

_ATTEMPTS = 3
_REMOTE_ATTEMPTS = 8  # several daemons may be draining in turn
_RECONNECT_SECONDS = 2.0
_MAX_BACKLOG = 1000
_LISTS = ("tools", "prompts", "resources")


class PendingRequest:
    """A request in flight. It outlives the host's request while the host is asked a question."""

    def __init__(self) -> None:
        self.tag = secrets.token_hex(8)
        self.events: asyncio.Queue[Event] = asyncio.Queue()
        self.task: asyncio.Task[None] | None = None

    def cancel(self) -> None:
        if self.task:
            self.task.cancel()


class DaemonConnection:
    def __init__(self, daemon: AsyncConnector, caller: Caller, listener: Listener) -> None:
        self.caller = caller  # as of the latest request, since a token may be refreshed
        self._daemon = daemon
        self._listener = listener
        self._pending: dict[str, PendingRequest] = {}
        self._connecting = asyncio.Lock()
        self._id = ""  # while there is no connection
        self._has_connected = False
        # A draining daemon keeps its stream, for the calls that it still runs.
        self._streams: dict[asyncio.Task[None], asyncio.Queue[wire.ConnectRequest]] = {}
        self._history = History()
        self._attempts = _ATTEMPTS if isinstance(daemon.connector, Connector) else _REMOTE_ATTEMPTS

    def start(self, request: wire.CallToolRequest | wire.ForwardRequest) -> PendingRequest:
        """Sends a request. The last event in its queue is a reply or an exception."""
        check_size(request.ByteSize())
        pending = PendingRequest()
        request.tag = pending.tag
        self._pending[pending.tag] = pending
        pending.task = asyncio.create_task(self._pump(request, pending))
        pending.task.add_done_callback(lambda _: self._pending.pop(pending.tag))
        return pending

    async def list_tools(self, caller: Caller) -> wire.ListToolsResponse:
        request = wire.ListToolsRequest(caller=caller)
        listing: wire.ListToolsResponse = await cancellable(
            self._send(request, lambda stub: stub.ListTools(request))
        )
        return listing

    def answer(self, question: wire.Question, result: Json) -> None:
        answer = wire.Answer(question_id=question.id, result_json=with_surrogates(as_json(result)))
        self._send_answer(answer)

    def refuse(self, question: wire.Question, error: Json) -> None:
        answer = wire.Answer(question_id=question.id, error_json=as_json(error))
        self._send_answer(answer)

    def close(self) -> None:
        for pending in self._pending.values():
            pending.cancel()
        for reader in self._streams:
            reader.cancel()

    def _send_answer(self, answer: wire.Answer) -> None:
        for outbox in self._streams.values():  # a daemon ignores one that is not for it
            outbox.put_nowait(wire.ConnectRequest(answer=answer))

    def _remember(self, history: History) -> None:
        for name in ("exposures", "kept"):
            known = getattr(self._history, name)
            known.extend(set(getattr(history, name)) - set(known))

    async def _pump(
        self, request: wire.CallToolRequest | wire.ForwardRequest, pending: PendingRequest
    ) -> None:
        async def relay(stub: Any) -> wire.Reply:
            rpc = stub.CallTool if isinstance(request, wire.CallToolRequest) else stub.Forward
            responses, reply = rpc(request), None
            try:
                async for response in responses:
                    if response.HasField("reply"):
                        reply = response.reply
                    elif pending.events.qsize() < _MAX_BACKLOG:
                        pending.events.put_nowait(response.notification)
            finally:
                responses.cancel()
            if not isinstance(reply, wire.Reply):
                raise UnavailableError("the daemon ended the call without a reply")
            self._remember(reply.history)
            return reply

        try:
            pending.events.put_nowait(await self._send(request, relay))
        except Exception as error:
            pending.events.put_nowait(error)

    async def _send(self, request: Any, rpc: Callable[[Any], Awaitable[Any]]) -> Any:
        """Makes an RPC, and retries only if the daemon says that nothing ran."""
        attempts_left = self._attempts
        while True:
            attempts_left -= 1
            try:
                stub = await self._daemon.stub()
                request.caller.connection_id = await self._connect(stub)
                if self._history.ListFields():
                    request.caller.history.CopyFrom(self._history)
                with converted_errors():
                    return await rpc(stub)
            except NotRunError:
                if not attempts_left:
                    raise
                if self._id == request.caller.connection_id:
                    self._id = ""
                await asyncio.sleep(0.2)

    async def _connect(self, stub: Any) -> str:
        async with self._connecting:
            if self._id:
                return self._id
            stream = stub.Connect()
            try:
                with converted_errors():
                    await _introduce(self.caller, stream)
                    self._id = str((await stream.read()).connection_id)
            except UnreachableError:
                raise
            except UnavailableError as error:
                raise NotRunError(str(error)) from None
            finally:
                if not self._id:
                    stream.cancel()
            outbox: asyncio.Queue[wire.ConnectRequest] = asyncio.Queue()
            reader = asyncio.create_task(self._hold(self._id, stream, outbox, self._has_connected))
            self._streams[reader], self._has_connected = outbox, True
            reader.add_done_callback(self._streams.pop)
            return self._id

    async def _hold(
        self, own_id: str, stream: Any, outbox: asyncio.Queue[wire.ConnectRequest], restarted: bool
    ) -> None:
        writer = asyncio.create_task(_write(outbox, stream))
        try:
            # The config may have changed while no daemon ran.
            for kind in _LISTS if restarted else ():
                await self._listener(wire.Notification(method=f"notifications/{kind}/list_changed"))
            with suppress(SandboxdError), converted_errors():
                while response := await stream.read():
                    await self._dispatch(response)
        finally:
            writer.cancel()
            stream.cancel()
        if self._id == own_id:
            self._id = ""
        await self._await_next_daemon()

    async def _dispatch(self, response: wire.ConnectResponse) -> None:
        if response.HasField("notification"):
            await self._listener(response.notification)
        elif pending := self._pending.get(response.question.tag):
            pending.events.put_nowait(response.question)
        elif response.HasField("question"):
            self.refuse(response.question, error_object("the host can be asked only during a call"))

    async def _await_next_daemon(self) -> None:
        """Reconnects once a daemon runs. It starts none, or `sandboxd stop` would never last."""
        while not self._id:
            await asyncio.sleep(_RECONNECT_SECONDS)
            if self._daemon.connector.may_be_up():
                try:
                    await self._connect(await self._daemon.stub())
                except UnavailableError:
                    continue
                except SandboxdError:
                    return  # such as a token that has expired; the next request brings a new one


async def _introduce(caller: Caller, stream: Any) -> None:
    try:
        await stream.write(wire.ConnectRequest(caller=caller))
    except asyncio.InvalidStateError:
        pass  # a stream that is already refused says why when it is read
    except grpc.RpcError as error:
        # grpc.aio reports this in place of a status that arrives during a write.
        if error.code() is grpc.StatusCode.INTERNAL:
            raise NotRunError("the daemon went away while the shim connected") from None
        raise


async def _write(outbox: asyncio.Queue[wire.ConnectRequest], stream: Any) -> None:
    with suppress(SandboxdError, asyncio.InvalidStateError), converted_errors():
        while True:
            await stream.write(await outbox.get())
