"""The process back end: namespaces, Landlock, seccomp and a cgroup, by way of the launcher."""

import logging
import socket
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial

import anyio

from sandboxd.egress.gateway import Listeners
from sandboxd.errors import HostError, RequestError
from sandboxd.launcher import landlock
from sandboxd.launcher.blueprint import Blueprint
from sandboxd.places import Places
from sandboxd.policy.daemon import DaemonSettings
from sandboxd.policy.profile import Limits
from sandboxd.sandbox import blueprints, explain, seccomp
from sandboxd.sandbox.backend import Enclosure, Plan
from sandboxd.sandbox.cgroups import Cgroups, Unavailable
from sandboxd.sandbox.guards import Protected
from sandboxd.sandbox.launching import Launcher, Parked, launch
from sandboxd.sandbox.layout import lay_out, tool_user
from sandboxd.sandbox.meter import Meter
from sandboxd.sandbox.overlay import Overlays
from sandboxd.sandbox.scratch import Scratch
from sandboxd.sandbox.spec import Spec
from sandboxd.sandbox.watchdog import Watchdog
from sandboxd.store.changes.store import ChangeStore, remove

_BUILDS_AT_ONCE = 16  # the launcher's socket must never fill

_log = logging.getLogger(__name__)


class ProcessBackend:
    def __init__(self, places: Places, settings: DaemonSettings, protected: Protected) -> None:
        self._places = places
        self.settings, self.protected = settings, protected
        self._launcher = Launcher()
        self._kernel_abi = landlock.kernel_abi()
        self._confining = ("namespaces", "seccomp", *(["landlock"] if self._kernel_abi else []))
        self._building = anyio.Semaphore(_BUILDS_AT_ONCE, fast_acquire=True)
        user = tool_user()
        self._owner = user["host_uid"], user["host_gid"]
        # Now, before any child exists: under cgroup v2 the daemon must be alone to move aside.
        self._branch = self._make_branch() if settings.cgroups != "off" else None

    @property
    def layers(self) -> tuple[str, ...]:
        return (*self._confining, *(self._cgroups() or Watchdog).layers)

    def close(self) -> None:
        self._launcher.close()
        if isinstance(self._branch, Cgroups):
            self._branch.close()

    async def plan(self, spec: Spec, extra_files: Mapping[str, bytes]) -> Plan:
        profile = spec.profile
        if not spec.program:
            raise RequestError("there is no program to run; set `command`")
        layout = lay_out(spec, self._places, self.protected, extra_files)
        policy = seccomp.policy_of(profile)
        observed = explain.observed(policy) if spec.explain else frozenset()
        abi = min(self._kernel_abi, self.settings.max_landlock_abi or self._kernel_abi)
        cgroups = self._cgroups()
        if cgroups is None and self.settings.cgroups == "required":
            raise HostError(f'daemon.cgroups is "required", and none can be made: {self._branch}')
        blueprint = blueprints.draw(
            layout, profile, seccomp.compile_filter(policy, observed), abi, cgroups is not None
        )
        payload = blueprints.encode(blueprint)
        build = partial(self._build, partial(self._launcher.ask, payload), profile.limits, cgroups)
        if profile.overlay:
            overlays = Overlays(layout, profile, ChangeStore(self._places.state))
            build = partial(self._build_overlaid, blueprint, overlays, profile.limits, cgroups)
        return Plan(
            spec,
            layout,
            key=(profile, payload, blueprints.fingerprint(layout)),
            build=build,
            is_current=layout.survey.is_current,
            environment=layout.environment,
            workdir=profile.workdir,
        )

    @asynccontextmanager
    async def _build(
        self,
        ask: Callable[[Sequence[int]], None],
        limits: Limits,
        cgroups: Cgroups | None,
    ) -> AsyncIterator[Enclosure]:
        async with AsyncExitStack() as stack:
            async with self._building:
                meter, doors = stack.enter_context(cgroups.make(limits)) if cgroups else (None, [])
                parked = await stack.enter_async_context(launch(ask, doors, self._owner))
            yield self._enclosure(parked, meter, limits, stack)

    @asynccontextmanager
    async def _build_overlaid(
        self, blueprint: Blueprint, overlays: Overlays, limits: Limits, cgroups: Cgroups | None
    ) -> AsyncIterator[Enclosure]:
        draft = overlays.draft()
        try:
            ask = partial(
                self._launcher.ask, blueprints.encode(overlays.added_to(blueprint, draft))
            )
            async with self._build(ask, limits, cgroups) as enclosure:
                yield replace(enclosure, draft=draft)
        finally:
            draft.finished.set()
            if not draft.claimed:
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(remove, draft.directory)

    def _enclosure(
        self,
        parked: Parked,
        meter: Meter | None,
        limits: Limits,
        stack: AsyncExitStack,
    ) -> Enclosure:
        ports, cpu_microseconds, rss_kib = parked.figures
        scratch_fd, proc, *network = parked.fds[: 4 + ports]
        scratch = Scratch(scratch_fd, self._owner)
        dns, refusals, *tcp = sockets = [socket.socket(fileno=fd) for fd in network]
        for borrowed in sockets:
            stack.callback(borrowed.detach)
        meter = meter or Watchdog(proc, limits, scratch.used_bytes)
        return Enclosure(
            parked.control,
            parked.start,
            parked.streams,
            scratch,
            Listeners(dns, refusals, tcp),
            syscalls=next(iter(parked.fds[4 + ports :]), None),
            meter=meter,
            layers=(*self._confining, *meter.layers),
            parked_cpu_seconds=cpu_microseconds / 1e6,
            parked_rss_bytes=rss_kib * 1024,
        )

    def _cgroups(self) -> Cgroups | None:
        if self.settings.cgroups == "off":
            return None
        self._branch = self._branch or self._make_branch()
        return self._branch if isinstance(self._branch, Cgroups) else None

    @staticmethod
    def _make_branch() -> Cgroups | Unavailable:
        try:
            return Cgroups()
        except Unavailable as why:
            _log.info("limits rest on rlimits and a watchdog, as no cgroup can be made: %s", why)
            return why
