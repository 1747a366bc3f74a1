"""The syscall allow-list, as data. Every back end builds its filter from `rules`.

Where a group is bounded by a namespace and there is none, sandbox/landlock/filters.py and
`_BROKERED` say what takes its place.
"""

import os
import socket
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sandboxd.policy.advice import set_list


class Match(NamedTuple):
    """Holds when `arguments[index] & mask == value`."""

    argument: int
    mask: int
    value: int


class Rule(NamedTuple):
    """Allows a syscall when all the matches hold. A syscall may have several rules."""

    name: str
    matches: tuple[Match, ...] = ()


ALLOWED = {
    "files, which the mounts and Landlock bound": """
        access chdir chmod chown close close_range copy_file_range creat dup dup2 dup3 faccessat
        faccessat2 fadvise64 fallocate fchdir fchmod fchmodat fchmodat2 fchown fchownat fcntl
        fdatasync fgetxattr flistxattr flock fremovexattr fsetxattr fstat fstatfs fsync ftruncate
        futimesat getcwd getdents getdents64 getxattr lchown lgetxattr link linkat listxattr
        llistxattr lremovexattr lseek lsetxattr lstat mkdir mkdirat mknod mknodat newfstatat open
        openat openat2 pipe pipe2 pread64 preadv preadv2 pwrite64 pwritev pwritev2 read readahead
        readlink readlinkat readv removexattr rename renameat renameat2 rmdir sendfile setxattr
        splice stat statfs statx symlink symlinkat sync sync_file_range syncfs tee truncate umask
        unlink unlinkat utime utimensat utimes write writev""",
    "waiting for events": """
        epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2
        futex futex_requeue futex_wait futex_waitv futex_wake inotify_add_watch inotify_init
        inotify_init1 inotify_rm_watch io_cancel io_destroy io_getevents io_pgetevents io_setup
        io_submit poll ppoll pselect6 select signalfd signalfd4""",
    "the process's own memory": """
        brk get_mempolicy madvise map_shadow_stack mbind membarrier memfd_create mincore mlock
        mlock2 mlockall mmap mprotect mremap mseal msync munlock munlockall munmap pkey_alloc
        pkey_free pkey_mprotect set_mempolicy""",
    "processes and signals, which the PID namespace bounds": """
        arch_prctl execve execveat exit exit_group fork get_robust_list getcpu getpgid getpgrp
        getpid getppid getpriority getrlimit getrusage getsid gettid ioprio_get ioprio_set kill
        pause pidfd_open pidfd_send_signal prctl restart_syscall rseq rt_sigaction
        rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn rt_sigsuspend rt_sigtimedwait
        rt_tgsigqueueinfo sched_get_priority_max sched_get_priority_min sched_getaffinity
        sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval sched_setaffinity
        sched_setattr sched_setparam sched_setscheduler sched_yield set_robust_list
        set_tid_address setpgid setpriority setrlimit setsid sigaltstack tgkill tkill vfork wait4
        waitid""",
    "identity: one user is mapped and no capability held, so these gain nothing": """
        capget capset getegid geteuid getgid getgroups getresgid getresuid getuid setfsgid setfsuid
        setgid setgroups setregid setresgid setresuid setreuid setuid""",
    "clocks and facts about the system": """
        alarm clock_getres clock_gettime clock_nanosleep getitimer getrandom gettimeofday nanosleep
        setitimer sysinfo time timer_create timer_delete timer_getoverrun timer_gettime
        timer_settime timerfd_create timerfd_gettime timerfd_settime times uname""",
    "sockets, which the network namespace bounds": """
        accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg
        recvmsg sendmmsg sendmsg sendto setsockopt shutdown""",
    "messages and shared memory, which the IPC namespace bounds": """
        mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedsend mq_unlink msgctl msgget msgrcv
        msgsnd semctl semget semop semtimedop shmat shmctl shmdt shmget""",
    "a tool may confine itself further": """
        landlock_add_rule landlock_create_ruleset landlock_restrict_self""",
}

# Refused with EPERM, and named in the report. A profile can allow them.
REFUSED = {
    "changes the mounts or the namespaces": """
        chroot fsconfig fsmount fsopen fspick mount mount_setattr move_mount open_tree pivot_root
        setdomainname sethostname setns umount2 unshare""",
    "reads or steers another process": """
        kcmp migrate_pages move_pages pidfd_getfd process_madvise process_mrelease process_vm_readv
        process_vm_writev ptrace""",
    "is a large piece of kernel that few programs need": """
        add_key bpf fanotify_init fanotify_mark keyctl memfd_secret modify_ldt perf_event_open
        remap_file_pages request_key userfaultfd vmsplice""",
    "opens a file without going through the sandbox's mounts": """
        name_to_handle_at open_by_handle_at""",
    "administers the machine": """
        acct adjtimex clock_adjtime clock_settime delete_module finit_module init_module ioperm iopl
        kexec_file_load kexec_load quotactl quotactl_fd reboot settimeofday swapoff swapon syslog
        vhangup""",
}

# Answered with ENOSYS and not reported: programs try these and fall back by themselves.
ABSENT = {
    "takes its flags in memory, where a filter cannot see them": "clone3",
    "does I/O that a filter never sees": "io_uring_enter io_uring_register io_uring_setup",
}

_INT = 0xFFFFFFFF  # the kernel ignores the upper half of an int argument, so a filter must too
_NEW_NAMESPACES = 0x7E020000
_TIOCSTI, _TIOCLINUX = 0x5412, 0x541C
_NEW_LISTENER = 8
_SET_UID, _SET_GID = 0o4000, 0o2000
_TMPFILE = os.O_TMPFILE & ~os.O_DIRECTORY


def any_but(argument: int, values: set[int], bit: int = 31, prefix: int = 0) -> Iterator[Match]:
    """Matches that together cover every int except `values`. An allow-list has no "not"."""
    if not values:
        yield Match(argument, _INT >> (bit + 1) << (bit + 1), prefix)
    elif bit >= 0:
        for side in (0, 1 << bit):
            alike = {value for value in values if value & 1 << bit == side}
            yield from any_but(argument, alike, bit - 1, prefix | side)


_NARROWED: Mapping[str, tuple[str, list[tuple[Match, ...]]]] = {
    "clone": ("may not make namespaces", [(Match(0, _NEW_NAMESPACES, 0),)]),
    "ioctl": (
        "may not type into a terminal",
        [(match,) for match in any_but(1, {_TIOCSTI, _TIOCLINUX})],
    ),
    "personality": (
        "may only query, or pick Linux's own",
        [(Match(0, _INT, persona),) for persona in (0, 8, _INT)],
    ),
    "prlimit64": (
        "may not starve the sandbox's PID 1",
        [(match,) for match in any_but(0, {1})],
    ),
    "seccomp": (
        "may not add a listener, which could wave refused syscalls through",
        [(Match(1, _NEW_LISTENER, 0),)],
    ),
    "socket": (
        "may only be unix, TCP, UDP or routing netlink",
        [
            (Match(0, _INT, socket.AF_UNIX),),
            (Match(0, _INT, socket.AF_NETLINK), Match(2, _INT, socket.NETLINK_ROUTE)),
            *(
                (Match(0, _INT, family), Match(1, 0xF, kind), Match(2, _INT, protocol))
                for family in (socket.AF_INET, socket.AF_INET6)
                for kind, named in ((socket.SOCK_STREAM, 6), (socket.SOCK_DGRAM, 17))
                for protocol in (0, named)
            ),
        ],
    ),
    "socketpair": ("may only be unix", [(Match(0, _INT, socket.AF_UNIX),)]),
}

# Files that a root daemon's tool writes belong to the grant's owner, who may be root.
# Which argument holds the mode, and which the flags that say whether it counts.
_SETS_MODE: Mapping[str, tuple[int, int | None]] = {
    **dict.fromkeys(("chmod", "creat", "fchmod", "mknod"), (1, None)),
    **dict.fromkeys(("fchmodat", "fchmodat2", "mknodat"), (2, None)),
    "open": (2, 1),
    "openat": (3, 2),
}
# Where there is a supervisor, it gets these. It carries out those that change files.
_SUPERVISED = frozenset(
    """chdir chmod creat execve execveat fchmod fchmodat fchmodat2 fsetxattr link linkat lsetxattr
    mkdir mkdirat mknod mknodat open openat rename renameat renameat2 rmdir setxattr symlink
    symlinkat truncate umask unlink unlinkat""".split()  # noqa: SIM905
)
# Without namespaces it also gets these, and those of the above that Landlock does not cover.
_BROKERED = frozenset(
    """bind chmod chown connect creat fchmod fchmodat fchmodat2 fchown fchownat fremovexattr
    fsetxattr futimesat lchown listen lremovexattr lsetxattr open openat removexattr setxattr socket
    truncate umask utime utimensat utimes""".split()  # noqa: SIM905
)
_IPC = frozenset(ALLOWED["messages and shared memory, which the IPC namespace bounds"].split())
# Not datagram pairs: a datagram goes wherever its sender says.
_CONNECTED_PAIRS = [
    (Match(0, _INT, socket.AF_UNIX), Match(1, 0xF, kind))
    for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET)
]
# An open with none of these flags only reads, and need not go there.
WRITE_FLAGS = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC | os.O_PATH
OPEN_FLAGS_ARGUMENT = {"open": 1, "openat": 2}
# The first has its flags in memory. The supervisor's changes would escape a tool's own Landlock.
_UNSUPERVISABLE = {"openat2", "landlock_create_ruleset"}
_HIDES_ITS_MODE = frozenset({"openat2", "io_uring_setup"})


def _reasons(groups: Mapping[str, str]) -> dict[str, str]:
    return {name: reason for reason, names in groups.items() for name in names.split()}


_ALLOWED, _ABSENT = _reasons(ALLOWED), _reasons(ABSENT)
REASONS = _ALLOWED | _ABSENT | _reasons(REFUSED) | {n: why for n, (why, _) in _NARROWED.items()}
SYSCALL_NAMES = frozenset(REASONS)
# What a sandbox's PID 1 calls under the filter, to start the tool and to see it end.
ESSENTIAL = frozenset(
    """brk chdir clone close close_range execve exit exit_group fcntl fstat futex getrusage kill
    mmap munmap newfstatat pread64 prlimit64 read recvfrom recvmsg rt_sigaction rt_sigprocmask
    rt_sigtimedwait sendmsg setsid wait4 write""".split()  # noqa: SIM905
)


class SyscallPolicy(NamedTuple):
    allow: frozenset[str] = frozenset()
    deny: frozenset[str] = frozenset()  # wins over `allow`
    refuse_set_id: bool = False  # wins over `allow` too
    has_supervisor: bool = False
    is_brokered: bool = False  # the sandbox has no namespaces

    def rules(self) -> Iterator[Rule]:
        """What is allowed. Everything else is refused."""
        for name in sorted({*_ALLOWED, *_NARROWED, *self.allow} - self.deny - self.absent()):
            if self.is_brokered and name in _IPC:
                continue
            if self.is_brokered and name == "socketpair":
                yield from (Rule(name, pair) for pair in _CONNECTED_PAIRS)
            elif self.refuse_set_id and name in _SETS_MODE:
                mode, flags = _SETS_MODE[name]
                yield Rule(name, (Match(mode, _SET_UID | _SET_GID, 0),))
                if flags is not None:
                    yield Rule(name, (Match(flags, os.O_CREAT | _TMPFILE, 0),))
            elif name in _NARROWED and name not in self.allow:
                yield from (Rule(name, matches) for matches in _NARROWED[name][1])
            else:
                yield Rule(name)

    def supervised(self) -> frozenset[str]:
        """Of what `rules` allows, what goes to the supervisor."""
        wanted = _SUPERVISED if self.has_supervisor else frozenset()
        return (wanted | _BROKERED if self.is_brokered else wanted) - self.deny

    def set_id_calls(self, name: str) -> Iterator[Rule]:
        """The calls of `name` that `rules` leaves out because of their mode."""
        if self.refuse_set_id and name in _SETS_MODE:
            mode, flags = _SETS_MODE[name]
            for bit in (Match(mode, bit, bit) for bit in (_SET_UID, _SET_GID)):
                if flags is None:
                    yield Rule(name, (bit,))
                else:
                    yield from (
                        Rule(name, (Match(flags, f, f), bit)) for f in (os.O_CREAT, _TMPFILE)
                    )

    def absent(self) -> frozenset[str]:
        """What is quietly answered with ENOSYS."""
        hiding = _HIDES_ITS_MODE if self.refuse_set_id else frozenset()
        hiding |= _UNSUPERVISABLE if self.has_supervisor or self.is_brokered else set()
        return frozenset(_ABSENT) - (self.allow - self.deny) | hiding - self.deny

    def advice(self, name: str) -> str:
        """Why a call of `name` was refused, and the setting that would allow it."""
        if name in self.deny:
            return f'the profile lists "{name}" in syscalls.deny'
        if self.refuse_set_id and name in _SETS_MODE:
            return "under a root daemon no file may be made set-uid or set-gid"
        if self.is_brokered and name in REASONS:
            return "the landlock back end cannot allow it; see `sandboxd doctor` for another"
        if name not in REASONS:
            return "sandboxd does not know this syscall, and answers that the kernel lacks it"
        return f"it {REASONS[name]}; to allow it, {set_list('syscalls.allow', name)}"
