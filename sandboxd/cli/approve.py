"""`sandboxd approve`."""

from typing import Annotated

import typer

from sandboxd.cli import approvals
from sandboxd.cli._options import Yes
from sandboxd.cli._trust import confirm

app = typer.Typer()


@app.command()
def approve(
    approval_id: approvals.Id,
    remember: Annotated[
        bool,
        typer.Option(
            "--remember",
            help="For a dangerous combination: cover this tool until its host disconnects.",
        ),
    ] = False,
    yes: Yes = False,
) -> None:
    """Let a call that waits for approval run, once."""
    approval = approvals.find(approval_id)
    approvals.show(approval)
    if not yes:
        confirm("Allow this tool until its host disconnects?" if remember else "Allow this call?")
    approvals.answer(approval, approve=True, remember=remember)
    print("Approved. If the call is not still waiting, have it repeated.")
