"""`sandboxd stop`."""

import typer

from sandboxd.base.paths import Dirs
from sandboxd.client import control

app = typer.Typer()


@app.command()
def stop() -> None:
    """Stop the daemon, and wait until it is gone. The next call starts it again."""
    print("Stopped." if control.stop(Dirs.find()) else "The daemon is not running.")
