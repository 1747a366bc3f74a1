"""Compiles a syscall policy to BPF, and answers the syscalls that the filter passes up."""

import asyncio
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

from sandboxd.base.errors import HostError
from sandboxd.base.report import DenialKind, Denials
from sandboxd.launcher import linux
from sandboxd.policy.profile import Profile
from sandboxd.policy.syscalls import SYSCALL_NAMES, Rule, SyscallPolicy
from sandboxd.sandbox.spec import Spec

MAX_REFUSALS_PER_SECOND = 1000

_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_SET_FLAGS, _SYNC_WAKE_UP = 0x40082104, 1
_NOTICE, _RESPONSE = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")
_BINARY_TREE = 2


class Attempt(NamedTuple):
    name: str
    pid: int  # as the daemon sees it
    arguments: tuple[int, ...]


def policy_of(profile: Profile) -> SyscallPolicy:
    return SyscallPolicy(profile.allow_syscalls, profile.deny_syscalls, os.geteuid() == 0)


def observed_by(spec: Spec) -> frozenset[str]:
    """The syscalls to observe. Only allowed ones, as the listener lets them all go on."""
    if not spec.observed:
        return spec.observed
    return spec.observed & {rule.name for rule in policy_of(spec.profile).rules()}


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
def syscall_name(number: int) -> str:
    try:
        return str(_libseccomp().resolve_syscall(_libseccomp().Arch.NATIVE, number).decode())
    except (OSError, ValueError):
        return f"number {number}"


class Listener:
    """Answers from the event loop, until `close`.

    `observe` sees each syscall that is `observed`. If it returns true, that syscall waits for
    `resume`, and so does every later one that comes here.
    """

    def __init__(
        self,
        fd: int,
        policy: SyscallPolicy,
        denials: Denials,
        observed: Collection[str],
        observe: Callable[[Attempt], bool | None],
    ) -> None:
        self._fd, self._policy, self._denials = fd, policy, denials
        self._observed, self._observe = observed, observe
        self._queue = select.poll()
        self._queue.register(fd, select.POLLIN)
        self._held: int | None = None
        self._refusals = 0
        self._pause: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._listen()
        if observed:
            with suppress(OSError):  # before Linux 6.6
                fcntl.ioctl(fd, _SET_FLAGS, _SYNC_WAKE_UP)

    def resume(self) -> None:
        if self._held is not None:
            self._reply(self._held, 0, _CONTINUE)
            self._held = None
            self._listen()

    def close(self) -> None:
        self._held = None
        self._loop.remove_reader(self._fd)
        if self._pause:
            self._pause.cancel()

    def _listen(self) -> None:
        self._loop.add_reader(self._fd, self._answer)

    def _answer(self) -> None:
        for _, events in self._queue.poll(0):
            if not events & select.POLLIN:  # no process is left
                self.close()
                return
            with suppress(FileNotFoundError, InterruptedError):  # the caller was interrupted
                notice = fcntl.ioctl(self._fd, _RECEIVE, bytes(_NOTICE.size))
                cookie, pid, _, number, _, _, *arguments = _NOTICE.unpack(notice)
                name = syscall_name(number)
                if name not in self._observed:
                    self._refuse(cookie, name)
                elif self._observe(Attempt(name, pid, tuple(arguments))):
                    self._held = cookie
                    self._loop.remove_reader(self._fd)
                else:
                    self._reply(cookie, 0, _CONTINUE)

    def _refuse(self, cookie: int, name: str) -> None:
        self._denials.add(DenialKind.SYSCALL, name, self._policy.advice(name))
        error = errno.EPERM
        if name not in SYSCALL_NAMES:
            error = errno.ENOSYS  # so that libc falls back to an older syscall
        elif name == "socket" and name not in self._policy.deny:
            error = errno.EAFNOSUPPORT  # as on a kernel without that family, which programs expect
        self._reply(cookie, error, 0)
        # The daemon's time is not charged to the tool that uses it up.
        self._refusals += 1
        if self._refusals % (MAX_REFUSALS_PER_SECOND // 10) == 0:
            self._loop.remove_reader(self._fd)
            self._pause = self._loop.call_later(0.1, self._listen)

    def _reply(self, cookie: int, error: int, flags: int) -> None:
        with suppress(FileNotFoundError, InterruptedError):
            fcntl.ioctl(self._fd, _SEND, _RESPONSE.pack(cookie, 0, -error, flags))
