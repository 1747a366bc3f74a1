"""`sandboxd deny`."""

from typing import Annotated

import typer

from sandboxd.cli import approvals

app = typer.Typer()


@app.command()
def deny(
    approval_id: Annotated[str, typer.Argument(metavar="ID", help="As `sandboxd approvals` has.")],
) -> None:
    """Refuse a call that waits for approval."""
    approvals.answer(approvals.find(approval_id), approve=False)
    print("Denied.")
