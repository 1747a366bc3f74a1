"""Compiles a syscall policy to BPF, and answers the syscalls that the filter passes up."""

import asyncio
import errno
import fcntl
import os
import select
import socket
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache, lru_cache, partial
from types import ModuleType
from typing import Any, NamedTuple

from sandboxd.base.errors import HostError
from sandboxd.base.report import DenialKind, Denials
from sandboxd.launcher import linux
from sandboxd.policy.profile import Profile
from sandboxd.policy.syscalls import (
    OPEN_FLAGS_ARGUMENT,
    SYSCALL_NAMES,
    WRITE_FLAGS,
    Match,
    Rule,
    SyscallPolicy,
)
from sandboxd.sandbox.spec import Spec
from sandboxd.supervisor.notifications import (
    CONTINUE,
    ID_VALID,
    NOTICE,
    RECEIVE,
    RESPONSE,
    SEND,
    SET_FLAGS,
    SYNC_WAKE_UP,
)

MAX_REFUSALS_PER_SECOND = 1000

_BINARY_TREE = 2


class Attempt(NamedTuple):
    name: str
    pid: int  # as the daemon sees it
    arguments: tuple[int, ...]


def policy_of(profile: Profile, *, has_supervisor: bool = False) -> SyscallPolicy:
    allow, deny = profile.allow_syscalls, profile.deny_syscalls
    return SyscallPolicy(allow, deny, os.geteuid() == 0, has_supervisor)


def numbers(names: Iterable[str]) -> dict[int, str]:
    """Of those syscalls that this architecture has."""
    seccomp = library()
    found = {seccomp.resolve_syscall(seccomp.Arch.NATIVE, name): name for name in names}
    return {number: name for number, name in found.items() if number >= 0}


def observed_by(spec: Spec) -> frozenset[str]:
    """The syscalls to observe. Only allowed ones, as the listener lets them all go on."""
    return spec.observed and spec.observed & _allowed_names(policy_of(spec.profile))


@lru_cache(maxsize=64)
def _allowed_names(policy: SyscallPolicy) -> frozenset[str]:
    return frozenset(rule.name for rule in policy.rules())


@cache
def library() -> ModuleType:
    try:
        import pyseccomp
    except (OSError, RuntimeError) as error:
        raise HostError(f"libseccomp is needed; install your system's package ({error})") from None
    return pyseccomp  # type: ignore[no-any-return]


@lru_cache(maxsize=64)
def compile_filter(policy: SyscallPolicy, observed: frozenset[str] = frozenset()) -> bytes:
    """What is not allowed goes to the listener, and so do the allowed calls that are `observed`."""
    seccomp = library()
    program = seccomp.SyscallFilter(seccomp.NOTIFY)
    program.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)
    program.set_attr(seccomp.Attr.CTL_OPTIMIZE, _BINARY_TREE)

    add = partial(add_rule, program)
    notified = (observed | policy.supervised()) - policy.absent()
    for rule in policy.rules():
        if rule.name not in notified:
            add(seccomp.ALLOW, rule)
    for name, flags in OPEN_FLAGS_ARGUMENT.items():
        if name in notified - observed:
            add(seccomp.ALLOW, Rule(name, (Match(flags, WRITE_FLAGS, 0),)))
    for name in sorted(policy.absent()):
        add(seccomp.ERRNO(errno.ENOSYS), Rule(name))
    # The listener lets an observed call go on unjudged, so it must see no forbidden one.
    for rule in (rule for name in sorted(notified) for rule in policy.set_id_calls(name)):
        add(seccomp.ERRNO(errno.EPERM), rule)
    return export(program)


def add_rule(program: Any, action: int, rule: Rule) -> None:
    """A name that this architecture or this libseccomp lacks gets the filter's default."""
    seccomp = library()
    if seccomp.resolve_syscall(seccomp.Arch.NATIVE, rule.name) >= 0:
        tests = (seccomp.Arg(n, seccomp.MASKED_EQ, mask, to) for n, mask, to in rule.matches)
        program.add_rule(action, rule.name, *tests)


def export(program: Any) -> bytes:
    with open(linux.memfd_create("filter"), "w+b") as file:
        program.export_bpf(file)
        file.seek(0)
        return file.read()


def is_waiting(listener: int, cookie: int) -> bool:
    """Whether a thread is still in its syscall, so that its id has not become another's."""
    with suppress(FileNotFoundError):
        fcntl.ioctl(listener, ID_VALID, cookie.to_bytes(8, sys.byteorder))
        return True
    return False


@lru_cache(maxsize=1024)
def syscall_name(number: int) -> str:
    try:
        return str(library().resolve_syscall(library().Arch.NATIVE, number).decode())
    except (OSError, ValueError):
        return f"number {number}"


class Listener:
    """Answers from the event loop, until `close`.

    `observe` sees each syscall that is `observed`. If it returns true, that syscall waits for
    `resume`, and so does every later one that comes here. `source` is the seccomp listener, or
    the socket on which a supervisor forwards its notifications. That stops forwarding a syscall
    once it `is_wanted` no more. If `go_on` returns false, it has taken the syscall over, and will
    `finish` it.
    """

    def __init__(
        self,
        source: int | socket.socket,
        policy: SyscallPolicy,
        denials: Denials,
        observed: Collection[str],
        observe: Callable[[Attempt], bool | None],
        is_wanted: Callable[[str], bool],
        hung_up: Callable[[], None],
        go_on: Callable[[Attempt, int], bool],
    ) -> None:
        self._supervisor = None if isinstance(source, int) else source
        fd, self._is_wanted = source if isinstance(source, int) else source.fileno(), is_wanted
        self._fd, self._policy, self._denials = fd, policy, denials
        self._observed, self._observe, self._hung_up = observed, observe, hung_up
        self._queue = select.poll()
        self._queue.register(fd, select.POLLIN)
        self._go_on, self._is_closed = go_on, False
        self._held: tuple[Attempt, int] | None = None
        self._refusals = 0
        self._pause: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._listen()
        if observed and not self._supervisor:
            with suppress(OSError):  # before Linux 6.6
                fcntl.ioctl(fd, SET_FLAGS, SYNC_WAKE_UP)

    def resume(self) -> None:
        if self._held is not None:
            self._allow(*self._held)
            self._held = None
            self._listen()

    def finish(self, cookie: int, error: int) -> None:
        if not self._is_closed:
            self._reply(cookie, error, 0)

    def close(self) -> None:
        self._held, self._is_closed = None, True
        self._loop.remove_reader(self._fd)
        if self._supervisor:  # it may be waiting for an answer
            self._supervisor.shutdown(socket.SHUT_RDWR)
        if self._pause:
            self._pause.cancel()

    def _listen(self) -> None:
        self._loop.add_reader(self._fd, self._answer)

    def _answer(self) -> None:
        for _, events in self._queue.poll(0):
            if events & select.POLLHUP or not events & select.POLLIN:
                self.close()
                self._hung_up()
                return
            with suppress(FileNotFoundError, InterruptedError):  # the caller was interrupted
                if self._supervisor:
                    notice = self._supervisor.recv(NOTICE.size)
                else:
                    notice = fcntl.ioctl(self._fd, RECEIVE, bytes(NOTICE.size))
                cookie, pid, _, number, _, _, *arguments = NOTICE.unpack(notice)
                name = syscall_name(number)
                if name not in self._observed:
                    self._refuse(cookie, name)
                elif self._observe(attempt := Attempt(name, pid, tuple(arguments))):
                    self._held = attempt, cookie
                    self._loop.remove_reader(self._fd)
                else:
                    self._allow(attempt, cookie)

    def _allow(self, attempt: Attempt, cookie: int) -> None:
        if self._go_on(attempt, cookie):
            self._reply(cookie, 0, CONTINUE, self._is_wanted(attempt.name))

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

    def _reply(self, cookie: int, error: int, flags: int, is_wanted: bool = True) -> None:
        response = RESPONSE.pack(cookie, 0, -error, flags)
        with suppress(FileNotFoundError, InterruptedError, ConnectionError):
            if self._supervisor:
                self._supervisor.send(response + bytes([is_wanted]), socket.MSG_NOSIGNAL)
            else:
                fcntl.ioctl(self._fd, SEND, response)
