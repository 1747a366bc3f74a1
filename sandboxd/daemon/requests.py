"""Runs gRPC handlers under anyio's cancellation, and maps errors to status codes."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from sandboxd.base.errors import BusyError, RequestError, SandboxdError, UnavailableError
from sandboxd.call.cancellation import Cancellation
from sandboxd.call.result import explained
from sandboxd.daemon import remote_fields
from sandboxd.gate.identity.identities import Peer
from sandboxd.rpc.convert import NOT_RUN, TOO_OLD, status_of, wire_text

T = TypeVar("T")
M = TypeVar("M", bound=Message)
Context = grpc.aio.ServicerContext[Any, Any]

# A status travels in a header, which holds 8 KiB, and escaping can triple it.
_MAX_STATUS_BYTES = 2400


class NotRunError(UnavailableError):
    """Nothing was started, so the caller can safely try again."""


class Exchange:
    """One RPC's messages. Several tasks may send at once."""

    def __init__(self, context: Context, is_remote: bool) -> None:
        self.is_remote = is_remote
        self.peer: Peer | None = None  # of a remote one, once it is known
        self.is_call = True  # it ends by itself, so a stop can wait for it
        self.scope = anyio.CancelScope()
        self.cancellation = Cancellation()  # of the call that it carries
        self._context = context
        self._sending = asyncio.Lock()

    def cancel(self) -> None:
        self.scope.cancel()
        self.cancellation.cancel()

    async def receive(self) -> Any:
        """The next request, or None after the last."""
        # grpcio never frees a read that is cancelled, so one that we give up ends with the RPC.
        reading = asyncio.ensure_future(self._context.read())
        # Its error is retrieved, or asyncio would log that of a read that was given up.
        reading.add_done_callback(lambda _: reading.cancelled() or reading.exception())
        await asyncio.wait([reading])
        try:
            request = reading.result()
        except DecodeError as error:
            raise RequestError(f"the request cannot be read: {error}") from None
        if request is grpc.aio.EOF:
            return None
        if self.is_remote:
            remote_fields.check(request)
        return understood(request)

    async def send(self, response: Message) -> None:
        """Waits for a caller that reads slowly. If it has gone, the RPC is cancelled."""
        async with self._sending:
            if self.scope.cancel_called:  # grpcio never frees a write to an RPC that has ended
                return
            try:
                # grpcio cannot take a write back, and would refuse the next one.
                with anyio.CancelScope(shield=True):
                    await self._context.write(response)
            except grpc.aio.BaseError:
                self.cancel()


class Requests:
    """The RPCs in progress."""

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Any], Exchange] = {}

    async def handle(
        self,
        context: Context,
        handler: Callable[[Exchange], Awaitable[T]],
        *,
        is_remote: bool = False,
    ) -> T:
        """Turns the handler's errors into a status, and grpcio's cancellation into anyio's.

        grpcio cancels a task natively, straight through any shield, so the handler gets a task
        of its own. That task cleans up after the RPC has gone.
        """
        exchange = Exchange(context, is_remote)
        task = asyncio.create_task(_guarded(handler, exchange))
        self._running[task] = exchange
        task.add_done_callback(self._running.pop)
        try:
            result = await asyncio.shield(task)
        except asyncio.CancelledError:
            exchange.cancel()
            raise
        if isinstance(result, SandboxdError):
            message = wire_text(str(result)).encode()[:_MAX_STATUS_BYTES].decode(errors="ignore")
            # Another daemon may have room.
            is_safe = isinstance(result, NotRunError | BusyError if is_remote else NotRunError)
            trailers = [(NOT_RUN, "1")] if is_safe else []
            await context.abort(status_of(result), message, tuple(trailers))
        return result

    async def until_remote_calls_end(self) -> None:
        """With those that have no slot yet, and those whose reply is on its way."""
        while calls := [t for t, one in self._running.items() if one.is_remote and one.is_call]:
            await asyncio.wait(calls, timeout=0.1)  # one may turn out to be a connection

    async def cancel_all(self) -> None:
        for exchange in self._running.values():
            exchange.cancel()
        if self._running:
            await asyncio.wait(self._running)


async def _guarded(
    handler: Callable[[Exchange], Awaitable[T]], exchange: Exchange
) -> T | SandboxdError:
    try:
        with exchange.scope:
            return await handler(exchange)
    except Exception as error:
        return explained(error)
    raise asyncio.CancelledError


def understood(message: M) -> M:
    """A field from a newer client may be a restriction, so none is ever ignored."""
    if len(UnknownFieldSet(message)):
        raise RequestError(TOO_OLD)
    return message
