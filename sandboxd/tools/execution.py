"""Runs one command to its end in a fresh sandbox."""

from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from select import PIPE_BUF
from typing import Any

import anyio
from anyio.abc import ByteSendStream

from sandboxd.policy.profile import Profile
from sandboxd.report import Outcome
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.spec import Preload, Spec
from sandboxd.tools.tool import Call, Result

PIPE_CLOSED = (anyio.BrokenResourceError, anyio.ClosedResourceError)

# Tasks that read the output cost more than a short command does. So the output waits in its
# pipes this long, and if the command has ended by then, it is read with no task at all.
_HEAD_START_SECONDS = 0.005

Files = list[tuple[str, bytes]]


@asynccontextmanager
async def sandbox_for(
    sandboxes: Sandboxes, call: Call, profile: Profile, program: str, preload: Preload | None = None
) -> AsyncIterator[Sandbox]:
    caller = call.caller
    spec = Spec(
        profile, program, caller.search_path, caller.client, explain=call.explain, preload=preload
    )
    async with sandboxes.take(spec) as sandbox:
        call.usage = replace(call.usage, setup_ms=sandbox.setup_ms)
        yield sandbox


async def execute(
    call: Call,
    sandbox: Sandbox,
    argv: Sequence[str | bytes],
    *,
    stdin: bytes | None,
    readers: Sequence[Callable[[], Coroutine[Any, Any, None]]],
    max_file_bytes: int | None,
    env: Mapping[str, str] | None = None,
    seconds: float | None = None,
) -> tuple[Result, Files]:
    """Each of `readers` reads one output to its end. Without `stdin`, the caller feeds it."""
    jobs, head_start = list(readers), _HEAD_START_SECONDS
    if stdin is not None and len(stdin) <= PIPE_BUF:  # any pipe has room for it
        await _feed(sandbox.stdin, stdin)
    elif stdin:
        jobs.append(partial(_feed, sandbox.stdin, stdin))
        head_start = 0
    async with AsyncExitStack() as stack:
        with call.span(sandbox, seconds) as span:
            sandbox.start(argv, env)
            if not await sandbox.ends_within(head_start):
                tasks = await stack.enter_async_context(anyio.create_task_group())
                while jobs:
                    tasks.start_soon(jobs.pop())
            exit_code = await sandbox.wait()
            files = [] if max_file_bytes is None else sandbox.output_files(max_file_bytes)
        for job in jobs:
            await job()
    outcome = span.outcome or (Outcome.FAILED if exit_code else Outcome.OK)
    return Result(outcome, exit_code=exit_code, reason=span.reason), files


async def _feed(stdin: ByteSendStream, data: bytes) -> None:
    with suppress(*PIPE_CLOSED):
        await stdin.send(data)
    await stdin.aclose()
