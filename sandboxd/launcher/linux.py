"""The syscalls that Python lacks, under the kernel's own names."""

from __future__ import annotations

import ctypes
import os
import struct

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_PRIVATE, MNT_DETACH = 0x40000, 2
MOUNT_ATTR_RDONLY, MOUNT_ATTR_NOSUID, MOUNT_ATTR_NODEV, MOUNT_ATTR_IDMAP = 1, 2, 4, 0x100000
AT_FDCWD, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH, AT_RECURSIVE = -100, 0x400, 0x1000, 0x8000
OPEN_TREE_CLONE = 1
RESOLVE_NO_XDEV, RESOLVE_NO_MAGICLINKS, RESOLVE_NO_SYMLINKS, RESOLVE_IN_ROOT = 1, 2, 4, 16
MOVE_MOUNT_F_EMPTY_PATH, MOVE_MOUNT_T_EMPTY_PATH = 4, 0x40
MFD_CLOEXEC, MFD_ALLOW_SEALING = 1, 2
PR_SET_DUMPABLE, PR_SET_KEEPCAPS = 4, 8

# Syscalls added since Linux 5.1 have one number everywhere.
SYSCALLS = {
    "x86_64": {"memfd_create": 319, "renameat2": 316},
    "aarch64": {"memfd_create": 279, "renameat2": 276},
}
_NUMBERS = {
    **SYSCALLS[os.uname().machine],
    "pidfd_send_signal": 424,
    "open_tree": 428,
    "move_mount": 429,
    "pidfd_open": 434,
    "openat2": 437,
    "pidfd_getfd": 438,
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
}

_libc = ctypes.PyDLL(None, use_errno=True)  # which is quicker, as it keeps the interpreter's lock
_syscall, process_vm_readv = _libc.syscall, _libc.process_vm_readv
_libc.prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
_OPEN_HOW = struct.Struct("3Q")
_OPEN_HOW_SIZE = ctypes.c_size_t(_OPEN_HOW.size)


def _checked(result: int, what: str) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{what}: {os.strerror(code)}")
    return result


def syscall(name: str, *arguments: object) -> int:
    return _checked(_syscall(_NUMBERS[name], *arguments), name)


def memfd_create(name: str, flags: int = 0) -> int:
    """Python has this and the next, except as conda and uv build it, for an old glibc."""
    return syscall("memfd_create", name.encode(), MFD_CLOEXEC | flags)


def pidfd_send_signal(pidfd: int, signal: int) -> None:
    syscall("pidfd_send_signal", pidfd, signal, None, 0)


def prctl(option: int, value: int) -> None:
    _checked(_libc.prctl(option, value, 0, 0, 0), "prctl")


def capset(permitted: int, effective: int) -> None:
    """Masks of the first 32 capabilities. The others are dropped."""
    sets = struct.pack("6I", effective, permitted, 0, 0, 0, 0)
    _checked(_libc.capset(struct.pack("Ii", 0x20080522, 0), sets), "capset")


def setns(fd: int, kind: int) -> None:
    _checked(_libc.setns(fd, kind), "setns")


def openat2(directory: int, path: str, flags: int, resolve: int, mode: int = 0) -> int:
    how = _OPEN_HOW.pack(flags | os.O_CLOEXEC, mode, resolve)
    fd: int = _syscall(_NUMBERS["openat2"], directory, os.fsencode(path), how, _OPEN_HOW_SIZE)
    return fd if fd >= 0 else _checked(fd, "openat2")


def linkat(source: str, directory: int, name: str) -> None:
    """Follows a link under /proc, which `os.link` does not."""
    paths = os.fsencode(source), directory, os.fsencode(name)
    _checked(_libc.linkat(AT_FDCWD, *paths, AT_SYMLINK_FOLLOW), "linkat")


def utimensat(path: str, times: bytes | None) -> None:
    """Unlike `os.utime`, it takes UTIME_NOW and UTIME_OMIT."""
    _checked(_libc.utimensat(AT_FDCWD, os.fsencode(path), times, 0), "utimensat")


def renameat2(old_directory: int, old: str, directory: int, name: str, flags: int) -> None:
    syscall("renameat2", old_directory, os.fsencode(old), directory, os.fsencode(name), flags)


def umount2(target: bytes, flags: int) -> None:
    _checked(_libc.umount2(target, flags), "umount")


def open_tree(fd: int) -> int:
    """A detached copy of what `fd` leads to, with the mounts beneath it."""
    flags = OPEN_TREE_CLONE | os.O_CLOEXEC | AT_EMPTY_PATH | AT_RECURSIVE
    return syscall("open_tree", fd, b"", flags)


def mount_setattr(fd: int, attributes: int, flags: int = AT_RECURSIVE, idmap: int = 0) -> None:
    """Also makes the mount private, so that nothing mounted on it shows anywhere else."""
    settings = struct.pack("4Q", attributes, 0, MS_PRIVATE, idmap)
    syscall("mount_setattr", fd, b"", AT_EMPTY_PATH | flags, settings, len(settings))


def move_mount(tree: int, target: int) -> None:
    syscall("move_mount", tree, b"", target, b"", MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_EMPTY_PATH)


def write_file(path: str, content: bytes) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(fd)
