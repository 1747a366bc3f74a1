"""Starts a container and parks it as a sandbox. It blocks, so it runs in a thread."""

import json
import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandboxd.base.errors import HostError, RequestError
from sandboxd.egress.gateway import Listeners
from sandboxd.launcher import landlock, linux, spec
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.backend import Entrance, Interrupted, SandboxHandles, Streams
from sandboxd.sandbox.capabilities import cannot_supervise
from sandboxd.sandbox.container import checks, mounts, settings
from sandboxd.sandbox.container.container import Container, ContainerFactory
from sandboxd.sandbox.container.meter import ContainerMeter, ContainerScratch, open_cgroup
from sandboxd.sandbox.container.mounts import Bind
from sandboxd.sandbox.container.owner import Owner
from sandboxd.sandbox.mounts.base_system import SCRATCH
from sandboxd.sandbox.mounts.plan import MountPlan
from sandboxd.sandbox.native.launcher_client import packet_pair
from sandboxd.sandbox.usage.disks import open_disks


@dataclass(frozen=True)
class ContainerSpec:
    owner: Owner
    init: Path
    image_id: str
    image_config: Mapping[str, Any]
    profile: Profile
    mount_plan: MountPlan
    binds: Sequence[Bind]
    user: spec.User
    filter: bytes
    landlock_abi: int


def build(
    request: ContainerSpec, streams: Streams, stdio: Sequence[int], stack: ExitStack
) -> SandboxHandles:
    """`stack` takes it all down again, however far this gets."""
    profile, user, engine = request.profile, request.user, request.owner.engine
    directory = Path(tempfile.mkdtemp(prefix="", dir=request.owner.directory))
    stack.callback(shutil.rmtree, directory, ignore_errors=True)
    factory = ContainerFactory(
        request.owner, directory, request.init, request.image_id, request.image_config, stack
    )
    blank = directory / "blank"
    binds = mounts.create_sources(request.binds, request.mount_plan.files, blank)

    wanted = settings.for_tool(factory, profile, binds, user["uid"], user["gid"])
    tool = stack.enter_context(factory.run("tool", f"{user['uid']}:{user['gid']}", wanted, binds))
    cgroup = open_cgroup(tool, stack)
    paths = [*settings.scratch_spaces(factory, binds), "/dev/shm"]
    spaces = {path: tool.open(path, stack) for path in paths}
    with ExitStack() as opened:
        fds = [tool.open(bind.target, opened) for bind in binds]
        for target in checks.misplaced(request.mount_plan.table, binds, fds):
            raise Interrupted(f"{target} was replaced while the container was built")
        limits = settings.memory_limit(profile.limits), settings.process_limit(profile.limits)
        if missing := [
            *checks.not_in_force(tool, user["host_uid"]),
            *checks.limits_not_in_force(cgroup, *limits),
            *checks.uncapped(spaces, profile.limits.scratch, binds),
            *checks.writable_by_mistake(binds, fds),
            *checks.unmounted(binds, fds),
        ]:
            raise HostError(f"{engine.name} here cannot enforce {'; '.join(missing)}")
        if user["host_uid"] != os.geteuid():
            _map_owners(tool, user, binds, fds, opened)

    _check_workdir(tool, profile.workdir)
    with factory.run("network", "0:0", settings.for_helper(tool.name, profile.limits)) as helper:
        listeners = _open_listeners(helper, profile.network.ports, stack)
        helper.dismiss()
    scratch = _scratch(spaces, (user["host_uid"], user["host_gid"]))
    start, syscalls = _park(tool, request, paths, stdio, stack)
    meter = ContainerMeter(cgroup)
    layers = (
        "namespaces",
        "seccomp",
        *(["landlock"] if request.landlock_abi else []),
        *meter.layers,
    )
    lost = f"the container was lost; {engine.name} stopped, or something removed the container"
    proc = tool.open("/proc", stack)
    if request.mount_plan.supervision.grants and not checks.can_read_memory(proc):
        raise cannot_supervise(
            "to read the tool's memory, which is denied here, as by Yama's ptrace_scope",
            'set backend = "process", or use a rootless engine',
        )
    return SandboxHandles(
        *(tool.control, start, streams, scratch, listeners, syscalls, meter, layers),
        proc=proc,
        entrance=Entrance(tool.root, None, user["host_uid"], user["host_gid"], str(blank)),
        disks=open_disks(proc, tool.open, stack),
        lost=lost,
    )


def _check_workdir(tool: Container, workdir: str) -> None:
    try:
        os.close(tool.open(workdir, flags=os.O_PATH | os.O_DIRECTORY))
    except (FileNotFoundError, NotADirectoryError):
        raise RequestError(
            f"the working directory {workdir} is neither in the image nor granted; "
            "grant it with `read` or `write`, or change the profile's `workdir`"
        ) from None


def _map_owners(
    tool: Container,
    user: spec.User,
    binds: Sequence[Bind],
    fds: Sequence[int],
    opened: ExitStack,
) -> None:
    wanted = [
        bind._asdict() | {"fd": fd} for bind, fd in zip(binds, fds, strict=True) if bind.owner
    ]
    if not wanted:
        return
    namespace = os.open("ns/mnt", os.O_RDONLY, dir_fd=tool.open("/proc/1", opened))
    opened.callback(os.close, namespace)
    done = subprocess.run(
        [sys.executable, "-I", "-m", f"{__package__}.idmap"],
        input=json.dumps([namespace, user["host_uid"], user["host_gid"], wanted]),
        pass_fds=[namespace, *fds],
        capture_output=True,
        text=True,
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise HostError(
            f"a root daemon needs idmapped mounts to grant writes: {cause}; "
            "move it to ext4, XFS or btrfs, or run the daemon as a plain user"
        )


def _open_listeners(helper: Container, ports: Sequence[int], stack: ExitStack) -> Listeners:
    fds = helper.ask(b" ".join([b"listen", *(b"%d" % port for port in ports)]))
    dns, refusals, *tcp = (stack.enter_context(socket.socket(fileno=fd)) for fd in fds)
    return Listeners(dns, refusals, tcp)


def _scratch(spaces: Mapping[str, int], owner: tuple[int, int]) -> ContainerScratch:
    fd = spaces[SCRATCH]
    os.mkdir("out", dir_fd=fd)
    os.chmod("out", 0o755, dir_fd=fd)
    os.chown("out", *owner, dir_fd=fd)
    return ContainerScratch(fd, owner, [other for other in spaces.values() if other != fd])


def _park(
    tool: Container,
    request: ContainerSpec,
    spaces: Sequence[str],
    stdio: Sequence[int],
    stack: ExitStack,
) -> tuple[socket.socket, int | None]:
    """Returns the socket that takes the command, and the seccomp listener."""
    start, their_start = packet_pair()
    is_supervised = bool(request.mount_plan.supervision.grants)
    stack.enter_context(start)
    with their_start, open(linux.memfd_create("filter"), "wb", 0) as program, ExitStack() as given:
        program.write(request.filter)
        fds = [program.fileno(), their_start.fileno(), *stdio]
        if request.landlock_abi:
            binds = [*request.binds, *(Bind(path, stat.S_IFDIR, writable=True) for path in spaces)]
            rules = [_for_landlock(bind, request.mount_plan) for bind in binds]
            fds.append(landlock.make_ruleset(request.landlock_abi, rules, tool.open))
            given.callback(os.close, fds[-1])
        listener = tool.ask(b"park %d %d" % (settings.INIT_THREADS, is_supervised), fds)
    for fd in listener:
        stack.callback(os.close, fd)
    tool.control.setblocking(False)
    return start, next(iter(listener), None)


def _for_landlock(bind: Bind, mount_plan: MountPlan) -> spec.Bind:
    """An engine takes guards and submounts from the machine too, but no grant names those."""
    entry = mount_plan.table.entries.get(bind.target)
    write: spec.Access = "supervised" if mount_plan.supervision.covers(bind.target) else "write"
    return spec.Bind(
        target=bind.target,
        origin="host" if entry and entry.source else "blank",
        source=bind.source,
        access=write if bind.writable else "read",
        mode=bind.kind,
        identity=bind.identity,
        owner=bind.owner,
        overlay="",
    )
