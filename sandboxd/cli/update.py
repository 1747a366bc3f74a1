"""`sandboxd update`."""

import os
from typing import Annotated

import typer

from sandboxd.base.errors import RequestError
from sandboxd.base.paths import Dirs
from sandboxd.cli._config import load_config
from sandboxd.cli._options import Json, Project
from sandboxd.cli._output import print_json, print_progress
from sandboxd.parsing.suggestions import suggest

app = typer.Typer()


@app.command()
def update(
    name: Annotated[str, typer.Argument(help="A server that comes from npx, uvx or an image.")],
    project: Project = None,
    as_json: Json = False,
) -> None:
    """Move a server to the newest version that its command allows.

    The version in use stays unless the new one starts.
    """
    from sandboxd.call.request import Caller
    from sandboxd.client.requests import caller
    from sandboxd.servers import trial

    dirs, config = Dirs.find(), load_config()
    if name not in config.settings.servers:
        raise RequestError(f"unknown server {name!r}{suggest(name, config.settings.servers)}")
    asking = caller(None, project)
    here = Caller(
        os.path.realpath(os.path.expanduser("~")),
        project=os.path.realpath(asking.project) if asking.project else None,
        search_path=asking.search_path,
    )
    old, new = trial.update(
        dirs, config, name, here, lambda line: print_progress(f"{name}: {line}")
    )
    if as_json:
        print_json({"server": name, "old_version": old, "version": new})
    elif old == new:
        print(f"{name} stays at {new}")
    else:
        print(f"{name} is now at {new}" + (f"; it was at {old}" if old else ""))
