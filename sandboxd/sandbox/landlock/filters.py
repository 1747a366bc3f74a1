"""Which syscalls go to the tracer, and what else is refused for want of namespaces."""

import errno
import os
import socket
import struct
from collections.abc import Iterator
from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

from sandboxd.launcher import linux
from sandboxd.policy.syscalls import Match, Rule, SyscallPolicy, any_but
from sandboxd.sandbox.syscalls import seccomp


class Kind(IntEnum):
    """As in launcher.h."""

    PATH = 0
    NAME = auto()  # one to make, move or remove: a link is not followed even with a slash after it
    CHDIR = auto()
    LOOK = auto()
    ACCESS = auto()
    OPEN = auto()
    EXEC = auto()
    READLINK = auto()
    GETCWD = auto()
    ADDRESS = auto()
    RECVMSG = auto()
    IP_OPTION = auto()
    FORK = auto()
    KILL = auto()
    PROCESS_OR_GROUP = auto()
    PROCESS = auto()
    WHICH_AND_WHO = auto()


class Follows(NamedTuple):
    """A link at the end of the path is followed if `arguments[flags] & mask` is set, or is not."""

    flags: int = 0
    mask: int = 0
    if_set: bool = False


class Traced(NamedTuple):
    name: str
    kind: Kind
    argument: int = 0
    has_directory: bool = False  # in the argument before
    follows: Follows = Follows()
    only: tuple[Match, ...] = ()


_TRANSLATED, _FOR_THE_SUPERVISOR = 0x73627831, 0x73627832  # as in tracer.h
_INT = 0xFFFFFFFF
_NEVER = Follows(if_set=True)
_AT_SYMLINK_NOFOLLOW, _AT_SYMLINK_FOLLOW, _IN_DONT_FOLLOW = 0x100, 0x400, 0x2000000
_OPEN_NOFOLLOW = os.O_NOFOLLOW | os.O_EXCL
_F_SETOWN, _F_SETOWN_EX, _PR_SET_DUMPABLE, _CLONE_UNTRACED = 8, 15, 4, 0x800000


def _each(names: str, *how: object) -> Iterator[Traced]:
    return (Traced(name, *how) for name in names.split())  # type: ignore[arg-type]


def _unless_nofollow(flags: int) -> Follows:
    return Follows(flags, _AT_SYMLINK_NOFOLLOW)


# The supervisor may get these, once they are translated.
_PATHS = (
    Traced("chdir", Kind.CHDIR),
    *_each("chmod chown creat removexattr setxattr truncate utime utimes", Kind.PATH),
    *_each("lchown link lremovexattr lsetxattr", Kind.PATH, 0, False, _NEVER),
    *_each("mkdir mknod rename rmdir unlink", Kind.NAME, 0, False, _NEVER),
    *_each("link rename symlink", Kind.NAME, 1, False, _NEVER),
    *_each("fchmodat futimesat", Kind.PATH, 1, True),
    *_each("mkdirat mknodat renameat renameat2 unlinkat", Kind.NAME, 1, True, _NEVER),
    *_each("fchmodat2 utimensat", Kind.PATH, 1, True, _unless_nofollow(3)),
    Traced("fchownat", Kind.PATH, 1, True, _unless_nofollow(4)),
    Traced("linkat", Kind.PATH, 1, True, Follows(4, _AT_SYMLINK_FOLLOW, if_set=True)),
    *_each("linkat renameat renameat2", Kind.NAME, 3, True, _NEVER),
    Traced("symlinkat", Kind.NAME, 2, True, _NEVER),
    Traced("open", Kind.OPEN, 0, False, Follows(1, _OPEN_NOFOLLOW)),
    Traced("openat", Kind.OPEN, 1, True, Follows(2, _OPEN_NOFOLLOW)),
    Traced("execve", Kind.EXEC),
    Traced("execveat", Kind.EXEC, 1, True, _unless_nofollow(4)),
)
_OTHERS = (
    *_each("getxattr listxattr stat statfs", Kind.LOOK),
    *_each("lgetxattr llistxattr lstat", Kind.LOOK, 0, False, _NEVER),
    Traced("newfstatat", Kind.LOOK, 1, True, _unless_nofollow(3)),
    Traced("statx", Kind.LOOK, 1, True, _unless_nofollow(2)),
    Traced("inotify_add_watch", Kind.LOOK, 1, False, Follows(2, _IN_DONT_FOLLOW)),
    Traced("access", Kind.ACCESS),
    Traced("faccessat", Kind.ACCESS, 1, True),
    Traced("faccessat2", Kind.ACCESS, 1, True, _unless_nofollow(3)),
    Traced("readlink", Kind.READLINK, 0, False, _NEVER),
    Traced("readlinkat", Kind.READLINK, 1, True, _NEVER),
    Traced("getcwd", Kind.GETCWD),
    Traced("recvfrom", Kind.ADDRESS, 4),
    *_each("getpeername getsockname", Kind.ADDRESS, 1),
    Traced("recvmsg", Kind.RECVMSG, 1),
    Traced("setsockopt", Kind.IP_OPTION, only=(Match(1, _INT, socket.IPPROTO_IP),)),
    *_each("clone fork vfork", Kind.FORK),
    Traced("kill", Kind.KILL),
    Traced("fcntl", Kind.PROCESS_OR_GROUP, 2, only=(Match(1, _INT, _F_SETOWN),)),
    *_each("pidfd_open prlimit64 rt_sigqueueinfo rt_tgsigqueueinfo tgkill tkill", Kind.PROCESS),
    *_each("sched_setaffinity sched_setattr sched_setparam sched_setscheduler", Kind.PROCESS),
    Traced("setpriority", Kind.WHICH_AND_WHO, 1, follows=Follows(mask=os.PRIO_PROCESS)),
    Traced("ioprio_set", Kind.WHICH_AND_WHO, 1, follows=Follows(mask=1)),
)
# With this value in this argument, they name no address, other process or path. The last is how
# glibc says `fstat`.
_UNLESS = {"recvfrom": (4, 0), "prlimit64": (0, 0), "newfstatat": (3, linux.AT_EMPTY_PATH)}
_FROM_THE_WORKING_DIRECTORY = Rule("newfstatat", (Match(0, _INT, linux.AT_FDCWD & _INT),))


def _option(level: int, name: int) -> Rule:
    return Rule("setsockopt", (Match(1, _INT, level), Match(2, _INT, name)))


def _ioctl(mask: int, value: int) -> Rule:
    return Rule("ioctl", (Match(1, mask, value),))


_SO_BINDTOIFINDEX, _SO_PASSPIDFD, _SO_PEERPIDFD, _TCP_FASTOPEN_CONNECT = 62, 76, 77, 30
_IPV6_ROUTING_HEADERS = 6, 57  # IPV6_2292PKTOPTIONS, IPV6_RTHDR
# *_ADD_MEMBERSHIP, IP_ADD_SOURCE_MEMBERSHIP, MCAST_JOIN_GROUP and MCAST_JOIN_SOURCE_GROUP.
_JOINS = {socket.IPPROTO_IP: (35, 39, 42, 46), socket.IPPROTO_IPV6: (20, 42, 46)}
# An ioctl's low 16 bits are its type and number. This bit says that it passes data in.
_IOCTL_WRITES, _IOCTL_NAME = 1 << 30, 0xFFFF
_MAY_WRITE = {*range(0x5400, 0x5500), 0x660B}  # those of terminals, and FS_IOC_FIEMAP
_EXT4_MIGRATE, _SET_ENCRYPTION_POLICY, _F2FS = 0x6609, 0x6613, 0xF500  # these lack that bit
# The errno, or 0 to do nothing and report success.
_REFUSED = (
    # These would take a connection or a signal past the supervisor and the tracer.
    *(
        (errno.EOPNOTSUPP, Rule(name, (Match(flags, socket.MSG_FASTOPEN, socket.MSG_FASTOPEN),)))
        for name, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3))
    ),
    (errno.ENOPROTOOPT, _option(socket.IPPROTO_TCP, _TCP_FASTOPEN_CONNECT)),
    # A pidfd takes signals, and a socket's peer may be the supervisor or a granted service.
    (errno.ENOPROTOOPT, _option(socket.SOL_SOCKET, _SO_PASSPIDFD)),
    (errno.ENOPROTOOPT, _option(socket.SOL_SOCKET, _SO_PEERPIDFD)._replace(name="getsockopt")),
    # The kernel would announce the group, which the tool chooses, to the machine's network.
    *((errno.ENODEV, _option(level, name)) for level, names in _JOINS.items() for name in names),
    (errno.EPERM, _option(socket.IPPROTO_IP, socket.IP_OPTIONS)),
    *((errno.EPERM, _option(socket.IPPROTO_IPV6, name)) for name in _IPV6_ROUTING_HEADERS),
    (errno.EPERM, _option(socket.SOL_SOCKET, socket.SO_BINDTODEVICE)),
    (errno.EPERM, _option(socket.SOL_SOCKET, _SO_BINDTOIFINDEX)),
    (0, _option(socket.SOL_SOCKET, socket.SO_REUSEPORT)),  # or it could share a service's port
    (errno.EPERM, Rule("clone", (Match(0, _CLONE_UNTRACED, _CLONE_UNTRACED),))),
    (errno.EPERM, Rule("fcntl", (Match(1, _INT, _F_SETOWN_EX),))),
    *((errno.EPERM, _ioctl(_INT, request)) for request in (0x8901, 0x8902)),  # FIOSETOWN, SIOCSPGRP
    (0, Rule("prctl", (Match(0, _INT, _PR_SET_DUMPABLE),))),  # its memory must stay readable
    # With no read-only mount, these would change a file that is open only for reading.
    *(
        (
            errno.ENOTTY,
            _ioctl(_IOCTL_WRITES | other.mask & _IOCTL_NAME, _IOCTL_WRITES | other.value),
        )
        for other in any_but(1, _MAY_WRITE, bit=15)
    ),
    *((errno.ENOTTY, _ioctl(_IOCTL_NAME, one)) for one in (_EXT4_MIGRATE, _SET_ENCRYPTION_POLICY)),
    (errno.ENOTTY, _ioctl(0xFF00, _F2FS)),
    # Landlock checks nothing for a file that is opened only for ioctls.
    *(
        (errno.EACCES, Rule(name, (Match(flags, os.O_ACCMODE, os.O_ACCMODE),)))
        for name, flags in (("open", 1), ("openat", 2))
    ),
)


@lru_cache(maxsize=1)
def traced_syscalls() -> list[tuple[int, ...]]:
    """For the launcher's spec. A syscall's paths are next to each other, in their order."""
    entries = (*_PATHS, *_OTHERS)
    numbers = {name: n for n, name in seccomp.numbers(one.name for one in entries).items()}
    return sorted(
        (numbers[one.name], one.argument, one.kind, one.has_directory, *one.follows)
        for one in entries
        if one.name in numbers
    )


@lru_cache(maxsize=16)
def first_filter(policy: SyscallPolicy, hides_files: bool) -> bytes:
    """A path goes to the tracer, and then to the policy's filter. The kernel runs it twice.

    Where files are hidden within a grant, Landlock allows them, so every open must end up with the
    supervisor. Elsewhere a tool gains nothing by marking a syscall as translated itself. The
    kernel allows a syscall that the tracer leaves unmarked, so one that is denied never goes there.
    """
    load, equals, jump, give = 0x20, 0x15, 0x05, 0x06
    trace, notify, sixth_argument = 0x7FF00000, 0x7FC00000, 56
    is_open = {one.name: one.kind is Kind.OPEN for one in _PATHS if one.name not in policy.deny}
    numbers = seccomp.numbers(is_open)
    code = [(load, 0, 0, 0)]
    for index, (number, name) in enumerate(numbers.items()):
        to_open = len(numbers) - index  # a jump to "of an open"; 4 further is "of any path"
        code.append((equals, to_open if is_open[name] else to_open + 4, 0, number))
    code += [
        (jump, 0, 0, 7),  # it takes no path: on to the policy's filter
        (load, 0, 0, sixth_argument),  # of an open
        (equals, 0, 1, _FOR_THE_SUPERVISOR),
        (give, 0, 0, notify),
        (jump, 0, 0, 2 if hides_files else 0),  # to the tracer, whatever its mark
        (load, 0, 0, sixth_argument),  # of any path
        (equals, 1, 0, _TRANSLATED),
        (give, 0, 0, trace),
    ]
    return b"".join(struct.pack("HBBI", *one) for one in code) + seccomp.compile_filter(policy)


@lru_cache(maxsize=16)
def second_filter(policy: SyscallPolicy) -> bytes:
    """It only adds to the first: the kernel takes the stricter answer."""
    library = seccomp.library()
    program = library.SyscallFilter(library.ALLOW)
    set_id = (rule for name in ("open", "openat") for rule in policy.set_id_calls(name))
    refused = [*_REFUSED, *((errno.EPERM, rule) for rule in set_id)]
    tracing = library.SyscallFilter(library.ALLOW)
    for code, rule in refused:
        seccomp.add_rule(program, library.ERRNO(code), rule)
    for one in _OTHERS:
        if one.name in _UNLESS:
            argument, value = _UNLESS[one.name]
            tracing.add_rule(library.TRACE(0), one.name, library.Arg(argument, library.NE, value))
        else:
            seccomp.add_rule(tracing, library.TRACE(0), Rule(one.name, one.only))
    seccomp.add_rule(tracing, library.TRACE(0), _FROM_THE_WORKING_DIRECTORY)
    return _chained(seccomp.export(program), seccomp.export(tracing))


def _chained(first: bytes, second: bytes) -> bytes:
    """What the first allows goes on to the second. libseccomp cannot rank overlapping rules."""
    allow = struct.pack("HBBI", 0x06, 0, 0, 0x7FFF0000)
    code = [first[at : at + 8] for at in range(0, len(first), 8)]
    jumps = (struct.pack("HBBI", 0x05, 0, 0, len(code) - index - 1) for index in range(len(code)))
    return (
        b"".join(to if one == allow else one for one, to in zip(code, jumps, strict=True)) + second
    )
