"""`--explain`: names the host files that a tool was refused.

It only watches. The tool can change a path after it was read here, and gains nothing by that:
the mounts and Landlock decide.
"""

import json
import os
import re
import struct
from typing import Literal, NamedTuple

from sandboxd.launcher import linux
from sandboxd.policy.paths import literal
from sandboxd.policy.sensitive import is_within
from sandboxd.policy.syscalls import SyscallPolicy
from sandboxd.report import DenialKind, Denials
from sandboxd.sandbox.grants import RESERVED
from sandboxd.sandbox.seccomp import Attempt
from sandboxd.sandbox.view import View

# "change" needs the file writable, and "name" its directory. "open" depends on the next argument.
Intent = Literal["look", "open", "change", "name"]


class _Path(NamedTuple):
    intent: Intent
    argument: int
    at: bool = False  # the argument before it is a directory's descriptor


_PATHS: dict[str, tuple[_Path, ...]] = {
    name: paths
    for names, paths in {
        "stat lstat access readlink chdir execve statfs": (_Path("look", 0),),
        "newfstatat statx faccessat faccessat2 readlinkat execveat": (_Path("look", 1, True),),
        "open": (_Path("open", 0),),
        "openat openat2": (_Path("open", 1, True),),
        "creat truncate chmod chown utime utimes": (_Path("change", 0),),
        "fchmodat fchmodat2 fchownat utimensat": (_Path("change", 1, True),),
        "mkdir mknod rmdir unlink": (_Path("name", 0),),
        "mkdirat mknodat unlinkat": (_Path("name", 1, True),),
        "link symlink": (_Path("name", 1),),
        "symlinkat": (_Path("name", 2, True),),
        "linkat": (_Path("name", 3, True),),
        "rename": (_Path("name", 0), _Path("name", 1)),
        "renameat renameat2": (_Path("name", 1, True), _Path("name", 3, True)),
    }.items()
    for name in names.split()
}

# What programs try as they start, and do without.
_NOISE = re.compile(
    r"/(sys|run/nscd|run/systemd|var/run/nscd|var/cache/fontconfig)(/|$)|/(var|usr)/tmp$"
    r"|/etc/(ld\.so\..*|locale.*|default/.*|host\.conf|gai\.conf|timezone|hostname|machine-id"
    r"|git(config|attributes)|bash\.bashrc|profile.*|inputrc|selinux.*|gnutls.*|gcrypt.*|perl.*"
    r"|ssl|pki.*|pip\.conf|xdg.*|npmrc|lsb-release|mtab|fstab)$"
    r"|.*/__pycache__(/|$)"
)
_RESOLVE_IN_ROOT = 0x10


def observed(policy: SyscallPolicy) -> frozenset[str]:
    return frozenset(_PATHS.keys() & {rule.name for rule in policy.rules()})


def observe(attempt: Attempt, view: View, denials: Denials) -> None:
    for intent, argument, at in _PATHS[attempt.name]:
        name = os.fsdecode(_peek(attempt.pid, attempt.arguments[argument]).partition(b"\0")[0])
        if not name:
            continue
        directory = attempt.arguments[argument - 1] & 0xFFFFFFFF if at else None
        path = _absolute(attempt.pid, directory, name)
        if intent == "open":
            flags = attempt.arguments[argument + 1]
            if attempt.name == "openat2":
                flags = int.from_bytes(_peek(attempt.pid, flags)[:8], "little")
            creates = flags & os.O_CREAT and not os.path.exists(path)
            intent = "change" if flags & (os.O_ACCMODE | os.O_TRUNC) or creates else "look"
        elif attempt.name.startswith("mkdir") and os.path.isdir(path):
            intent = "look"  # `mkdir -p` passing through
        if not _NOISE.match(path) and (hint := _refusal(attempt.pid, path, intent, view)):
            denials.add(DenialKind.FILE, path, hint)


def _refusal(pid: int, path: str, intent: Intent, view: View) -> str | None:
    """The hint, if the host would have let this through and the sandbox does not."""
    in_directory = intent == "name" or (intent == "change" and not os.path.exists(path))
    wanted = os.path.dirname(path) if in_directory else path
    if any(is_within(wanted, own) for own in RESERVED) or not os.path.exists(wanted):
        return None
    wanted = os.path.realpath(wanted)
    guard = view.entries.get(path)
    if in_directory and guard and guard.source is None and guard.access != "write":
        wanted = path  # the directory may be writable; the name in it is guarded
    entry = view.at(wanted)
    there = _exists_inside(pid, os.path.dirname(path) if in_directory else path)
    access = entry.access if entry else None
    if intent == "look":
        fine = there and access != "hidden"
    else:
        private = access is None and is_within(wanted, "/tmp")
        fine = there and (private or access in ("write", "overlay", "device"))
    if fine or _NOISE.match(wanted) or any(is_within(wanted, own) for own in RESERVED):
        return None
    if entry and entry.final:
        return f"it is {entry.why}, and no grant changes that"
    if entry and not there:
        wanted = path  # the file is granted; the link that leads to it is not
    key = "read" if intent == "look" else "write"
    line = f"{key} = [{json.dumps(literal(wanted), ensure_ascii=False)}]"
    why = f"it is {entry.why}; " if entry and entry.source is None else ""
    return f"{why}to allow it, set {line} in the profile"


def _peek(pid: int, address: int) -> bytes:
    fd = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return os.pread(fd, 4096, address) if 0 < address < 1 << 62 else b""
    finally:
        os.close(fd)


def _absolute(pid: int, directory: int | None, name: str) -> str:
    if not name.startswith("/"):
        here = directory in (None, linux.AT_FDCWD & 0xFFFFFFFF)
        name = os.readlink(f"/proc/{pid}/{'cwd' if here else f'fd/{directory}'}") + "/" + name
    return os.path.normpath("/" + name.lstrip("/"))


def _exists_inside(pid: int, path: str) -> bool:
    root = os.open(f"/proc/{pid}/root", os.O_PATH)
    try:
        how = struct.pack("3Q", os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT)
        os.close(linux.syscall("openat2", root, os.fsencode(path), how, len(how)))
    except OSError as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError)
    finally:
        os.close(root)
    return True
