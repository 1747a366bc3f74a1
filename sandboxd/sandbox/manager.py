"""Where sandboxes come from. Nothing above this asks which back end it has."""

import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

import anyio
from anyio.abc import TaskGroup

from sandboxd.egress.gateway import Egress
from sandboxd.errors import HostError
from sandboxd.places import Places
from sandboxd.policy.config import Config
from sandboxd.sandbox.backend import Backend, Interrupted, Plan
from sandboxd.sandbox.guards import Protected
from sandboxd.sandbox.pool import Pool
from sandboxd.sandbox.process import ProcessBackend
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.spec import Spec
from sandboxd.sandbox.templates.templates import Templates

if TYPE_CHECKING:
    from sandboxd.sandbox.container.backend import ContainerBackend

_MAX_PLANS = 256
_ATTEMPTS = 4


class Sandboxes:
    def __init__(self, places: Places, config: Config, tasks: TaskGroup) -> None:
        self._places = places
        self._pool: Pool[Sandbox] = Pool(tasks)
        self._plans: dict[Spec, Plan] = {}
        self._process = ProcessBackend(places, config.daemon, Protected.of(places, config))
        self._templates = Templates(self._process, tasks)
        self._container: ContainerBackend | None = None  # made on first use: its SDK is heavy
        self.configure(config)
        if any(places.state.glob("containers/*")):
            tasks.start_soon(_remove_leftover_containers, places)

    @classmethod
    @asynccontextmanager
    async def open(cls, places: Places, config: Config) -> AsyncIterator["Sandboxes"]:
        """On leaving, every sandbox is destroyed."""
        tasks = anyio.create_task_group()
        await tasks.__aenter__()
        sandboxes = None
        try:
            yield (sandboxes := cls(places, config, tasks))
        finally:
            if sandboxes:
                sandboxes._pool.clear()
            tasks.cancel_scope.cancel()
            # Not given the caller's exception, which it would wrap in a group.
            try:
                await tasks.__aexit__(None, None, None)
            finally:
                if sandboxes:
                    sandboxes._process.close()
                    if sandboxes._container:
                        sandboxes._container.close()

    def configure(self, config: Config) -> None:
        """Sandboxes in use go on as they are. Parked ones are dropped."""
        self._config, self.egress = config, Egress(config)
        self._process.settings = config.daemon
        self._process.protected = Protected.of(self._places, config)
        if self._container:
            self._container.settings = config.daemon
            self._container.protected = self._process.protected
        self._plans = {}
        self._pool.clear()
        self._templates.clear()

    @property
    def parked(self) -> dict[str, int]:
        return Counter(sandbox.enforced.profile for sandbox in self._pool.parked())

    @property
    def templates(self) -> dict[str, str]:
        """By what is preloaded: "" if calls are forked, or else why they start the ordinary way."""
        return self._templates.states

    @property
    def layers(self) -> tuple[str, ...]:
        """What a process sandbox would get now."""
        return self._process.layers

    @asynccontextmanager
    async def take(self, spec: Spec, refill: bool = True) -> AsyncIterator[Sandbox]:
        """Raises RequestError for what can't be granted, and HostError if none can be built."""
        began = time.perf_counter()
        async with AsyncExitStack() as stack:
            for attempts_left in reversed(range(_ATTEMPTS)):
                try:
                    sandbox = await self._take(spec, refill, stack)
                    break
                except Interrupted:
                    if not attempts_left:
                        raise
                except OSError as error:
                    raise HostError(f"cannot build the sandbox: {error}") from None
            sandbox.setup_ms = round((time.perf_counter() - began) * 1000, 3)
            yield sandbox

    async def _take(self, spec: Spec, refill: bool, stack: AsyncExitStack) -> Sandbox:
        egress, spares = self.egress, self._config.daemon.parked if refill else 0
        plan = await self._plan(spec)
        make = partial(Sandbox.build, plan, egress)
        taking = self._pool.take((plan.key, egress), make, spares, Sandbox.is_alive)
        sandbox = await stack.enter_async_context(taking)
        stack.callback(sandbox.kill)
        await sandbox.assign(plan)
        return sandbox

    async def _plan(self, spec: Spec) -> Plan:
        """Checked against the host on every use, so a parked sandbox is never out of date."""
        plans, egress = self._plans, self.egress
        plan = old = plans.pop(spec, None)
        if plan is None or not plan.is_current():
            backend = await self._backend(spec.profile.backend)
            plan = await backend.plan(spec, egress.trust_files(spec.profile.network))
            if spec.preload and not spec.explain:  # which must see the imports too
                plan = await self._templates.plan(plan, spec.preload, egress)
            if old and old.key != plan.key:
                self._pool.drop((old.key, egress))
        plans[spec] = plan
        if len(plans) > _MAX_PLANS:
            del plans[next(iter(plans))]
        return plan

    async def _backend(self, name: str) -> Backend:
        if name == "process":
            return self._process
        if self._container is None:
            from sandboxd.sandbox.container.backend import ContainerBackend

            protected = self._process.protected
            self._container = ContainerBackend(self._places, self._config.daemon, protected)
        return self._container


async def _remove_leftover_containers(places: Places) -> None:
    from sandboxd.sandbox.container.owner import sweep

    await anyio.to_thread.run_sync(sweep, places)
