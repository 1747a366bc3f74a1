"""The process back end: namespaces, Landlock, seccomp and a cgroup, by way of the launcher."""

import logging
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from dataclasses import replace
from functools import cached_property, partial

import anyio

from sandboxd.base.errors import HostError, RequestError, SandboxdError
from sandboxd.changes.store import ChangeStore, remove
from sandboxd.config.sections.daemon import DaemonSettings
from sandboxd.launcher import PROGRAM, landlock, protocol
from sandboxd.launcher.spec import LaunchSpec, encode
from sandboxd.policy.syscalls import SyscallPolicy
from sandboxd.sandbox import capabilities
from sandboxd.sandbox.backend import Plan, SandboxHandles
from sandboxd.sandbox.capabilities import Capability
from sandboxd.sandbox.mounts.plan import MountPlan, plan_mounts
from sandboxd.sandbox.native import launch_spec
from sandboxd.sandbox.native.builder import BUILD_SECONDS, Builder, Launch
from sandboxd.sandbox.native.cgroups import Cgroups, Unavailable
from sandboxd.sandbox.native.launcher_client import Launcher, is_refusal, packet_pair
from sandboxd.sandbox.native.layered_caches import Build, LayeredCaches
from sandboxd.sandbox.native.overlay import Overlays
from sandboxd.sandbox.native.proc_meter import ProcMeter
from sandboxd.sandbox.spec import Spec
from sandboxd.sandbox.syscalls import seccomp

_log = logging.getLogger(__name__)

_Building = AbstractAsyncContextManager[SandboxHandles]
_BuildFrom = Callable[[LaunchSpec], _Building]


class ProcessBackend:
    def __init__(self, settings: DaemonSettings) -> None:
        self.has_listener = True  # until a sandbox turns out to lack one, as under WSL2
        self._launcher = Launcher(PROGRAM)
        self._caches = LayeredCaches()
        self._kernel_abi = landlock.kernel_abi()
        layers = ("namespaces", "seccomp", *(["landlock"] if self._kernel_abi else []))
        self.builder = Builder(self._launcher.ask, layers)
        # Now, before any child exists: under cgroup v2 the daemon must be alone to move aside.
        self._branch = self._make_branch() if settings.cgroups != "off" else None

    @cached_property
    def has_namespaces(self) -> bool:
        """Tried with an empty sandbox, since AppArmor refuses only some of the steps."""
        empty = launch_spec.empty(seccomp.compile_filter(SyscallPolicy()))
        with ExitStack() as stack:
            control, theirs = map(stack.enter_context, packet_pair())
            self._launcher.ask(encode(empty), [theirs.fileno()] * 5)
            theirs.close()
            control.settimeout(BUILD_SECONDS)
            packet, fds = protocol.receive(control)
            for fd in fds:
                os.close(fd)
        if is_refused := is_refusal(packet):
            _log.info("namespaces are refused here: %s", os.fsdecode(packet).split(" ", 2)[2])
        return not is_refused

    def layers(self, settings: DaemonSettings) -> tuple[str, ...]:
        return (*self.builder.layers, *(self.cgroups(settings) or ProcMeter).layers)

    def lacks(self, settings: DaemonSettings) -> Mapping[Capability, SandboxdError]:
        lacking = {}
        if not self.has_listener:
            cause = "--explain needs a seccomp listener, and this machine gives none"
            lacking[Capability.OBSERVE] = HostError(cause)
        if obstacle := capabilities.obstacle_to_supervising(has_listener=self.has_listener):
            lacking[Capability.SUPERVISE] = obstacle
        if not self.cgroups(settings):
            cause = f'daemon.cgroups is "required", and none can be made: {self._branch}'
            lacking[Capability.CGROUP] = HostError(cause)
        return lacking

    def close(self) -> None:
        self._launcher.close()
        if isinstance(self._branch, Cgroups):
            self._branch.close()

    async def plan(self, spec: Spec, extra_files: Mapping[str, bytes]) -> Plan:
        profile, snapshot = spec.profile, spec.snapshot
        cgroups = self.cgroups(snapshot.config.daemon)
        if not spec.program:
            raise RequestError("there is no program to run; set `command`")
        mount_plan = plan_mounts(spec, snapshot.dirs, snapshot.protected, extra_files)
        launch = self.make_launch_spec(spec, mount_plan)
        supervision, store = mount_plan.supervision, ChangeStore(snapshot.dirs.state)
        builder = Build(
            lambda final: Launch.of(launch_spec.supervised(final, supervision)),
            lambda sent: self.builder.build(sent, profile.limits, cgroups),
        )
        build_from: _BuildFrom = builder
        payload = builder.encode(launch)
        build: Callable[[], _Building] = partial(builder.start, payload)
        if caches := mount_plan.caches:
            build_from = partial(self._caches.build, builder, caches=caches, store=store)
            build = partial(build_from, launch)
        if profile.overlay:
            overlays = Overlays(mount_plan, profile, store)
            build = partial(self._build_overlaid, launch, overlays, build_from)
        entries = mount_plan.table.entries.values()
        shown = (one.granted and one.is_directory and one.access == "read" for one in entries)
        return Plan(
            spec,
            mount_plan,
            key=(profile, payload, mount_plan.supervision, launch_spec.fingerprint(mount_plan)),
            build=build,
            is_current=mount_plan.host_fs.is_current,
            environment=mount_plan.environment,
            workdir=profile.workdir,
            guards_sockets=launch["landlock_abi"] < landlock.SOCKETS_ABI and any(shown),
            settle=partial(self._caches.settle, caches) if caches else None,
        )

    def make_launch_spec(self, spec: Spec, mount_plan: MountPlan) -> LaunchSpec:
        settings = spec.snapshot.config.daemon
        policy = seccomp.policy_of(spec.profile, has_supervisor=bool(mount_plan.supervision.grants))
        abi = min(self._kernel_abi, settings.max_landlock_abi or self._kernel_abi)
        has_cgroup = self.cgroups(settings) is not None
        syscall_filter = seccomp.compile_filter(policy, seccomp.observed_by(spec))
        return launch_spec.make_launch_spec(
            mount_plan, spec.profile, syscall_filter, abi, has_cgroup
        )

    def cgroups(self, settings: DaemonSettings) -> Cgroups | None:
        if settings.cgroups == "off":
            return None
        self._branch = self._branch or self._make_branch()
        return self._branch if isinstance(self._branch, Cgroups) else None

    @asynccontextmanager
    async def _build_overlaid(
        self, launch: LaunchSpec, overlays: Overlays, build: _BuildFrom
    ) -> AsyncIterator[SandboxHandles]:
        draft = overlays.draft()
        try:
            async with build(overlays.added_to(launch, draft)) as handles:
                yield replace(handles, draft=draft)
        finally:
            draft.finished.set()
            if not draft.claimed:
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(remove, draft.directory)

    @staticmethod
    def _make_branch() -> Cgroups | Unavailable:
        try:
            return Cgroups()
        except Unavailable as why:
            _log.info("limits rest on rlimits and a watchdog, as no cgroup can be made: %s", why)
            return why
