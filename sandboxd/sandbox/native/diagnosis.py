"""Finds the likely cause when the kernel refuses to build a sandbox."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from sandboxd.base.errors import HostError

_OLDEST_KERNEL = (5, 12)  # mount_setattr


class Cause(NamedTuple):
    what: str
    fix: str


class FixableError(HostError):
    """A fault in the machine's set-up, with the command or setting that fixes it."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}. Fix: {fix}")
        self.problem, self.fix = problem, fix


def likely_cause(root: Path = Path("/")) -> Cause | None:
    def read(path: str) -> str:
        try:
            return (root / path).read_text().strip()
        except OSError:
            return ""

    release = read("proc/sys/kernel/osrelease")
    if release and tuple(map(int, re.findall(r"\d+", release)[:2])) < _OLDEST_KERNEL:
        return Cause(f"Linux {release} is too old", "use Linux 5.12 or newer")
    for setting, value in (
        ("user.max_user_namespaces", 16384),
        ("kernel.unprivileged_userns_clone", 1),
    ):
        if read(f"proc/sys/{setting.replace('.', '/')}") == "0":
            return Cause(
                f"user namespaces are switched off by {setting}",
                f"echo {setting}={value} | sudo tee /etc/sysctl.d/60-sandboxd.conf"
                " && sudo sysctl --system",
            )
    if (root / ".dockerenv").exists() or (root / "run/.containerenv").exists():
        return Cause(
            "this is a container, and by default those forbid user namespaces and a new /proc",
            "run sandboxd outside it, or start it with --security-opt seccomp=unconfined"
            " --security-opt apparmor=unconfined --security-opt systempaths=unconfined",
        )
    if os.geteuid() and read("proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1":
        return Cause(
            "AppArmor restricts user namespaces, as on Ubuntu 24.04 and later",
            "sandboxd service apparmor | sudo tee /etc/apparmor.d/sandboxd"
            " && sudo apparmor_parser -r /etc/apparmor.d/sandboxd && sandboxd service install",
        )
    return None
