"""Who the tool is: user namespaces and capabilities."""

from __future__ import annotations

import errno
import os
from functools import cache
from itertools import count

from . import linux
from .spec import User


def is_foreign(user: User) -> bool:
    """Whether the tool is another user than the launcher, as it is under root."""
    return user["host_uid"] != os.geteuid()


def map_user(pid: int, uid: int, gid: int, host_uid: int, host_gid: int) -> None:
    linux.write_file(f"/proc/{pid}/setgroups", b"deny")
    linux.write_file(f"/proc/{pid}/uid_map", b"%d %d 1" % (uid, host_uid))
    linux.write_file(f"/proc/{pid}/gid_map", b"%d %d 1" % (gid, host_gid))


@cache
def idmap(owner: tuple[int, int], host_uid: int, host_gid: int) -> int:
    """A user namespace that, set on a mount, makes the owner's files the tool's."""
    wait, alive = os.pipe()
    pid = linux.clone(linux.CLONE_NEWUSER)
    if pid == 0:
        os.close(alive)
        os.read(wait, 1)
        os._exit(0)
    try:
        map_user(pid, *owner, host_uid, host_gid)
        return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
    finally:
        os.close(wait)
        os.close(alive)


def become(user: User) -> None:
    """Capabilities stay, since the namespace has no root whose leaving would clear them."""
    os.setresgid(user["gid"], user["gid"], user["gid"])
    os.setresuid(user["uid"], user["uid"], user["uid"])


def forbid_user_namespaces() -> None:
    """Holds even where a profile allows the syscalls."""
    linux.write_file("/proc/sys/user/max_user_namespaces", b"0")


def drop_privileges() -> None:
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    try:
        for capability in count():
            linux.prctl(linux.PR_CAPBSET_DROP, capability)
    except OSError as error:
        if error.errno != errno.EINVAL:  # past the last one
            raise
    linux.capset(0, 0)
    linux.prctl(linux.PR_SET_DUMPABLE, 0)  # closes PID 1's memory and descriptors to the tool
