"""Landlock: a second limit on file access, which also holds for a descriptor from outside."""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from . import linux

if TYPE_CHECKING:
    from .spec import Bind

_EXECUTE, _WRITE_FILE, _READ_FILE, READ_DIR = 1, 2, 4, 8
_MAKE_CHAR, _MAKE_SOCK, _MAKE_BLOCK = 1 << 6, 1 << 9, 1 << 11
_REFER, _TRUNCATE, _IOCTL_DEV, _RESOLVE_UNIX = 1 << 13, 1 << 14, 1 << 15, 1 << 16
_ADDED_BY_ABI = {1: _REFER - 1, 2: _REFER, 3: _TRUNCATE, 5: _IOCTL_DEV, 9: _RESOLVE_UNIX}
SOCKETS_ABI = 9  # from which a unix socket is reached only if a rule names it
_SCOPES_ABI, _ABSTRACT_SOCKETS_AND_SIGNALS = 6, 3
_RULE_PATH_BENEATH = 1

READ_FILE = _EXECUTE | _READ_FILE
READ = READ_FILE | READ_DIR
CHANGE_FILE = _WRITE_FILE | _TRUNCATE
USE_DEVICE = _READ_FILE | CHANGE_FILE | _IOCTL_DEV
# Without _RESOLVE_UNIX, only sockets that the sandbox made itself can be reached.
CHANGE_TREE = ~(_MAKE_CHAR | _MAKE_BLOCK | _IOCTL_DEV | _RESOLVE_UNIX)


def kernel_abi() -> int:
    """0 if the kernel has no Landlock that ordinary programs can live with."""
    try:
        abi = linux.syscall("landlock_create_ruleset", None, 0, 1)
    except OSError:
        return 0
    return abi if abi >= 2 else 0  # the first forbids every rename across directories


def handled(abi: int) -> int:
    return sum(rights for since, rights in _ADDED_BY_ABI.items() if abi >= since)


def network(abi: int) -> int:
    """Every TCP bind and connect."""
    return 3 if abi >= 4 else 0


def scoped(abi: int) -> int:
    return _ABSTRACT_SOCKETS_AND_SIGNALS if abi >= _SCOPES_ABI else 0


def rules(abi: int, binds: Iterable[Bind]) -> dict[str, int]:
    """The rights beneath each path in the sandbox."""
    wanted = {
        "/": READ,
        "/dev": CHANGE_FILE | _IOCTL_DEV,
        "/proc": CHANGE_FILE,
    }
    for bind in binds:
        if bind["origin"] == "host" and stat.S_ISSOCK(bind["mode"]):  # granted by its own name
            wanted[bind["target"]] = _RESOLVE_UNIX
        elif bind["access"] == "supervised" and stat.S_ISDIR(bind["mode"]):
            wanted[bind["target"]] = _MAKE_SOCK  # only its owner can bind one, and none is run
        elif bind["access"] == "write" and bind["origin"] != "same":
            wanted[bind["target"]] = CHANGE_TREE if stat.S_ISDIR(bind["mode"]) else CHANGE_FILE
    known = handled(abi)
    return {path: rights & known for path, rights in wanted.items() if rights & known}


def make_ruleset(abi: int, binds: Iterable[Bind], open_path: Callable[[str], int]) -> int:
    """For a container. The launcher makes a process sandbox's."""
    settings = struct.pack("3Q", handled(abi), 0, scoped(abi))
    ruleset = linux.syscall("landlock_create_ruleset", settings, len(settings), 0)
    for path, rights in rules(abi, binds).items():
        rule = struct.pack("=Qi", rights, fd := open_path(path))
        linux.syscall("landlock_add_rule", ruleset, _RULE_PATH_BENEATH, rule, 0)
        os.close(fd)
    return ruleset
