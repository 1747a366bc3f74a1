"""The path of one call. Every way in goes through it."""

import time
from contextlib import AsyncExitStack, nullcontext
from functools import partial

import anyio

from sandboxd.base.errors import HostError, UnknownToolError
from sandboxd.base.report import Report
from sandboxd.call.cancellation import CallCancelledError
from sandboxd.call.request import Call, Permit
from sandboxd.call.result import Result, explained
from sandboxd.call.tool import Tool
from sandboxd.daemon.slots import milliseconds_since
from sandboxd.daemon.state import Daemon
from sandboxd.gate.exposure.unnamed_hosts import UnnamedHosts
from sandboxd.gate.idempotency.replay import Key
from sandboxd.gate.record import Record
from sandboxd.gate.ruling import Ruling, label


async def perform(daemon: Daemon, call: Call, tool: Tool | None = None) -> tuple[Result, Report]:
    """The caller is already identified. An ad-hoc command brings its own `tool`."""
    gate, ruling = daemon.gate, None
    async with AsyncExitStack() as held:
        # Only `call.cancellation` stops it, so that nothing comes between a call and its record.
        held.enter_context(anyio.CancelScope(shield=True))
        try:
            with call.cancellation.interrupts():
                tool = tool or await gate.find(call)
                ruling = await gate.decide(call, tool)
                ruling.enforce()
                tool.check(call)
                key = await held.enter_async_context(gate.idempotency.lock(call, ruling))
                if not (result := await key.replay() if key else None):
                    ruling = await gate.exposures.check_combination(call, ruling)
            record = Record(daemon.audit, call, ruling)
            if result:
                await record.begin(replay=True)
            else:
                result = await _approve_and_run(daemon, call, ruling, record, key)
        except Exception as error:
            return await refuse(daemon, call, error, ruling)
        result = await gate.exposures.note(call, ruling, result)
        return result, await record.end(result)


async def _approve_and_run(
    daemon: Daemon, call: Call, ruling: Ruling, record: Record, key: Key | None
) -> Result:
    """Raises only before the call has begun."""
    gate, instances = daemon.gate, daemon.catalog.instances
    tool, profile = ruling.tool, ruling.enforce()
    async with AsyncExitStack() as held:
        with call.cancellation.interrupts():
            approved = await gate.approve(call, ruling, record)
            unnamed = await UnnamedHosts.of(call, ruling, record, gate.approvals, gate.exposures)
            queued_at, lock = time.monotonic(), instances.locks[tool.lock_key(call, profile)]
            saved = partial(instances.until_saved, tool.paths(profile))
            await held.enter_async_context(daemon.slots.take(call, lock, saved))
        queue_ms = milliseconds_since(queued_at)
        async with key.claimed() if key else nullcontext():
            await record.begin()
        permit = Permit(profile, approved, unnamed.consent if unnamed else None, record.redact)
        try:
            result = await daemon.changes.run(tool, call, permit)
        except Exception as error:
            result = Result.of_error(error)
    result = (unnamed.end(result) if unnamed else result).with_usage(queue_ms=queue_ms)
    if key:
        await key.settle(result, ran=result.enforced is not None or not tool.is_confined)
    if profile.write:
        instances.wrote(profile.write)
    name = label(call, ruling) if tool.is_defined else f"(unavailable) {tool.server}"
    daemon.stats.add(name, result.outcome, milliseconds_since(queued_at))
    return result


async def refuse(
    daemon: Daemon, call: Call, error: Exception, ruling: Ruling | None = None
) -> tuple[Result, Report]:
    """Records a call that did not begin. Raises if it was not taken on, which a status says."""
    cause = error if isinstance(error, CallCancelledError) else explained(error)
    result = Result.of_error(cause)
    report = await Record(daemon.audit, call, ruling).refuse(result)
    if isinstance(cause, UnknownToolError | HostError):
        raise cause from None
    return result, report
