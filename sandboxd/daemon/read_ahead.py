"""Reads the requests of a command that is queued, so that Ctrl-C need not wait for its turn."""

import asyncio
import signal
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sandboxd.daemon.requests import Exchange

_AFTER_SECONDS = 0.1  # most commands have begun by then, and need no task
_MAX_REQUESTS, _MAX_BYTES = 64, 2 << 20  # more than a client sends before any is taken
_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


class ReadAhead:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._early: deque[Any] = deque()  # requests, and then perhaps None or an error
        self._reader: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle
        self._has_begun = False

    @contextmanager
    def watching(self, is_queued: Callable[[], bool]) -> Iterator[None]:
        def look() -> None:
            if is_queued():
                self._reader = asyncio.create_task(self._read(is_queued))
            elif not self._has_begun:
                self._timer = loop.call_later(_AFTER_SECONDS, look)

        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_AFTER_SECONDS, look)
        try:
            yield
        finally:
            self._timer.cancel()
            if self._reader:
                self._reader.cancel()

    async def receive(self) -> Any:
        """For the running command, in place of the exchange's own."""
        self._has_begun = True
        if self._reader and not self._early:
            await asyncio.wait([self._reader])  # grpcio cannot take a read back
            self._reader = None
        if not self._early:
            return await self._exchange.receive()
        if isinstance(request := self._early.popleft(), Exception):
            raise request
        return request

    async def _read(self, is_queued: Callable[[], bool]) -> None:
        size = 0
        try:
            while is_queued() and size < _MAX_BYTES and len(self._early) < _MAX_REQUESTS:
                self._early.append(request := await self._exchange.receive())
                if request is None:
                    return
                size += request.ByteSize()
                if request.signal in _ENDING and is_queued():
                    self._exchange.cancellation.cancel("it was interrupted before its turn came")
        except Exception as error:
            self._early.append(error)
