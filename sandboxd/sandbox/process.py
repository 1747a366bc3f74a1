"""The process back end: namespaces, Landlock, seccomp and a cgroup, by way of the launcher."""

import logging
import socket
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import anyio

from sandboxd.egress.gateway import Listeners
from sandboxd.errors import HostError, RequestError
from sandboxd.launcher import landlock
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
from sandboxd.sandbox.scratch import Scratch
from sandboxd.sandbox.spec import Spec
from sandboxd.sandbox.watchdog import Watchdog

_BUILDS_AT_ONCE = 16  # the launcher's socket must never fill

_log = logging.getLogger(__name__)


class ProcessBackend:
    def __init__(self, places: Places, settings: DaemonSettings, protected: Protected) -> None:
        self._places = places
        self.settings, self.protected = settings, protected
        self._launcher = Launcher()
        self._building = anyio.Semaphore(_BUILDS_AT_ONCE, fast_acquire=True)
        user = tool_user()
        self._owner = user["host_uid"], user["host_gid"]
        # Now, before any child exists: under cgroup v2 the daemon must be alone to move aside.
        self._branch = self._make_branch() if settings.cgroups != "off" else None

    @property
    def layers(self) -> tuple[str, ...]:
        confining = ("namespaces", "seccomp", *(["landlock"] if self._landlock_abi() else []))
        return (*confining, *(self._cgroups() or Watchdog).layers)

    def close(self) -> None:
        self._launcher.close()
        if isinstance(self._branch, Cgroups):
            self._branch.close()

    async def plan(self, spec: Spec, extra_files: Mapping[str, bytes]) -> Plan:
        profile = spec.profile
        if not spec.program:
            raise RequestError("there is no program to run; set `command`")
        if profile.overlay:
            raise RequestError("`overlay` grants are not supported")
        layout = lay_out(spec, self._places, self.protected, extra_files)
        policy = seccomp.policy_of(profile)
        observed = explain.observed(policy) if spec.explain else frozenset()
        abi, cgroups = self._landlock_abi(), self._cgroups()
        if cgroups is None and self.settings.cgroups == "required":
            raise HostError(f'daemon.cgroups is "required", and none can be made: {self._branch}')
        blueprint = blueprints.draw(
            layout, profile, seccomp.compile_filter(policy, observed), abi, cgroups is not None
        )
        payload = blueprints.encode(blueprint)
        ask = partial(self._launcher.ask, payload)
        return Plan(
            spec,
            layout,
            key=(profile, payload, blueprints.fingerprint(layout)),
            build=partial(self._build, ask, profile.limits, cgroups, self.layers),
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
        layers: tuple[str, ...],
    ) -> AsyncIterator[Enclosure]:
        async with AsyncExitStack() as stack:
            async with self._building:
                meter, doors = stack.enter_context(cgroups.make(limits)) if cgroups else (None, [])
                parked = await stack.enter_async_context(launch(ask, doors, self._owner))
            yield self._enclosure(parked, meter, limits, layers, stack)

    def _enclosure(
        self,
        parked: Parked,
        meter: Meter | None,
        limits: Limits,
        layers: tuple[str, ...],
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
            layers=layers,
            parked_cpu_seconds=cpu_microseconds / 1e6,
            parked_rss_bytes=rss_kib * 1024,
        )

    def _landlock_abi(self) -> int:
        abi = landlock.kernel_abi()
        return min(abi, self.settings.max_landlock_abi or abi)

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
