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
        bool, typer.Option("--remember", help="Do not ask again until the MCP host disconnects.")
    ] = False,
    always: Annotated[
        bool, typer.Option("--always", help="Never ask again: write the answer to the config.")
    ] = False,
    yes: Yes = False,
) -> None:
    """Allow what a call waits for: once, unless an option says otherwise."""
    approval = approvals.find(approval_id)
    approvals.show(approval)
    if not yes:
        how_long = "always" if always else "until its host disconnects" if remember else "once"
        confirm(f"Allow this {how_long}?")
    approvals.answer(approval, approve=True, remember=remember, always=always)
    print("Approved. If the call is not still waiting, have it repeated.")
