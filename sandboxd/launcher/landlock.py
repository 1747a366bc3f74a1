"""Landlock: a second limit on file access, which also holds for a descriptor from outside."""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Callable

from . import linux
from .spec import Bind

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_CHAR, _MAKE_SOCK, _MAKE_BLOCK = 1 << 6, 1 << 9, 1 << 11
_REFER, _TRUNCATE, _IOCTL_DEV, _RESOLVE_UNIX = 1 << 13, 1 << 14, 1 << 15, 1 << 16
_ADDED_BY_ABI = {1: _REFER - 1, 2: _REFER, 3: _TRUNCATE, 5: _IOCTL_DEV, 9: _RESOLVE_UNIX}
_SCOPES_ABI, _ABSTRACT_SOCKETS_AND_SIGNALS = 6, 3
_RULE_PATH_BENEATH = 1

_CHANGE_FILE = _WRITE_FILE | _TRUNCATE
# Without _RESOLVE_UNIX, only sockets that the sandbox made itself can be reached.
_CHANGE_TREE = ~(_MAKE_CHAR | _MAKE_BLOCK | _IOCTL_DEV | _RESOLVE_UNIX)


def kernel_abi() -> int:
    """0 if the kernel has no Landlock that ordinary programs can live with."""
    try:
        abi = linux.syscall("landlock_create_ruleset", None, 0, 1)
    except OSError:
        return 0
    return abi if abi >= 2 else 0  # the first forbids every rename across directories


def restrict(abi: int, binds: list[Bind]) -> None:
    if abi:
        ruleset = make_ruleset(abi, binds)
        linux.syscall("landlock_restrict_self", ruleset, 0)
        os.close(ruleset)


def make_ruleset(
    abi: int, binds: list[Bind], open_path: Callable[[str], int] = linux.open_path
) -> int:
    handled = sum(rights for since, rights in _ADDED_BY_ABI.items() if abi >= since)
    scopes = _ABSTRACT_SOCKETS_AND_SIGNALS if abi >= _SCOPES_ABI else 0
    ruleset = linux.syscall("landlock_create_ruleset", struct.pack("3Q", handled, 0, scopes), 24, 0)
    rules = {
        "/": _EXECUTE | _READ_FILE | _READ_DIR,
        "/dev": _CHANGE_FILE | _IOCTL_DEV,
        "/proc": _CHANGE_FILE,
    }
    for bind in binds:
        if bind["origin"] == "host" and stat.S_ISSOCK(bind["mode"]):  # granted by its own name
            rules[bind["target"]] = _RESOLVE_UNIX
        elif bind["access"] == "supervised" and stat.S_ISDIR(bind["mode"]):
            rules[bind["target"]] = _MAKE_SOCK  # only its owner can bind a socket, and none is run
        elif bind["access"] == "write" and bind["origin"] != "same":
            rules[bind["target"]] = _CHANGE_TREE if stat.S_ISDIR(bind["mode"]) else _CHANGE_FILE
    for path, rights in rules.items():
        if rights & handled:
            fd = open_path(path)
            rule = struct.pack("=Qi", rights & handled, fd)
            linux.syscall("landlock_add_rule", ruleset, _RULE_PATH_BENEATH, rule, 0)
            os.close(fd)
    return ruleset
