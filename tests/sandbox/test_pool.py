import itertools
from contextlib import asynccontextmanager

import anyio
import anyio.lowlevel
import pytest

from sandboxd.sandbox.pool import Pool, Spares

pytestmark = pytest.mark.anyio


class Maker:
    def __init__(self):
        self.alive, self._numbers, self.broken = set(), itertools.count(), False

    @asynccontextmanager
    async def __call__(self):
        await anyio.lowlevel.checkpoint()
        if self.broken:
            raise OSError("cannot be made")
        self.alive.add(number := next(self._numbers))
        try:
            yield number
        finally:
            self.alive.remove(number)


async def until(condition):
    with anyio.fail_after(30):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(0.002)


async def take(pool, make, key="key", usable=lambda _: True, seconds=300):
    lease = await pool.take(key, make, usable)
    pool.fill(key, Spares(2, make, seconds))
    lease.release()
    return lease.item


async def test_each_item_is_handed_out_once_and_spares_expire():
    async with anyio.create_task_group() as tasks:
        pool, make = Pool(tasks), Maker()
        assert len({await take(pool, make, seconds=0.2) for _ in range(20)}) == 20
        await until(lambda: len(pool.parked()) == 2)
        await until(lambda: not make.alive)


async def test_an_unusable_spare_is_destroyed_and_a_failure_is_not_remembered():
    async with anyio.create_task_group() as tasks:
        pool, make = Pool(tasks), Maker()
        await take(pool, make)
        await until(lambda: make.alive == {1, 2})
        make.broken = True
        with pytest.raises(OSError, match="cannot be made"):
            await take(pool, make, usable=lambda _: False)
        await until(lambda: not make.alive)
        make.broken = False
        assert await take(pool, make) == 3
        pool.clear()


async def test_only_the_most_recent_keys_keep_spares():
    async with anyio.create_task_group() as tasks:
        pool, make = Pool(tasks, max_keys=2), Maker()
        for key in range(5):
            await take(pool, make, key)
        await until(lambda: len(make.alive) == len(pool.parked()) == 4)
        pool.clear()
