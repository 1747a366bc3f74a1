"""Gives each call its instance: a fresh one, or the one that is kept for its connection."""

import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace

import anyio
from anyio.abc import TaskGroup

from sandboxd.errors import RequestError, SandboxdError
from sandboxd.policy.config import Config
from sandboxd.tools.caller import Connection, Json
from sandboxd.tools.servers.failure import ServerError
from sandboxd.tools.servers.fleet import Fleet
from sandboxd.tools.servers.instance import Instance
from sandboxd.tools.servers.launch import Launch, is_offered
from sandboxd.tools.tool import Call, Result


class Dispatcher:
    def __init__(self, fleet: Fleet, tasks: TaskGroup, config: Config) -> None:
        self._fleet, self._tasks, self._config = fleet, tasks, config
        self._kept: dict[Hashable, Instance] = {}

    def configure(self, config: Config) -> None:
        """A kept instance ends if it would now be started otherwise, as with a grant less."""
        self._config = config
        for instance in self._kept.values():
            old, new = instance.launch, None
            settings = config.settings.servers.get(old.name)
            if settings and is_offered(settings, old.caller):
                with suppress(SandboxdError):
                    planned = Launch.plan(old.places, config, old.name, old.caller)
                    planned.admit()
                    new = planned
            if not (new and new.is_kept and new == (old.origin or old)):
                instance.end()

    def kept(self, launch: Launch, connection: Connection | None) -> Instance | None:
        instance = self._kept.get(_key(launch, connection)) if connection else None
        return instance if instance and instance.is_alive else None

    async def call(
        self, launch: Launch, call: Call, params: Json, vet: Callable[[Instance], None]
    ) -> Result:
        """`vet` may refuse the instance, by raising."""
        connection = call.caller.connection if launch.is_kept else None
        arrived = time.perf_counter()
        async with self._fleet.turns.take(launch.turn):
            began, instance = time.perf_counter(), None
            if launch.turn:
                queued = (call.usage.queue_ms or 0) + 1000 * (began - arrived)
                call.usage = replace(call.usage, queue_ms=round(queued, 3))
            try:
                instance = await (
                    self._keep(launch, connection) if connection else self._fleet.take(launch)
                )
                setup = 1000 * (time.perf_counter() - began)
                call.usage = replace(call.usage, setup_ms=round(setup, 3))
                vet(instance)
                return await instance.serve(call, params)
            except ServerError as error:
                return error.result(call)
            finally:
                if launch.writes:
                    self._fleet.wrote(launch.writes)
                if instance and not connection:
                    instance.end()
                    self._fleet.replenish(launch)
                elif connection and launch.config is not self._config:
                    self.configure(self._config)  # it came before the instance was kept

    async def _keep(self, launch: Launch, connection: Connection) -> Instance:
        key = _key(launch, connection)
        async with self._fleet.turns.take(key):
            if instance := self.kept(launch, connection):
                return instance
            instance = await self._fleet.take(launch)
            if connection.closed:
                instance.end()
                raise RequestError("the connection has ended")
            instance.attach(connection)
            self._kept[key] = instance
            closed = anyio.Event()
            connection.tasks.start_soon(_set_when_cancelled, closed)
            self._tasks.start_soon(self._hold, key, instance, closed)
            return instance

    async def _hold(self, key: Hashable, instance: Instance, closed: anyio.Event) -> None:
        async def wind_down() -> None:
            await closed.wait()
            async with self._fleet.turns.take(instance.launch.turn):
                if instance.launch.writes and instance.is_alive:
                    with suppress(SandboxdError):
                        await instance.wind_down()
                instance.end()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(wind_down)
            await instance.gone.wait()
            tasks.cancel_scope.cancel()
        if self._kept.get(key) is instance:
            del self._kept[key]
        self._fleet.wrote(instance.launch.writes)


def _key(launch: Launch, connection: Connection) -> Hashable:
    """Not the whole launch: a host may describe itself anew with each request."""
    return connection, launch.name, launch.profile, launch.argv


async def _set_when_cancelled(event: anyio.Event) -> None:
    try:
        await anyio.sleep_forever()
    finally:
        event.set()
