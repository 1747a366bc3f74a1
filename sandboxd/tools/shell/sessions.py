"""Each connection's lasting shell, which is replaced when it no longer fits the config."""

import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import anyio
from anyio.abc import TaskGroup

from sandboxd.base.errors import DeniedError, RequestError, SandboxdError
from sandboxd.call.request import Call, Caller, Permit
from sandboxd.policy.compare import excess
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.repository import with_repository
from sandboxd.sandbox.spec import Spec
from sandboxd.servers.activity import ActivityLog
from sandboxd.tools.built_in import BuiltInTool
from sandboxd.tools.execution import spec_for
from sandboxd.tools.shell.shell import Shell

# Calls that are sent together run in order, but one that takes long holds up no other.
_TURN_SECONDS = 5.0
_NARROWED = "the config now allows it less"


class Sessions:
    def __init__(self, sandboxes: Sandboxes, activity: ActivityLog, tasks: TaskGroup) -> None:
        self.sandboxes, self.activity, self.tasks = sandboxes, activity, tasks
        self.open: set[Session] = set()

    def of(self, call: Call) -> "Session":
        connection = call.caller.connection
        assert connection
        if not isinstance(session := connection.kept.get(Shell.name), Session):
            self.open.add(session := Session(self))
            connection.keep(Shell.name, session)
        return session

    def end_outdated(self, snapshot: ConfigSnapshot) -> None:
        """After a reload, so that no job goes on with a grant that was taken away."""
        for shell in [session.shell for session in self.open if session.shell]:
            try:
                old, new = (self._profile(one, shell.caller) for one in (shell.snapshot, snapshot))
                snapshot.ceiling.admit(new, project=shell.caller.project)
                if new != old and excess(old, new, shell.caller.home):
                    shell.end(_NARROWED)
            except SandboxdError:
                shell.end(_NARROWED)

    def close(self) -> None:
        for session in list(self.open):
            session.release()

    def _profile(self, snapshot: ConfigSnapshot, caller: Caller) -> Profile:
        if Shell.name not in snapshot.config.tools:
            raise DeniedError(f"{Shell.name} is disabled")
        tool = BuiltInTool(Shell.name, snapshot, self.sandboxes, caller)
        return with_repository(tool.profile(caller), snapshot)


class Session:
    def __init__(self, sessions: Sessions) -> None:
        self.shell: Shell | None = None
        self.numbers = itertools.count(1)
        self._sessions = sessions
        self._turn, self._replacing = anyio.Lock(), anyio.Lock(fast_acquire=True)

    def release(self) -> None:
        self._sessions.open.discard(self)
        self.reset("the connection ended")

    def reset(self, reason: str) -> None:
        if self.shell:
            self.shell.end(reason)
        self.shell = None

    @asynccontextmanager
    async def turn(self, call: Call) -> AsyncIterator[None]:
        with call.cancellation.interrupts(), anyio.move_on_after(_TURN_SECONDS) as patience:
            await self._turn.acquire()
        try:
            yield
        finally:
            if not patience.cancelled_caught:
                self._turn.release()

    async def ready(self, call: Call, permit: Permit) -> tuple[Shell, tuple[str, ...]]:
        """A shell that fits the call, and what the model must know if it is a new one.

        Raises RequestError if the last one was lost: the command may count on its directory.
        """
        async with self._replacing:
            spec, old = spec_for(call, permit, "bash"), self.shell
            reason = old and await self._reason_to_replace(old, spec)
            if old and not old.is_alive:
                reason = old.end_reason or f"it was {old.sandbox.monitor.reason or 'lost'}"
                self.reset(reason)
                raise RequestError(_lost(old, reason))
            if old and not reason:
                old.snapshot = call.snapshot
                return old, ()
            with call.cancellation.interrupts():
                sandbox = await self._sessions.sandboxes.take(spec, refill=False)
            self.shell = new = Shell(sandbox, call)
            await self._sessions.tasks.start(new.run, self._sessions.activity)
            if self not in self._sessions.open:  # the connection has ended meanwhile
                self.release()
            if not (old and reason):
                return new, ()
            is_copied = await new.take_files_from(old)
            old.end(reason)
            if not is_copied:
                raise RequestError(_lost(old, reason))
            return new, (f"{_ended(old, reason)}; its directory, variables and /tmp carry over",)

    async def _reason_to_replace(self, shell: Shell, spec: Spec) -> str | None:
        await shell.collect_held()
        plan = await self._sessions.sandboxes.plan(spec)
        if not _can_serve(shell.profile, spec.profile):
            return "its profile has changed"
        return None if shell.masks.cover(plan.mount_plan.table) else "there is a new file to hide"


def _ended(shell: Shell, reason: str) -> str:
    jobs = ", ".join(map(str, shell.jobs))
    ended = f"the shell starts anew, as {reason}. Its processes have ended"
    return f"{ended}, with job {jobs}" if jobs else ended


def _lost(shell: Shell, reason: str) -> str:
    return (
        f"nothing was run: {_ended(shell, reason)}; its directory, variables and /tmp are as at "
        "first. Set them up again, and repeat the command"
    )


def _can_serve(old: Profile, new: Profile) -> bool:
    return old.network.is_kept_by(new.network) and replace(new, network=old.network) == old
