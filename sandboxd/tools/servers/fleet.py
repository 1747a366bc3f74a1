"""Starts instances ahead of their calls, and retires those that a write has made out of date."""

import logging
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import anyio
from anyio.abc import TaskGroup

from sandboxd.errors import SandboxdError
from sandboxd.policy.config import Config
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.tools.servers.downloads import Progress
from sandboxd.tools.servers.failure import ServerError
from sandboxd.tools.servers.instance import Instance
from sandboxd.tools.servers.launch import Launch
from sandboxd.tools.servers.surfaces import Surfaces
from sandboxd.tools.turns import Turns

# Seconds before a start ahead. The first lets the reply go out. It doubles with each instance
# that was retired unused, so that a run of writes doesn't keep a core busy starting servers.
_FIRST_DELAY, _LONGEST_DELAY = 0.05, 8.0
_FIRST_BACKOFF, _LONGEST_BACKOFF = 1.0, 60.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Berth:
    expires: float
    delay: float = _FIRST_DELAY


@dataclass(frozen=True)
class _Setback:
    error: ServerError
    stamp: str
    seconds: float
    until: float


class Fleet:
    def __init__(
        self, sandboxes: Sandboxes, surfaces: Surfaces, tasks: TaskGroup, config: Config
    ) -> None:
        self._sandboxes, self._surfaces, self._tasks = sandboxes, surfaces, tasks
        self._config = config
        self._living: set[Instance] = set()
        self._parked: dict[Instance, _Berth] = {}  # the oldest first; some may still be starting
        self._setbacks: dict[Launch, _Setback] = {}
        self.turns = Turns()

    def configure(self, config: Config) -> None:
        self._config = config
        self._setbacks.clear()
        for instance in list(self._parked):
            self._retire(instance)

    @property
    def parked(self) -> int:
        return sum(one.ready.is_set() and one.is_alive for one in self._parked)

    async def take(self, launch: Launch) -> Instance:
        """An instance that has served no call, which the caller must end. Hold the turn."""
        while True:
            parked = next((one for one in self._parked if one.launch == launch), None)
            if parked:
                del self._parked[parked]
                parked.scope.deadline = math.inf
            instance = parked or self._start(launch, self._surfaces.is_due(launch))
            await _started(instance)
            if not parked or instance.is_current():
                return instance
            instance.end()

    async def survey(self, launch: Launch, progress: Progress) -> Instance:
        """Starts an instance to list everything, and leaves it for the first call."""
        async with self.turns.take(launch.turn):
            instance = self._start(launch, True, progress)
            await _started(instance)
        if len(self._waiting(launch)) < self._spares(launch) and not instance.stale:
            self._park(instance, _Berth(anyio.current_time() + launch.settings.parked_time))
        else:
            instance.end()
        return instance

    def replenish(self, launch: Launch) -> None:
        berth = _Berth(anyio.current_time() + launch.settings.parked_time)
        for instance in self._waiting(launch):
            del self._parked[instance]
            self._park(instance, berth)
        self._tasks.start_soon(self._refill, launch, berth, self._spares(launch))

    def wrote(self, paths: Sequence[str]) -> None:
        """Any instance that could read there may hold the old content in memory."""
        real_paths = list(map(os.path.realpath, paths))
        self._surfaces.wrote(real_paths)
        for instance in self._living:
            if not instance.stale and instance.launch.sees(real_paths):
                instance.stale = True
                if berth := self._parked.get(instance):
                    self._retire(instance)
                    later = _Berth(berth.expires, min(2 * berth.delay, _LONGEST_DELAY))
                    self._tasks.start_soon(self._refill, instance.launch, later, 1)

    def _spares(self, launch: Launch) -> int:
        """A second one is no use where the first one's call would retire it."""
        if launch.explain or launch.config is not self._config:
            return 0
        wanted = min(self._config.daemon.parked, self._config.daemon.parked_servers)
        return min(wanted, 1) if launch.writes or launch.is_kept else wanted

    def _waiting(self, launch: Launch) -> list[Instance]:
        return [one for one in self._parked if one.launch == launch]

    async def _refill(self, launch: Launch, berth: _Berth, count: int) -> None:
        await anyio.sleep(berth.delay)
        # Starting is work that may write, too. One at a time leaves a core for the calls.
        async with self.turns.take(("refill", launch)), self.turns.take(launch.turn):
            with suppress(SandboxdError):  # the next call will meet it
                for _ in range(min(count, self._spares(launch)) - len(self._waiting(launch))):
                    if anyio.current_time() >= berth.expires or launch.config is not self._config:
                        return
                    instance = self._start(launch, self._surfaces.is_due(launch))
                    self._park(instance, berth)
                    await instance.ready.wait()
                    if not instance.is_alive:
                        return

    def _park(self, instance: Instance, berth: _Berth) -> None:
        self._parked[instance] = berth
        instance.scope.deadline = berth.expires
        self._trim()

    def _trim(self) -> None:
        limits, memory = self._config.daemon, 0
        for count, instance in enumerate(reversed(list(self._parked)), start=1):
            memory += instance.memory_bytes()
            if count > limits.parked_servers or memory > limits.parked_memory:
                self._retire(instance)

    def _retire(self, instance: Instance) -> None:
        del self._parked[instance]
        instance.end()

    def _start(self, launch: Launch, whole: bool, progress: Progress = log.info) -> Instance:
        setback = self._setbacks.get(launch)
        wait = setback.until - anyio.current_time() if setback else 0
        if setback and wait > 0 and setback.stamp == launch.stamp():
            raise setback.error.adding(f"it is not tried again for {math.ceil(wait)} s")
        instance = Instance(launch, whole=whole)
        self._living.add(instance)
        self._tasks.start_soon(self._live, instance, progress)
        return instance

    async def _live(self, instance: Instance, progress: Progress) -> None:
        try:
            await instance.live(self._sandboxes, progress, lambda: self._note_start(instance))
        finally:
            self._living.remove(instance)
            self._parked.pop(instance, None)

    def _note_start(self, instance: Instance) -> None:
        launch = instance.launch
        last = self._setbacks.pop(launch, None)
        if not instance.error:
            self._surfaces.hear(instance)
            self._trim()
            return
        self._parked.pop(instance, None)
        if isinstance(instance.error, ServerError) and not launch.explain:
            log.warning("%s", instance.error.reason)
            seconds = min(2 * last.seconds, _LONGEST_BACKOFF) if last else _FIRST_BACKOFF
            until = anyio.current_time() + seconds
            if last and anyio.current_time() < last.until:  # starts that overlapped count as one
                seconds, until = last.seconds, last.until
            self._setbacks[launch] = _Setback(instance.error, launch.stamp(), seconds, until)


async def _started(instance: Instance) -> None:
    try:
        await instance.ready.wait()
    except BaseException:
        instance.end()
        raise
    if instance.error:
        raise instance.error
