"""Makes sandboxes and server instances ahead of their calls. Each is handed out once."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import AbstractAsyncContextManager
from typing import Generic, NamedTuple, TypeVar

import anyio
from anyio.abc import TaskGroup

T = TypeVar("T")
Make = Callable[[], AbstractAsyncContextManager[T]]

_log = logging.getLogger(__name__)


class Lease(Generic[T]):
    """One item. A task of the pool holds its context open until `release`."""

    item: T

    def __init__(self) -> None:
        self.error: Exception | None = None
        self._settled, self._released = asyncio.Event(), asyncio.Event()
        self._making = anyio.CancelScope()

    @property
    def is_made(self) -> bool:
        return hasattr(self, "item")

    def release(self) -> None:
        self._released.set()
        if not self.is_made:
            self._making.cancel()

    async def wait(self) -> None:
        """Until the item is made or has failed. A cancelled wait releases it."""
        try:
            await self._settled.wait()
        except BaseException:
            self.release()
            raise

    async def hold(self, make: Make[T], made: Callable[[], None]) -> None:
        try:
            with self._making:
                async with make() as self.item:
                    self._settled.set()
                    made()
                    await self._released.wait()
        except Exception as error:
            if self.is_made:
                _log.exception("cleaning up failed")
            self.error = error
        finally:
            self._settled.set()


class Spares(NamedTuple, Generic[T]):
    """How many items to keep ready, how to make one, and for how long they are kept unused."""

    number: int
    make: Make[T]
    seconds: float = 300


class _Queue(Generic[T]):
    def __init__(self, spares: Spares[T]) -> None:
        self.spares = spares
        self.leases: deque[Lease[T]] = deque()
        self.expiry: asyncio.TimerHandle | None = None
        self.refill: asyncio.TimerHandle | None = None


class Pool(Generic[T]):
    """`made` is called whenever a spare has become ready."""

    def __init__(
        self, tasks: TaskGroup, max_keys: int = 16, made: Callable[[], None] = lambda: None
    ) -> None:
        self._tasks, self._max_keys, self._made = tasks, max_keys, made
        self._queues: dict[Hashable, _Queue[T]] = {}  # the least recently used first
        self._loop = asyncio.get_running_loop()

    async def take(self, key: Hashable, make: Make[T], usable: Callable[[T], bool]) -> Lease[T]:
        """The oldest usable spare, or else a new item. Raises what `make` raised."""
        while (queue := self._queues.get(key)) and queue.leases:
            await (lease := queue.leases.popleft()).wait()
            if lease.is_made and usable(lease.item):
                return lease
            lease.release()
        return await self.make(make)

    async def make(self, make: Make[T]) -> Lease[T]:
        """A new item. Raises what `make` raised."""
        await (lease := self._start(make, lambda: None)).wait()
        if not lease.is_made:
            raise lease.error or asyncio.CancelledError
        return lease

    def fill(self, key: Hashable, spares: Spares[T]) -> None:
        """Starts making spares for a key that was just used."""
        self._top_up(key, self._renew(key, spares))

    def put(self, key: Hashable, lease: Lease[T], spares: Spares[T]) -> None:
        """Keeps an unused item as a spare, if there is room."""
        queue = self._renew(key, spares)
        if len(queue.leases) < spares.number:
            queue.leases.append(lease)
            self._made()
        else:
            lease.release()

    def parked(self) -> list[T]:
        """The spares that are ready, the least recently used first."""
        leases = (lease for queue in self._queues.values() for lease in queue.leases)
        return [lease.item for lease in leases if lease.is_made]

    def discard(self, unwanted: Callable[[T], bool], refill_after: float | None = None) -> None:
        for key, queue in self._queues.items():
            for lease in [one for one in queue.leases if one.is_made and unwanted(one.item)]:
                queue.leases.remove(lease)
                lease.release()
                if refill_after is not None:
                    _cancel(queue.refill)
                    queue.refill = self._loop.call_later(refill_after, self._top_up, key, queue)

    def drop(self, key: Hashable) -> None:
        if queue := self._queues.pop(key, None):
            _cancel(queue.expiry)
            while queue.leases:
                queue.leases.pop().release()

    def clear(self) -> None:
        for key in list(self._queues):
            self.drop(key)

    def _renew(self, key: Hashable, spares: Spares[T]) -> _Queue[T]:
        queue = self._queues[key] = self._queues.pop(key, _Queue(spares))
        queue.spares = spares
        _cancel(queue.expiry)
        queue.expiry = self._loop.call_later(spares.seconds, self.drop, key)
        if len(self._queues) > self._max_keys:
            self.drop(next(iter(self._queues)))
        return queue

    def _top_up(self, key: Hashable, queue: _Queue[T], most: int | None = None) -> None:
        """One after the other, which leaves a core for the calls."""
        most = queue.spares.number if most is None else most

        def made() -> None:
            self._top_up(key, queue, most - 1)
            self._made()

        if most and self._queues.get(key) is queue and len(queue.leases) < queue.spares.number:
            queue.leases.append(self._start(queue.spares.make, made))

    def _start(self, make: Make[T], made: Callable[[], None]) -> Lease[T]:
        lease: Lease[T] = Lease()
        self._tasks.start_soon(lease.hold, make, made)
        return lease


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
