"""What a back end can enforce, and the one place that refuses a sandbox which needs more."""

from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

from sandboxd.base.errors import HostError, SandboxdError
from sandboxd.config.sections.daemon import DaemonSettings
from sandboxd.launcher import landlock
from sandboxd.sandbox.backend import Plan
from sandboxd.sandbox.mounts import supervision
from sandboxd.sandbox.mounts.host_snapshot import HostSnapshot
from sandboxd.sandbox.spec import Spec


class Capability(Enum):
    RUN = auto()  # anything at all
    OBSERVE = auto()  # show the daemon the syscalls that a tool is allowed
    CLONE3 = auto()  # allow clone3, and still forbid user namespaces
    MORE_SYSCALLS = auto()  # allow what a profile adds
    OVERLAY = auto()
    SUPERVISE = auto()  # have a supervisor make the changes under `write` grants
    CGROUP = auto()  # have the kernel hold the limits


class Backend(Protocol):
    def lacks(self, settings: DaemonSettings) -> Mapping[Capability, SandboxdError]:
        """What it cannot do on this machine, each with the error that names the cause and a fix."""

    async def plan(self, spec: Spec, extra_files: Mapping[str, bytes]) -> Plan:
        """Raises RequestError or HostError. `extra_files` are the gateway's, by path inside."""


def check(spec: Spec, backend: Backend) -> None:
    profile, settings = spec.profile, spec.snapshot.config.daemon
    needed = {
        Capability.RUN: True,
        Capability.MORE_SYSCALLS: bool(profile.allow_syscalls - profile.deny_syscalls),
        Capability.OVERLAY: bool(profile.overlay),
        Capability.OBSERVE: bool(spec.observed),
        Capability.CLONE3: "clone3" in profile.allow_syscalls - profile.deny_syscalls,
        Capability.SUPERVISE: supervision.is_needed(profile, HostSnapshot()),
        Capability.CGROUP: settings.cgroups == "required",
    }
    for capability, error in backend.lacks(settings).items():
        if needed[capability]:
            raise error


def obstacle_to_supervising(*, has_listener: bool) -> HostError | None:
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    if not landlock.kernel_abi():
        return cannot_supervise("Landlock, from Linux 5.19 on, which this machine lacks")
    if not has_listener:
        return cannot_supervise("a seccomp listener, and another program has this machine's")
    if yama.exists() and int(yama.read_text()) == 3:
        return cannot_supervise("to read the tool's memory, which Yama's ptrace_scope = 3 forbids")
    return None


def cannot_supervise(
    need: str, fix: str = "grant `read` or single files in its place"
) -> HostError:
    return HostError(
        f"guarding auto-run files under a `write` grant needs {need}; {fix}. Or set "
        "write_auto_run = true in the profile, which lets a tool leave code for git, your shell "
        "or your editor to run"
    )
