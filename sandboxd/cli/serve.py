"""`sandboxd serve`."""

import typer

from sandboxd.base.paths import Dirs

app = typer.Typer()


@app.command()
def serve() -> None:
    """Run the daemon in the foreground.

    Other commands start it in the background when they need it.
    """
    import sandboxd.daemon.server

    sandboxd.daemon.server.serve(Dirs.find())
