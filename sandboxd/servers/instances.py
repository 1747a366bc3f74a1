"""Gives each call its instance: a spare, a new one, or the one that is kept for its connection."""

import logging
import math
from collections.abc import AsyncIterator, Hashable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import anyio
from anyio.abc import TaskGroup
from cachetools import LRUCache

from sandboxd.base.errors import HostError, SandboxdError
from sandboxd.base.keyed_locks import KeyedLocks
from sandboxd.base.report import Outcome
from sandboxd.call.connection import Connection
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.pool import Lease, Pool, Spares
from sandboxd.servers.activity import ActivityLog
from sandboxd.servers.demand import Demand
from sandboxd.servers.failure import ServerError
from sandboxd.servers.instance import Instance, StartedFor
from sandboxd.servers.launch import Launch, is_offered, move_keys, overlap
from sandboxd.servers.listing_cache import ListingCache
from sandboxd.servers.packages import downloads
from sandboxd.servers.packages.downloads import Progress
from sandboxd.servers.program import Program

_AFTER_THE_REPLY = 0.05
# A run of writes must not keep a core busy starting servers.
_AFTER_A_WRITE = 1.0
_FIRST_BACKOFF, _LONGEST_BACKOFF = 1.0, 60.0
_MAX_LAUNCHES = 1024
_UNCALLED_SECONDS = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Backoff:
    error: ServerError
    stamp: str
    seconds: float
    until: float


class Instances:
    def __init__(
        self,
        snapshot: ConfigSnapshot,
        sandboxes: Sandboxes,
        activity: ActivityLog,
        listings: ListingCache,
        tasks: TaskGroup,
    ) -> None:
        self.locks = KeyedLocks()
        self._sandboxes, self._activity, self._listings = sandboxes, activity, listings
        self._tasks = tasks
        self._pool: Pool[Instance] = Pool(tasks, _MAX_LAUNCHES, self._trim)
        self._running: set[Instance] = set()
        self._backoffs: dict[Launch, _Backoff] = {}
        self._demands: LRUCache[Launch, Demand] = LRUCache(_MAX_LAUNCHES)
        self._newest: ConfigSnapshot | None = snapshot  # the only one that gets spares

    def retire_outdated(self, newest: ConfigSnapshot | None) -> None:
        """After a reload. An instance in a call finishes that call first."""
        self._newest = newest
        self._backoffs.clear()
        if newest:
            move_keys(self._demands, newest)
            self._listings.move_to(newest)
        self._pool.clear()
        for instance in self._running:
            if newest is None:
                instance.end()
            elif instance.masks:
                self._tasks.start_soon(self._check_kept, instance)

    @property
    def parked(self) -> int:
        return sum(instance.is_alive for instance in self._pool.parked())

    async def until_saved(self, paths: Sequence[str]) -> None:
        """Waits for the instances that have replied, and may yet write to one of `paths`."""
        for instance in [one for one in self._running if one.may_still_write] if paths else ():
            if overlap(instance.launch.writes, paths):
                await instance.gone.wait()

    def wrote(self, paths: Sequence[str]) -> None:
        """Replaces outdated spares early. Each is checked again when its call takes it."""

        def outdated(spare: Instance) -> bool:
            return overlap(spare.launch.paths, paths) and not spare.sees_files_as_they_are()

        self._listings.wrote(paths)
        self._pool.discard(outdated, refill_after=_AFTER_A_WRITE)

    async def take(self, launch: Launch, *, refill: bool) -> Instance:
        """One that has served no call. Release it. Raises SandboxdError."""
        make = partial(self._started, launch, StartedFor.CALL)
        while True:
            lease = await self._pool.take(_key(launch), make, lambda spare: spare.is_alive)
            instance = lease.item
            instance.release = partial(self._release, lease, refill)
            try:
                if await instance.claim():
                    return instance
            except BaseException:
                self._release(lease, refill=False)
                raise
            self._release(lease, refill=False)

    def kept(self, launch: Launch) -> Instance | None:
        connection = launch.caller.connection
        instance = connection and connection.kept.get(_kept_key(launch))
        return instance if isinstance(instance, Instance) and instance.is_alive else None

    async def keep(self, launch: Launch, connection: Connection) -> Instance:
        """The connection's own, which is started if need be. Raises SandboxdError."""
        async with self.locks[connection, _kept_key(launch)]:
            if instance := self.kept(launch):
                await self._check_kept(instance, launch.snapshot)
            if instance and _grants(instance.launch) != _grants(launch):
                instance.end()  # a running sandbox cannot be given another path or port
                await instance.gone.wait()
            if not (instance and instance.is_alive):
                await self.until_saved(launch.paths)
                instance = await self.take(launch, refill=False)
                connection.keep(_kept_key(launch), instance)
                instance.attach(connection)
                self._tasks.start_soon(_drop_when_gone, connection, _kept_key(launch), instance)
            return instance

    async def after_kept_call(self, instance: Instance, snapshot: ConfigSnapshot) -> None:
        if snapshot is not self._newest:  # the reload came before the instance was kept
            await self._check_kept(instance)

    async def start_to_list(self, launch: Launch, progress: Progress, *, park: bool) -> Instance:
        """Starts one to list everything. With `park`, it then waits for the first call."""
        await self.until_saved(launch.paths)
        make = partial(self._started, launch, StartedFor.LISTING, progress, watch=park)
        instance = (lease := await self._pool.make(make)).item
        if park and instance.can_wait_for_a_call and launch.snapshot is self._newest:
            instance.park()
            self._pool.put(_key(launch), lease, self._spares(launch))
        else:
            self._release(lease, refill=False)
        return instance

    @asynccontextmanager
    async def _started(
        self,
        launch: Launch,
        started_for: StartedFor,
        progress: Progress = log.info,
        watch: bool = False,
    ) -> AsyncIterator[Instance]:
        launch.admit()
        self._check_backoff(launch)
        package = None
        if record := launch.package_record:
            try:
                package = await downloads.ensure(
                    self._sandboxes, self._activity, launch, record, progress
                )
            except ServerError as error:
                self._back_off(launch, error)
                raise
        program = Program.of(launch, package, self._demands.get(launch, Demand()).is_slow)
        instance = await self._spawn(program, started_for, watch or started_for is StartedFor.SPARE)
        try:
            await instance.settled.wait()
            if instance.error:
                raise instance.error
            yield instance
        finally:
            instance.end()

    async def _spawn(self, plain: Program, started_for: StartedFor, watch: bool) -> Instance:
        program = plain.ahead_of_its_call(self._sandboxes) if watch else plain
        try:
            sandbox = await self._sandboxes.take(program.spec, refill=False)
        except HostError:
            if not program.watched or self._sandboxes.can_observe(program.spec):
                raise
            return await self._spawn(plain, started_for, watch)  # it has just proved impossible
        lists_resources = started_for is StartedFor.LISTING or self._listings.is_due(program.launch)
        instance = Instance(program, sandbox, started_for, lists_resources)
        self._running.add(instance)
        self._tasks.start_soon(self._run, instance)
        if self._newest is None or (started_for is StartedFor.SPARE and not program.may_park):
            instance.end()
        return instance

    async def _run(self, instance: Instance) -> None:
        try:
            await instance.run(self._activity, self._note_start)
        finally:
            self._running.remove(instance)
        if instance.has_served and instance.launch.writes:
            self.wrote(instance.launch.writes)

    def _note_start(self, instance: Instance) -> None:
        launch = instance.launch
        if not instance.error:
            self._backoffs.pop(launch, None)
            self._listings.learn(instance)
        # A spare may have failed on a file that a call was just writing.
        elif (
            isinstance(instance.error, ServerError) and instance.started_for is not StartedFor.SPARE
        ):
            self._back_off(launch, instance.error)

    def _back_off(self, launch: Launch, error: ServerError) -> None:
        if launch.explain or error.outcome is Outcome.SANDBOX_ERROR:  # not the server's fault
            return
        log.warning("%s", error.reason)
        last, now = self._backoffs.get(launch), anyio.current_time()
        if last and now < last.until:  # starts that overlapped count as one
            self._backoffs[launch] = replace(last, error=error, stamp=launch.stamp())
        else:
            seconds = min(2 * last.seconds, _LONGEST_BACKOFF) if last else _FIRST_BACKOFF
            self._backoffs[launch] = _Backoff(error, launch.stamp(), seconds, now + seconds)

    def _check_backoff(self, launch: Launch) -> None:
        backoff = self._backoffs.get(launch)
        wait = backoff.until - anyio.current_time() if backoff else 0
        if backoff and wait > 0 and backoff.stamp == launch.stamp():
            raise backoff.error.adding(f"it is not tried again for {math.ceil(wait)} s")

    def _release(self, lease: Lease[Instance], refill: bool) -> None:
        lease.item.end()
        lease.release()
        if lease.item.has_served:
            self._listings.wrote(lease.item.launch.writes)
        if refill:
            self._demands.setdefault(lease.item.launch, Demand()).note_call(lease.item.start_cpu_ms)
            self._tasks.start_soon(self._refill, lease.item)

    async def _refill(self, used: Instance) -> None:
        launch, sandboxes = used.launch, self._sandboxes
        await anyio.sleep(_AFTER_THE_REPLY)
        if used.may_still_write:
            await used.gone.wait()
        if launch.snapshot is self._newest and used.program.ahead_of_its_call(sandboxes).may_park:
            is_preloaded = "preload" in used.sandbox.enforced.layers
            self._pool.fill(_key(launch), self._spares(launch, is_preloaded))

    def _spares(self, launch: Launch, is_preloaded: bool = False) -> Spares[Instance]:
        """A second one is of no use where the first one's call may make it outdated."""
        limits = launch.config.daemon
        most = self._demands.get(launch, Demand()).spares(limits.parked, is_preloaded)
        most = min(most, 1) if launch.writes or launch.is_kept else most
        make = partial(self._started, launch, StartedFor.SPARE)
        seconds = launch.settings.parked_time
        if launch not in self._demands:  # a host lists many servers that it never calls
            seconds = min(seconds, _UNCALLED_SECONDS)
        return Spares(min(most, limits.parked_servers), make, seconds)

    def _trim(self) -> None:
        excess, memory = set(), 0
        for count, spare in enumerate(reversed(self._pool.parked()), start=1):
            limits = spare.launch.config.daemon
            memory += spare.sandbox.memory_bytes() or 0
            if count > limits.parked_servers or memory > limits.parked_memory:
                excess.add(spare)
        self._pool.discard(excess.__contains__)

    async def _check_kept(self, instance: Instance, snapshot: ConfigSnapshot | None = None) -> None:
        """Ends it if it would now be started otherwise, or can see what is now hidden."""
        old, snapshot = instance.launch, self._newest or snapshot
        settings = snapshot and snapshot.config.settings.servers.get(old.name)
        if snapshot and settings and is_offered(settings, old.caller) and instance.masks:
            with suppress(SandboxdError, OSError):
                new = Launch.plan(snapshot, old.name, old.caller)
                new.under(old.profile, explain=False).admit()
                new.admit()
                if new.is_kept and (old.origin or old).is_kept_by(new):
                    spec = replace(instance.program.spec, snapshot=snapshot, preload=None)
                    if instance.masks.cover((await self._sandboxes.plan(spec)).mount_plan.table):
                        return
        instance.end()


async def _drop_when_gone(connection: Connection, key: Hashable, instance: Instance) -> None:
    """After a reload its successor may have another key, and it would hold the old config."""
    await instance.gone.wait()
    connection.drop(key, instance)


def _key(launch: Launch) -> Hashable:
    return launch, launch.snapshot


def _kept_key(launch: Launch) -> Hashable:
    """Not the whole launch: a host may describe itself anew with each request."""
    return launch.name, (launch.origin or launch).profile.without_answers(), launch.argv


def _grants(launch: Launch) -> Hashable:
    profile = launch.profile
    return frozenset(profile.read), frozenset(profile.write), profile.network.without_answers()
