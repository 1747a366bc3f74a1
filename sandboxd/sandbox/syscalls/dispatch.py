"""Hands each syscall that a sandbox reports to the part of the daemon that wants to see it."""

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from sandboxd.base.report import Denials
from sandboxd.sandbox.backend import Plan, SandboxHandles
from sandboxd.sandbox.hints import sockets
from sandboxd.sandbox.hints.judge import Judge
from sandboxd.sandbox.syscalls import explain, seccomp
from sandboxd.sandbox.syscalls.connector import Connector
from sandboxd.sandbox.syscalls.seccomp import Attempt
from sandboxd.sandbox.usage.limit_monitor import LimitMonitor


class Dispatcher:
    def __init__(
        self,
        plan: Plan,
        handles: SandboxHandles,
        denials: Denials,
        monitor: LimitMonitor,
        used_sockets: sockets.Sockets,
    ) -> None:
        self.plan, self._handles, self._denials = plan, handles, denials
        self._monitor, self._sockets = monitor, used_sockets
        # Sees each observed syscall. If it returns true, the sandbox waits for `resume`.
        self.observer: Callable[[Attempt], bool] | None = None
        table = plan.mount_plan.table
        self._connector = Connector(table, handles.scratch) if plan.guards_sockets else None
        self._listener: seccomp.Listener | None = None

    def listen(self, source: int | socket.socket, hung_up: Callable[[], None]) -> None:
        spec = self.plan.spec
        is_brokered = bool(self._handles.listeners.brokered)
        self._listener = seccomp.Listener(
            source,
            seccomp.policy_of(spec.profile)._replace(is_brokered=is_brokered),
            self._denials,
            seccomp.observed_by(spec),
            self._observe,
            self._is_wanted,
            hung_up,
            self._goes_on,
        )

    def resume(self) -> None:
        """Lets the syscall go on that `observer` has held."""
        if self._listener:
            self._listener.resume()

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    def _is_wanted(self, name: str) -> bool:
        always = name == "fallocate" or name in sockets.SYSCALLS
        return always or self.plan.spec.explain or self.observer is not None

    def _observe(self, attempt: Attempt) -> bool:
        if attempt.name == "fallocate":
            return self._monitor.stops_at(attempt)
        with suppress(OSError):
            if attempt.name in sockets.SYSCALLS:
                self._sockets.observe(attempt)
            elif self.plan.spec.explain:
                judge = Judge(self.plan, self._handles, exact=True)
                explain.observe(attempt, judge, self._denials)
        return bool(self.observer and self.observer(attempt))

    def _goes_on(self, attempt: Attempt, cookie: int) -> bool:
        if attempt.name != "connect" or not self._connector:
            return True
        assert self._listener
        assert self._handles.syscalls is not None
        is_waiting = partial(seccomp.is_waiting, self._handles.syscalls, cookie)
        self._connector.connect(attempt, is_waiting, partial(self._listener.finish, cookie))
        return False
