"""`sandboxd approvals`."""

import json
from typing import Annotated, Any

import typer

from sandboxd.base.errors import RequestError
from sandboxd.base.text import printable
from sandboxd.cli._options import Json
from sandboxd.cli._output import print_fields, print_json, print_table, start_of
from sandboxd.cli._times import local, timestamp
from sandboxd.cli._trust import trust_service, word
from sandboxd.rpc.v1.trust_pb2 import AnswerApprovalRequest, Approval, ListApprovalsRequest

app = typer.Typer()

Id = Annotated[str, typer.Argument(metavar="ID", help="As `sandboxd approvals` lists it.")]


@app.command()
def approvals(
    approval_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Show this one in full.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the calls that wait for your approval."""
    waiting = pending() if approval_id is None else [find(approval_id)]
    if as_json:
        print_json([_data(one) for one in waiting] if approval_id is None else _data(waiting[0]))
    elif approval_id is not None:
        show(waiting[0])
    elif waiting:
        print_table(("ID", "CLIENT", "TOOL", "ASKS TO", "EXPIRES", "ARGUMENTS"), map(_row, waiting))
    else:
        print("No call waits for approval.")


def pending() -> list[Approval]:
    with trust_service() as service:
        return list(service.ListApprovals(ListApprovalsRequest()).approvals)


def find(approval_id: str) -> Approval:
    for one in pending():
        if one.id == word(approval_id).lower():
            return one
    raise RequestError(
        f"no request {approval_id!r} waits: it was answered, it expired, or the daemon restarted"
    )


def answer(
    approval: Approval, *, approve: bool, remember: bool = False, always: bool = False
) -> None:
    request = AnswerApprovalRequest(
        id=approval.id, approve=approve, remember=remember, always=always
    )
    with trust_service() as service:
        service.AnswerApproval(request)


def show(approval: Approval) -> None:
    """Prints a request. The arguments go first, so that they cannot scroll the rest away."""
    arguments = json.dumps(json.loads(approval.arguments_json), indent=2, ensure_ascii=False)
    print("\n".join(map(printable, arguments.split("\n"))))
    print_fields(
        {
            "asks to": approval.action,
            "tool": f"{approval.tool}, with the arguments above",
            "client": approval.client or None,
            "sandbox": "; ".join(approval.reach),
            "why": approval.reason,
            "expires": local(approval.expires),
            "--always": f"adds to {approval.saves_to}" if approval.saves_to else None,
        }
    )


def _row(one: Approval) -> tuple[str, ...]:
    text = json.dumps(json.loads(one.arguments_json), ensure_ascii=False)
    return one.id, one.client, one.tool, one.action, local(one.expires), start_of(text)


def _data(one: Approval) -> dict[str, Any]:
    return {
        "id": one.id,
        "client": one.client,
        "tool": one.tool,
        "arguments": json.loads(one.arguments_json),
        "reach": list(one.reach),
        "reason": one.reason,
        "expires": timestamp(one.expires),
        "can_remember": one.can_remember,
        "action": one.action,
        "saves_to": one.saves_to or None,
    }
