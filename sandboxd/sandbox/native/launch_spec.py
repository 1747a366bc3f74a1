"""Turns a mount plan and a profile into a LaunchSpec."""

import os
import resource
import stat
from collections.abc import Hashable
from contextlib import suppress
from operator import itemgetter
from pathlib import Path

from sandboxd.base.errors import HostError
from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.launcher.spec import Access, Bind, LaunchSpec, User, is_foreign
from sandboxd.policy.profile import Limits, Profile
from sandboxd.sandbox.mounts.base_system import SCRATCH, SCRATCH_SPACES
from sandboxd.sandbox.mounts.grants import RESERVED
from sandboxd.sandbox.mounts.plan import MountPlan, tool_user
from sandboxd.sandbox.mounts.supervision import Supervision
from sandboxd.sandbox.mounts.table import Entry

_OPEN_FILES = 4096
_ACCESS: dict[str, Access] = {"write": "write", "overlay": "write", "device": "device"}


def make_launch_spec(
    mount_plan: MountPlan,
    profile: Profile,
    syscall_filter: bytes,
    landlock_abi: int,
    has_cgroup: bool,
) -> LaunchSpec:
    _require_core_limit()
    user, private = tool_user(), mount_plan.private
    entries = [*mount_plan.table.entries.values(), *private.entries]
    passing = [target for target, source in private.sources.items() if not source]
    binds = [*map(_scratch_space, passing), *(bind(entry, user) for entry in entries)]
    taken = {*mount_plan.files, *(e.target for e in entries if e.source or e.access == "hidden")}
    links = {
        path: destination
        for path, destination in sorted(mount_plan.table.links.items())
        if path not in taken and not any(is_within(path, own) for own in ("/proc", SCRATCH))
    }
    directories = {*RESERVED, *SCRATCH_SPACES, *passing, f"{SCRATCH}/out", "/dev/pts"}
    directories |= {entry.target for entry in entries if entry.is_directory} & taken
    directories |= {parent for path in (*taken, *links, *passing) for parent in ancestors(path)}
    return LaunchSpec(
        user=user,
        directories=sorted(directories),
        links={path: to for path, to in links.items() if path not in directories},
        files=dict(mount_plan.files),
        binds=[*map(_scratch_space, SCRATCH_SPACES), *sorted(binds, key=itemgetter("target"))],
        scratch_bytes=profile.limits.scratch,
        ports=list(profile.network.ports),
        rlimits=rlimits(profile.limits, has_cgroup),
        landlock_abi=landlock_abi,
        filter=syscall_filter,
        tracing=None,
    )


def empty(syscall_filter: bytes) -> LaunchSpec:
    return LaunchSpec(
        user=tool_user(),
        directories=["/dev", "/dev/pts", "/proc", SCRATCH],
        links={},
        files={},
        binds=[],
        scratch_bytes=1 << 20,
        ports=[],
        rlimits={},
        landlock_abi=0,
        filter=syscall_filter,
        tracing=None,
    )


def supervised(launch: LaunchSpec, supervision: Supervision) -> LaunchSpec:
    """The last step before it is sent, once it is known which binds are writable."""
    binds = [
        one | {"access": "supervised"}
        if one["access"] == "write" and supervision.covers(one["target"])
        else one
        for one in launch["binds"]
    ]
    return launch | {"binds": binds}


def fingerprint(mount_plan: MountPlan) -> Hashable:
    """What a LaunchSpec leaves out, but whose change also makes a parked sandbox stale."""
    entries, host_fs = mount_plan.table.outermost_first(), mount_plan.host_fs
    # A mount comes off when the machine replaces what it covers, and the inode may then be reused.
    nested = (e for e in entries if mount_plan.table.at(os.path.dirname(e.target)))
    covered = (e for e in nested if e.access != "write" or e.source)
    trees = (entry.source for entry in entries if entry.source and entry.is_directory)
    return (
        tuple(host_fs.stamp(entry.target) for entry in covered),
        tuple(mount for tree in trees for mount in host_fs.submounts(tree)),
        tuple(mount_plan.private.stamps),
    )


def bind(entry: Entry, user: User) -> Bind:
    info = entry.info
    return Bind(
        target=entry.target,
        origin="blank" if entry.access == "hidden" else "host" if entry.source else "same",
        source=entry.source or "",
        access=_ACCESS.get(entry.access, "read"),
        mode=stat.S_IFMT(info.st_mode),
        identity=(info.st_dev, info.st_ino),
        owner=(info.st_uid, info.st_gid) if entry.as_owner and is_foreign(user) else None,
        overlay="",
    )


def rlimits(limits: Limits, has_cgroup: bool) -> dict[int, tuple[int, int]]:
    # 1 is the size that also stops a core from being piped to a program of the machine's.
    wanted = {resource.RLIMIT_CORE: 1}
    if not has_cgroup:
        wanted[resource.RLIMIT_NPROC] = limits.processes + 1  # PID 1 counts here
    settings = {}
    for which, value in wanted.items():
        ceiling = resource.getrlimit(which)[1]
        settings[which] = (value if ceiling < 0 else min(value, ceiling),) * 2
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
    return settings | {resource.RLIMIT_NOFILE: (min(_OPEN_FILES, files), files)}


def cores_are_piped() -> bool:
    pattern = Path("/proc/sys/kernel/core_pattern")
    return pattern.exists() and pattern.read_bytes().startswith(b"|")


def _require_core_limit() -> None:
    """With a limit of 0, a tool's crash would still start the machine's handler, as root."""
    if resource.getrlimit(resource.RLIMIT_CORE)[1] == 0 and cores_are_piped():
        with suppress(ValueError):  # only root may raise it
            resource.setrlimit(resource.RLIMIT_CORE, (1, 1))
            return
        raise HostError(
            "this machine pipes core dumps to a program. Turning that off for tools takes a core "
            "limit of 1, and the daemon's hard limit is 0. Use `ulimit -Sc 0` in place of "
            "`ulimit -c 0`, or `hard core 1` in limits.conf, and log in again; for the service, "
            "run `sandboxd service install` again. Then run `sandboxd stop`"
        )


def _scratch_space(target: str) -> Bind:
    return Bind(
        target=target,
        origin="blank",
        source="",
        access="write",
        mode=stat.S_IFDIR,
        identity=None,
        owner=None,
        overlay="",
    )
