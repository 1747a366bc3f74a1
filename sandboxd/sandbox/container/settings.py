"""What the engine is asked to enforce."""

import posixpath
from collections.abc import Sequence
from pathlib import Path
from resource import RLIMIT_CORE, RLIMIT_NOFILE, RLIMIT_NPROC, getrlimit
from typing import Any

from sandboxd.base.errors import RequestError
from sandboxd.base.pathnames import ancestors
from sandboxd.launcher import HOSTNAME
from sandboxd.policy.profile import Limits, Profile
from sandboxd.sandbox.container import seccomp
from sandboxd.sandbox.container.container import ContainerFactory
from sandboxd.sandbox.container.mounts import Bind
from sandboxd.sandbox.mounts.base_system import SCRATCH
from sandboxd.sandbox.native.launch_spec import cores_are_piped, rlimits

# PID 1 shares the cgroup, and so does the engine's runtime while it starts the container.
INIT_THREADS = 16
_INIT_MEMORY, _LEAST_MEMORY = 1024**2, 8 * 1024**2


def memory_limit(limits: Limits) -> int:
    return max(limits.memory + _INIT_MEMORY, _LEAST_MEMORY)


def process_limit(limits: Limits) -> int:
    return limits.processes + INIT_THREADS


def for_tool(
    factory: ContainerFactory, profile: Profile, binds: Sequence[Bind], uid: int, gid: int
) -> dict[str, Any]:
    limits, podman = profile.limits, factory.owner.engine.is_podman
    syscalls = seccomp.engine_profile(profile.allow_syscalls)
    if podman:  # it takes the profile's path
        (factory.directory / "seccomp.json").write_text(syscalls)
        syscalls = str(factory.directory / "seccomp.json")
    own = "U,notmpcopyup" if podman else f"uid={uid},gid={gid}"
    scratch = f"exec,nosuid,nodev,size={limits.scratch},mode=0755,{own}"
    # Podman would make these writable, and any engine would put an image's volumes on disk.
    tmpfs = dict.fromkeys(("/run", "/var/tmp") if podman else (), "size=1m,mode=0755,notmpcopyup")
    tmpfs |= dict.fromkeys(scratch_spaces(factory, binds), scratch)
    return {
        "Hostname": HOSTNAME,
        "NetworkDisabled": True,  # spares Docker a slow set-up of a network that is not there
        "HostConfig": {
            "NetworkMode": "none",
            "IpcMode": "private",
            "CgroupnsMode": "private",
            # For the gateway's listeners, which the daemon binds.
            "Sysctls": {"net.ipv4.ip_unprivileged_port_start": "0"},
            "SecurityOpt": [f"seccomp={syscalls}"],
            "Memory": memory_limit(limits),
            "MemorySwap": memory_limit(limits),
            "PidsLimit": process_limit(limits),
            "Ulimits": _ulimits(limits),
            "ShmSize": limits.scratch,
            "Tmpfs": {path: tmpfs[path] for path in tmpfs.keys() - {b.target for b in binds}},
        },
    }


def for_helper(tool: str, limits: Limits) -> dict[str, Any]:
    """It prepares the network of the container `tool`, and is gone before that runs anything."""
    network = {"NetworkMode": f"container:{tool}", "CapAdd": ["NET_ADMIN", "NET_RAW"]}
    return {"HostConfig": {**network, "Ulimits": _ulimits(limits)}}


def scratch_spaces(factory: ContainerFactory, binds: Sequence[Bind]) -> list[str]:
    """Each is a tmpfs of its own."""
    volumes = {posixpath.normpath(f"/./{path}") for path in factory.config.get("Volumes") or ()}
    targets = {bind.target for bind in binds}
    for volume in volumes - targets:
        if targets.intersection(ancestors(volume)):  # the engine would create it, as root
            raise RequestError(f"the image's volume {volume} lies within a grant; grant less")
    return sorted({SCRATCH, "/tmp", *volumes} - targets)


def _ulimits(limits: Limits) -> list[dict[str, Any]]:
    """A process sandbox's. Left to itself, Podman asks for more than some machines allow."""
    most = int(Path("/proc/sys/kernel/pid_max").read_text())  # Podman lowers its own to this
    nproc = [min(n, most) if n >= 0 else most for n in getrlimit(RLIMIT_NPROC)]
    chosen = rlimits(limits, has_cgroup=True)
    core = (1, 1) if cores_are_piped() else chosen[RLIMIT_CORE]  # the engine has its own hard limit
    pairs = {"core": core, "nofile": chosen[RLIMIT_NOFILE], "nproc": nproc}
    return [{"Name": name, "Soft": pair[0], "Hard": pair[1]} for name, pair in pairs.items()]
