"""Loads the syscall filter that the daemon compiled."""

from __future__ import annotations

import ctypes
import errno
import struct

from . import linux

_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 1, 8, 32


def sock_fprog(instructions: ctypes.Array[ctypes.c_char]) -> bytes:
    return struct.pack("HP", len(instructions) // 8, ctypes.addressof(instructions))


def load(program: bytes, *, listen: bool, supervised: bool) -> list[int]:
    """Returns the listener for refused syscalls, if there is one. With none they still fail."""
    instructions = ctypes.create_string_buffer(program, len(program))
    # A signal must not restart a syscall that the supervisor has begun to carry out.
    flags = _NEW_LISTENER | _WAIT_KILLABLE_RECV * supervised if listen else 0
    try:
        listener = linux.syscall("seccomp", _SET_MODE_FILTER, flags, sock_fprog(instructions))
    except OSError as error:
        if error.errno == errno.EBUSY and listen:  # the machine has its own, as under WSL2
            return load(program, listen=False, supervised=False)
        raise
    return [listener] if listen else []
