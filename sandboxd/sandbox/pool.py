"""Keeps things that are slow to make ready ahead of time. Each is handed out once."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Generic, TypeVar

from anyio.abc import TaskGroup

T = TypeVar("T")
Make = Callable[[], AbstractAsyncContextManager[T]]

# Refilling and tearing down wait this long, so that they take no core from the caller's reply.
_AFTER_THE_REPLY = 0.005

_log = logging.getLogger(__name__)


class _Slot(Generic[T]):
    """A task owns the item from its making to its end, whatever becomes of its user."""

    item: T

    def __init__(self) -> None:
        self.made, self.released = asyncio.Event(), asyncio.Event()
        self.error: BaseException | None = None

    async def keep(self, make: Make[T]) -> None:
        try:
            async with make() as self.item:
                self.made.set()
                await self.released.wait()
        except Exception as error:
            if self.made.is_set():
                _log.exception("cleaning up failed")
            self.error = error
        finally:
            self.made.set()


class _Shelf(Generic[T]):
    def __init__(self) -> None:
        self.slots: deque[_Slot[T]] = deque()
        self.expiry: asyncio.TimerHandle | None = None


class Pool(Generic[T]):
    def __init__(self, tasks: TaskGroup, max_keys: int = 16, idle_seconds: float = 300) -> None:
        self._tasks, self._max_keys, self._idle_seconds = tasks, max_keys, idle_seconds
        self._shelves: dict[Hashable, _Shelf[T]] = {}  # the least recently used first
        self._loop = asyncio.get_running_loop()

    @asynccontextmanager
    async def take(
        self, key: Hashable, make: Make[T], spares: int, usable: Callable[[T], bool]
    ) -> AsyncIterator[T]:
        """Raises what `make` raised. Afterwards, `spares` more are made for the same key."""
        shelf = self._shelf(key) if spares else self._shelves.get(key) or _Shelf()
        slot = await self._first_usable(shelf, make, usable)
        try:
            yield slot.item
        finally:
            self._loop.call_later(_AFTER_THE_REPLY, self._replace, slot, key, shelf, make, spares)

    def parked(self) -> list[T]:
        slots = (slot for shelf in self._shelves.values() for slot in shelf.slots)
        return [slot.item for slot in slots if slot.made.is_set() and not slot.error]

    def drop(self, key: Hashable) -> None:
        if shelf := self._shelves.pop(key, None):
            if shelf.expiry:
                shelf.expiry.cancel()
            while shelf.slots:
                shelf.slots.pop().released.set()

    def clear(self) -> None:
        for key in list(self._shelves):
            self.drop(key)

    async def _first_usable(
        self, shelf: _Shelf[T], make: Make[T], usable: Callable[[T], bool]
    ) -> _Slot[T]:
        while True:
            fresh = not shelf.slots
            slot = self._start(make) if fresh else shelf.slots.popleft()
            waited = not slot.made.is_set()
            try:
                await slot.made.wait()
            except BaseException:
                slot.released.set()
                raise
            if slot.error and waited:  # an older failure may no longer hold
                raise slot.error
            if not slot.error and (fresh or usable(slot.item)):
                return slot
            slot.released.set()

    def _shelf(self, key: Hashable) -> _Shelf[T]:
        shelf = self._shelves[key] = self._shelves.pop(key, _Shelf())
        if len(self._shelves) > self._max_keys:
            self.drop(next(iter(self._shelves)))
        return shelf

    def _replace(
        self, used: _Slot[T], key: Hashable, shelf: _Shelf[T], make: Make[T], spares: int
    ) -> None:
        if self._shelves.get(key) is shelf:
            while len(shelf.slots) < spares:
                shelf.slots.append(self._start(make))
            if shelf.expiry:
                shelf.expiry.cancel()
            shelf.expiry = self._loop.call_later(self._idle_seconds, self.drop, key)
        used.released.set()

    def _start(self, make: Make[T]) -> _Slot[T]:
        slot: _Slot[T] = _Slot()
        self._tasks.start_soon(slot.keep, make)
        return slot
