"""Locks by key, which exist only while they are held or waited for."""

from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

import anyio


class _Turn:
    def __init__(self) -> None:
        self.lock = anyio.Lock(fast_acquire=True)


class Turns:
    def __init__(self) -> None:
        self._turns: WeakValueDictionary[Hashable, _Turn] = WeakValueDictionary()

    @asynccontextmanager
    async def take(self, key: Hashable | None) -> AsyncIterator[None]:
        """One holder of a key at a time, in order of arrival. None waits for nobody."""
        turn = _Turn() if key is None else self._turns.setdefault(key, _Turn())
        async with turn.lock:
            yield

    def waiting(self, key: Hashable) -> int:
        turn = self._turns.get(key)
        return turn.lock.statistics().tasks_waiting if turn else 0
