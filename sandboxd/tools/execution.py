"""Runs one command to its end in a fresh sandbox."""

import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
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
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.pipes import PIPE_CLOSED
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.spec import Preload, Spec, variables_for
from sandboxd.sandbox.syscalls import file_syscalls
from sandboxd.sandbox.usage.call_meter import CallMeter

# Tasks that read the output cost more than a short command does. So the output waits in its
# pipes this long, and if the command has ended by then, it is read with no task at all.
_HEAD_START_SECONDS = 0.005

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


async def execute(
    sandboxes: Sandboxes, call: Call, permit: Permit, command: Command
) -> tuple[Result, Files]:
    spec = Spec(
        call.snapshot,
        permit.profile,
        command.program,
        call.caller.search_path,
        call.caller.client,
        inputs=command.inputs,
        observed=file_syscalls.NAMES if call.explain else frozenset(),
        explain=call.explain,
        preload=command.preload,
        environment=variables_for(permit.profile, call.caller.environment),
    )
    with call.cancellation.interrupts():
        # The next call is unlikely to name the same input files.
        sandbox = await sandboxes.take(spec, refill=not command.inputs)
    with sandbox:
        for path, content in command.files:
            sandbox.put_file(path, content)
        meter = sandbox.meter(command.seconds)
        try:
            with call.cancellation.interrupts(), sandbox.asking(permit.consent, meter):
                exit_code, files = await _run(sandbox, meter, command)
        except Exception as error:
            result, files = Result.of_error(error), ()
        else:
            outcome = meter.outcome or (Outcome.FAILED if exit_code else Outcome.OK)
            result = Result(outcome, exit_code=exit_code, reason=meter.reason)
            withheld = sandbox.plan.mount_plan.withheld if exit_code else ()
            denials = tuple(Denial(DenialKind.FILE, path, 1, hint) for path, hint in withheld)
            result = replace(result, denials=denials) if denials else result
        if sandbox.monitor.started:
            result = replace(result, draft=sandbox.claim_draft()).measured(sandbox, meter)
            result = result.with_held(await sandbox.collect_held(call.id, call.name))
            if failure := _failure(sandbox, call, command, result.outcome):
                result = result.with_hints(await sandbox.diagnose(failure))
            asked = (command.argv, command.stdin if isinstance(command.stdin, bytes) else b"")
            failed = result.outcome is Outcome.FAILED
            result = result.with_hints(sandbox.hidden_files(asked, failed=failed))
        return result, files


def _failure(sandbox: Sandbox, call: Call, command: Command, outcome: Outcome) -> Failure | None:
    stderr, is_partial = os.fsdecode(sandbox.stderr.tail), outcome is Outcome.OK
    if is_partial and not is_half_done(stderr):
        return None
    texts = [stderr] if is_partial else [stderr, os.fsdecode(sandbox.stdout.tail)]
    stdin = command.stdin[:PIPE_BUF] if isinstance(command.stdin, bytes) else b""
    arguments = [*map(os.fsdecode, command.argv[1:]), *strings_in(call.arguments.get("arguments"))]
    return Failure(texts, [*arguments, os.fsdecode(stdin)], call.caller.project, is_partial)


async def _run(sandbox: Sandbox, meter: CallMeter, command: Command) -> tuple[int, Files]:
    jobs = [partial(command.stdout, sandbox.stdout), partial(command.stderr, sandbox.stderr)]
    head_start = _HEAD_START_SECONDS
    async with AsyncExitStack() as until_read:
        with meter:
            if isinstance(command.stdin, bytes) and len(command.stdin) <= PIPE_BUF:
                await _feed(sandbox.stdin, command.stdin)  # any pipe has room for it
            elif isinstance(command.stdin, bytes):
                jobs.append(partial(_feed, sandbox.stdin, command.stdin))
                head_start = 0
            else:
                feeding = await until_read.enter_async_context(background_tasks())
                feeding.start_soon(command.stdin, sandbox)
            sandbox.start(command.argv, command.env)
            if not await sandbox.ends_within(head_start):
                tasks = await until_read.enter_async_context(anyio.create_task_group())
                while jobs:
                    tasks.start_soon(jobs.pop())
            exit_code = await sandbox.wait()
            limit = command.max_file_bytes
            files = () if limit is None else sandbox.output_files(limit)
        for job in jobs:
            await job()
    return exit_code, files


async def _feed(stdin: ByteSendStream, data: bytes) -> None:
    with suppress(*PIPE_CLOSED):
        await stdin.send(data)
    await stdin.aclose()
