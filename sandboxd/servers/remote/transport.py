"""What the two HTTP transports share: a task for each message, and one queue of replies."""

import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus

import anyio
from anyio.abc import TaskGroup

from sandboxd.call.connection import Json
from sandboxd.egress.traffic import TrafficCounter
from sandboxd.parsing.arguments import as_object
from sandboxd.sandbox.pipes import PIPE_CLOSED
from sandboxd.servers.failure import ProtocolError
from sandboxd.servers.protocol.messages import Throttle, load, parse_body
from sandboxd.servers.protocol.transport import Failed, Related
from sandboxd.servers.remote.endpoint import Endpoint
from sandboxd.servers.remote.errors import NoReplyError, RemoteError, SessionExpiredError
from sandboxd.servers.remote.http import Response, traffic

EVENT_STREAM = "text/event-stream"
INITIALIZED, CANCELLED = "notifications/initialized", "notifications/cancelled"

_MAX_UNSENT = 1024
_MAX_ERROR_BYTES = 64 << 10
_NOTIFICATION_SECONDS = 30.0
# After its reply, a stream has this long to end, which frees its connection for the next request.
_DRAIN_SECONDS = 1.0
_TRANSPORT_CODES = (None, -32000, -32001, -32600)
_NO_SESSION = re.compile(
    r"(no valid|invalid|unknown|missing|expired) (mcp-)?session|server not initialized"
    r"|session (id )?(not found|(has )?expired)|no transport found",
    re.IGNORECASE,
)
_ADVICE = {
    401: "check the credential in its `headers`",
    403: "check that the account or the key may do this",
    404: "check its `url`",
    405: "check its `url`",
}

log = logging.getLogger(__name__)


@dataclass
class Request:
    id: int
    counter: TrafficCounter
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    answered: anyio.Event = field(default_factory=anyio.Event)


class HttpTransport(ABC):
    """Its tasks run in `tasks`. What they read outside any request is counted in `background`."""

    def __init__(self, endpoint: Endpoint, tasks: TaskGroup, background: TrafficCounter) -> None:
        self.expired = anyio.Event()  # the server has forgotten the session
        self._endpoint, self._tasks, self._background = endpoint, tasks, background
        self._inbox, self._received = anyio.create_memory_object_stream[tuple[Json, int]]()
        self._requests: dict[int, Request] = {}
        self._notifying = 0
        self._handshake = anyio.Event()  # unset while later messages must wait for it
        self._handshake.set()
        self._throttle = Throttle()
        self._last_size = 0
        self._closed = False

    @abstractmethod
    async def open(self) -> None:
        """Raises SandboxdError and ProtocolError."""

    @abstractmethod
    async def _post(self, message: Json, request: Request | None) -> None:
        """Sends a message and, if it is a request, returns once that has its reply."""

    def _needs_cancel_notice(self) -> bool:
        return True

    def send(self, message: Json) -> None:
        if self._closed:
            return
        method = message.get("method")
        if method == CANCELLED:
            if cancelled := self._requests.get(message["params"]["requestId"]):
                cancelled.scope.cancel()
            if not self._needs_cancel_notice():
                return
        if len(self._requests) + self._notifying >= _MAX_UNSENT:
            raise ProtocolError("does not take what it is sent")
        if method and "id" in message:
            request = self._requests[message["id"]] = Request(message["id"], traffic.get())
            self._tasks.start_soon(self._request, message, request)
            return
        if method == INITIALIZED:
            self._handshake = anyio.Event()
        self._notifying += 1
        self._tasks.start_soon(self._notify, message)

    async def messages(self) -> AsyncIterator[Json]:
        with self._received, suppress(*PIPE_CLOSED):
            async for message, size in self._received:
                self._last_size = size
                yield message

    def wasted(self) -> None:
        self._throttle.charge(self._last_size)

    async def close(self) -> None:
        """Lets a last cancellation go out. Give it a time limit."""
        self._closed = True
        self._inbox.close()
        self._received.close()
        while self._notifying:  # noqa: ASYNC110
            await anyio.sleep(0.01)

    async def _request(self, message: Json, request: Request) -> None:
        try:
            with request.scope:
                await self._handshake.wait()
                await self._post(message, request)
        except Exception as error:
            await self._fail(request, error)
        finally:
            del self._requests[request.id]

    async def _fail(self, request: Request, error: Exception) -> None:
        if not request.answered.is_set():
            await self._put(Failed(request.id, error), 0)

    async def _notify(self, message: Json) -> None:
        traffic.set(self._background)
        try:
            with anyio.move_on_after(_NOTIFICATION_SECONDS):
                await self._post(message, None)
        except Exception as error:
            reason = getattr(error, "reason", type(error).__name__)
            log.warning("%s was not delivered: %s", message.get("method", "an answer"), reason)
        finally:
            self._notifying -= 1
            if message.get("method") == INITIALIZED:
                self._handshake.set()

    async def _receive(self, body: bytes, about: Request | None) -> None:
        """Passes on the messages in a body or an event that came on the stream of `about`."""
        messages = self._endpoint.without_credentials(parse_body(body), body)
        if not messages:
            self._throttle.charge(len(body))
        for message in messages:
            if "method" in message:
                message = Related(message, about.id) if about else message
            elif request := self._requests.get(message["id"]):
                self._answered(request, len(body))
            await self._put(message, len(body) // len(messages))
            await self._throttle.wait()

    def _answered(self, request: Request, size: int) -> None:
        request.answered.set()
        request.scope.deadline = anyio.current_time() + _DRAIN_SECONDS

    async def _put(self, message: Json, size: int) -> None:
        # Shielded, or a reply that waits behind a slow caller would be lost with its stream.
        with suppress(*PIPE_CLOSED), anyio.CancelScope(shield="method" not in message):
            await self._inbox.send((message, size))

    async def _rejected(
        self, response: Response, request: Request | None, in_session: bool
    ) -> None:
        """Raises what an HTTP error means, unless it holds a JSON-RPC error to pass on."""
        status, name, body = response.status, self._endpoint.name, b""
        with suppress(NoReplyError):
            body = await response.read(_MAX_ERROR_BYTES)
        error = as_object(as_object(load(body)).get("error"))
        error = self._endpoint.without_credentials(error, body)
        said = self._endpoint.without_credentials(body.decode(errors="replace"), body)
        said = str(error.get("message") or ("" if "html" in response.media_type else said))
        if in_session and _means_expired(status, error.get("code"), said):
            self.expired.set()
            raise SessionExpiredError(name, "forgets its sessions at once", said=said)
        if request and type(error.get("code")) is int and status in (400, 404):
            self._answered(request, 0)
            await self._put({"id": request.id, "error": error}, len(body))
            return
        raise self._http_error(response, said)

    def _http_error(self, response: Response, said: str = "") -> RemoteError:
        status = response.status
        what = f"answered with HTTP {status}"
        with suppress(ValueError):
            what += f" ({HTTPStatus(status).phrase})"
        if (wait := response.headers.get("retry-after", "")).isdecimal():
            what += f"; try again in {wait[:9]} s"
        elif status in _ADVICE:
            what += f"; {_ADVICE[status]}"
        kind = NoReplyError if status >= 500 else RemoteError
        return kind(self._endpoint.name, what, said=said, status=status)


def _means_expired(status: int, code: object, said: str) -> bool:
    """The request will be sent again, so an error that a handler could raise is not enough."""
    if code not in _TRANSPORT_CODES:
        return False
    # The spec says 404. Servers that follow the TypeScript SDK's examples say 400.
    return status == 404 or (status == 400 and bool(_NO_SESSION.search(said[:200])))


def encode(message: Json) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode()
