"""Bounds how many calls run and how many wait, and knows which they are."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

import anyio

from sandboxd.errors import BusyError
from sandboxd.policy.config import Config
from sandboxd.tools.tool import Call


@dataclass
class Slot:
    call: Call
    queued: bool = True
    since: float = field(default_factory=time.monotonic)
    # The call runs inside it, so that a stop can end the call and still answer its caller.
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)


class Slots:
    def __init__(self, config: Config) -> None:
        self.calls: dict[str, Slot] = {}  # running or queued, oldest first
        self._limiter = anyio.CapacityLimiter(1)
        self._emptied: anyio.Event | None = None
        self._killing = False
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._settings = config.daemon
        self._limiter.total_tokens = config.daemon.max_calls

    @asynccontextmanager
    async def take(self, call: Call) -> AsyncIterator[Slot]:
        """First come, first served. Raises BusyError at once if the queue is full."""
        if len(self.calls) >= self._settings.max_calls + self._settings.max_queue:
            raise BusyError(
                f"{len(self.calls)} calls are running or waiting; try again later, or raise "
                "daemon.max_calls or daemon.max_queue"
            )
        slot = self.calls[call.id] = Slot(call)
        if self._killing:
            slot.scope.cancel()
        try:
            try:
                self._limiter.acquire_nowait()
            except anyio.WouldBlock:
                await self._limiter.acquire()
            slot.queued = False
            call.usage = replace(call.usage, queue_ms=milliseconds_since(slot.since))
            yield slot
        finally:
            if not slot.queued:
                self._limiter.release()
            del self.calls[call.id]
            if self._emptied and not self.calls:
                self._emptied.set()

    async def until_empty(self) -> None:
        if self.calls:
            self._emptied = anyio.Event()
            await self._emptied.wait()

    def kill_all(self) -> None:
        self._killing = True
        for slot in self.calls.values():
            slot.scope.cancel()


def milliseconds_since(moment: float) -> float:
    return round(1000 * (time.monotonic() - moment), 3)
