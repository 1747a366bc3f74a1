"""Locks by key, which exist only while they are held or waited for."""

from collections.abc import Hashable
from weakref import WeakValueDictionary

import anyio


class Lock:
    """Wraps anyio's lock, which cannot be weakly referenced."""

    def __init__(self) -> None:
        self._lock = anyio.Lock(fast_acquire=True)

    @property
    def waiting(self) -> int:
        return self._lock.statistics().tasks_waiting

    async def __aenter__(self) -> None:
        await self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


class KeyedLocks:
    def __init__(self) -> None:
        self._locks: WeakValueDictionary[Hashable, Lock] = WeakValueDictionary()

    def __getitem__(self, key: Hashable | None) -> Lock:
        """The key's lock, granted in order of arrival. None gets a lock of its own."""
        return Lock() if key is None else self._locks.setdefault(key, Lock())
