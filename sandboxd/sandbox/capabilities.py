"""What a back end can enforce, and the one place that refuses a sandbox which needs more."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Protocol

from sandboxd.base.errors import SandboxdError
from sandboxd.config.sections.daemon import DaemonSettings
from sandboxd.sandbox.backend import Plan
from sandboxd.sandbox.spec import Spec


class Capability(Enum):
    OBSERVE = auto()  # show the daemon the syscalls that a tool is allowed
    CLONE3 = auto()  # allow clone3, and still forbid user namespaces
    CGROUP = auto()  # have the kernel hold the limits


class Backend(Protocol):
    def lacks(self, settings: DaemonSettings) -> Mapping[Capability, SandboxdError]:
        """What it cannot do on this machine, each with the error that names the cause and a fix."""

    async def plan(self, spec: Spec, extra_files: Mapping[str, bytes]) -> Plan:
        """Raises RequestError or HostError. `extra_files` are the gateway's, by path inside."""


def check(spec: Spec, backend: Backend) -> None:
    profile, settings = spec.profile, spec.snapshot.config.daemon
    needed = {
        Capability.OBSERVE: bool(spec.observed),
        Capability.CLONE3: "clone3" in profile.allow_syscalls - profile.deny_syscalls,
        Capability.CGROUP: settings.cgroups == "required",
    }
    for capability, error in backend.lacks(settings).items():
        if needed[capability]:
            raise error
