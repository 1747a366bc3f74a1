"""Has shortcut.c make the changes that need no decision.

Those are to a name that no rule mentions, in a directory that is known to be ordinary. To make
one, the thread's umask must be known too. A directory that is made this way is ordinary.
"""

import ctypes
import os
import re
from collections.abc import Mapping

from sandboxd.policy import secret_files
from sandboxd.supervisor import guard

_SYSCALLS = (
    *("open", "openat", "mkdir", "mkdirat", "unlink", "unlinkat"),
    *("chmod", "fchmodat", "fchmod"),
)
_NOTICE_BYTES = 80

_library = ctypes.PyDLL(os.path.join(os.path.dirname(__file__), "libshortcut.so"))
_library.serve.restype = ctypes.c_bool
_library.allow_directory.argtypes = ctypes.c_char_p, ctypes.c_double
_library.allow_thread.argtypes = ctypes.c_uint, ctypes.c_double
_library.reply_with.argtypes = ctypes.c_int, ctypes.c_uint64, ctypes.c_int, ctypes.c_int
forget, allow_thread, reply_with = _library.forget, _library.allow_thread, _library.reply_with


def allow_directory(path: str, expires: float) -> None:
    _library.allow_directory(os.fsencode(path), expires)


def fragments() -> list[str]:
    """For each name that a rule mentions, "/name/" in lower case contains one of these."""
    globs = (*guard.UNUSUAL_NAMES, *secret_files.GLOBS)
    found = {max(re.split(r"[*?]", f"/{glob}/"), key=len) for glob in globs} | {"/."}
    return sorted(one for one in found if not any(other in one for other in found - {one}))


class _Settings(ctypes.Structure):
    _fields_ = (
        ("descriptors", ctypes.c_int * 4),
        ("numbers", ctypes.c_int * len(_SYSCALLS)),
        ("may_remove", ctypes.c_int),
        ("fragments", ctypes.c_char_p),
    )


_FRAGMENTS = "".join(f"{one}\0" for one in fragments()).encode()


class Shortcut:
    def __init__(self, listener: int, control: int, root: int, lock: int, names: Mapping[int, str]):
        numbers = {name: number for number, name in names.items()}
        syscalls = tuple(numbers.get(name, -1) for name in _SYSCALLS)
        self._settings = _Settings((listener, control, root, lock), syscalls, False, _FRAGMENTS)
        self._notice = ctypes.create_string_buffer(_NOTICE_BYTES)

    def serve(self, *, may_remove: bool) -> bytes | None:
        """Answers what it can. Returns the first other notice, or None once there is a pause."""
        self._settings.may_remove = may_remove
        is_left = _library.serve(ctypes.byref(self._settings), self._notice)
        return self._notice.raw if is_left else None
