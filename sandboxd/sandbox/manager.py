"""Plans and hands out sandboxes. Callers never need to know which back end is used."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import anyio
from anyio.abc import TaskGroup
from cachetools import LRUCache

from sandboxd.base.errors import HostError
from sandboxd.base.paths import Dirs
from sandboxd.base.tasks import background_tasks
from sandboxd.sandbox import capabilities, supervisor_client
from sandboxd.sandbox.backend import Interrupted, Plan
from sandboxd.sandbox.capabilities import Backend, Capability
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.sandbox.hints import sockets
from sandboxd.sandbox.landlock.backend import LandlockBackend
from sandboxd.sandbox.native.backend import ProcessBackend
from sandboxd.sandbox.native.launcher_client import Launcher
from sandboxd.sandbox.native.preload.templates import Templates
from sandboxd.sandbox.pool import Lease, Pool, Spares
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.secrets import trees
from sandboxd.sandbox.spec import Spec
from sandboxd.sandbox.ssh_agent import SshAgents

if TYPE_CHECKING:
    from sandboxd.sandbox.container.backend import ContainerBackend

_MAX_PLANS = 256
_ATTEMPTS = 4
# Refilling and tearing down wait this long, so that they take no core from the caller's reply.
_AFTER_THE_REPLY = 0.005


class Sandboxes:
    def __init__(self, snapshot: ConfigSnapshot, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._pool: Pool[Sandbox] = Pool(tasks)
        self._plans: LRUCache[Spec, Plan] = LRUCache(_MAX_PLANS)
        self._process = ProcessBackend(snapshot.config.daemon)
        self._supervisors = Launcher(*supervisor_client.COMMAND)
        self._landlock = LandlockBackend(snapshot.dirs, self._process, self._supervisors)
        self._templates = Templates(self._plain_plan, self._supervisors, tasks)
        self._ssh_agents = SshAgents()
        self._container: ContainerBackend | None = None  # made on first use: its SDK is heavy
        self._newest: ConfigSnapshot | None = snapshot  # only it gets spares and templates
        if any(snapshot.dirs.state.glob("containers/*")):
            tasks.start_soon(_remove_leftover_containers, snapshot.dirs)

    @classmethod
    @asynccontextmanager
    async def open(cls, snapshot: ConfigSnapshot) -> AsyncIterator["Sandboxes"]:
        """On leaving, every sandbox is destroyed."""
        async with AsyncExitStack() as stack:
            backends = stack.enter_context(ExitStack())
            sandboxes = cls(snapshot, await stack.enter_async_context(background_tasks()))
            backends.callback(sandboxes._close_backends)
            stack.callback(sandboxes.retire_spares, None)
            yield sandboxes

    def retire_spares(self, newest: ConfigSnapshot | None) -> None:
        """After a reload. Sandboxes in use go on as they are."""
        self._newest = newest
        self._plans.clear()
        self._pool.clear()
        self._templates.clear()

    @property
    def parked(self) -> dict[str, int]:
        return Counter(sandbox.enforced.profile for sandbox in self._pool.parked())

    @property
    def templates(self) -> dict[str, str]:
        """By what is preloaded: "" if it has a template, or else why calls start anew."""
        return dict(self._templates.states)

    def layers(self, snapshot: ConfigSnapshot) -> tuple[str, ...]:
        """What a process sandbox would get."""
        return self._process_or_landlock(snapshot).layers(snapshot.config.daemon)

    def can_observe(self, spec: Spec) -> bool:
        """Whether a sandbox for `spec` could have `observed` syscalls."""
        lacking = self._backend(spec).lacks(spec.snapshot.config.daemon)
        return Capability.OBSERVE not in lacking

    async def take(self, spec: Spec, refill: bool = True) -> Sandbox:
        """A fresh sandbox, to be used in a `with` block, which destroys it.

        Raises RequestError for what can't be granted, and HostError if none can be built.
        """
        began, attempts = time.perf_counter(), _ATTEMPTS
        while True:
            try:
                sandbox = await self._take(spec, refill)
            except Interrupted:
                if not (attempts := attempts - 1):
                    raise
            except (BrokenPipeError, ConnectionResetError):  # from one of its own processes
                if not (attempts := attempts - 1):
                    raise Interrupted("the sandbox died while it was built") from None
            except OSError as error:
                raise HostError(f"cannot build the sandbox: {error}") from None
            else:
                sandbox.setup_ms = round((time.perf_counter() - began) * 1000, 3)
                return sandbox

    async def plan(self, spec: Spec) -> Plan:
        """Checked against the machine on every use, so a parked sandbox is never out of date."""
        if known := self._plans.get(spec):
            await trees.refresh(known.mount_plan.findings)
        plan = old = self._plans.get(spec)
        is_good = plan and plan.is_best() and plan.is_current()
        if not (plan and is_good and trees.are_unchanged(plan.mount_plan.findings)):
            home, state = spec.snapshot.protected.home, spec.snapshot.dirs.state
            await trees.refresh(trees.of_secrets(spec.profile, home, state))
            await trees.refresh(trees.of_patterns(spec.profile))
            plan = await self._plain_plan(spec)
            # `explain` must see the imports too.
            if spec.preload and not spec.explain and spec.snapshot is self._newest:
                plan = await self._templates.plan(spec, plan, self.can_observe(spec))
            plan = self._plans[spec] = replace(plan, key=(plan.key, spec.snapshot))
            if old and old.key != plan.key:
                self._pool.drop(old.key)
        return plan

    async def _plain_plan(self, spec: Spec) -> Plan:
        backend, egress = self._backend(spec), spec.snapshot.egress
        capabilities.check(spec, backend)
        return await backend.plan(
            await self._ssh_agents.added_to(self._observing(spec)),
            egress.trust_files(spec.profile.network),
        )

    async def _take(self, spec: Spec, refill: bool) -> Sandbox:
        plan = await self.plan(spec)
        if plan.settle:
            await plan.settle()
        lease = await self._pool.take(
            plan.key, partial(Sandbox.build, plan, self._supervisors), Sandbox.is_alive
        )
        sandbox = lease.item
        sandbox.release = partial(self._release, lease, plan, refill)
        try:
            if sandbox.handles.syscalls is None and plan.spec.observed:
                self._process.has_listener = False
                self._plans.clear()
                raise Interrupted("this machine gives no seccomp listener")
            await sandbox.assign(plan)
        except BaseException:
            lease.release()
            raise
        return sandbox

    def _observing(self, spec: Spec) -> Spec:
        """One `fallocate` can fill a disk between two samples, so the daemon sees it first."""
        can_observe = self.can_observe(spec)
        if can_observe or self._backend(spec) is self._landlock:  # whose supervisor gets these
            spec = replace(spec, observed=spec.observed | sockets.SYSCALLS)
        if not can_observe:
            return spec
        profile = spec.profile
        writes = profile.write or profile.overlay or any(one.writable for one in spec.mounts)
        if writes or profile.cache or profile.toolchains:
            return replace(spec, observed=spec.observed | {"fallocate"})
        return spec

    def _release(self, used: Lease[Sandbox], plan: Plan, refill: bool) -> None:
        used.item.handles.released()
        asyncio.get_running_loop().call_later(_AFTER_THE_REPLY, self._replace, used, plan, refill)

    def _replace(self, used: Lease[Sandbox], plan: Plan, refill: bool) -> None:
        snapshot = plan.spec.snapshot
        if refill and snapshot is self._newest:
            spares = Spares(
                snapshot.config.daemon.parked, partial(Sandbox.build, plan, self._supervisors)
            )
            self._pool.fill(plan.key, spares)
            if changed := [index for index in plan.mount_plan.findings if index.has_changes()]:
                self._tasks.start_soon(trees.catch_up, changed)
        used.release()

    def _process_or_landlock(self, snapshot: ConfigSnapshot) -> ProcessBackend | LandlockBackend:
        with suppress(Interrupted, OSError):  # building a real one will say what is wrong
            if not self._process.has_namespaces and snapshot.ceiling.allows_backend("landlock"):
                return self._landlock
        return self._process

    def _backend(self, spec: Spec) -> Backend:
        if spec.profile.backend == "process":
            return self._process_or_landlock(spec.snapshot)
        if spec.profile.backend == "landlock":
            return self._landlock
        if self._container is None:
            from sandboxd.sandbox.container.backend import ContainerBackend

            self._container = ContainerBackend(spec.snapshot.dirs)
        return self._container

    def _close_backends(self) -> None:
        self._process.close()
        self._ssh_agents.close()
        self._supervisors.close()
        if self._container:
            self._container.close()


async def _remove_leftover_containers(dirs: Dirs) -> None:
    from sandboxd.sandbox.container.owner import sweep

    await anyio.to_thread.run_sync(sweep, dirs)
