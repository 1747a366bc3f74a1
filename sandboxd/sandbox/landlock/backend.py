"""Plans and builds a sandbox without namespaces. docs/backends.md says what each part holds."""

import asyncio
import marshal
import os
import secrets
import signal
import socket
import stat
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from sandboxd.base.errors import HostError, RequestError, SandboxdError
from sandboxd.base.pathnames import is_within
from sandboxd.base.paths import Dirs
from sandboxd.changes.store import remove
from sandboxd.config.sections.daemon import DaemonSettings
from sandboxd.egress.gateway import Listeners
from sandboxd.launcher import landlock, linux, protocol
from sandboxd.launcher.spec import LaunchSpec, Tracing, encode
from sandboxd.policy.profile import Limits
from sandboxd.sandbox.backend import Entrance, Plan, SandboxHandles, Streams
from sandboxd.sandbox.capabilities import Capability
from sandboxd.sandbox.landlock import filters
from sandboxd.sandbox.landlock.scratch import DirectoryScratch
from sandboxd.sandbox.landlock.view import View
from sandboxd.sandbox.mounts import base_system
from sandboxd.sandbox.mounts.host_snapshot import file_system_of
from sandboxd.sandbox.mounts.plan import MountPlan, plan_mounts
from sandboxd.sandbox.mounts.table import MountTable
from sandboxd.sandbox.native import diagnosis, launch_spec
from sandboxd.sandbox.native.backend import ProcessBackend
from sandboxd.sandbox.native.builder import until_ready
from sandboxd.sandbox.native.cgroups import Cgroups
from sandboxd.sandbox.native.launcher_client import Launcher, packet_pair
from sandboxd.sandbox.native.layered_caches import without_caches
from sandboxd.sandbox.native.proc_meter import ProcMeter
from sandboxd.sandbox.spec import Spec
from sandboxd.sandbox.syscalls import seccomp
from sandboxd.sandbox.usage.disks import Disk
from sandboxd.sandbox.usage.meter import Meter
from sandboxd.supervisor.broker import redirects

LAYERS = ("landlock", "seccomp", "tracer")
DIRECTORY = "scratch"  # in the state directory
_END_SECONDS, _REMOVAL_SECONDS = 5, 2
_CANNOT = {
    Capability.OBSERVE: "name refused files (--explain)",
    Capability.OVERLAY: "hold writes back (`overlay`)",
    Capability.MORE_SYSCALLS: "allow more syscalls (`syscalls.allow`)",
}


@dataclass(frozen=True)
class _Request:
    settings: dict[str, Any]  # for supervisor/broker/start.py
    limits: Limits
    cgroups: Cgroups | None
    shown: MountTable
    view: View
    # A rule belongs to an inode, and 9p makes a new one unless the path is held open.
    held_open: list[str]
    missing_caches: Mapping[str, str]


class LandlockBackend:
    def __init__(self, dirs: Dirs, process: ProcessBackend, supervisors: Launcher) -> None:
        self._directory = Path(os.path.realpath(dirs.state), DIRECTORY)
        self._process, self._supervisors = process, supervisors
        self._building = anyio.Semaphore(16, fast_acquire=True)  # the socket must never fill

    def layers(self, settings: DaemonSettings) -> tuple[str, ...]:
        return (*LAYERS, *(self._process.cgroups(settings) or ProcMeter).layers)

    def lacks(self, settings: DaemonSettings) -> Mapping[Capability, SandboxdError]:
        lacking = dict(self._process.lacks(settings))
        for capability, what in _CANNOT.items():
            lacking[capability] = _refusal(f"cannot {what}")
        yama = Path("/proc/sys/kernel/yama/ptrace_scope")
        if not landlock.kernel_abi():
            lacking[Capability.RUN] = _refusal("needs Landlock, from Linux 5.19 on", HostError)
        elif yama.exists() and int(yama.read_text()) > 1:
            need = "needs ptrace, which kernel.yama.ptrace_scope forbids above 1"
            lacking[Capability.RUN] = _refusal(need, HostError)
        return lacking

    async def plan(self, spec: Spec, extra_files: Mapping[str, bytes]) -> Plan:
        profile, snapshot = spec.profile, spec.snapshot
        if not spec.program:
            raise RequestError("there is no program to run; set `command`")
        await anyio.to_thread.run_sync(self._sweep)
        mount_plan = _as_ourselves(
            spec, plan_mounts(spec, snapshot.dirs, snapshot.protected, extra_files)
        )
        grants, settings = mount_plan.supervision.grants, snapshot.config.daemon
        abi = min(landlock.kernel_abi(), settings.max_landlock_abi or landlock.kernel_abi())
        policy = seccomp.policy_of(profile, has_supervisor=bool(grants))._replace(is_brokered=True)
        launch = _launch_spec(spec, mount_plan, abi)
        view = View(launch, mount_plan.host_fs)
        for path in view.unguarded():
            raise _refusal(f"cannot keep {path} from being changed under write_auto_run = true")
        for path in profile.write if os.geteuid() == 0 else ():
            if (info := mount_plan.host_fs.resolve(path).info) and info.st_uid:
                need = f"cannot let a root daemon write {path}, which belongs to uid {info.st_uid}"
                raise _refusal(f"{need}; run sandboxd as that user")
        launch = view.for_the_tracer(launch)
        launch["filter"] = filters.first_filter(policy, view.hides_files)
        launch["tracing"] = Tracing(
            rules=(rules := view.rules(abi)),
            syscalls=filters.traced_syscalls(),
            second_filter=filters.second_filter(policy),
            hides_files=view.hides_files,
            max_threads=profile.limits.processes,
        )
        request = _Request(
            {
                "launch": (payload := encode(launch)),
                "home": snapshot.protected.home if grants else "",
                "access": view.access,
                "hidden_files": view.hidden_files,
                "sources": {bind["target"]: bind["source"] for bind in launch["binds"]},
                "ports": launch["ports"],
                "supervised": seccomp.numbers(policy.supervised()),
            },
            profile.limits,
            self._process.cgroups(settings),
            _shown(mount_plan),
            view,
            [path for path, _ in rules if path[0] == "/" and file_system_of(path) == b"9p"],
            dict.fromkeys(
                (cache.target for cache in mount_plan.caches),
                f"the landlock back end has no overlays; {_how_to_get_namespaces()}",
            ),
        )
        return Plan(
            spec,
            mount_plan,
            key=(profile, payload, mount_plan.supervision, launch_spec.fingerprint(mount_plan)),
            build=partial(self._build, request),
            is_current=mount_plan.host_fs.is_current,
            environment=mount_plan.environment,
            workdir=profile.workdir,
        )

    @asynccontextmanager
    async def _build(self, request: _Request) -> AsyncIterator[SandboxHandles]:
        """On leaving, every process is dead. The supervisor then removes the directory."""
        root, pidfd = f"{self._directory}/{os.getpid()}-{secrets.token_hex(4)}", None
        loopback = ".".join(["127", *(str(secrets.randbelow(254) + 1) for _ in range(3))])
        settings = marshal.dumps(request.settings | {"root": root, "loopback": loopback})
        with ExitStack() as last:
            try:
                with ExitStack() as ours:
                    for path in request.held_open:
                        _open(path, ours)
                    async with self._building:
                        cgroup = request.cgroups and request.cgroups.make(request.limits)
                        meter, cgroup_fds = last.enter_context(cgroup) if cgroup else (None, [])
                        streams, sockets = self._request(settings, cgroup_fds, ours)
                        _, fds = await until_ready(sockets[0], ours)
                    last.callback(os.close, pidfd := os.dup(fds[0]))
                    handles = _handles(request, root, meter, streams, sockets, fds, ours)
                    yield replace(handles, loopback=loopback)
            finally:
                if pidfd is not None:
                    await _until_it_ends(pidfd)
                asyncio.get_running_loop().call_later(_REMOVAL_SECONDS, _remove_if_left, Path(root))

    def _sweep(self) -> None:
        """Removes what was left where a supervisor was killed along with its daemon."""
        for left in self._directory.glob("*-*"):
            if not os.path.exists(f"/proc/{left.name.partition('-')[0]}"):
                remove(left)

    def _request(
        self, settings: bytes, cgroup_fds: Sequence[int], ours: ExitStack
    ) -> tuple[Streams, list[socket.socket]]:
        with ExitStack() as theirs:
            streams, stdio = Streams.open(ours, (os.geteuid(), os.getegid()))
            for fd in (*cgroup_fds, *stdio):
                theirs.callback(os.close, fd)
            pairs = [packet_pair() for _ in range(3)]
            pairs += (socket.socketpair(type=socket.SOCK_DGRAM) for _ in range(2))
            near = [ours.enter_context(pair[0]) for pair in pairs]
            far = [theirs.enter_context(pair[1]).fileno() for pair in pairs]
            near[3].setblocking(False)
            self._supervisors.ask(settings, [*far, *stdio, *cgroup_fds])
        return streams, near


def _handles(
    request: _Request,
    root: str,
    meter: Meter | None,
    streams: Streams,
    sockets: list[socket.socket],
    fds: list[int],
    stack: ExitStack,
) -> SandboxHandles:
    (control, start, supervisor, dns, connections), (pidfd, *listener) = sockets, fds
    if not listener:
        need = "needs a seccomp listener, and another program has this machine's"
        raise _refusal(need, HostError)
    machine, proc, own = (_open(path, stack) for path in ("/", f"{root}/proc", f"{root}/scratch"))
    written = [path for path, one in request.view.access.items() if one in ("write", "supervised")]
    spaces = [path for path in written if not path.startswith("/")] + [redirects.DIRECTORY]
    scratch = DirectoryScratch(own, root, spaces, request.limits.scratch, request.shown)
    meter = meter or ProcMeter(proc, (), request.limits, scratch)
    ask = partial(protocol.send_payload, supervisor)
    return SandboxHandles(
        control,
        start,
        streams,
        scratch,
        Listeners(dns, None, brokered=connections),
        syscalls=listener[0],
        meter=meter,
        layers=(*LAYERS, *meter.layers),
        pidfd=pidfd,
        proc=proc,
        entrance=Entrance(machine, None, os.geteuid(), os.getegid(), ask=ask),
        disks=_disks(root, written, stack),
        missing_caches=request.missing_caches,
        backend="landlock",
    )


def _remove_if_left(root: Path) -> None:
    """By a supervisor that was killed."""
    if root.exists():
        asyncio.get_running_loop().run_in_executor(None, remove, root)


def _refusal(what: str, kind: type[SandboxdError] = RequestError) -> SandboxdError:
    fix = _how_to_get_namespaces()
    return kind(f"the landlock back end, which has no namespaces, {what}; do without, or {fix}")


def _how_to_get_namespaces() -> str:
    cause = diagnosis.likely_cause()
    return f"allow namespaces: {cause.fix}" if cause else 'use backend = "process" with namespaces'


def _as_ourselves(spec: Spec, mount_plan: MountPlan) -> MountPlan:
    """With no user namespace the tool has our ids. No directory of its own is above a grant."""
    home = mount_plan.environment["HOME"]
    accounts = base_system.files(spec.profile, os.geteuid(), os.getegid(), home)
    # The tool sees the machine's hostname, and programs such as Java look that up.
    accounts["/etc/hosts"] += os.fsencode(f"127.0.0.1 {socket.gethostname()}\n")
    supervision = mount_plan.supervision._replace(enclosing=())
    return replace(mount_plan, files={**mount_plan.files, **accounts}, supervision=supervision)


def _shown(mount_plan: MountPlan) -> MountTable:
    """What the tool finds at each path: its private cache is where the table has the user's."""
    entries = {entry.target: entry for entry in mount_plan.private.entries}
    entries |= mount_plan.table.entries
    for cache in mount_plan.caches:
        entries = {path: one for path, one in entries.items() if not is_within(path, cache.target)}
        if cache.kept:
            entries[cache.target] = replace(cache.kept, access="write")
    return MountTable(entries)


def _launch_spec(spec: Spec, mount_plan: MountPlan, abi: int) -> LaunchSpec:
    launch = launch_spec.make_launch_spec(mount_plan, spec.profile, b"", abi, has_cgroup=True)
    launch = without_caches(launch, mount_plan.caches)
    binds = [
        one | {"access": "supervised"}
        if one["access"] == "write"
        and one["source"] in ("", one["target"])
        and one["origin"] != "blank"
        and mount_plan.supervision.covers(one["target"])
        else one
        for one in launch["binds"]
    ]
    return launch | {"binds": binds}


def _open(path: str, stack: ExitStack) -> int:
    stack.callback(os.close, fd := os.open(path, os.O_PATH))
    return fd


def _disks(root: str, written: list[str], stack: ExitStack) -> list[Disk]:
    disks = {}
    for path in written:
        with suppress(OSError):
            info = os.stat(real := os.path.join(root, path))
            if info.st_dev not in disks and not stat.S_ISCHR(info.st_mode):
                disks[info.st_dev] = Disk(os.path.join("/", path), _open(real, stack), False)
    return list(disks.values())


async def _until_it_ends(pidfd: int) -> None:
    """The tracer has seen its socket close. If it is killed, nobody waits for the tool's end."""
    for _ in range(2):
        with anyio.move_on_after(_END_SECONDS, shield=True):
            await anyio.wait_readable(pidfd)
            return
        with suppress(OSError):
            linux.pidfd_send_signal(pidfd, signal.SIGKILL)
