"""A sandbox that serves one connection's commands, each with its own limits and report."""

import math
import os
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import replace

import anyio
from anyio.abc import TaskStatus

from sandboxd.audit.format import BETWEEN_CALLS
from sandboxd.base.errors import HostError, RequestError
from sandboxd.base.pathnames import is_within
from sandboxd.base.report import Denial, Outcome
from sandboxd.base.tasks import background_tasks
from sandboxd.call.request import Call, Permit, new_id
from sandboxd.call.result import Result
from sandboxd.sandbox import ports
from sandboxd.sandbox.hints.sockets import unreachable
from sandboxd.sandbox.mounts.base_system import SCRATCH_SPACES
from sandboxd.sandbox.mounts.masks import Masks
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.usage.call_meter import CallMeter
from sandboxd.servers.activity import ActivityLog
from sandboxd.servers.between_calls import BetweenCalls
from sandboxd.tools.execution import Files
from sandboxd.tools.shell import scripts
from sandboxd.tools.shell.job import ShellJob, run_quietly

MAX_JOBS = 16
_COPY_SECONDS = 60


class Shell:
    """It exists while `run` runs, in a task of its own."""

    name = "run_shell"
    has_effects = True

    def __init__(self, sandbox: Sandbox, call: Call) -> None:
        self.sandbox, self.caller, self.snapshot = sandbox, call.caller, call.snapshot
        self.profile, self.client = sandbox.plan.spec.profile, call.caller.client
        self.masks = Masks(sandbox.plan.mount_plan.table)
        self.jobs: dict[int, ShellJob] = {}  # in the background, until their end has been read
        self.end_reason: str | None = None
        self._calls, self._call_ended = 0, anyio.Event()
        self._denials: tuple[Denial, ...] = ()  # from between calls, until one reports them
        self._files: dict[str, int] = {}
        self._ports_told: set[int] = set()

    async def run(self, activity: ActivityLog, task_status: TaskStatus[None]) -> None:
        sandbox = self.sandbox
        with sandbox, closing(self.masks), anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as records, background_tasks() as self._tasks:
                self._between = BetweenCalls(self, sandbox, activity, records)
                self._ports_told = ports.listening(sandbox.handles)  # the gateway's
                sandbox.serve_jobs()
                task_status.started()
                with suppress(HostError):
                    await sandbox.wait()
                while self._calls:
                    await self._call_ended.wait()
                held = await sandbox.collect_held(new_id(), f"{BETWEEN_CALLS} {self.name}")
                self._between.end(None, held.denials)

    def end(self, reason: str) -> None:
        self.end_reason = self.end_reason or reason
        self.sandbox.kill()

    @property
    def is_alive(self) -> bool:
        return self.sandbox.is_alive() and not self.end_reason and not self.sandbox.monitor.outcome

    @property
    def running(self) -> list[ShellJob]:
        return [job for job in self.jobs.values() if not job.ended.is_set()]

    def start_job(self, number: int, command: str, limit: int, *, background: bool) -> ShellJob:
        if background and len(self.running) >= MAX_JOBS:
            raise RequestError(f"{MAX_JOBS} jobs are running, which is the limit; stop one first")
        try:
            job = ShellJob(self.sandbox, number, command, limit, background=background)
        except OSError as error:
            raise HostError(f"cannot start the command: {error.strerror}") from None
        job.start(self._tasks)
        return job

    def keep_job(self, job: ShellJob) -> None:
        for old in [one for one in self.jobs.values() if one.ended.is_set()][:-MAX_JOBS]:
            del self.jobs[old.number]
        self.jobs[job.number] = job

    async def collect_held(self) -> None:
        """What jobs did between calls, so that a file which one of them made is known as such."""
        if self.is_alive and not self._calls:
            held = await self.sandbox.collect_held(new_id(), f"{BETWEEN_CALLS} {self.name}")
            self._denials += held.denials

    async def serve(
        self,
        call: Call,
        permit: Permit,
        work: Callable[[CallMeter], Awaitable[Result]],
        seconds: float = math.inf,
    ) -> Result:
        """Measures one call. At the time limit `work` has to stop what it has started."""
        sandbox, between = self.sandbox, self._between.end()
        self._between.redact = permit.redact
        carried, self._denials = self._denials + between.denials, ()
        self._calls += 1
        try:
            await sandbox.show_held()
            with sandbox.meter(seconds) as meter, sandbox.asking(permit.consent, meter):
                call.live.follow(sandbox, meter, permit.redact)
                try:
                    with call.cancellation.interrupts():
                        result = await work(meter)
                except Exception as error:
                    result = Result.of_error(error)
            if meter.outcome:
                result = replace(result, outcome=meter.outcome, reason=meter.reason)
            own = {name: value for name, value in vars(result.usage).items() if value is not None}
            result = replace(result, denials=carried + result.denials).measured(sandbox, meter)
            result = result.with_held(await sandbox.collect_held(call.id, call.name))
            sandbox.setup_ms = 0
            received = result.received or between.received
            remarks = (*result.remarks, *self._new_ports())
            return replace(result.with_usage(**own), received=received, remarks=remarks)
        finally:
            self._calls -= 1
            ended, self._call_ended = self._call_ended, anyio.Event()
            ended.set()
            if not self._calls and sandbox.is_alive():
                self._between.begin()

    def new_files(self, max_bytes: int) -> Files:
        """Those in /scratch/out that no earlier result had."""
        files = self.sandbox.output_files(max_bytes, while_running=True)
        known, self._files = self._files, {path: hash(data) for path, data in files}
        return [(path, data) for path, data in files if known.get(path) != self._files[path]]

    async def take_files_from(self, old: "Shell") -> bool:
        """Copies its scratch space, where the shell's state is too. Both tars run confined."""
        mounted = [at for one in (old, self) for at in one.sandbox.plan.mount_plan.table.entries]
        own = [one for one in SCRATCH_SPACES if one not in mounted]
        inside = [path for path in mounted if any(is_within(path, one) for one in own)]
        is_copied = False
        read, write = os.pipe()
        with anyio.move_on_after(_COPY_SECONDS, shield=True):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(run_quietly, old.sandbox, scripts.pack(own, inside), None, write)
                is_copied = await run_quietly(self.sandbox, scripts.unpack(), read)
        self._files = old._files
        return is_copied

    def _new_ports(self) -> list[str]:
        remarks = []
        for port in sorted(ports.listening(self.sandbox.handles) - self._ports_told)[:5]:
            self._ports_told.add(port)
            if not self.sandbox.ports.open(port):
                remarks.append(f"port {port}: {unreachable(port, 'only this shell can')}")
            for outside in self.sandbox.ports.outside(port):
                remarks.append(
                    f"port {port} is published: the user reaches it at localhost:{outside}"
                )
        return remarks


def outcome_of(exit_code: int) -> Outcome:
    return Outcome.FAILED if exit_code else Outcome.OK
