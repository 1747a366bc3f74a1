"""An engine may drop a setting with a mere warning, so the kernel is asked what is in force."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from sandboxd.base.pathnames import ancestors
from sandboxd.sandbox.container.container import Container
from sandboxd.sandbox.container.mounts import Bind, identity_of
from sandboxd.sandbox.mounts.table import MountTable
from sandboxd.sandbox.native.cgroups import UNIFIED
from sandboxd.sandbox.usage.procfs import Procfs

_STATUS = {
    b"CapBnd": (0, "dropping every capability"),
    b"NoNewPrivs": (1, "no-new-privileges"),
    b"Seccomp": (2, "the seccomp profile"),
}


def not_in_force(container: Container, host_uid: int) -> Iterator[str]:
    if container.host_uid != host_uid:
        yield f"running the tool as uid {host_uid} of the machine (is userns-remap on?)"
    rows = (line.partition(b":") for line in container.read("/proc/1/status").splitlines())
    status = {name: value for name, _, value in rows}
    yield from (what for name, (value, what) in _STATUS.items() if int(status[name], 16) != value)
    # Below its heading, this lists no route that stays on `lo`.
    routes = container.read("/proc/1/net/route").splitlines()[1:]
    if routes:
        yield "a network namespace with no way out"
    if not os.fstatvfs(container.root).f_flag & os.ST_RDONLY:
        yield "a read-only root"


def can_read_memory(proc: int) -> bool:
    """Of the parked tool, which is the newest process in the container's /proc."""
    newest = max(Procfs(proc).numbers())
    try:
        os.close(os.open(f"{newest}/mem", os.O_RDONLY, dir_fd=proc))
    except PermissionError:
        return False
    return True


def limits_not_in_force(cgroup: Mapping[str, str], memory: int, processes: int) -> Iterator[str]:
    if UNIFIED in cgroup:
        files = f"{cgroup[UNIFIED]}/memory.max", f"{cgroup[UNIFIED]}/pids.max"
    else:
        files = f"{cgroup['memory']}/memory.limit_in_bytes", f"{cgroup['pids']}/pids.max"
    for file, wanted, name in zip(files, (memory, processes), ("memory", "processes"), strict=True):
        found = Path(file).read_text().strip() if os.path.exists(file) else "max"
        if found == "max" or int(found) > wanted:
            yield f"limits.{name} (a rootless engine needs cgroup v2, delegated to its user)"


def writable_by_mistake(binds: Sequence[Bind], fds: Sequence[int]) -> Iterator[str]:
    for bind, fd in zip(binds, fds, strict=True):
        if not bind.writable and not os.fstatvfs(fd).f_flag & os.ST_RDONLY:
            yield f"keeping {bind.target} read-only"


def unmounted(binds: Sequence[Bind], fds: Sequence[int]) -> Iterator[str]:
    """Inside a grant the right inode shows even if its mount went elsewhere, without its guards."""
    mounts = {bind.target: _mount_id(fd) for bind, fd in zip(binds, fds, strict=True)}
    uses = Counter(mounts.values())
    for target, mount in mounts.items():
        if uses[mount] > 1 and mounts.keys() & ancestors(target):
            yield f"a mount of its own at {target} (does the image have a link on the way?)"


def _mount_id(fd: int) -> str:
    return Path(f"/proc/self/fdinfo/{fd}").read_text().partition("mnt_id:")[2].split()[0]


def uncapped(spaces: Mapping[str, int], limit: int, binds: Sequence[Bind]) -> Iterator[str]:
    """A link in the image could also have put a grant in a scratch space's place."""
    granted = {bind.identity[0] for bind in binds if bind.identity}
    for path, fd in spaces.items():
        room = os.fstatvfs(fd)
        if os.fstat(fd).st_dev in granted or not 0 <= (room.f_blocks - 1) * room.f_frsize < limit:
            yield f"limits.scratch on {path}"


def misplaced(table: MountTable, binds: Sequence[Bind], fds: Sequence[int]) -> Iterator[str]:
    """The engine mounts by name, and another tool may have moved a name meanwhile."""
    for entry in table.entries.values():
        if entry.access == "hidden" and not os.path.samestat(os.lstat(entry.target), entry.info):
            yield entry.target
    for bind, fd in zip(binds, fds, strict=True):
        if identity_of(os.fstat(fd)) != bind.identity:
            yield bind.target
