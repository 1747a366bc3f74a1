"""Checks a fork from outside. It confined itself with code that an import may have changed."""

import os
import re
from pathlib import Path

from sandboxd.base.errors import HostError
from sandboxd.sandbox.backend import Interrupted, SandboxHandles
from sandboxd.sandbox.native.cgroups import CgroupMeter, directories_of

_NAMESPACES = ("user", "mnt", "pid", "net", "ipc", "uts")


def inspect(fork: SandboxHandles, template: SandboxHandles, template_namespaces: set[str]) -> None:
    """Raises HostError. Landlock is the one layer that the kernel does not show."""
    pid, template_pid = _pid_of(fork), _pid_of(template)
    ours = _status(pid)
    theirs = _status(int(ours["PPid"]))
    scratch = fork.scratch.device
    findings = {
        "no capabilities": not any(int(ours[kind], 16) for kind in ("CapPrm", "CapBnd")),
        "a syscall filter": int(ours["Seccomp_filters"]) > int(theirs["Seccomp_filters"]),
        "a real seccomp listener": fork.syscalls is None
        or os.readlink(f"/proc/self/fd/{fork.syscalls}") == "anon_inode:seccomp notify",
        "its own namespaces": namespaces_of(pid).isdisjoint(template_namespaces),
        "its own scratch space": _mounted(pid).get("/scratch") == (scratch, "tmpfs")
        and (scratch, "tmpfs") not in _mounted(template_pid).values(),
        "its own /proc": fork.proc is not None
        and _mounted(pid).get("/proc") == (os.fstat(fork.proc).st_dev, "proc"),
        "its own cgroup": not isinstance(fork.meter, CgroupMeter)
        or fork.meter.directories.items() <= directories_of(pid).items(),
    }
    if lacking := [what for what, holds in findings.items() if not holds]:
        raise HostError(f"a fork of the template lacks {lacking[0]}; set preload = false")


def namespaces_of(process: int | str) -> set[str]:
    return {os.readlink(f"/proc/{process}/ns/{kind}") for kind in _NAMESPACES}


def _pid_of(handles: SandboxHandles) -> int:
    about = Path(f"/proc/self/fdinfo/{handles.pidfd}").read_text()
    if not (found := re.search(r"^Pid:\s+(\d+)", about, re.MULTILINE)):
        raise Interrupted("a template or its fork keeps dying; set preload = false")
    return int(found[1])


def _status(pid: int) -> dict[str, str]:
    lines = Path(f"/proc/{pid}/status").read_text("latin-1").split("\n")
    return {name: value for name, _, value in (line.partition(":\t") for line in lines)}


def _mounted(pid: int) -> dict[str, tuple[int, str]]:
    """The device and the kind of file system at each place."""
    lines = Path(f"/proc/{pid}/mountinfo").read_text("latin-1").split("\n")
    return {
        row[4]: (os.makedev(*map(int, row[2].split(":"))), row[row.index("-") + 1])
        for row in (line.split(" ") for line in lines if line)
    }
