"""`sandboxd logout`."""

from contextlib import suppress
from typing import Annotated

import typer

from sandboxd.base.errors import RequestError, SandboxdError
from sandboxd.base.paths import Dirs
from sandboxd.base.text import printable
from sandboxd.cli._config import home_and_project, load_config
from sandboxd.cli._options import Json
from sandboxd.cli._output import print_json

app = typer.Typer()


@app.command()
def logout(
    name: Annotated[str, typer.Argument(help="A server that has, or had, a `url`.")],
    client: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this client. By default, all.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Revoke and delete the tokens for a remote MCP server."""
    import anyio

    from sandboxd.call.request import Caller
    from sandboxd.servers.remote import commands
    from sandboxd.servers.remote.login_store import LoginStore

    dirs, config, (home, project) = Dirs.find(), load_config(), home_and_project(None)
    known = {*config.settings.servers, *(path.name for path in dirs.state.glob("logins/*"))}
    if name not in known:
        from sandboxd.parsing.suggestions import suggest

        raise RequestError(f"unknown server {name!r}{suggest(name, known)}")
    ended = []
    for one in LoginStore.clients(dirs, name):
        if client not in (None, one):
            continue
        logins, revoked = LoginStore(dirs, name, one), False
        if not logins.notes.get("version"):  # a call was refused, and nobody logged in
            logins.delete()
            continue
        with suppress(SandboxdError):  # the tokens go, whatever the server or the config says
            launch = commands.plan(dirs, config, name, Caller(home, one, project=project))
            revoked = anyio.run(commands.revoke, launch)
        ended.append({"client": one, "revoked": revoked, "deleted": logins.delete()})
    if as_json:
        return print_json({"server": name, "logins": ended})
    for login in ended:
        line = f"Logged out of {name}" + (f" for {login['client']}." if login["client"] else ".")
        if not login["revoked"]:
            line += " The server did not revoke the tokens; you can do that in your account there."
        if not login["deleted"]:
            line += f' The keyring is locked or absent; delete "sandboxd: {name}" from it.'
        print(printable(line))
    if not ended:
        print(printable(f"Nobody is logged in to {name}."))
    return None
