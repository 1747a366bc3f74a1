"""Loads the syscall filter that the daemon compiled."""

from __future__ import annotations

import ctypes
import errno
import struct

from . import linux

_SET_MODE_FILTER, _NEW_LISTENER = 1, 8


def sock_fprog(instructions: ctypes.Array[ctypes.c_char]) -> bytes:
    return struct.pack("HP", len(instructions) // 8, ctypes.addressof(instructions))


def load(program: bytes) -> list[int]:
    """Returns the listener for refused syscalls, if there can be one. With none they still fail."""
    instructions = ctypes.create_string_buffer(program, len(program))
    try:
        return [linux.syscall("seccomp", _SET_MODE_FILTER, _NEW_LISTENER, sock_fprog(instructions))]
    except OSError as error:
        if error.errno != errno.EBUSY:  # the host has its own listener, as under WSL2
            raise
    linux.syscall("seccomp", _SET_MODE_FILTER, 0, sock_fprog(instructions))
    return []
