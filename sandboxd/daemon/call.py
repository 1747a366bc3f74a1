"""The steps of one call, from lookup to audit record. Every RPC that runs a tool uses it."""

import logging
import time
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from functools import partial

import anyio

from sandboxd.base.errors import HostError, UnknownToolError
from sandboxd.base.report import DenialKind, Report
from sandboxd.call.cancellation import CallCancelledError
from sandboxd.call.lost_sandboxes import check_nothing_was_lost
from sandboxd.call.request import Call, Permit
from sandboxd.call.result import Result, explained
from sandboxd.call.tool import Tool
from sandboxd.daemon.daemon import Daemon
from sandboxd.daemon.requests import NotRunError
from sandboxd.daemon.slots import milliseconds_since
from sandboxd.gate.approval.network import NetworkQuestions
from sandboxd.gate.approval.paths import PathQuestions
from sandboxd.gate.approval.ports import ask_about_ports, with_allowed_ports
from sandboxd.gate.authorization import Authorization, label
from sandboxd.gate.exposure.unnamed_hosts import UnnamedHosts
from sandboxd.gate.idempotency.replay import LockedKey
from sandboxd.gate.record import AuditEntry

log = logging.getLogger(__name__)


async def perform(daemon: Daemon, call: Call, tool: Tool | None = None) -> tuple[Result, Report]:
    """The caller is already identified. An ad-hoc command brings its own `tool`."""
    gate, authz, paths = daemon.gate, None, None
    async with AsyncExitStack() as stack:
        # Only `call.cancellation` stops it, so that nothing comes between a call and its record.
        stack.enter_context(anyio.CancelScope(shield=True))
        try:
            with call.cancellation.interrupts():
                tool = tool or await gate.find(call)
                authz = await gate.decide(call, tool)
                authz.require_allowed()
                tool.check(call)
                check_nothing_was_lost(call, tool)
                key = await stack.enter_async_context(gate.idempotency.lock(call, authz))
                if not (result := await key.replay() if key else None):
                    authz = await with_allowed_ports(call, authz, gate.approvals)
                    if paths := PathQuestions.of(call, authz):
                        asked = AuditEntry(daemon.audit, call, authz)
                        authz = await paths.grant(gate.approvals, asked)
                    authz = await gate.exposures.check_combination(call, authz)
            record = AuditEntry(daemon.audit, call, authz)
            if result:
                await record.begin(replay=True)
            else:
                result = await _approve_and_run(daemon, call, authz, record, key)
                try:
                    result = await paths.end(result, gate.approvals, record) if paths else result
                    result = await ask_about_ports(call, authz, record, gate.approvals, result)
                except Exception:  # the call has run, so it must not be reported as refused
                    log.exception("cannot ask about what call %s was refused", call.id)
        except Exception as error:
            return await refuse(daemon, call, error, authz)
        result = await gate.exposures.note(call, authz, result)
        report = await record.end(result)
        return tool.present(call, result, report), report


async def _approve_and_run(
    daemon: Daemon, call: Call, authz: Authorization, record: AuditEntry, key: LockedKey | None
) -> Result:
    """Raises only before the call has begun."""
    gate, instances = daemon.gate, daemon.catalog.instances
    tool, profile = authz.tool, authz.require_allowed()
    async with AsyncExitStack() as stack:
        with call.cancellation.interrupts():
            approved = await gate.approve(call, authz, record)
            unnamed = await UnnamedHosts.of(call, authz, record, gate.approvals, gate.exposures)
            queued_at, lock = time.monotonic(), instances.locks[tool.lock_key(call, profile)]
            saved = partial(instances.until_saved, tool.paths(profile))
            await stack.enter_async_context(daemon.slots.take(call, lock, saved))
        queue_ms = milliseconds_since(queued_at)
        async with key.claimed() if key else nullcontext():
            await record.begin()
        wildcards = unnamed.consent if unnamed else None
        questions = NetworkQuestions(call, authz, record, gate.approvals, wildcards)
        permit = Permit(profile, approved, questions.consent, record.redact, authz.outputs)
        try:
            result = await daemon.changes.run(tool, call, permit)
        except Exception as error:
            result = Result.of_error(error)
    result = questions.end(unnamed.end(result) if unnamed else result).with_usage(queue_ms=queue_ms)
    if call.caller.is_remote and tool.server:  # these tell whether a path exists on this machine
        denials = tuple(one for one in result.denials if one.kind is not DenialKind.FILE)
        result = replace(result, denials=denials)
    if key:
        await key.settle(result, ran=result.enforced is not None or not tool.is_confined)
    if profile.write:
        instances.wrote(profile.write)
    name = label(call, authz) if tool.is_defined else f"(unavailable) {tool.server}"
    daemon.stats.add(name, result.outcome, milliseconds_since(queued_at))
    return result


async def refuse(
    daemon: Daemon, call: Call, error: Exception, authz: Authorization | None = None
) -> tuple[Result, Report]:
    """Records a call that did not begin. Raises the errors that become a gRPC status."""
    cause = error if isinstance(error, CallCancelledError) else explained(error)
    result = Result.of_error(cause)
    report = await AuditEntry(daemon.audit, call, authz).refuse(result)
    if isinstance(cause, CallCancelledError) and call.caller.is_remote and daemon.stopping.is_set():
        raise NotRunError("the daemon stopped before the call's turn came; try again")
    if isinstance(cause, UnknownToolError | HostError):
        raise cause from None
    return result, report
