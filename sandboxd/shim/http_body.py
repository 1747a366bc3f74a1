"""Hands a POST's messages to the SDK one at a time, and joins a batch's replies in one stream."""

import anyio
from anyio.abc import TaskStatus
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sandboxd.shim import framing
from sandboxd.shim.payloads import Json

# Arguments may be 8 MiB, and a host may spell them with escapes.
MAX_BYTES = 32 << 20


async def serve(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    request, body = Request(scope, receive), bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BYTES:
                error = framing.error_reply(None, f"the request is over {MAX_BYTES >> 20} MiB")
                return await _refusal(error, 413)(scope, receive, send)
    except ClientDisconnect:
        return None
    # Only revisions after the one with batches send this header.
    revision = request.headers.get("mcp-protocol-version", framing.BATCH_REVISION)
    frame = framing.read(bytes(body), revision)
    if not frame.is_batch and frame.messages:
        await _post(app, frame.messages[0], scope, receive, send)
    elif frame.messages:
        await _Batch(app, scope, send).serve(frame, receive)
    else:
        await _refusal(frame.errors if frame.is_batch else frame.errors[0])(scope, receive, send)
    return None


def _refusal(errors: object, status: int = 400) -> Response:
    return Response(framing.encode(errors), status, media_type="application/json")


async def _post(app: ASGIApp, message: Json, scope: Scope, receive: Receive, send: Send) -> None:
    unread = [framing.encode(message)]
    headers = [header for header in scope["headers"] if header[0] != b"content-length"]

    async def replay() -> Message:
        return {"type": "http.request", "body": unread.pop()} if unread else await receive()

    await app({**scope, "headers": headers}, replay, send)


class _Batch:
    def __init__(self, app: ASGIApp, scope: Scope, send: Send) -> None:
        self._app, self._scope, self._send = app, scope, send
        self._streaming = False

    async def serve(self, frame: framing.Frame, receive: Receive) -> None:
        async with anyio.create_task_group() as posts:
            for message in frame.messages:
                refusal = await posts.start(self._post, message, receive)
                if refusal and not self._streaming:  # a bad session or header: all are refused
                    for event in refusal:
                        await self._send(event)
                    return
                if refusal and framing.is_request(message):
                    cause = f"refused with HTTP status {refusal[0]['status']}"
                    frame.errors.append(framing.error_reply(message, cause))
        for error in frame.errors:
            await self._stream(b"event: message\r\ndata: %s\r\n\r\n" % framing.encode(error))
        if not self._streaming:
            await self._send({"type": "http.response.start", "status": 202})
        await self._send({"type": "http.response.body"})

    async def _post(
        self, message: Json, receive: Receive, task_status: TaskStatus[list[Message]]
    ) -> None:
        """Counts as started once the SDK has taken the message, or has sent all of its refusal."""
        refusal: list[Message] = []

        async def collect(event: Message) -> None:
            if refusal or event.get("status", 0) >= 400:
                refusal.append(event)
            elif "status" in event:
                if framing.is_request(message):
                    await self._stream(b"")
                task_status.started([])
            elif event.get("body"):
                await self._stream(event["body"])

        await _post(self._app, message, self._scope, receive, collect)
        if refusal:
            task_status.started(refusal)

    async def _stream(self, events: bytes) -> None:
        if not self._streaming:
            self._streaming = True
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": events, "more_body": True})
