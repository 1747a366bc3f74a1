"""Gives RemoteCall the shape of gRPC's channels, so that the generated stubs work with it."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Generator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Self

from sandboxd.client.connector import cancelled_on_exit, lost_status_ignored
from sandboxd.client.remote.call import RemoteCall
from sandboxd.client.remote.channels import Channels
from sandboxd.client.remote.target import Target


class RemoteConnector:
    """In place of a Connector. It starts no daemon, and knows of none on this machine."""

    def __init__(self, target: Target, *, stays: bool = False) -> None:
        self.target = target
        self._channels = Channels(target, stays=stays)

    def is_up(self) -> bool:
        return True

    may_be_up = is_up

    def ensure(self) -> None:
        pass

    def channel(self) -> Any:
        return _Channel(self._channels)

    def async_channel(self) -> Any:
        return _AsyncChannel(self._channels)

    def close(self) -> None:
        self._channels.close()


class _Method:
    def __init__(
        self,
        channels: Channels,
        path: str,
        request_serializer: Callable[[Any], bytes],
        response_deserializer: Callable[[bytes], Any],
        **_: object,
    ) -> None:
        self._channels, self._path = channels, path
        self._serialize, self._parse = request_serializer, response_deserializer

    def of_many(self, requests: Any, timeout: float | None = None) -> RemoteCall:
        serialized = map(self._serialize, requests)
        return RemoteCall(self._channels, self._path, serialized, self._parse, timeout)

    def future(self, request: Any, timeout: float | None = None) -> RemoteCall:
        return self.of_many([request], timeout)

    def __call__(self, request: Any, timeout: float | None = None) -> Any:
        return self.future(request, timeout).result()


class _Channel:
    """Closing it does nothing: its connector owns the connections."""

    def __init__(self, channels: Channels) -> None:
        self._channels = channels

    def unary_unary(self, *args: Any, **options: Any) -> Any:
        return _Method(self._channels, *args, **options)

    def unary_stream(self, *args: Any, **options: Any) -> Any:
        return _Method(self._channels, *args, **options).future

    def stream_stream(self, *args: Any, **options: Any) -> Any:
        return _Method(self._channels, *args, **options).of_many

    def close(self) -> Any:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class _AsyncChannel(_Channel):
    """On threads, because grpc.aio loses a call's end that arrives during a write."""

    def unary_stream(self, *args: Any, **options: Any) -> Any:
        start = super().unary_stream(*args, **options)
        return lambda request, timeout=None: _AsyncCall(start(request, timeout))

    unary_unary = unary_stream

    def stream_stream(self, *args: Any, **options: Any) -> Any:
        start = super().stream_stream(*args, **options)

        def call() -> _AsyncCall:
            outbox: SimpleQueue[Any] = SimpleQueue()
            return _AsyncCall(start(iter(outbox.get, None)), outbox)

        return call

    async def close(self) -> None:
        pass


class _AsyncCall:
    def __init__(self, call: RemoteCall, outbox: "SimpleQueue[Any] | None" = None) -> None:
        self._call, self._outbox = call, outbox or SimpleQueue()
        self._reads: SimpleQueue[Future[Any] | None] = SimpleQueue()
        # Not an executor's, which would hold up the exit, and limit how many calls run at once.
        threading.Thread(target=self._serve_reads, daemon=True).start()

    async def write(self, request: Any) -> None:
        self._outbox.put(request)

    async def read(self) -> Any:
        """None after the last response."""
        self._reads.put(wanted := Future[Any]())
        return await asyncio.wrap_future(wanted)

    def cancel(self) -> None:
        self._call.cancel()
        self._reads.put(None)
        self._outbox.put(None)

    async def __aiter__(self) -> AsyncIterator[Any]:
        while (response := await self.read()) is not None:
            yield response

    def __await__(self) -> Generator[Any, None, Any]:
        return self._only_response().__await__()

    async def _only_response(self) -> Any:
        with cancelled_on_exit(self):
            response = await self.read()
            with lost_status_ignored():
                await self.read()
            return response

    def _serve_reads(self) -> None:
        for wanted in iter(self._reads.get, None):
            if wanted.set_running_or_notify_cancel():
                try:
                    wanted.set_result(next(self._call, None))
                except Exception as error:
                    wanted.set_exception(error)
