"""The rights that a supervisor runs with: the tool's own, and the few that its job needs."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sandboxd.launcher import linux

_NS_GET_USERNS = 0xB701
_CAP_DAC_READ_SEARCH, _CAP_SYS_PTRACE, _CAP_SYS_ADMIN = 1 << 2, 1 << 19, 1 << 21
_IN_THE_SANDBOX = _CAP_SYS_PTRACE | _CAP_SYS_ADMIN


def become_the_tools_user(uid: int, gid: int, namespace: int | None) -> None:
    """It keeps the right to read the tool's memory and, in the sandbox, to mount."""
    is_root = os.geteuid() == 0
    if is_root:
        with suppress(PermissionError):  # the root of a user namespace has no groups to lose
            os.setgroups([])
    if namespace is not None:
        linux.setns(fcntl.ioctl(namespace, _NS_GET_USERNS), linux.CLONE_NEWUSER)
        proc = os.open(".", os.O_PATH)
        linux.setns(namespace, linux.CLONE_NEWNS)
        os.fchdir(proc)
    linux.prctl(linux.PR_SET_KEEPCAPS, 1)
    os.setresgid(*[gid] * 3)
    os.setresuid(*[uid] * 3)
    if namespace is None:
        linux.capset(*[_CAP_SYS_PTRACE if is_root else 0] * 2)
    else:
        linux.capset(_IN_THE_SANDBOX | _CAP_DAC_READ_SEARCH, _IN_THE_SANDBOX)
    linux.prctl(linux.PR_SET_DUMPABLE, 0)


@contextmanager
def overriding_modes() -> Iterator[None]:
    """Only to look for references, which a tool must not hide by closing a directory."""
    permitted = _IN_THE_SANDBOX | _CAP_DAC_READ_SEARCH
    linux.capset(permitted, permitted)
    try:
        yield
    finally:
        linux.capset(permitted, _IN_THE_SANDBOX)
