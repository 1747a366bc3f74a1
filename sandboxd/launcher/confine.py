"""The order of confinement, from a process in new namespaces to a parked sandbox."""

from __future__ import annotations

import os
import resource
from collections.abc import Iterable

from . import filesystem, identity, landlock, linux, network, seccomp
from .protocol import TEMPLATE_FD, Channels
from .spec import LaunchSpec


def confine(spec: LaunchSpec, channels: Channels, trees: dict[int, int] | None) -> list[int]:
    """Confines PID 1, whose child the tool will be. Returns the descriptors for the daemon."""
    _close_other_fds(channels, (trees or {}).values())
    # Without privileges, trees can be copied only from inside the new mount namespace.
    trees = filesystem.copy_host_trees(spec) if trees is None else trees
    identity.become(spec["user"])
    listeners = network.open_listeners(spec["ports"])
    filesystem.build_root(spec, trees)
    ipc = [] if channels.cgroups else [_open_ipc_table(kind) for kind in ("shm", "msg", "sem")]
    handles = [linux.pidfd_open(1), *ipc, linux.open_path("/scratch"), linux.open_path("/proc")]
    if supervised := any(bind["access"] == "supervised" for bind in spec["binds"]):
        handles += linux.open_path("/"), os.open("/proc/self/ns/mnt", os.O_RDONLY)
    if spec["template"]:
        os.dup2(channels.start.fileno(), TEMPLATE_FD)
    else:
        identity.forbid_user_namespaces()
    identity.drop_privileges()
    landlock.restrict(spec["landlock_abi"], spec["binds"])
    # Late, so that the tool is not billed for the building.
    _apply_limits(spec, channels)
    notifications = seccomp.load(spec["filter"], listen=not spec["template"], supervised=supervised)
    return [*handles, *listeners, *notifications]


def _open_ipc_table(kind: str) -> int:
    """It lists the namespace of whoever opened it, so the daemon cannot open it for itself."""
    path = f"/proc/sysvipc/{kind}"
    return os.open(path if os.path.exists(path) else "/dev/null", os.O_RDONLY)


def _close_other_fds(channels: Channels, trees: Iterable[int]) -> None:
    for number, fd in enumerate(channels.stdio):
        os.dup2(fd, number)
    first = 3
    keep = (channels.control.fileno(), channels.start.fileno(), *channels.cgroups, *trees)
    for fd in (*sorted(keep), 0x7FFFFFFF):
        if fd > first:
            linux.close_range(first, fd - 1)
        first = fd + 1


def _apply_limits(spec: LaunchSpec, channels: Channels) -> None:
    for which, limits in spec["rlimits"].items():
        resource.setrlimit(which, limits)
    for fd in channels.cgroups:
        os.write(fd, b"0")
        os.close(fd)
