"""The path of one call. Every way in goes through it."""

from sandboxd.daemon import logs
from sandboxd.daemon.requests import explained
from sandboxd.daemon.slots import milliseconds_since
from sandboxd.daemon.state import Daemon
from sandboxd.errors import DeniedError, RequestError
from sandboxd.report import Outcome, Report
from sandboxd.store.audit import Intent
from sandboxd.tools.caller import Caller
from sandboxd.tools.catalog import Listing
from sandboxd.tools.tool import CALL_TOOL, Call, Result, Tool

_CANCELLED = Result(Outcome.CANCELLED)
_STOPPED = Result(Outcome.CANCELLED, reason="the daemon was stopped before the call ended")


async def offered(daemon: Daemon, caller: Caller, method: str) -> Listing:
    """What this caller may know of."""
    return await daemon.catalog.listing(caller, method)


async def perform(daemon: Daemon, call: Call, tool: Tool | None = None) -> tuple[Result, Report]:
    """An ad-hoc command brings its own `tool`."""
    tool = tool or await daemon.catalog.find(call)
    try:
        profile = tool.profile(call.caller)
        tool.check(call)
    except (RequestError, DeniedError) as error:
        return refuse(daemon, call, failure(error))
    async with daemon.slots.take(call) as slot:
        daemon.audit.begun(_intent(call, profile.name, "allow"))
        result = _CANCELLED
        try:
            with slot.scope:
                result = await tool.run(call, profile)
            if slot.scope.cancelled_caught:
                result = _STOPPED
        except Exception as error:
            result = failure(error)
        finally:
            # Nothing here awaits, so no cancellation can come between a call and its record.
            daemon.catalog.wrote(profile.write)
            report = call.report(result)
            daemon.audit.ended(report, call.hosts)
            daemon.tally.add(_label(call), report.outcome, milliseconds_since(slot.since))
            _log(daemon, call, report)
    return result, report


def refuse(daemon: Daemon, call: Call, result: Result) -> tuple[Result, Report]:
    """Ends a call that never began."""
    report = call.report(result)
    daemon.audit.refused(_intent(call, "", "deny"), report)
    _log(daemon, call, report)
    return result, report


def failure(error: Exception) -> Result:
    """The outcome says whose fault it was."""
    match cause := explained(error):
        case RequestError():
            return Result(Outcome.FAILED, reason=str(cause))
        case DeniedError():
            return Result(Outcome.DENIED, reason=str(cause))
    return Result(Outcome.SANDBOX_ERROR, reason=str(cause))


def _intent(call: Call, profile: str, decision: str) -> Intent:
    caller = call.caller
    return Intent(
        call.id, caller.client, call.name, call.arguments, profile, caller.project, decision, None
    )


def _label(call: Call) -> str:
    """A resource's name is the caller's choice, and so as private as an argument."""
    return call.name[:256] if call.method == CALL_TOOL else call.method


def _log(daemon: Daemon, call: Call, report: Report) -> None:
    """Neither the reason nor a denial's target is logged: both can quote an argument."""
    logs.event(
        "call",
        call_id=call.id,
        client=call.caller.client,
        tool=_label(call),
        profile=report.enforced and report.enforced.profile,
        outcome=report.outcome,
        exit_code=report.exit_code,
        wall_ms=report.usage.wall_ms,
        cpu_ms=report.usage.cpu_ms,
        peak_memory_bytes=report.usage.peak_memory_bytes,
        denials=sum(denial.count for denial in report.denials),
        audit_head=daemon.audit_head,
    )
