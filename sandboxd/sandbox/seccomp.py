"""Compiles a syscall policy to BPF, and answers the syscalls that the filter passes up."""

import errno
import fcntl
import os
import select
import struct
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache, lru_cache
from types import ModuleType
from typing import NamedTuple

from sandboxd.errors import HostError
from sandboxd.launcher import linux
from sandboxd.policy.profile import Profile
from sandboxd.policy.syscalls import SYSCALL_NAMES, Rule, SyscallPolicy
from sandboxd.report import DenialKind, Denials

_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTICE, _RESPONSE = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")
_BINARY_TREE = 2


class Attempt(NamedTuple):
    name: str
    pid: int  # as the daemon sees it
    arguments: tuple[int, ...]


def policy_of(profile: Profile) -> SyscallPolicy:
    return SyscallPolicy(profile.allow_syscalls, profile.deny_syscalls, os.geteuid() == 0)


@cache
def _libseccomp() -> ModuleType:
    try:
        import pyseccomp
    except (OSError, RuntimeError) as error:
        raise HostError(f"libseccomp is needed; install your system's package ({error})") from None
    return pyseccomp  # type: ignore[no-any-return]


@lru_cache(maxsize=64)
def compile_filter(policy: SyscallPolicy, observed: frozenset[str] = frozenset()) -> bytes:
    """What is not allowed goes to the listener, and so do the allowed calls that are `observed`."""
    seccomp = _libseccomp()
    program = seccomp.SyscallFilter(seccomp.NOTIFY)
    program.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)
    program.set_attr(seccomp.Attr.CTL_OPTIMIZE, _BINARY_TREE)

    def add(action: int, rule: Rule) -> None:
        # A name that this architecture or this libseccomp lacks stays refused.
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, rule.name) >= 0:
            tests = (seccomp.Arg(n, seccomp.MASKED_EQ, mask, to) for n, mask, to in rule.matches)
            program.add_rule(action, rule.name, *tests)

    for rule in policy.rules():
        if rule.name not in observed:
            add(seccomp.ALLOW, rule)
    for name in sorted(policy.absent()):
        add(seccomp.ERRNO(errno.ENOSYS), Rule(name))
    # The listener lets an observed call go on unjudged, so it must see no forbidden one.
    for rule in (rule for name in sorted(observed) for rule in policy.set_id_calls(name)):
        add(seccomp.ERRNO(errno.EPERM), rule)
    with open(linux.memfd_create("filter"), "w+b") as file:
        program.export_bpf(file)
        file.seek(0)
        return file.read()


@lru_cache(maxsize=1024)
def _name(number: int) -> str:
    try:
        return str(_libseccomp().resolve_syscall(_libseccomp().Arch.NATIVE, number).decode())
    except (OSError, ValueError):
        return f"number {number}"


class Listener:
    def __init__(
        self,
        fd: int,
        policy: SyscallPolicy,
        denials: Denials,
        observed: Collection[str] = (),
        observe: Callable[[Attempt], None] = lambda _: None,
    ) -> None:
        self._fd, self._policy, self._denials = fd, policy, denials
        self._observed, self._observe = observed, observe
        self._queue = select.poll()
        self._queue.register(fd, select.POLLIN)

    def answer(self) -> bool:
        """Answers one waiting syscall. False once no process is left to make another."""
        for _, events in self._queue.poll(0):
            if not events & select.POLLIN:
                return False
            with suppress(FileNotFoundError, InterruptedError):  # the caller was interrupted
                notice = fcntl.ioctl(self._fd, _RECEIVE, bytes(_NOTICE.size))
                cookie, pid, _, number, _, _, *arguments = _NOTICE.unpack(notice)
                error, flags = self._verdict(Attempt(_name(number), pid, tuple(arguments)))
                fcntl.ioctl(self._fd, _SEND, _RESPONSE.pack(cookie, 0, -error, flags))
        return True

    def _verdict(self, attempt: Attempt) -> tuple[int, int]:
        if attempt.name in self._observed:
            with suppress(OSError):
                self._observe(attempt)
            return 0, _CONTINUE
        self._denials.add(DenialKind.SYSCALL, attempt.name, self._policy.advice(attempt.name))
        if attempt.name not in SYSCALL_NAMES:
            return errno.ENOSYS, 0  # so that libc falls back to an older syscall
        # As on a kernel without that kind of socket, which programs expect.
        narrowed = attempt.name == "socket" and attempt.name not in self._policy.deny
        return errno.EAFNOSUPPORT if narrowed else errno.EPERM, 0
