"""The process back end: namespaces, Landlock, seccomp and a cgroup, by way of the launcher."""

import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import anyio

from sandboxd.errors import HostError, RequestError, SandboxdError
from sandboxd.launcher import landlock
from sandboxd.launcher.blueprint import Blueprint
from sandboxd.policy.daemon import DaemonSettings
from sandboxd.policy.profile import Limits
from sandboxd.sandbox import blueprints, seccomp
from sandboxd.sandbox.backend import Enclosure, Plan
from sandboxd.sandbox.builder import Builder
from sandboxd.sandbox.capabilities import Capability
from sandboxd.sandbox.cgroups import Cgroups, Unavailable
from sandboxd.sandbox.launching import Launcher
from sandboxd.sandbox.layout import Layout, lay_out
from sandboxd.sandbox.overlay import Overlays
from sandboxd.sandbox.spec import Spec
from sandboxd.sandbox.watchdog import Watchdog
from sandboxd.store.changes.store import ChangeStore, remove

_log = logging.getLogger(__name__)


class ProcessBackend:
    def __init__(self, settings: DaemonSettings) -> None:
        self.has_listener = True  # until a sandbox turns out to lack one, as under WSL2
        self._launcher = Launcher()
        self._kernel_abi = landlock.kernel_abi()
        layers = ("namespaces", "seccomp", *(["landlock"] if self._kernel_abi else []))
        self.builder = Builder(self._launcher.ask, layers)
        # Now, before any child exists: under cgroup v2 the daemon must be alone to move aside.
        self._branch = self._make_branch() if settings.cgroups != "off" else None

    def layers(self, settings: DaemonSettings) -> tuple[str, ...]:
        return (*self.builder.layers, *(self.cgroups(settings) or Watchdog).layers)

    def lacks(self, settings: DaemonSettings) -> Mapping[Capability, SandboxdError]:
        lacking = {}
        if not self.has_listener:
            cause = "--explain needs a seccomp listener, and this machine gives none"
            lacking[Capability.OBSERVE] = HostError(cause)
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
        layout = lay_out(spec, snapshot.places, snapshot.protected, extra_files)
        blueprint = self.draw(spec, layout)
        payload = blueprints.encode(blueprint)
        build = partial(self.builder.build, payload, profile.limits, cgroups)
        if profile.overlay:
            overlays = Overlays(layout, profile, ChangeStore(snapshot.places.state))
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

    def draw(self, spec: Spec, layout: Layout) -> Blueprint:
        settings, policy = spec.snapshot.config.daemon, seccomp.policy_of(spec.profile)
        abi = min(self._kernel_abi, settings.max_landlock_abi or self._kernel_abi)
        has_cgroup = self.cgroups(settings) is not None
        syscall_filter = seccomp.compile_filter(policy, seccomp.observed_by(spec))
        return blueprints.draw(layout, spec.profile, syscall_filter, abi, has_cgroup)

    def cgroups(self, settings: DaemonSettings) -> Cgroups | None:
        if settings.cgroups == "off":
            return None
        self._branch = self._branch or self._make_branch()
        return self._branch if isinstance(self._branch, Cgroups) else None

    @asynccontextmanager
    async def _build_overlaid(
        self, blueprint: Blueprint, overlays: Overlays, limits: Limits, cgroups: Cgroups | None
    ) -> AsyncIterator[Enclosure]:
        draft = overlays.draft()
        try:
            payload = blueprints.encode(overlays.added_to(blueprint, draft))
            async with self.builder.build(payload, limits, cgroups) as enclosure:
                yield replace(enclosure, draft=draft)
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
