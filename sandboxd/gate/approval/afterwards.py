"""Asks about a refusal after its call has failed. A yes then holds for the call's repeat."""

from contextlib import suppress
from dataclasses import replace

from sandboxd.base.errors import SandboxdError
from sandboxd.base.report import Denial, Outcome
from sandboxd.call.cancellation import CallCancelledError
from sandboxd.call.request import Call
from sandboxd.call.result import Result
from sandboxd.gate.approval import question
from sandboxd.gate.approval.approvals import Approvals, Request
from sandboxd.gate.approval.question import Answer
from sandboxd.servers import false_leads

REASON = "was refused that and failed. A yes holds for when it is repeated"


def causes(result: Result) -> list[Denial]:
    """The refusals that may have made the call fail, unless it already waits for an answer."""
    has_failed = result.outcome is Outcome.FAILED or false_leads.complaint(result)
    if not has_failed or result.approval_id:
        return []
    return [denial for denial in result.denials if denial not in result.unrelated]


async def ask(
    call: Call, approvals: Approvals, request: Request, result: Result, denial: Denial
) -> Result:
    """The result, with the denial's hint saying what came of it."""
    with suppress(SandboxdError, CallCancelledError), call.cancellation.interrupts():
        await approvals.put_to_host(call, request := approvals.open(request))
        return _told(result, denial, request)
    return result


def _told(result: Result, denial: Denial, request: Request) -> Result:
    match request.answer:
        case None:
            hint = f"{question.in_a_terminal(request.id)} Or, {denial.hint}"
            result = replace(result, approval_id=request.id)
        case Answer.NO:
            hint = "the user did not allow it; do not retry unless asked to"
        case _:
            hint = "the user has now allowed it; repeat the call"
    denials = tuple(replace(one, hint=hint) if one is denial else one for one in result.denials)
    return replace(result, denials=denials, annotate=True)
