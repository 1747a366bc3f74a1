"""The path of one call. Every way in goes through it."""

from sandboxd.daemon.requests import explained
from sandboxd.daemon.slots import Slot, milliseconds_since
from sandboxd.daemon.state import Daemon
from sandboxd.daemon.trust.approvals import ApprovalRequiredError
from sandboxd.daemon.trust.case import Case
from sandboxd.errors import DeniedError, HostError, RequestError, UnknownToolError
from sandboxd.policy.profile import Profile
from sandboxd.report import Outcome, Report
from sandboxd.tools.tool import Call, Result, Tool

_STOPPED = Result(Outcome.CANCELLED, reason="the daemon was stopped before the call ended")


async def perform(daemon: Daemon, call: Call, tool: Tool | None = None) -> tuple[Result, Report]:
    """The caller is already identified. An ad-hoc command brings its own `tool`."""
    gate, case = daemon.gate, Case(call, daemon.config)
    try:
        tool = tool or await gate.find(case)
        profile = await gate.decide(case, tool)
        tool.check(call)
        async with gate.repeats.turn(case):
            if case.replay_of:
                gate.record.begun(case)
            else:
                await gate.approve(case, profile)
                async with daemon.slots.take(call) as slot:
                    await gate.repeats.claim(case)
                    gate.record.begun(case)
                    await _run(daemon, case, tool, profile, slot)
    except Exception as error:
        case.result = failure(cause := explained(error))
        if isinstance(cause, UnknownToolError | HostError):
            raise cause from None  # the call was not taken on, which a status says
    finally:
        # Nothing here awaits, so no cancellation can come between a call and its record.
        gate.exposures.note(case)
        report = gate.record.ended(case)
    return case.result, report


async def _run(daemon: Daemon, case: Case, tool: Tool, profile: Profile, slot: Slot) -> None:
    """The tool takes a sandbox, runs, kills what is left and measures."""
    try:
        with slot.scope:
            case.result = await daemon.changes.run(tool, case.call, profile)
        if slot.scope.cancelled_caught:
            case.result = _STOPPED
    except Exception as error:
        case.result = failure(error)
    finally:
        case.received = bool(case.call.usage.net_received_bytes) or case.call.received_at_startup
        daemon.catalog.wrote(profile.write)
        daemon.tally.add(case.label, case.result.outcome, milliseconds_since(slot.since))


def refuse(daemon: Daemon, call: Call, result: Result) -> tuple[Result, Report]:
    """Ends a call that did not get as far as `perform`."""
    return result, daemon.gate.record.ended(Case(call, daemon.config, result=result))


def failure(error: Exception) -> Result:
    """The outcome says whose fault it was."""
    match cause := explained(error):
        case ApprovalRequiredError():
            return Result(Outcome.APPROVAL_REQUIRED, reason=str(cause))
        case DeniedError() | UnknownToolError():
            return Result(Outcome.DENIED, reason=str(cause))
        case RequestError():
            return Result(Outcome.FAILED, reason=str(cause))
    return Result(Outcome.SANDBOX_ERROR, reason=str(cause))
