"""`--explain`: names the machine files that a tool was refused."""

import os
import re
import struct

from sandboxd.base.pathnames import is_within, literal
from sandboxd.base.report import DenialKind, Denials
from sandboxd.launcher import linux
from sandboxd.policy.advice import set_list
from sandboxd.sandbox.mounts.grants import RESERVED
from sandboxd.sandbox.mounts.table import MountTable
from sandboxd.sandbox.syscalls.file_syscalls import Intent, accesses
from sandboxd.sandbox.syscalls.seccomp import Attempt

# What programs try as they start, and do without.
_NOISE = re.compile(
    r"/(sys|run/nscd|run/systemd|var/run/nscd|var/cache/fontconfig)(/|$)|/(var|usr)/tmp$"
    r"|/etc/(ld\.so\..*|locale.*|default/.*|host\.conf|gai\.conf|timezone|hostname|machine-id"
    r"|git(config|attributes)|bash\.bashrc|profile.*|inputrc|selinux.*|gnutls.*|gcrypt.*|perl.*"
    r"|ssl|pki.*|pip\.conf|xdg.*|npmrc|lsb-release|mtab|fstab)$"
    r"|.*/__pycache__(/|$)"
)
_RESOLVE_IN_ROOT = 0x10


def observe(attempt: Attempt, table: MountTable, denials: Denials) -> None:
    for spelt, intent in accesses(attempt):
        path = os.path.normpath(spelt)
        # `mkdir -p` only passes through a directory that exists.
        if intent == "read" or (attempt.name.startswith("mkdir") and os.path.isdir(path)):
            intent = "look"
        if not _NOISE.match(path) and (hint := _refusal(attempt.pid, path, intent, table)):
            denials.add(DenialKind.FILE, path, hint)


def _refusal(pid: int, path: str, intent: Intent, table: MountTable) -> str | None:
    """The hint, if the machine would have let this through and the sandbox does not."""
    in_directory = intent == "name" or (intent == "change" and not os.path.exists(path))
    wanted = os.path.dirname(path) if in_directory else path
    if any(is_within(wanted, own) for own in RESERVED) or not os.path.exists(wanted):
        return None
    wanted = os.path.realpath(wanted)
    guard = table.entries.get(path)
    if in_directory and guard and guard.source is None and guard.access != "write":
        wanted = path  # the directory may be writable; the name in it is guarded
    entry = table.at(wanted)
    there = _exists_inside(pid, os.path.dirname(path) if in_directory else path)
    access = entry.access if entry else None
    if intent == "look":
        fine = there and access != "hidden"
    else:
        private = access is None and is_within(wanted, "/tmp")
        private |= table.keeps_writes_private(wanted)
        fine = there and (private or access in ("write", "overlay", "device"))
    if fine or _NOISE.match(wanted) or any(is_within(wanted, own) for own in RESERVED):
        return None
    if entry and entry.final:
        return f"it is {entry.why}, and no grant changes that"
    if entry and not there:
        wanted = path  # the file is granted; the link that leads to it is not
    key = "read" if intent == "look" else "write"
    why = f"it is {entry.why}; " if entry and entry.source is None else ""
    return f"{why}to allow it, {set_list(key, literal(wanted))}"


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
