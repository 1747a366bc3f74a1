"""A sandbox from any back end: started once, and destroyed after."""

import asyncio
import os
import signal
import socket
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any, Self, TypeVar

import anyio
from anyio.abc import TaskGroup

from sandboxd.base.errors import HostError, RequestError
from sandboxd.base.report import Denial, DenialKind, Denials, Enforced, Outcome
from sandboxd.changes.store import UpperLayers
from sandboxd.egress.consent import Consent, Need
from sandboxd.egress.gateway import Gateway
from sandboxd.egress.traffic import Traffic
from sandboxd.launcher import linux, protocol
from sandboxd.parsing.units import format_size
from sandboxd.sandbox.backend import Plan, SandboxHandles
from sandboxd.sandbox.hints import sockets
from sandboxd.sandbox.hints.failure import Diagnosis, Failure
from sandboxd.sandbox.hints.judge import Judge
from sandboxd.sandbox.jobs import Job
from sandboxd.sandbox.native.launcher_client import Launcher, failure, packet_pair
from sandboxd.sandbox.ports import PublishedPorts
from sandboxd.sandbox.scratch import MAX_FILES
from sandboxd.sandbox.secrets import telling, trees
from sandboxd.sandbox.supervisor_client import LOST, HeldWrites, SupervisorClient
from sandboxd.sandbox.syscalls.dispatch import Dispatcher
from sandboxd.sandbox.usage import idle
from sandboxd.sandbox.usage.call_meter import CallMeter
from sandboxd.sandbox.usage.limit_monitor import ExitReport, LimitMonitor

T = TypeVar("T")

_KILL_TIMEOUT_SECONDS = 2


class Sandbox:
    setup_ms = 0.0  # how long its user waited for it
    release: Callable[[], object]  # hands it back to be destroyed

    def __init__(
        self,
        plan: Plan,
        handles: SandboxHandles,
        supervisor: SupervisorClient | None,
        tasks: TaskGroup,
    ) -> None:
        profile = plan.spec.profile
        self.plan, self.handles, self._tasks = plan, handles, tasks
        self.stdin, self.stdout, self.stderr = handles.streams
        self.enforced = Enforced(handles.backend or profile.backend, profile.name, handles.layers)
        self._denials = Denials()
        self._supervisor = supervisor
        self.ports = PublishedPorts(profile.publish, self.connect, self._start_task, self._denials)
        self.sockets = sockets.Sockets(self.ports.open)
        self.gateway = Gateway(profile.network, self._denials, plan.spec.snapshot.egress)
        self.monitor = LimitMonitor(handles, profile.limits, self.kill)
        self._environment: Mapping[str, str] = {}
        self._secrets: Mapping[str, str] = {}  # the variables that hold a secret or its placeholder
        self._ended = asyncio.Event()
        self._result: int | HostError = HostError(handles.lost)
        self._loop = asyncio.get_running_loop()
        self._deadline: asyncio.TimerHandle | None = None
        self._forced = self._has_tasks = False
        self._watched: set[int] = set()
        self._watch(handles.control.fileno(), self._read_init_packet)
        self.syscalls = Dispatcher(plan, handles, self._denials, self.monitor, self.sockets)
        if handles.syscalls is not None:
            source = supervisor.notices if supervisor else handles.syscalls
            self.syscalls.listen(source, self._hung_up)
        if profile.network.is_enabled:
            self._open_gateway()
        else:  # nothing to relay, so no task until there is something to refuse
            for listener in handles.listeners.for_refusals:
                self._watch(listener.fileno(), self._open_gateway)

    @classmethod
    @asynccontextmanager
    async def build(cls, plan: Plan, supervisors: Launcher | None) -> AsyncIterator["Sandbox"]:
        # The supervisor ends last, so that it is not the daemon that waits for the unmounting.
        with ExitStack() as last:
            async with plan.build() as handles:
                supervisor = None
                if plan.mount_plan.supervision.grants or (
                    handles.entrance and handles.entrance.ask
                ):
                    assert supervisors
                    await (supervisor := SupervisorClient(plan, last)).start(supervisors, handles)
                async with anyio.create_task_group() as tasks:
                    sandbox = cls(plan, handles, supervisor, tasks)
                    try:
                        yield sandbox
                    finally:
                        sandbox._close()

    def _close(self) -> None:
        self._end(None)
        self._unwatch(*self._watched)
        self.syscalls.close()
        if self._has_tasks:  # cancelling is slow, and most sandboxes have none
            self._tasks.cancel_scope.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.release()

    async def assign(self, plan: Plan) -> None:
        """Readies it for the caller who took it. Secrets are read now, not when it was parked."""
        profile = plan.spec.profile
        gateway = await self.gateway.environment()
        secrets = self._secrets = {
            secret.name: gateway[secret.name] for secret in profile.network.secrets
        }
        self.plan = self.syscalls.plan = plan
        self._environment = {**plan.environment, **gateway, **dict(profile.env), **secrets}
        self.stdout.redactor = self.gateway.redactor()
        self.stderr.redactor = self.gateway.redactor()
        await self.show_held()

    async def show_held(self) -> None:
        """Shows the tool the changes to auto-run files that wait for review."""
        if self._supervisor:
            await self._supervisor.show_pending()

    async def collect_held(self, call_id: str, tool: str) -> HeldWrites:
        """Keeps the tool's changes to auto-run files as a change set, and says what was held."""
        if not self._supervisor:
            return HeldWrites()
        spec = self.plan.spec
        name = f"{call_id}_held" if spec.profile.overlay else call_id  # that has a change set too
        return await self._supervisor.collect(name, tool, spec.client, is_last=not self.is_alive())

    async def diagnose(self, failed: Failure) -> tuple[Denial, ...]:
        """The refusals that explain a failure."""
        writes = await self._supervisor.missed_writes() if self._supervisor else []
        judge = Judge(self.plan, self.handles)
        return Diagnosis(judge, self.plan.workdir, failed, self.sockets).denials(writes)

    async def has_current_secrets(self) -> bool:
        """Whether a new sandbox would get the same values. Raises HostError."""
        return self._secrets.items() <= (await self.gateway.environment()).items()

    def is_alive(self) -> bool:
        return not self._ended.is_set()

    def is_current(self) -> bool:
        """Whether it still shows the machine's files as a new sandbox would."""
        shows_held = not self._supervisor or self._supervisor.is_current()
        hides_all = trees.are_current(self.plan.mount_plan.findings)
        return self.is_alive() and self.plan.is_current() and shows_held and hides_all

    def hidden_files(self, request: object, *, failed: bool) -> tuple[Denial, ...]:
        """The project's secrets that a call was after or, if it failed, may have been."""

        def words() -> str:
            lines = os.fsdecode(self.stdout.tail + self.stderr.tail).splitlines()
            return " ".join([str(request), *(line for line in lines if "denied" in line)])

        return telling.denials(self.plan.mount_plan.table, failed, words)

    def put_file(self, path: str, content: bytes) -> None:
        """Into /scratch, before `start`."""
        self.handles.scratch.put(path, content)

    def meter(self, timeout: float | None = None) -> CallMeter:
        """One call. `timeout` takes the place of the profile's time limit."""
        return CallMeter(
            self.monitor, self.handles.scratch, self._denials, self._finish_call, timeout
        )

    @contextmanager
    def asking(self, consent: Consent | None, meter: CallMeter) -> Iterator[None]:
        """Has the gateway ask for `consent`. The time that the user takes is not the tool's."""
        if consent is None:
            yield
            return

        async def ask(need: Need) -> str | None:
            with meter.paused():
                return await consent.ask(need)

        with self.gateway.asking(consent._replace(ask=ask)):
            yield

    def denials_so_far(self) -> tuple[Denial, ...]:
        return self._denials.so_far()

    def is_idle(self) -> bool:
        """Whether it is certain to do nothing more until it gets input."""
        proc = self.handles.proc
        return proc is not None and not self.gateway.is_busy and idle.is_idle(proc)

    def start(
        self,
        argv: Sequence[str | bytes],
        env: Mapping[str, str] | None = None,
        stdio: Sequence[int] = (),
    ) -> None:
        """Three `stdio` replace its pipes, and a terminal becomes its own. One is descriptor 3."""
        self._send_command(argv, env, self.plan.workdir, stdio)
        if self.is_alive():
            self.monitor.start()
            if not self.plan.spec.observed >= sockets.SYSCALLS:  # so no `bind` will be seen
                self.ports.open_all()
            if self.handles.draft:
                self._start_task(self.monitor.watch_draft, self.handles.draft)

    def serve_jobs(self) -> None:
        """In place of `start`. It then runs what `start_job` gives it, until it is killed."""
        self.start(())

    def start_job(
        self,
        argv: Sequence[str | bytes],
        *,
        stdio: Sequence[int],
        env: Mapping[str, str] | None = None,
        directory: str | None = None,
    ) -> Job:
        """In a session of its own. What it leaves running lives on until the sandbox ends."""
        ours, theirs = packet_pair()
        with theirs, ExitStack() as unless_sent:
            unless_sent.enter_context(ours)
            self._send_command(argv, env, directory or self.plan.workdir, [theirs.fileno(), *stdio])
            unless_sent.pop_all()
        return Job(ours)

    def open_terminal(self) -> tuple[int, int]:
        """The master and the slave of a new pseudo-terminal of the sandbox's own."""
        return self.handles.scratch.open_terminal()

    async def connect(self, port: int) -> socket.socket:
        """A non-blocking TCP connection to a port on the sandbox's loopback. Raises OSError."""
        try:
            return await self._connect(socket.AF_INET, (self.handles.loopback, port))
        except ConnectionRefusedError as refused:
            with suppress(OSError):
                if not self.handles.backend:  # or else that is the machine's
                    return await self._connect(socket.AF_INET6, ("::1", port))
            raise refused from None

    async def ends_within(self, seconds: float) -> bool:
        with anyio.move_on_after(seconds):
            await self._ended.wait()
        return self._ended.is_set()

    async def wait(self) -> int:
        """The exit code, or 128 plus the signal, once every process is dead."""
        await self._ended.wait()
        await self.gateway.finish()
        if isinstance(self._result, HostError):
            self.monitor.mark()  # the kernel may have picked PID 1 at the memory limit
            if self.monitor.outcome or self._forced:
                return 128 + signal.SIGKILL
            raise self._result
        return self._result

    def signal(self, number: int) -> None:
        """To the tool's process group."""
        if self.is_alive() and 0 < number < signal.NSIG:
            with suppress(OSError):
                protocol.send(self.handles.control, b"%d" % number)

    def wait_for_children(self) -> None:
        """From now on it ends with its last process, and no longer with its first."""
        with suppress(OSError):
            protocol.send(self.handles.control, b"0")

    def kill(self) -> None:
        """PID 1 does it, so that it can report. A tool can slow it down, so it gets a deadline."""
        if self.is_alive() and self._deadline is None:
            self.signal(signal.SIGKILL)
            self._deadline = self._loop.call_later(_KILL_TIMEOUT_SECONDS, self._kill_init)

    def _kill_init(self) -> None:
        if self.handles.pidfd is not None:
            self._forced = True
            with suppress(OSError):
                linux.pidfd_send_signal(self.handles.pidfd, signal.SIGKILL)

    def claim_draft(self) -> UpperLayers | None:
        """What is written under `overlay` grants. Unclaimed, it is removed with the sandbox."""
        if self.handles.draft:
            self.handles.draft.claimed = True
        return self.handles.draft

    def memory_bytes(self) -> int | None:
        level = self.monitor.level()
        return level.memory if level else None

    def output_files(
        self, max_bytes: int, *, while_running: bool = False
    ) -> list[tuple[str, bytes]]:
        """What was left in /scratch/out. By default nothing while it could be changing."""
        if isinstance(self._result, HostError) and not while_running:
            return []
        files, left_out = self.handles.scratch.outputs(max_bytes)
        if left_out:
            hint = (
                f"{left_out[0]} was not returned, since a result holds {MAX_FILES} files and "
                f"{format_size(max_bytes)}; write less, or raise limits.output in the profile"
            )
            self._denials.add(DenialKind.LIMIT, "output", hint)
        redactor = self.gateway.redactor()
        return [(path, redactor.whole(data) if redactor else data) for path, data in files]

    def _send_command(
        self,
        argv: Sequence[str | bytes],
        env: Mapping[str, str] | None,
        directory: str,
        fds: Sequence[int],
    ) -> None:
        variables = {"PWD": directory, **self._environment, **(env or {})}
        command = protocol.Command(
            os.fsencode(directory),
            self.plan.command([os.fsencode(word) for word in argv]) if argv else (),
            [os.fsencode(f"{name}={value}") for name, value in variables.items()],
        )
        try:
            payload = command.encode()
        except ValueError as error:
            raise RequestError(str(error)) from None
        with suppress(ConnectionError, BlockingIOError):  # `wait` will say that it was lost
            protocol.send_payload(self.handles.start, payload, fds)

    async def _connect(self, family: int, address: tuple[str, int]) -> socket.socket:
        """PID 1 makes the socket, which thereby belongs to the sandbox's network namespace."""
        ours, theirs = packet_pair()
        with ours:
            with theirs:
                protocol.send(self.handles.control, b"%d" % family, [theirs.fileno()])
            await anyio.wait_readable(ours)
            if not (fds := protocol.receive(ours)[1]):
                raise ConnectionRefusedError("the sandbox has ended, or may make no socket")
        with ExitStack() as unless_connected:
            made = unless_connected.enter_context(socket.socket(fileno=fds[0]))
            made.setblocking(False)
            await self._loop.sock_connect(made, address)
            unless_connected.pop_all()
        return made

    def _read_init_packet(self) -> None:
        try:
            packet = self.handles.control.recv(4096)
        except ConnectionError:
            packet = b""
        if exit_report := ExitReport.parse(packet):
            self._result = exit_report.code
        elif packet.startswith(b"error "):
            self._result = failure(packet.removeprefix(b"error "))
        self._end(exit_report)

    def _end(self, exit_report: ExitReport | None) -> None:
        self._unwatch(self.handles.control.fileno())
        self.monitor.stop(exit_report)
        self.ports.close()
        if self._deadline:
            self._deadline.cancel()
        for stream in self.handles.streams:
            stream.tool_died()
        self._ended.set()

    def _hung_up(self) -> None:
        """Without its supervisor, a tool would wait in its next write until the time limit."""
        if self._supervisor and self.is_alive():
            self.monitor.end(Outcome.SANDBOX_ERROR, LOST)

    def _open_gateway(self) -> None:
        listeners = self.handles.listeners
        self._unwatch(*(one.fileno() for one in listeners.for_refusals))
        self._start_task(self.gateway.serve, listeners)

    def _finish_call(self) -> Traffic:
        """At the end of each call."""
        self.gateway.settle(self.handles.listeners)
        return self.gateway.drain()

    def _start_task(self, task: Callable[[T], Coroutine[Any, Any, None]], argument: T) -> None:
        self._has_tasks = True
        self._tasks.start_soon(task, argument)

    def _watch(self, fd: int, when_readable: Callable[[], object]) -> None:
        self._watched.add(fd)
        self._loop.add_reader(fd, when_readable)

    def _unwatch(self, *fds: int) -> None:
        for fd in self._watched.intersection(fds):
            self._watched.remove(fd)
            self._loop.remove_reader(fd)
