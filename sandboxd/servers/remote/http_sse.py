"""The HTTP+SSE transport of 2024-11-05: one stream brings all replies, and names where to post."""

import anyio
from anyio.abc import TaskStatus

from sandboxd.base.errors import SandboxdError
from sandboxd.call.connection import Json
from sandboxd.parsing.urls import Url
from sandboxd.servers.failure import ProtocolError
from sandboxd.servers.remote.errors import NoReplyError, RemoteError, SessionExpiredError
from sandboxd.servers.remote.event_stream import EventStream
from sandboxd.servers.remote.http import traffic
from sandboxd.servers.remote.transport import EVENT_STREAM, HttpTransport, Request, encode


class HttpSse(HttpTransport):
    """The session lasts as long as its stream."""

    _url: Url | None = None
    _failure: Exception | None = None

    async def open(self) -> None:
        await self._tasks.start(self._listen)

    async def _post(self, message: Json, request: Request | None) -> None:
        if self._failure:
            raise SessionExpiredError(self._endpoint.name, "ends its stream at once")
        headers = {"Content-Type": "application/json", "Accept": "*/*"}
        async with self._endpoint.request("POST", headers, encode(message), self._url) as response:
            if response.status >= 300:
                await self._rejected(response, request, in_session=True)
            await response.read()
        if request:
            await request.answered.wait()

    def _answered(self, request: Request, size: int) -> None:
        super()._answered(request, size)
        # The stream is the session's, but these bytes belong in the call's report.
        request.counter.received(self._endpoint.url.hostname, self._endpoint.url.port, size)

    async def _listen(self, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        traffic.set(self._background)
        name, events = self._endpoint.name, EventStream(self._throttle)
        try:
            async with self._endpoint.request("GET", {"Accept": EVENT_STREAM}) as response:
                if response.status != 200 or response.media_type != EVENT_STREAM:
                    raise self._http_error(response)
                while chunk := await response.chunk():
                    for event in events.feed(chunk):
                        if event.kind == b"endpoint" and not self._url:
                            self._url = self._checked(response.url, event.data)
                            task_status.started()
                        elif event.kind == b"message":
                            await self._receive(event.data, None)
                    await self._throttle.wait()
            raise NoReplyError(name, "ended its stream before it had replied")
        except (SandboxdError, ProtocolError) as error:
            if not self._url:
                raise
            self._failure = error
        self.expired.set()
        for request in list(self._requests.values()):
            request.scope.cancel()
            await self._fail(request, self._failure)

    def _checked(self, stream: Url, link: bytes) -> Url:
        try:
            url = stream.join(link.decode())
        except ValueError:
            url = None
        if url is None or url.origin != stream.origin:
            raise RemoteError(self._endpoint.name, "asks for its messages at another origin")
        return url
