"""`sandboxd login`."""

import os
import re
import threading
from typing import Annotated
from urllib.parse import parse_qs, urlsplit

import typer

from sandboxd.base.errors import RequestError
from sandboxd.base.paths import Dirs
from sandboxd.base.text import printable
from sandboxd.cli._config import home_and_project, load_config
from sandboxd.cli._options import Json, repeatable
from sandboxd.cli._output import counted, print_json, print_progress

app = typer.Typer()


@app.command()
def login(
    name: Annotated[str, typer.Argument(help="A server that has a `url`.")],
    client: Annotated[
        str, typer.Option(metavar="NAME", help="The client that gets the login.")
    ] = "",
    scope: Annotated[list[str] | None, repeatable("SCOPE", "Ask for this scope too.")] = None,
    browser: Annotated[
        bool, typer.Option(help="Open a browser, if this machine has a display.")
    ] = True,
    as_json: Json = False,
) -> None:
    """Log in to a remote MCP server with OAuth. The browser may be on another machine."""
    import anyio

    from sandboxd.call.request import Caller
    from sandboxd.config.sections.oauth import SCOPE
    from sandboxd.parsing.suggestions import suggest
    from sandboxd.servers.remote import commands
    from sandboxd.servers.remote.login_store import LoginStore

    dirs, config, (home, project) = Dirs.find(), load_config(), home_and_project(None)
    clients = config.settings.clients
    if client and clients and client not in clients:
        raise RequestError(f"unknown client {client!r}{suggest(client, clients)}")
    scopes = [one for given in scope or () for one in given.split()]
    if bad := next((one for one in scopes if not re.fullmatch(SCOPE, one)), None):
        raise RequestError(f"{bad!r} is not a scope")
    launch = commands.plan(dirs, config, name, Caller(home, client, project=project))
    done = anyio.run(
        commands.log_in, launch, scopes, lambda url: _show(url, browser), print_progress
    )
    tools = len(anyio.run(commands.list_once, launch).tools)
    if as_json:
        result = {"scopes": list(done.scopes), "kept_in": done.place, "tools": tools}
        return print_json({"server": name, "client": client} | result)
    who = f" for {client}" if client else ""
    granted = f", with the scopes {' '.join(done.scopes)}" if done.scopes else ""
    print(printable(f"Logged in to {name}{who}{granted}. It offers {counted(tools, 'tool')}."))
    print(printable(f"The tokens are in {done.place}."))
    others = [
        one for one in clients if one != "default" and not LoginStore(dirs, name, one).login_id
    ]
    if others and not client:
        print(f"A login is for one client. For {' or '.join(others)}, add `--client NAME`.")
    return None


def _show(url: str, browser: bool) -> None:
    scopes = " ".join(parse_qs(urlsplit(url).query).get("scope", ()))
    asked = f" It asks for: {printable(scopes)}" if scopes else ""
    print_progress(f"Open this address in a browser.{asked}\n\n  {url}\n")
    print_progress(
        "A browser on another machine ends on a page that does not load. "
        "Paste that page's address here."
    )
    if browser and any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))):
        import webbrowser

        # Some browsers return only once they are closed.
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
