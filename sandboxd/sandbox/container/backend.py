"""The container back end: a Docker or Podman container, whose PID 1 is sandboxd's own init."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import anyio
from anyio.to_thread import run_sync

from sandboxd.base.errors import HostError, RequestError, SandboxdError
from sandboxd.base.paths import Dirs
from sandboxd.config.sections.daemon import DaemonSettings
from sandboxd.launcher import landlock
from sandboxd.launcher.spec import User
from sandboxd.sandbox.backend import Plan, SandboxHandles, Streams
from sandboxd.sandbox.capabilities import Capability, obstacle_to_supervising
from sandboxd.sandbox.container import images, init, mounts
from sandboxd.sandbox.container.build import ContainerSpec, build
from sandboxd.sandbox.container.engine import Engine, find_socket
from sandboxd.sandbox.container.owner import Owner, sweep
from sandboxd.sandbox.mounts import base_system
from sandboxd.sandbox.mounts.plan import plan_mounts, tool_user
from sandboxd.sandbox.native import launch_spec
from sandboxd.sandbox.spec import Spec
from sandboxd.sandbox.syscalls import seccomp

_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_ENGINE_CALLS_AT_ONCE = 8
_CANNOT = {
    Capability.OBSERVE: "name refused files (--explain)",
    Capability.CLONE3: 'allow "clone3" and still forbid user namespaces',
}


class ContainerBackend:
    def __init__(self, dirs: Dirs) -> None:
        self._dirs = dirs
        self._owners: dict[str, Owner] = {}  # by engine, since a reload may name another
        self._preparing = Lock()
        # Threads of its own: an engine that hangs must not hold up the rest of the daemon.
        self._threads = anyio.CapacityLimiter(_ENGINE_CALLS_AT_ONCE)

    def lacks(self, settings: DaemonSettings) -> Mapping[Capability, SandboxdError]:
        fix = 'do without, or set backend = "process"'
        lacking: dict[Capability, SandboxdError] = {
            capability: RequestError(f"a container cannot {what}; {fix}")
            for capability, what in _CANNOT.items()
        }
        if obstacle := obstacle_to_supervising(has_listener=True):
            lacking[Capability.SUPERVISE] = obstacle
        return lacking

    def close(self) -> None:
        for owner in self._owners.values():
            owner.close()

    async def plan(self, spec: Spec, extra_files: Mapping[str, bytes]) -> Plan:
        profile, name = spec.profile, spec.profile.image or ""
        settings, protected = spec.snapshot.config.daemon, spec.snapshot.protected
        owner, program, image = await run_sync(self._prepare, name, settings, limiter=self._threads)
        config, user = image.get("Config") or {}, _user(owner.engine)
        mount_plan = plan_mounts(spec, self._dirs, protected, extra_files, host_programs=False)
        accounts = base_system.files(profile, user["uid"], user["gid"])
        mount_plan = replace(mount_plan, files={**mount_plan.files, **accounts})
        binds, abi = mounts.plan(mount_plan), landlock.kernel_abi()
        abi = min(abi, settings.max_landlock_abi or abi)
        supervision = mounts.supervision(mount_plan, binds, config.get("Volumes") or ())
        mount_plan = replace(mount_plan, supervision=supervision)
        policy = seccomp.policy_of(profile, has_supervisor=bool(supervision.grants))
        syscalls = seccomp.compile_filter(policy)
        request = ContainerSpec(
            owner, program, image["Id"], config, profile, mount_plan, binds, user, syscalls, abi
        )
        # An entry point expects the image's own directory, as under `docker run`.
        keeps_workdir = spec.program or profile.workdir != base_system.SCRATCH
        variables = dict(variable.partition("=")[::2] for variable in config.get("Env") or ())
        return Plan(
            spec,
            mount_plan,
            key=(
                profile,
                image["Id"],
                binds,
                *mount_plan.files.items(),
                launch_spec.fingerprint(mount_plan),
            ),
            build=partial(self._build, request),
            is_current=lambda: (
                mount_plan.host_fs.is_current() and images.fixed(self._dirs, name) == image["Id"]
            ),
            environment={"PATH": _USUAL_PATH, **variables, **mount_plan.environment},
            workdir=profile.workdir
            if keeps_workdir
            else config.get("WorkingDir") or profile.workdir,
            command=partial(_command, name, config),
        )

    def _prepare(self, image: str, settings: DaemonSettings) -> tuple[Owner, Path, dict[str, Any]]:
        path = find_socket(settings)
        with self._preparing:
            if path not in self._owners:
                self._owners[path] = Owner(self._dirs, Engine(path))
                sweep(self._dirs)  # the engine may have been away when the daemon started
            owner, program = self._owners[path], init.program(self._dirs)
            return owner, program, images.resolve(owner.engine, self._dirs, image)

    @asynccontextmanager
    async def _build(self, request: ContainerSpec) -> AsyncIterator[SandboxHandles]:
        made = ExitStack()
        try:
            # Closed here, before the rest: the event loop watches them.
            with ExitStack() as pipes:
                streams, stdio = Streams.open(
                    pipes, (request.user["host_uid"], request.user["host_gid"])
                )
                try:
                    work = partial(self._build_now, request, streams, stdio, made)
                    handles = await run_sync(work, limiter=self._threads)
                finally:
                    for fd in stdio:
                        os.close(fd)
                yield handles
        finally:
            with anyio.CancelScope(shield=True):
                await run_sync(made.close, limiter=self._threads)

    def _build_now(
        self, request: ContainerSpec, streams: Streams, stdio: Sequence[int], stack: ExitStack
    ) -> SandboxHandles:
        try:
            return build(request, streams, stdio, stack)
        except HostError:
            # If the image has gone since the plan was made, this says so better.
            images.resolve(request.owner.engine, self._dirs, request.profile.image or "")
            raise


def _user(engine: Engine) -> User:
    """In a rootless engine's containers, only uid 0 is the engine's own user."""
    host = tool_user()
    uid, gid = (0, 0) if engine.is_rootless else (host["host_uid"], host["host_gid"])
    return User(uid=uid, gid=gid, host_uid=host["host_uid"], host_gid=host["host_gid"])


def _command(name: str, config: Mapping[str, Any], argv: Sequence[bytes]) -> Sequence[bytes]:
    """An empty program stands for the image's entry point."""
    if argv[0]:
        return argv
    words = [*(config.get("Entrypoint") or ()), *(argv[1:] or config.get("Cmd") or ())]
    if not words:
        raise RequestError(f"the image {name} has no entry point; set `command`")
    return [os.fsencode(word) for word in words]
