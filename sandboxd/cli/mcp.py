"""`sandboxd mcp`."""

import signal
from typing import Annotated

import typer

from sandboxd.base.errors import RequestError
from sandboxd.base.paths import Dirs
from sandboxd.cli import _mcp
from sandboxd.cli._options import (
    ClientName,
    Env,
    Network,
    Project,
    Publish,
    Read,
    Write,
    repeatable,
    with_remote_options,
)
from sandboxd.cli._without_typer import chosen, remote_daemon
from sandboxd.shim.host_process import host_process

app = typer.Typer()


@app.command()
@with_remote_options
def mcp(
    client: ClientName = None,
    only: Annotated[
        str, typer.Option(metavar="SERVER", help="Offer only this server, under its own names.")
    ] = "",
    on_demand: Annotated[
        bool, typer.Option("--on-demand", help="Offer a search tool in place of all definitions.")
    ] = False,
    project: Project = None,
    profile: Annotated[
        str, typer.Option(metavar="NAME", help="What run_shell and run_python may reach.")
    ] = "",
    read: Read = None,
    write: Write = None,
    network: Network = None,
    publish: Publish = None,
    env: Env = None,
    keep: Annotated[
        bool,
        typer.Option("--keep", help="Let run_shell's sandbox last, with background jobs."),
    ] = False,
    http: Annotated[
        str | None,
        typer.Option(
            metavar="[HOST:]PORT",
            help="Serve Streamable HTTP at /mcp. HOST is 127.0.0.1 if absent.",
        ),
    ] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Ask for no bearer token. Only on loopback.")
    ] = False,
    allow_host: Annotated[
        list[str] | None, repeatable("NAME", "Also accept this Host header, as from a proxy.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, repeatable("URL", "Also accept this Origin header.")
    ] = None,
    **remote: str | None,
) -> None:
    """Serve the tools to an MCP host, over stdio or HTTP."""
    if http is None and (no_auth or allow_host or allow_origin):
        raise RequestError("--no-auth, --allow-host and --allow-origin go with --http")
    if http is not None and client and not no_auth:
        raise RequestError("over HTTP the token names the client; drop --client or add --no-auth")
    options = chosen(_mcp.OPTIONS, locals() | remote)
    if http is None:
        _mcp.serve(options)
    if remote_daemon(vars(options)):
        raise RequestError(
            "--http serves only this machine's daemon; run it beside that one, or use stdio here. "
            'For the local daemon, pass --address ""'
        )
    caller, dirs = _mcp.caller(options, host_process() if no_auth else "", False), Dirs.find()
    from sandboxd.shim import front

    front.start_daemon(dirs)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from sandboxd.shim.http import Endpoint, serve

    serve(dirs, caller, Endpoint(http, not no_auth, allow_host or [], allow_origin or []))
