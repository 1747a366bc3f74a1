"""The concurrency limit and the queue of waiting calls."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anyio

from sandboxd.base.errors import BusyError
from sandboxd.base.keyed_locks import Lock
from sandboxd.call.request import Call

_STOPPED = "the daemon was stopped before the call ended"


@dataclass
class Slot:
    call: Call
    queued: bool = True
    since: float = field(default_factory=time.monotonic)


class Slots:
    def __init__(self) -> None:
        self.calls: dict[str, Slot] = {}  # running or queued, oldest first
        self.limiter = anyio.CapacityLimiter(1)
        self._emptied: anyio.Event | None = None
        self._killing = False

    @asynccontextmanager
    async def take(
        self, call: Call, lock: Lock, ready: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[None]:
        """First come, first served. Raises BusyError if the queue is full.

        A call waits for its server's `lock`, and until it is `ready`, without taking a slot or a
        place in the queue that calls of other tools need.
        """
        limits = call.snapshot.config.daemon
        if lock.waiting >= limits.max_calls + limits.max_queue:
            raise BusyError(f"{lock.waiting} calls already wait for this server; try again later")
        slot = self.calls[call.id] = Slot(call)
        if self._killing:
            call.cancellation.cancel(_STOPPED)
        try:
            async with lock:
                await ready()
                await self._acquire(limits.max_queue)
                try:
                    slot.queued = False
                    yield
                finally:
                    self.limiter.release()
        finally:
            del self.calls[call.id]
            if self._emptied and not self.calls:
                self._emptied.set()

    def is_queued(self, call: Call) -> bool:
        return call.id in self.calls and self.calls[call.id].queued

    async def until_empty(self) -> None:
        if self.calls:
            self._emptied = anyio.Event()
            await self._emptied.wait()

    def kill_all(self) -> None:
        self._killing = True
        for slot in self.calls.values():
            slot.call.cancellation.cancel(_STOPPED)

    async def _acquire(self, max_queue: int) -> None:
        try:
            self.limiter.acquire_nowait()
        except anyio.WouldBlock:
            now = self.limiter.statistics()
            if now.tasks_waiting >= max_queue:
                raise BusyError(
                    f"{now.borrowed_tokens + now.tasks_waiting} calls are running or waiting; "
                    "try again later, or raise daemon.max_calls or daemon.max_queue"
                ) from None
            await self.limiter.acquire()


def milliseconds_since(moment: float) -> float:
    return round(1000 * (time.monotonic() - moment), 3)
