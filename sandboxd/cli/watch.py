"""`sandboxd watch`."""

import os

import typer

from sandboxd.base.errors import RequestError
from sandboxd.base.paths import Dirs

app = typer.Typer()


@app.command()
def watch() -> None:
    """Show calls as they run, and answer approvals with a key."""
    # Only a terminal will do, so that an agent cannot approve its own call from its shell.
    if not (os.isatty(0) and os.isatty(1)):
        raise RequestError("this needs a terminal; for a program, use `audit --follow --json`")
    from sandboxd.cli._activity import Activity
    from sandboxd.cli._watch_screen import WatchScreen

    screen = WatchScreen(Activity(Dirs.find()))
    screen.run(mouse=False)  # the terminal's own selection goes on working
    raise typer.Exit(screen.return_code or 0)
