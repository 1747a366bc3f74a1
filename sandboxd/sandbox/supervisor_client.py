"""The daemon's side of a sandbox's supervisor: starts it, and keeps the writes that it holds."""

import marshal
import os
import socket
import sys
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, cast

import anyio
from anyio.to_thread import run_sync

from sandboxd.base.errors import HostError
from sandboxd.base.report import Denial, DenialKind
from sandboxd.base.text import printable
from sandboxd.changes.held import Entry, HeldStore, new_change_set
from sandboxd.launcher import PACKAGE, protocol
from sandboxd.sandbox.backend import Plan, SandboxHandles
from sandboxd.sandbox.capabilities import obstacle_to_supervising
from sandboxd.sandbox.native.launcher_client import Launcher, expect, packet_pair
from sandboxd.sandbox.secrets import git_tokens, notes
from sandboxd.sandbox.secrets.hiding import GIT_CONFIG, REDACTED, SECRET, masked
from sandboxd.sandbox.syscalls import seccomp
from sandboxd.supervisor.held import MAX_BYTES, MAX_NAMES
from sandboxd.supervisor.loop import Settings

# Imported as `sandboxd`, whatever the directory is called, and with nothing else on the path.
_START = """import importlib.util as util, sys
spec = util.spec_from_file_location("sandboxd", sys.argv[1] + "/__init__.py")
sys.modules["sandboxd"] = util.module_from_spec(spec)
from sandboxd.supervisor.main import main
main()"""
COMMAND = sys.executable, "-ISXutf8", "-c", _START, PACKAGE
_ANSWER_SECONDS = 30
_MAX_SOURCES = 100  # one packet carries only so many descriptors
LOST = "the supervisor of the sandbox's writes was lost; see the daemon's log"


class HeldWrites(NamedTuple):
    denials: tuple[Denial, ...] = ()
    reminder: str | None = None  # of what earlier calls had held


class SupervisorClient:
    def __init__(self, plan: Plan, stack: ExitStack) -> None:
        """The supervisor ends when `stack` closes."""
        self._plan, self._stack = plan, stack
        self._grants = plan.mount_plan.supervision.grants
        self._store = HeldStore(plan.spec.snapshot.dirs.state)
        self._control, self._their_control = map(stack.enter_context, packet_pair())
        self.notices, self._their_notices = map(stack.enter_context, packet_pair())
        self._version: object = ()
        self._shown: set[Entry] = set()
        self._has_news = False
        self._one_at_a_time = anyio.Lock(fast_acquire=True)

    async def start(self, parent: Launcher, handles: SandboxHandles) -> None:
        """Raises HostError."""
        assert handles.entrance
        if handles.syscalls is None:
            raise obstacle_to_supervising(has_listener=False) or HostError()
        spec, supervision = self._plan.spec, self._plan.mount_plan.supervision
        table = self._plan.mount_plan.table
        root, namespace, uid, gid, masks, ask = handles.entrance
        configs = masked(table, GIT_CONFIG)
        if namespace is None:  # the others stay read-only
            configs = sorted(configs, key=len)[: _MAX_SOURCES if masks else 0]
        settings = Settings(
            uid=uid,
            gid=gid,
            home=spec.snapshot.protected.home,
            grants=list(supervision.grants),
            enclosing=list(supervision.enclosing),
            mounts=list(supervision.mounts),
            secrets=masked(table, SECRET, REDACTED),
            git_configs=configs,
            can_mount=namespace is not None,
            supervised=seccomp.numbers(
                seccomp.policy_of(spec.profile, has_supervisor=True).supervised()
            ),
            observed=list(seccomp.numbers(seccomp.observed_by(spec))),
        )
        lock_path = spec.snapshot.dirs.state / "supervisors.lock"
        # On NFS, a shared lock needs the file open for reading.
        with self._their_control, self._their_notices, lock_path.open("a+b") as lock:
            fds = [self._their_control.fileno(), self._their_notices.fileno(), handles.syscalls]
            fds += [root, lock.fileno(), *filter(None, [namespace])]
            with ExitStack() as sources:
                for path in configs if namespace is None else ():
                    os.chmod(masks + path, 0o644)  # its mount is read-only
                    fds.append(os.open(masks + path, os.O_WRONLY))
                    sources.callback(os.close, fds[-1])
                (ask or parent.ask)(marshal.dumps(cast(dict[str, Any], settings)), fds)
        with anyio.move_on_after(_ANSWER_SECONDS):
            await expect(self._control, b"ready", self._stack)
            return
        raise HostError(LOST)

    def is_current(self) -> bool:
        return self._store.version() == self._version

    async def show_pending(self) -> None:
        """Has the sandbox see what earlier calls had held, so that git there stays consistent."""
        if not self.is_current():
            async with self._one_at_a_time:
                self._version = self._store.version()
                shown, pending = await run_sync(self._store.pending, self._grants)
                if shown or self._shown:
                    await self._ask({"show": pending})
                self._shown = shown

    async def collect(self, call_id: str, tool: str, client: str, *, is_last: bool) -> HeldWrites:
        """Keeps what was held since the last time as a change set."""
        async with self._one_at_a_time:
            with suppress(BlockingIOError):
                self._has_news |= self._control.recv(16, socket.MSG_PEEK) == b"news"
            if not self._has_news:
                return HeldWrites()
            try:
                answer, held = await self._ask({"collect": is_last}), []
            except HostError as error:
                return HeldWrites(reminder=str(error))
            if answer["made"] or answer["configs"]:
                answer["refused"] |= await run_sync(self._keep_secrets, answer)
            if answer["held"] or answer["flagged"]:
                was_current, about = self.is_current(), new_change_set(call_id, tool, client)
                held = await run_sync(
                    self._store.keep, about, answer["held"], answer["flagged"], self._shown
                )
                self._version = self._store.version() if was_current else None
                self._shown = {one for one in self._shown if one[1] not in answer["held"]}
                self._shown |= {(call_id, top) for top in held}
        hints = answer["refused"] | dict.fromkeys(held, _held(call_id))
        hints |= dict.fromkeys(answer["too_large"], _TOO_LARGE)
        denials = (Denial(DenialKind.FILE, printable(path), 1, hints[path]) for path in hints)
        earlier = sorted({one for one, _ in self._shown} - {call_id})
        is_shown = self._plan.spec.profile.backend != "container"
        return HeldWrites(tuple(denials), _reminder(earlier, is_shown) if earlier else None)

    async def missed_writes(self) -> list[tuple[str, str]]:
        """The latest paths, each with its syscall, where a change may have been refused."""
        with suppress(HostError):
            async with self._one_at_a_time:
                return list((await self._ask({"missed": True}))["missed"])
        return []

    def _keep_secrets(self, answer: dict[str, Any]) -> dict[str, str]:
        """Returns what to say of each git config whose change is lost."""
        for digest in answer["made"]:
            with suppress(OSError):  # the file is then hidden
                notes.keep(notes.place(self._plan.spec.snapshot.dirs.state, "made", digest))
        lost = {}
        for path, (old, new, is_all) in answer["configs"].items():
            why = "" if is_all else "git would run what it says"
            try:
                if old != new:
                    git_tokens.write_back(path, old, new)
            except (OSError, ValueError) as error:
                why = str(error)
            if why:
                lost[path] = (
                    f"it holds credentials, and a change to it was discarded ({why}); make the "
                    "change outside the sandbox, or name the file under `write`"
                )
        return lost

    async def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        with suppress(OSError, EOFError), anyio.move_on_after(_ANSWER_SECONDS, shield=True):
            protocol.send_payload(self._control, marshal.dumps(request))
            while True:
                await anyio.wait_readable(self._control)
                if not self._control.recv(16, socket.MSG_PEEK).startswith((b"news", b"error")):
                    break
                self._control.recv(16)
            answer: dict[str, Any] = marshal.loads(protocol.receive_payload(self._control)[0])
            self._has_news = answer["has_copies"]
            return answer
        raise HostError(LOST)


_TOO_LARGE = (
    "programs outside the sandbox run what it says, and the change was discarded, as it is "
    f"unreadable or over {MAX_NAMES} files or {MAX_BYTES >> 20} MiB; to allow it, name it under "
    "`write`"
)


def _held(call_id: str) -> str:
    return (
        "programs outside the sandbox run what it says, so the change is held for review. The "
        f"user can accept it with `sandboxd changes apply {call_id} --allow-executed`, after "
        f"reading it with `sandboxd changes show {call_id}`"
    )


def _reminder(ids: list[str], is_shown: bool) -> str:
    return (
        f"this call {'saw' if is_shown else 'did not see the'} changes that are still held for "
        f"review ({', '.join(ids[:5])}); the user can `show`, `apply` or `discard` them with "
        "`sandboxd changes`"
    )
