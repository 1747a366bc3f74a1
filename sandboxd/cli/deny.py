"""`sandboxd deny`."""

import typer

from sandboxd.cli import approvals

app = typer.Typer()


@app.command()
def deny(approval_id: approvals.Id) -> None:
    """Refuse a call that waits for approval."""
    approvals.answer(approvals.find(approval_id), approve=False)
    print("Denied.")
