"""The syscalls that Python lacks, under the kernel's own names."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
from collections.abc import Sequence
from itertools import accumulate

CLONE_NEWNS = 0x20000
CLONE_NEWCGROUP = 0x2000000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_REC, MS_PRIVATE = 2, 4, 8, 0x4000, 0x40000
MOUNT_ATTR_RDONLY, MOUNT_ATTR_NOSUID, MOUNT_ATTR_NODEV, MOUNT_ATTR_IDMAP = 1, 2, 4, 0x100000
MNT_DETACH = 2
AT_FDCWD, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH, AT_RECURSIVE = -100, 0x400, 0x1000, 0x8000
OPEN_TREE_CLONE = 1
MOVE_MOUNT_F_EMPTY_PATH, MOVE_MOUNT_T_EMPTY_PATH = 4, 0x40
RESOLVE_NO_SYMLINKS = 4
MFD_CLOEXEC = 1

PR_SET_DUMPABLE, PR_SET_KEEPCAPS, PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS = 4, 8, 24, 38
SIGKILL, SIGCHLD = 9, 17

# Syscalls added since Linux 5.1 have one number everywhere.
SYSCALLS = {
    "x86_64": {
        "clone": 56,
        "memfd_create": 319,
        "pivot_root": 155,
        "renameat2": 316,
        "seccomp": 317,
    },
    "aarch64": {
        "clone": 220,
        "memfd_create": 279,
        "pivot_root": 41,
        "renameat2": 276,
        "seccomp": 277,
    },
}
_NUMBERS = {
    **SYSCALLS[os.uname().machine],
    "pidfd_send_signal": 424,
    "open_tree": 428,
    "move_mount": 429,
    "pidfd_open": 434,
    "close_range": 436,
    "openat2": 437,
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
}

# PyDLL keeps the interpreter's lock, which must be held across `clone`.
_libc = ctypes.PyDLL(None, use_errno=True)
_syscall, _prctl, _mount = _libc.syscall, _libc.prctl, _libc.mount
_umount2, _capset, _sigwaitinfo = _libc.umount2, _libc.capset, _libc.sigwaitinfo
_sigprocmask, _signal, _kill = _libc.sigprocmask, _libc.signal, _libc.kill
_posix_spawnp, _waitpid, _recv = _libc.posix_spawnp, _libc.waitpid, _libc.recv
process_vm_readv = _libc.process_vm_readv
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
_PATH_WITHOUT_LINKS = struct.pack(
    "3Q", os.O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC, 0, RESOLVE_NO_SYMLINKS
)
_HOW_SIZE = ctypes.c_size_t(24)
_SIG_SETMASK, _ALL_SIGNALS, _NO_SIGNALS = 2, b"\xff" * 128, bytes(128)
_PACKET, _MSG_DONTWAIT = ctypes.create_string_buffer(16), 0x40
_SPAWN_AFRESH = ctypes.create_string_buffer(512)
_libc.posix_spawnattr_init(_SPAWN_AFRESH)
_libc.posix_spawnattr_setsigdefault(_SPAWN_AFRESH, _ALL_SIGNALS)
_libc.posix_spawnattr_setflags(_SPAWN_AFRESH, 0x04 | 0x08 | 0x80)  # SETSIGDEF, SETSIGMASK, SETSID


def _checked(result: int, what: str) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{what}: {os.strerror(code)}")
    return result


def syscall(name: str, *arguments: object) -> int:
    return _checked(_syscall(_NUMBERS[name], *arguments), name)


def clone(flags: int) -> int:
    """Like fork."""
    return syscall("clone", flags | SIGCHLD, None, None, None, None)


def memfd_create(name: str) -> int:
    """Python has this and the next three, except as conda and uv build it, for an old glibc."""
    return syscall("memfd_create", name.encode(), MFD_CLOEXEC)


def close_range(first: int, last: int) -> None:
    syscall("close_range", first, last, 0)


def pidfd_send_signal(pidfd: int, signal: int) -> None:
    syscall("pidfd_send_signal", pidfd, signal, None, 0)


def pidfd_open(pid: int) -> int:
    return syscall("pidfd_open", pid, 0)


class Vector:
    """Strings as a `char *[]`. A ctypes array would need a new type for each length."""

    def __init__(self, words: Sequence[bytes]) -> None:
        self._text = b"\0".join([*words, b""])
        first = ctypes.c_void_p.from_buffer(ctypes.c_char_p(self._text)).value
        *addresses, _ = accumulate((len(word) + 1 for word in words), initial=first)
        self._as_parameter_ = struct.pack(f"{len(words) + 1}P", *addresses, 0)


def posix_spawnp(argv: Sequence[bytes], environment: Sequence[bytes]) -> int:
    """In a new session, with no signal blocked or ignored. Python's own leaves two ignored."""
    pid, vectors = ctypes.c_int(), (Vector(argv), Vector(environment))
    if code := _posix_spawnp(ctypes.byref(pid), argv[0], None, _SPAWN_AFRESH, *vectors):
        raise OSError(code, os.strerror(code))
    return pid.value


def kill(target: int, signal: int) -> None:
    """It is no error if nobody is left to get it."""
    _kill(target, signal)


def reap(options: int) -> bool:
    """Waits for any child. False if there is none."""
    return bool(_waitpid(-1, None, options) > 0)


def prctl(option: int, value: int) -> None:
    _checked(_prctl(option, value, 0, 0, 0), "prctl")


def capset(permitted: int, effective: int) -> None:
    """Masks of the first 32 capabilities. The others are dropped."""
    sets = struct.pack("6I", effective, permitted, 0, 0, 0, 0)
    _checked(_capset(struct.pack("Ii", 0x20080522, 0), sets), "capset")


def setns(fd: int, kind: int) -> None:
    _checked(_libc.setns(fd, kind), "setns")


def openat2(directory: int, path: bytes, how: bytes) -> int:
    fd: int = _syscall(_NUMBERS["openat2"], directory, path, how, _HOW_SIZE)
    return fd if fd >= 0 else _checked(fd, "openat2")


def linkat(source: str, directory: int, name: str) -> None:
    """Follows a link under /proc, which `os.link` does not."""
    paths = os.fsencode(source), directory, os.fsencode(name)
    _checked(_libc.linkat(AT_FDCWD, *paths, AT_SYMLINK_FOLLOW), "linkat")


def renameat2(old_directory: int, old: str, directory: int, name: str, flags: int) -> None:
    syscall("renameat2", old_directory, os.fsencode(old), directory, os.fsencode(name), flags)


def mask_signals(blocked: bool) -> None:
    _checked(_sigprocmask(_SIG_SETMASK, _ALL_SIGNALS if blocked else _NO_SIGNALS, None), "sigmask")


def signal_default(signal: int) -> None:
    _signal(signal, None)


def wait_for_a_signal() -> None:
    _sigwaitinfo(_ALL_SIGNALS, None)


def recv_if_any(fd: int) -> bytes | None:
    """A short packet, which is empty at the end. None if nothing is waiting."""
    size = _recv(fd, _PACKET, len(_PACKET), _MSG_DONTWAIT)
    if size < 0:
        return None if ctypes.get_errno() == errno.EAGAIN else b""
    return _PACKET.raw[:size]


def mount(kind: bytes | None, target: bytes, flags: int, options: bytes | None = None) -> None:
    _checked(_mount(kind, target, kind, flags, options), f"mount {target.decode()}")


def umount2(target: bytes, flags: int) -> None:
    _checked(_umount2(target, flags), "umount")


def open_path(path: str) -> int:
    """Follows no link. A link at the very end is opened itself."""
    try:
        return syscall("openat2", AT_FDCWD, os.fsencode(path), _PATH_WITHOUT_LINKS, 24)
    except OSError as error:
        if error.errno != errno.ENOSYS:  # which is what a root daemon's template is told
            raise
    fd = os.open("/" if path.startswith("/") else ".", os.O_PATH)
    for name in filter(None, path.split("/")):
        parent = fd
        try:
            fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
        finally:
            os.close(parent)
    return fd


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


def write_file(path: str, content: bytes, flags: int = 0) -> None:
    fd = os.open(path, os.O_WRONLY | flags, 0o644)
    try:
        os.write(fd, content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(fd)
