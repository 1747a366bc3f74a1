"""The tools of a lasting shell, as the model sees them."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import ClassVar

import anyio

from sandboxd.base.errors import RequestError
from sandboxd.base.report import Outcome, Usage
from sandboxd.base.text import printable, shorten
from sandboxd.call.connection import Json
from sandboxd.call.request import Call, Caller, Permit
from sandboxd.call.result import Result, text_block
from sandboxd.config.config import built_in
from sandboxd.parsing.arguments import Schema
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.sandbox.terminal import plain
from sandboxd.sandbox.usage.call_meter import CallMeter
from sandboxd.tools.built_in import BuiltInTool
from sandboxd.tools.execution import with_causes
from sandboxd.tools.follow_up import input_schema
from sandboxd.tools.output import Output
from sandboxd.tools.shell.job import ShellJob
from sandboxd.tools.shell.sessions import Session, Sessions
from sandboxd.tools.shell.shell import Shell, outcome_of

_FIRST_OUTPUT_SECONDS, _NEXT_OUTPUT_SECONDS, _UNTIL_SECONDS = 3.0, 5.0, 60.0
_ENDED = (
    "the shell has ended with all its jobs; the next call gets the first directory and variables, "
    "and an empty /tmp"
)
_JOB: Json = {"type": "integer", "minimum": 1, "description": "The job's number."}
_WAITING: dict[str, Json] = {
    "wait": {
        "type": "number",
        "minimum": 0,
        "default": 0,
        "description": "Wait this many seconds for the job to end, or to print `until`. Without "
        "it, the call returns once the output pauses.",
    },
    "until": {"type": "string", "default": "", "description": "Plain text to wait for."},
}


class ShellTool(BuiltInTool):
    """Each has the profile of `run_shell`, whose sandbox they share."""

    keeps_sandbox = True
    own_name: str
    description = ""
    arguments: ClassVar[Mapping[str, Json]] = {}

    def __init__(self, snapshot: ConfigSnapshot, sessions: Sessions, caller: Caller) -> None:
        super().__init__(Shell.name, snapshot, sessions.sandboxes, caller)
        self._sessions, self.name = sessions, self.own_name
        self.definition |= {"name": self.name, "inputSchema": input_schema(self.arguments)}
        if self.name != Shell.name:
            settings = self.settings
            masked = ["input"] if settings.sensitive else []
            repeats = settings.idempotency.model_copy(update={"arguments": []})
            self.settings = settings.model_copy(
                update={"sensitive": masked, "idempotency": repeats}
            )
            self.definition["description"] = self.description
        if self.follows:
            reads = self.name == ReadJob.own_name
            hints = {"readOnlyHint": reads, "destructiveHint": False, "openWorldHint": False}
            self.definition["annotations"] = hints

    def describe(self) -> None:
        if self.name == Shell.name:
            super().describe()

    def check(self, call: Call) -> None:
        _schema(self.name).check(call.arguments)
        if self.profile(call.caller).overlay:
            raise RequestError(
                "a lasting shell cannot hold writes back for review; the user can drop --keep, or "
                "choose a profile without `overlay`"
            )


class _InShell(ShellTool):
    async def run(self, call: Call, permit: Permit) -> Result:
        session = self._sessions.of(call)
        async with session.turn(call):
            if self.name != Shell.name and not session.shell:
                return _listing({}, int(call.arguments.get("job", 0)))
            shell, remarks = await session.ready(call, permit)
            result = await self._run(call, permit, session, shell)
        if not shell.is_alive and session.shell is shell:
            session.reset("it was lost")
            remarks += (_ENDED,)
        if result.body is None:  # only the reason is told then
            return replace(
                result, reason="; ".join(filter(None, [*remarks, result.reason])) or None
            )
        body = result.body | {"isError": result.outcome is not Outcome.OK}
        return replace(result, body=body, remarks=remarks + result.remarks)

    @abstractmethod
    async def _run(self, call: Call, permit: Permit, session: Session, shell: Shell) -> Result: ...


class RunShell(_InShell):
    own_name = Shell.name
    lasts = (
        "The shell lasts: its directory, variables, functions, processes and /tmp carry over to "
        "later calls. Start a server, a watcher or an interactive program with `background`."
    )
    arguments: ClassVar = built_in().data["tools"][Shell.name]["arguments"] | {
        "background": {
            "type": "boolean",
            "default": False,
            "description": "Start it as a job, for read_job, write_job and stop_job.",
        },
        "timeout": {
            "type": "number",
            "minimum": 0,
            "default": 0,
            "description": "Stop a command in the foreground after this many seconds.",
        },
    }

    def check(self, call: Call) -> None:
        super().check(call)
        if self.settings.command != built_in().data["tools"][Shell.name]["command"]:
            raise RequestError(
                "a lasting shell runs bash; the user can drop --keep, or remove `command` from "
                "[tools.run_shell]"
            )
        self._render(call)  # refuses what no command line can hold

    async def _run(self, call: Call, permit: Permit, session: Session, shell: Shell) -> Result:
        background, limit = call.arguments.get("background", False), permit.profile.limits.time
        start = partial(
            shell.start_job,
            next(session.numbers),
            self._render(call).argv[-1],
            self._output_limit(call, permit.profile),
            background=background,
        )
        started: list[ShellJob] = []

        async def work(meter: CallMeter) -> Result:
            started.append(job := start())
            if not background:
                return await _to_its_end(shell, job, meter)
            shell.keep_job(job)
            await job.settle(min(_FIRST_OUTPUT_SECONDS, limit))
            return _news_of(shell, job)

        seconds = min(call.arguments.get("timeout") or limit, limit)
        result = await shell.serve(call, permit, work, *([] if background else [seconds]))
        return await _explained(call, shell, started[0], result) if started else result


class _JobTool(_InShell):
    async def _run(self, call: Call, permit: Permit, session: Session, shell: Shell) -> Result:
        number = int(call.arguments.get("job", 0))
        if not (job := shell.jobs.get(number)):
            return _listing(shell.jobs, number)

        async def work(_: CallMeter) -> Result:
            await self._act(call, job, permit.profile.limits.time)
            return _news_of(shell, job)

        return await _explained(call, shell, job, await shell.serve(call, permit, work))

    async def _act(self, call: Call, job: ShellJob, limit: float) -> None:
        seconds, until = call.arguments.get("wait"), call.arguments.get("until", "")
        if seconds or until:
            await job.wait(min(seconds or _UNTIL_SECONDS, limit), until)
        else:
            await job.settle(min(_NEXT_OUTPUT_SECONDS, limit))


class ReadJob(_JobTool):
    own_name, follows = "read_job", (Shell.name,)
    description = "Return what a background job has printed since it was last read."
    arguments: ClassVar = {
        "job": _JOB | {"minimum": 0, "default": 0, "description": "Leave it out to list the jobs."},
        **_WAITING,
    }


class WriteJob(_JobTool):
    own_name = "write_job"
    description = "Type into a background job's terminal, and return what it prints next."
    arguments: ClassVar = {
        "job": _JOB,
        "input": {"type": "string", "description": "End a line with \\n. \\u0003 is Ctrl-C."},
        "eof": {"type": "boolean", "default": False, "description": "Then end its input."},
        **_WAITING,
    }

    @property
    def qualified_name(self) -> str:
        """Typing into a shell runs commands, so the same rules apply."""
        return Shell.name

    async def _act(self, call: Call, job: ShellJob, limit: float) -> None:
        text = call.arguments["input"].encode(errors="replace")
        await job.type(text, end=call.arguments.get("eof", False))
        await super()._act(call, job, limit)


class StopJob(_JobTool):
    own_name, follows = "stop_job", (Shell.name,)
    description = "Stop a background job and all that it has started, and return its last output."
    arguments: ClassVar = {"job": _JOB}

    async def _act(self, call: Call, job: ShellJob, limit: float) -> None:
        if not job.ended.is_set():
            job.was_stopped = True
        await job.stop(gently=True)


class ResetShell(ShellTool):
    own_name, follows = "reset_shell", (Shell.name,)
    description = (
        "End every process of run_shell, and start afresh with its first directory and variables "
        "and an empty /tmp. The user's files stay as they are."
    )

    async def run(self, call: Call, permit: Permit) -> Result:
        session = self._sessions.of(call)
        shell = session.shell
        session.reset("it was reset")
        if shell:
            await shell.sandbox.ends_within(5)
        body = {"content": [text_block("The next command gets a new sandbox.")], "isError": False}
        return Result(Outcome.OK, body, status="[the shell was reset]")


TOOLS = {tool.own_name: tool for tool in (RunShell, ReadJob, WriteJob, StopJob, ResetShell)}


def is_offered(name: str, configured: Collection[str]) -> bool:
    """They go with `run_shell`. A tool of the user's own keeps its name."""
    is_free = name == Shell.name or name not in configured
    return name in TOOLS and Shell.name in configured and is_free


@cache
def _schema(name: str) -> Schema:
    return Schema(input_schema(TOOLS[name].arguments))


async def _to_its_end(shell: Shell, job: ShellJob, meter: CallMeter) -> Result:
    reasons: list[str] = []
    try:
        with anyio.CancelScope() as limit:

            def time_is_up(reason: str) -> None:
                if not job.exited.is_set():
                    reasons.append(reason)
                    limit.cancel()

            meter.on_timeout = time_is_up
            await job.finish()
    finally:
        if not job.exited.is_set():
            await job.stop(gently=False)
    if job.error and shell.is_alive and not reasons:
        raise job.error
    output, remarks = job.take_output(), []
    if not job.ended.is_set():
        shell.keep_job(job)
        remarks.append(
            f"what the command left running is job {job.number}, for read_job or stop_job"
        )
    usage = Usage()
    if shell.running and job.report:  # the sandbox's figures hold those of the other jobs
        cpu_ms, memory = job.report.cpu_microseconds / 1000, job.report.rss_kib * 1024
        usage = Usage(cpu_ms=cpu_ms, peak_memory_bytes=memory)
    return Result(
        Outcome.TIMEOUT if reasons else outcome_of(job.exit_code),
        _body(shell, output),
        exit_code=job.exit_code,
        reason=reasons[0] if reasons else shell.end_reason and f"stopped, as {shell.end_reason}",
        usage=usage,
        denials=output.denials(),
        remarks=tuple(remarks),
    )


def _news_of(shell: Shell, job: ShellJob) -> Result:
    result = Result(Outcome.OK, _body(shell, job.take_output()), status=_state(job))
    if not job.ended.is_set():
        return result
    shell.jobs.pop(job.number, None)
    outcome = Outcome.OK if job.was_stopped else outcome_of(job.exit_code)
    return replace(result, outcome=outcome, exit_code=job.exit_code)


def _body(shell: Shell, output: Output) -> Json:
    files = shell.new_files(min(output.limit, shell.profile.limits.output))
    return {"content": output.content(files, Result(Outcome.OK))}


async def _explained(call: Call, shell: Shell, job: ShellJob, result: Result) -> Result:
    """With the refusals that a failure points to."""
    sandbox = shell.sandbox
    if result.body is None or not shell.is_alive:
        return result
    sandbox.stdout.tail, sandbox.stderr.tail = (plain(job.readers[n].tail) for n in (0, -1))
    sandbox.sockets.forget_ports()  # those that still matter are in the remarks
    return await with_causes(sandbox, call, ["bash", "-c", job.command], b"", result)


def _state(job: ShellJob) -> str:
    if not job.ended.is_set():
        return f"[job {job.number} is running]"
    how = "was stopped" if job.was_stopped else "has ended"
    return f"[job {job.number} {how}, exit code {job.exit_code}]"


def _listing(jobs: Mapping[int, ShellJob], missing: int) -> Result:
    lines = [f"{_state(job)} {printable(shorten(job.command, 200))}" for job in jobs.values()]
    text = "\n".join(lines) or "There is none. run_shell with `background` starts one."
    body = {"content": [text_block(text)], "isError": bool(missing)}
    status = f"[there is no job {missing}; the jobs are:]" if missing else "[jobs]"
    return Result(outcome_of(missing), body, status=status)
