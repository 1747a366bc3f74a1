"""Runs one command to its end in a fresh sandbox."""

import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from select import PIPE_BUF
from typing import Any

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream

from sandboxd.base.json_values import strings_in
from sandboxd.base.report import Denial, DenialKind, Outcome
from sandboxd.base.tasks import background_tasks
from sandboxd.call.request import Call, Permit
from sandboxd.call.result import Result
from sandboxd.sandbox.hints.complaints import is_half_done
from sandboxd.sandbox.hints.failure import Failure
from sandboxd.sandbox.hints.sockets import unreachable
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.pipes import PIPE_CLOSED
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.spec import Preload, Spec, variables_for
from sandboxd.sandbox.syscalls import file_syscalls
from sandboxd.sandbox.usage.call_meter import CallMeter

# Tasks that read the output cost more than a short command does. So the output waits in its
# pipes this long, and if the command has ended by then, it is read with no task at all.
_HEAD_START_SECONDS = 0.005
_MAX_PORTS_TOLD = 5

Files = Sequence[tuple[str, bytes]]
Reader = Callable[[ByteReceiveStream], Coroutine[Any, Any, None]]


@dataclass(frozen=True)
class Command:
    program: str  # whose runtime is needed; "" is an image's entry point
    argv: Sequence[str | bytes]
    # All of the input, or a function that supplies it for as long as the command runs.
    stdin: bytes | Callable[[Sandbox], Coroutine[Any, Any, None]]
    stdout: Reader
    stderr: Reader
    max_file_bytes: int | None  # of the files to return from /scratch/out
    files: Files = ()  # to put in /scratch
    env: Mapping[str, str] = field(default_factory=dict)
    seconds: float | None = None
    preload: Preload | None = None
    inputs: tuple[str, ...] = ()
    # Replaces the sandbox's three streams, and gives the command's ends of the new ones.
    streams: Callable[[Sandbox, ExitStack], Sequence[int]] | None = None


async def execute(
    sandboxes: Sandboxes, call: Call, permit: Permit, command: Command
) -> tuple[Result, Files]:
    spec = spec_for(call, permit, command.program, command.inputs, command.preload)
    with call.cancellation.interrupts():
        # The next call is unlikely to name the same input files.
        sandbox = await sandboxes.take(spec, refill=not command.inputs)
    with sandbox:
        for path, content in command.files:
            sandbox.put_file(path, content)
        meter = sandbox.meter(command.seconds)
        call.live.follow(sandbox, meter, permit.redact)
        try:
            with call.cancellation.interrupts(), sandbox.asking(permit.consent, meter):
                exit_code, files = await _run(sandbox, meter, command)
        except Exception as error:
            result, files = Result.of_error(error), ()
        else:
            outcome = meter.outcome or (Outcome.FAILED if exit_code else Outcome.OK)
            result = Result(outcome, exit_code=exit_code, reason=meter.reason)
        if sandbox.monitor.started:
            result = replace(result, draft=sandbox.claim_draft()).measured(sandbox, meter)
            result = result.with_held(await sandbox.collect_held(call.id, call.name))
            stdin = command.stdin if isinstance(command.stdin, bytes) else b""
            result = await with_causes(sandbox, call, command.argv, stdin, result)
        return result, files


def spec_for(
    call: Call,
    permit: Permit,
    program: str,
    inputs: tuple[str, ...] = (),
    preload: Preload | None = None,
) -> Spec:
    return Spec(
        call.snapshot,
        permit.profile,
        program,
        call.caller.search_path,
        call.caller.client,
        inputs=inputs,
        observed=file_syscalls.NAMES if call.explain else frozenset(),
        explain=call.explain,
        preload=preload,
        environment=variables_for(permit.profile, call.caller.environment),
    )


async def with_causes(
    sandbox: Sandbox, call: Call, argv: Sequence[str | bytes], stdin: bytes, result: Result
) -> Result:
    """With the refusals that may explain how a command ended."""
    if call.caller.is_remote:  # a hint tells whether a path exists on this machine
        return result
    if withheld := sandbox.plan.mount_plan.withheld if result.exit_code else ():
        denials = tuple(Denial(DenialKind.FILE, path, 1, hint) for path, hint in withheld)
        result = replace(result, denials=denials + result.denials)
    stderr, is_partial = os.fsdecode(sandbox.stderr.tail), result.outcome is Outcome.OK
    if not is_partial or is_half_done(stderr):
        texts = [stderr] if is_partial else [stderr, os.fsdecode(sandbox.stdout.tail)]
        arguments = [*map(os.fsdecode, argv[1:]), *strings_in(call.arguments.get("arguments"))]
        arguments.append(os.fsdecode(stdin[:PIPE_BUF]))
        failure = Failure(texts, arguments, call.caller.project, is_partial)
        result = result.with_hints(await sandbox.diagnose(failure))
    elif ports := sandbox.sockets.drain()[1]:
        remarks = (f"port {port}: {unreachable(port)}" for port in ports[:_MAX_PORTS_TOLD])
        result = replace(result, remarks=(*result.remarks, *remarks))
    failed = result.outcome is Outcome.FAILED
    return result.with_hints(sandbox.hidden_files((argv, stdin), failed=failed))


async def _run(sandbox: Sandbox, meter: CallMeter, command: Command) -> tuple[int, Files]:
    head_start = _HEAD_START_SECONDS
    async with AsyncExitStack() as until_read:
        own = command.streams
        stdio = own(sandbox, until_read.enter_context(ExitStack())) if own else ()
        jobs = [partial(command.stdout, sandbox.stdout), partial(command.stderr, sandbox.stderr)]
        with meter:
            if isinstance(command.stdin, bytes) and len(command.stdin) <= PIPE_BUF:
                await _feed(sandbox.stdin, command.stdin)  # any pipe has room for it
            elif isinstance(command.stdin, bytes):
                jobs.append(partial(_feed, sandbox.stdin, command.stdin))
                head_start = 0
            else:
                feeding = await until_read.enter_async_context(background_tasks())
                feeding.start_soon(command.stdin, sandbox)
            try:
                sandbox.start(command.argv, command.env, stdio)
            finally:
                for fd in set(stdio):
                    os.close(fd)
            if not await sandbox.ends_within(head_start):
                tasks = await until_read.enter_async_context(anyio.create_task_group())
                while jobs:
                    tasks.start_soon(jobs.pop())
            exit_code = await sandbox.wait()
            for stream in (sandbox.stdin, sandbox.stdout, sandbox.stderr) if own else ():
                stream.tool_died()
            limit = command.max_file_bytes
            files = () if limit is None else sandbox.output_files(limit)
        for job in jobs:
            await job()
    return exit_code, files


async def _feed(stdin: ByteSendStream, data: bytes) -> None:
    with suppress(*PIPE_CLOSED):
        await stdin.send(data)
    await stdin.aclose()
