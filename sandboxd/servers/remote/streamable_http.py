"""The Streamable HTTP transport, with sessions (2025-03-26 and later) and without (2026-07-28)."""

import re
from collections.abc import Callable
from contextlib import suppress

import anyio
from anyio.abc import TaskGroup

from sandboxd.base.errors import SandboxdError
from sandboxd.call.connection import Json
from sandboxd.call.request import CALL_TOOL
from sandboxd.egress.traffic import TrafficCounter
from sandboxd.parsing.arguments import as_object
from sandboxd.servers.failure import ProtocolError
from sandboxd.servers.listing import KINDS
from sandboxd.servers.protocol.session import MODERN
from sandboxd.servers.remote.endpoint import Endpoint, import_in_thread
from sandboxd.servers.remote.errors import LoginNeededError, NoReplyError, RemoteError
from sandboxd.servers.remote.event_stream import EventStream
from sandboxd.servers.remote.http import Response, traffic
from sandboxd.servers.remote.transport import (
    EVENT_STREAM,
    INITIALIZED,
    HttpTransport,
    Request,
    encode,
)

_VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
_POST = {"Accept": f"application/json, {EVENT_STREAM}", "Content-Type": "application/json"}
# These change nothing at the server, so one that got no reply is sent once more.
_REPEATABLE = ("initialize", "server/discover", *KINDS)
_MAX_FAILED_RESUMES = 4
_FIRST_PAUSE, _SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 0.05, 60.0
_LISTENER_HEAD_START = 0.3


class StreamableHttp(HttpTransport):
    """`schema_of(tool)` is a tool's input schema, which says what arguments go in headers too."""

    def __init__(
        self,
        endpoint: Endpoint,
        tasks: TaskGroup,
        background: TrafficCounter,
        schema_of: Callable[[str], object],
    ) -> None:
        super().__init__(endpoint, tasks, background)
        self._schema_of = schema_of
        self._session_id = self._revision = ""
        self._initialize_id: object = None

    async def open(self) -> None:
        """Each message makes its own request."""

    async def close(self) -> None:
        await super().close()
        if self._session_id and not self.expired.is_set():
            with suppress(SandboxdError):
                async with self._endpoint.request("DELETE", self._headers):
                    pass

    def _needs_cancel_notice(self) -> bool:
        """From 2026-07-28, closing the request's stream is what cancels it."""
        return self._revision != MODERN

    @property
    def _headers(self) -> dict[str, str]:
        headers = {"Mcp-Session-Id": self._session_id, "MCP-Protocol-Version": self._revision}
        return {name: value for name, value in headers.items() if value}

    async def _post(self, message: Json, request: Request | None) -> None:
        method, events = message.get("method"), EventStream(self._throttle)
        if method == "initialize":
            self._initialize_id = message["id"]
        if request and method == "subscriptions/listen":
            return await self._subscribe(message, request)
        for is_last in (False, True) if method in _REPEATABLE else (True,):
            try:
                await self._exchange(message, request, events)
                break
            except NoReplyError as error:
                if request and events.last_id and self._revision != MODERN:
                    return await self._resume(request, events)
                if is_last or error.status or (request and request.answered.is_set()):
                    raise
        if method == INITIALIZED:
            # A server may put its first question to that stream, and drops it if none is open.
            listening = anyio.Event()
            self._tasks.start_soon(self._listen, listening)
            with anyio.move_on_after(_LISTENER_HEAD_START):
                await listening.wait()
        return None

    async def _exchange(self, message: Json, request: Request | None, events: EventStream) -> None:
        name, routing = self._endpoint.name, await self._routing_headers(message)
        headers = _POST | self._headers | routing
        async with self._endpoint.request("POST", headers, encode(message)) as response:
            if response.status >= 300:
                return await self._rejected(response, request, bool(self._session_id))
            if message.get("method") == "initialize":
                self._session_id = response.headers.get("mcp-session-id", "")
            if response.media_type == EVENT_STREAM:
                if request:
                    await self._read(response, events, request)
            elif body := await response.read():
                await self._receive(body, request)
        if not request or request.answered.is_set():
            return None
        if response.media_type == EVENT_STREAM:
            raise NoReplyError(name, "ended its stream before it had replied")
        kind = re.sub(r"[^\w/+.-]", "", response.media_type)[:80] or "no content"
        why = f"answered with HTTP {response.status} and {kind}, but no MCP reply; check its `url`"
        raise NoReplyError(name, why, status=response.status)

    async def _routing_headers(self, message: Json) -> dict[str, str]:
        """From 2026-07-28, a request repeats parts of its body in headers."""
        params = message.get("params", {})
        if _VERSION_KEY not in params.get("_meta", {}):
            return {}
        await import_in_thread("mcp.shared.inbound")
        from mcp.shared import inbound

        self._revision, method = MODERN, message["method"]
        headers = {"Mcp-Method": method}
        if isinstance(name := params.get(inbound.NAME_BEARING_METHODS.get(method)), str):
            headers["Mcp-Name"] = inbound.encode_header_value(name)
        if method == CALL_TOOL:
            mirrored = inbound.x_mcp_header_map(self._schema_of(params["name"]))
            headers |= inbound.mcp_param_headers(mirrored, params["arguments"])
        return headers

    async def _put(self, message: Json, size: int) -> None:
        if "result" in message and message.get("id") == self._initialize_id:
            revision = str(as_object(message["result"]).get("protocolVersion"))
            self._revision = revision if re.fullmatch(r"[0-9-]{10}", revision) else ""
        await super()._put(message, size)

    async def _read(self, response: Response, events: EventStream, about: Request | None) -> None:
        events.restart()
        while chunk := await response.chunk():
            for event in events.feed(chunk):
                if event.kind == b"message":
                    await self._receive(event.data, about)
            await self._throttle.wait()

    async def _get(
        self, events: EventStream, about: Request | None, opened: anyio.Event | None = None
    ) -> None:
        headers = self._headers | {"Accept": EVENT_STREAM}
        if events.last_id:
            headers["Last-Event-ID"] = events.last_id
        async with self._endpoint.request("GET", headers) as response:
            if response.status != 200 or response.media_type != EVENT_STREAM:
                raise self._http_error(response)
            if opened:
                opened.set()
            with suppress(NoReplyError):
                await self._read(response, events, about)

    async def _resume(self, request: Request, events: EventStream) -> None:
        """Asks for the rest of a request's stream. The request itself is never sent again."""
        failures = 0
        while not request.answered.is_set():
            await _pause(events, failures)
            try:
                await self._get(events, request)
                failures = 0
            except SandboxdError as error:
                if (failures := failures + 1) >= _MAX_FAILED_RESUMES or _is_final(error):
                    why = "dropped its stream before it had replied, and would not resume it"
                    raise NoReplyError(self._endpoint.name, why) from None

    async def _listen(self, listening: anyio.Event) -> None:
        """Holds open the stream on which a server sends what belongs to no request."""
        traffic.set(self._background)
        events, failures, is_offered = EventStream(self._throttle), 0, False
        while True:
            began = anyio.current_time()
            try:
                await self._get(events, None, listening)
                is_offered = True
            except ProtocolError:
                events = EventStream(self._throttle)  # resuming would bring the same event again
            except SandboxdError as error:
                status = getattr(error, "status", None)
                # At first, 404 means only that the server has no such stream.
                if is_offered and self._session_id and status in (400, 404):
                    self.expired.set()
                if _is_final(error) and not (is_offered and status == 409):
                    return
            finally:
                listening.set()
            failures = 0 if anyio.current_time() - began > 5 else failures + 1
            await _pause(events, failures)

    async def _subscribe(self, message: Json, request: Request) -> None:
        """The same for 2026-07-28, where that stream is the reply to a request."""
        traffic.set(self._background)
        failures = 0
        while not request.answered.is_set():
            began, events = anyio.current_time(), EventStream(self._throttle)
            try:
                await self._exchange(message, request, events)
            except RemoteError as error:
                if _is_final(error):
                    return
            failures = 0 if anyio.current_time() - began > 5 else failures + 1
            await _pause(events, failures)


def _is_final(error: SandboxdError) -> bool:
    """Whether the server has said no, rather than being away for a while."""
    status = 401 if isinstance(error, LoginNeededError) else getattr(error, "status", None)
    return bool(status and status < 500 and status not in (408, 429))


async def _pause(events: EventStream, failures: int) -> None:
    asked = _FIRST_PAUSE if events.retry_seconds is None else events.retry_seconds
    backoff = min(_FIRST_PAUSE * 2 ** min(failures, 16), _LONGEST_PAUSE) if failures else 0
    await anyio.sleep(max(asked, backoff, _SHORTEST_PAUSE))
