"""One sandbox's supervisor: answers its syscalls and the daemon, until `control` closes.

On `control`, out:  "ready" or "error ERRNO TEXT"; later "news", once there is something to collect
On `control`, in:   payloads {"show": ...}, {"missed": True} and {"collect": IS_LAST}, each answered
On `notices`, out:  a seccomp_notif that is the daemon's to judge. The answer is a
                    seccomp_notif_resp, and a byte that says whether to send more of that syscall
"""

import errno
import fcntl
import marshal
import os
import select
import signal
import socket
import sys
from collections import deque
from contextlib import suppress
from typing import Any, TypedDict

from sandboxd.launcher import linux, protocol
from sandboxd.policy.syscalls import OPEN_FLAGS_ARGUMENT, WRITE_FLAGS
from sandboxd.supervisor import notifications, privileges, shortcut
from sandboxd.supervisor.broker.handlers import Broker
from sandboxd.supervisor.broker.reading import Answered
from sandboxd.supervisor.broker.redirects import RedirectedFiles, Redirects
from sandboxd.supervisor.broker.sockets import NotAllowed
from sandboxd.supervisor.files import Files, Refused, machine_root
from sandboxd.supervisor.guard import Guard
from sandboxd.supervisor.held import Held
from sandboxd.supervisor.made import MadeSecrets
from sandboxd.supervisor.notifications import CONTINUE, RESPONSE, Syscall
from sandboxd.supervisor.operations import HANDLERS, Operations, WouldBlock
from sandboxd.supervisor.references import References
from sandboxd.supervisor.resolver import NeedsExclusiveLock, NotSupervised, Resolver
from sandboxd.supervisor.shadows import Shadows

_RETRY_MILLISECONDS = 5
_MAX_REFUSALS, _MAX_WAITING = 64, 1024
_SCRATCH = ("/tmp/", "/dev/", "/proc/", "/scratch/", "/cache/")


class Settings(TypedDict):
    uid: int  # of the tool, in the namespace that the supervisor ends up in
    gid: int
    home: str
    grants: list[str]
    enclosing: list[str]
    mounts: list[str]
    secrets: list[str]  # those of `mounts` that hide a project's secret
    git_configs: list[str]  # and those that show a config without its credentials
    can_mount: bool
    supervised: dict[int, str]  # syscalls by number
    observed: list[int]  # the daemon sees these first


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        references: References,
        broker: Broker | None,
        control: int,
        notices: int,
        listener: int,
        root: int,
        lock: int,
        *rest: int,
    ) -> None:
        namespace, sources = (rest[0], ()) if settings["can_mount"] else (None, rest)
        self._control, self._notices = socket.socket(fileno=control), socket.socket(fileno=notices)
        self._listener, self._names = listener, settings["supervised"]
        self._observed = set(settings["observed"])
        home, grants, mounts = settings["home"], settings["grants"], settings["mounts"]
        references.inspect_above(grants)
        os.close(machine_root())
        if broker:  # it is the tool's user already, and its ancestor
            linux.capset(0, 0)
            linux.prctl(linux.PR_SET_DUMPABLE, 0)
        else:
            privileges.become_the_tools_user(settings["uid"], settings["gid"], namespace)
        files = references.files = Files(root)
        shadows = Shadows(files, can_mount=namespace is not None)
        if broker:
            files = RedirectedFiles(root)
            shadows = Redirects(files, broker.root)
        if namespace is not None:
            references.files = Files(linux.open_tree(root))  # no copy will be mounted in this one
            references.overriding_modes = privileges.overriding_modes
        guard = Guard(files, grants, home, references)
        configs = settings["git_configs"]
        # Such a config can be held like any other, while its directory must stay in place.
        fixed = [f"{mount}/-" if mount in configs else mount for mount in mounts]
        others = [one for one in (*mounts, *grants) if one not in configs]
        self._held = Held(files, guard, others, shadows)
        self._held.git.secrets, self._held.git_configs = settings["secrets"], configs
        self._held.sources = dict(zip(configs, sources, strict=False))
        rights = broker.rights if broker else None
        self._resolver = Resolver(
            files, guard, self._held, settings["enclosing"], mounts, lock, rights
        )
        self._handlers, self._broker = HANDLERS, broker
        if broker:
            self._handlers = HANDLERS | broker.handlers(files, self._resolver.closing)
        self._made = MadeSecrets(files)
        unobserved = {n: name for n, name in self._names.items() if n not in self._observed}
        self._shortcut = shortcut.Shortcut(listener, control, root, lock, unobserved)
        self._operations = Operations(files, guard, self._held, self._resolver, fixed)
        self._operations.mount_points = frozenset(mounts if broker else () if namespace else others)
        self._waiting: list[Syscall] = []
        self._refusals: dict[str, str] = {}
        # Changes that the sandbox may have refused. The daemon judges them if the call fails.
        self._missed: deque[tuple[str, str]] = deque(maxlen=256)
        self._in_grants = tuple(f"{grant}/" for grant in grants)
        self._has_told = False

    def serve(self) -> None:
        with suppress(OSError):  # before Linux 6.6
            fcntl.ioctl(self._listener, notifications.SET_FLAGS, notifications.SYNC_WAKE_UP)
        events = select.poll()
        events.register(self._listener, select.POLLIN)
        events.register(self._control, select.POLLIN)
        if self._broker:
            events.register(self._broker.dns.events, select.POLLIN)
        signal.signal(signal.SIGIO, self._exit_if_abandoned)  # a broken lease sends it too
        fcntl.fcntl(self._control, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self._control, fcntl.F_SETFL, os.O_ASYNC)
        protocol.send(self._control, b"ready")
        try:
            while True:
                for fd, happened in events.poll(_RETRY_MILLISECONDS if self._waiting else None):
                    if fd == self._control.fileno():
                        self._answer_daemon()
                    elif fd != self._listener and self._broker:
                        self._broker.dns.relay()
                    elif happened & select.POLLIN:
                        self._receive()
                    else:  # no process is left
                        events.unregister(fd)
                if self._waiting:
                    waiting, self._waiting = self._waiting, []
                    for call in waiting:
                        self._carry_out(call)
        finally:
            signal.signal(signal.SIGIO, signal.SIG_IGN)
            self._held.clear()

    def _exit_if_abandoned(self, *_: object) -> None:
        """Also in the middle of long work, during which other sandboxes may wait for the lock."""
        closed = select.poll()
        closed.register(self._control, select.POLLHUP)
        if closed.poll(0):
            signal.signal(signal.SIGIO, signal.SIG_IGN)
            sys.exit()

    def _receive(self) -> None:
        try:
            call = Syscall(self._listener)
        except (FileNotFoundError, InterruptedError):
            return
        self._answer(call)
        while not (self._held.touched or self._waiting or self._broker):
            may_remove = not (self._held.copies or self._operations.mount_points)
            if not (notice := self._shortcut.serve(may_remove=may_remove)):
                break
            self._answer(Syscall(self._listener, notice))

    def _answer(self, call: Syscall) -> None:
        name = self._names.get(call.number)
        if (name is None or call.number in self._observed) and not self._daemon_allows(call):
            return
        if self._held.touched:
            self._update_held()
        is_exec = name in ("execve", "execveat")
        if self._held.copies and self._held.needs_refresh(call.thread, is_exec=is_exec):
            self._update_held(call.thread)
        if (
            name in OPEN_FLAGS_ARGUMENT
            and not self._broker
            and not call.arguments[OPEN_FLAGS_ARGUMENT[name]] & WRITE_FLAGS
        ):
            call.reply(flags=CONTINUE)
        elif name in self._handlers:
            self._carry_out(call)
        else:
            if name:  # umask or exec
                notifications.forget_umasks()
                shortcut.forget()
            call.reply(flags=CONTINUE)

    def _daemon_allows(self, call: Syscall) -> bool:
        """If not, the syscall has been refused."""
        answer = b""
        with suppress(ConnectionError):
            self._notices.send(call.notice, socket.MSG_NOSIGNAL)
            answer = self._notices.recv(RESPONSE.size + 1)
        _, _, error, flags = RESPONSE.unpack(answer[:-1]) if answer else (0, 0, -errno.ENOSYS, 0)
        if flags != CONTINUE:
            call.reply(-error)
        elif not answer[-1]:
            self._observed.discard(call.number)
            self._names.setdefault(call.number, "")
        return bool(flags == CONTINUE)

    def _carry_out(self, call: Syscall, exclusive: bool = False) -> None:
        self._resolver.begin(exclusive)
        try:
            opened = self._handlers[self._names[call.number]](
                self._operations, call, call.arguments
            )
            if self._held.touched:
                self._held.update()
                self._tell()
            if self._made.note(self._resolver.named_secrets()):
                self._tell()
            if opened:
                call.reply_with(*opened)
            else:
                call.reply()
        except NotSupervised:
            call.reply(flags=CONTINUE)
            self._note_missed(call, but=_SCRATCH)
        except Answered:
            pass
        except NotAllowed:
            self._daemon_allows(call)
        except WouldBlock:
            if len(self._waiting) < _MAX_WAITING:
                self._waiting.append(call)
            else:
                call.reply(errno.EAGAIN)
        except NeedsExclusiveLock:
            self._resolver.end()
            self._carry_out(call, exclusive=True)
        except (OverflowError, ValueError):
            call.reply(errno.EINVAL)
        except OSError as error:
            if isinstance(error, Refused) and len(self._refusals) < _MAX_REFUSALS:
                self._refusals[error.filename] = error.strerror or ""
                self._tell()
            if error.errno == errno.EBUSY or (
                isinstance(error, Refused) and error.errno == errno.EPERM
            ):
                self._operations.refused_thread = call.thread
            call.reply(error.errno or errno.EIO)
            is_ours = error.errno == errno.EACCES and self._broker
            if is_ours or error.errno in (errno.ENOENT, errno.EROFS, errno.EBUSY):
                self._note_missed(call, but=self._in_grants if error.errno == errno.ENOENT else ())
        finally:
            self._resolver.end()

    def _note_missed(self, call: Syscall, but: tuple[str, ...]) -> None:
        for path in call.paths:
            path = path.removeprefix(self._broker.root) if self._broker else path
            if not path.startswith(but) or "/../" in path:
                self._missed.append((path, self._names[call.number]))

    def _update_held(self, refresh_for: int = 0) -> None:
        self._resolver.begin(exclusive=True)
        try:
            self._held.update()
            if refresh_for:
                self._held.refresh(refresh_for)
        finally:
            self._resolver.end()

    def _tell(self) -> None:
        if not self._has_told:
            self._has_told = True
            protocol.send(self._control, b"news")

    def _answer_daemon(self) -> None:
        request = marshal.loads(protocol.receive_payload(self._control)[0])
        answer: dict[str, Any] = {}
        if "missed" in request:
            answer = {"missed": list(self._missed), "has_copies": self._has_told}
            self._missed.clear()
            protocol.send_payload(self._control, marshal.dumps(answer))
            return
        self._resolver.begin(exclusive=True)
        try:
            if "show" in request:
                self._held.show(*request["show"])
            else:
                self._held.update()
                answer["held"], answer["too_large"] = self._held.collect()
                answer["made"] = self._made.collect()
                answer["configs"] = self._held.collect_configs()
                git = self._held.git
                answer["flagged"], git.unreported = sorted(git.unreported), set()
                answer["refused"], self._refusals = self._refusals, {}
                if request["collect"]:
                    self._held.clear()
        finally:
            self._resolver.end()
        # A copy can be written through an open descriptor, which nothing here would hear of.
        answer["has_copies"] = self._has_told = bool(self._held.copies)
        protocol.send_payload(self._control, marshal.dumps(answer))
