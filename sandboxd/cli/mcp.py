"""`sandboxd mcp`."""

import signal
import threading
from contextlib import suppress
from typing import Annotated

import typer

from sandboxd.base.errors import RequestError, SandboxdError
from sandboxd.cli._options import (
    ClientName,
    Env,
    Network,
    Project,
    Publish,
    Read,
    Write,
    repeatable,
)
from sandboxd.cli._without_typer import variable

app = typer.Typer()


@app.command()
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
) -> None:
    """Serve the tools to an MCP host, over stdio or HTTP."""
    if http is None and (no_auth or allow_host or allow_origin):
        raise RequestError("--no-auth, --allow-host and --allow-origin go with --http")
    if http is not None and client and not no_auth:
        raise RequestError("over HTTP the token names the client; drop --client or add --no-auth")
    from sandboxd.client import requests
    from sandboxd.client.connector import Connector

    caller = requests.caller(client, project)
    caller.only_server, caller.on_demand = only, on_demand
    wanted = requests.RunOptions(
        profile=profile,
        read=read or (),
        write=write or (),
        network=network or (),
        publish=publish or (),
        env=dict(map(variable, env or ())),
    )
    if (shell := requests.shell_options(wanted, keep=keep)).ByteSize():
        if only:
            raise RequestError(
                "--profile, --keep and grants are for the built-in tools, which --only leaves out; "
                f"a server's profile is set under [servers.{only}] in the config"
            )
        caller.shell.CopyFrom(shell)
    connector = Connector()

    def start_daemon() -> None:
        with suppress(SandboxdError):  # the first request tries again, and tells the host
            connector.ensure()

    # The daemon starts while the SDK is imported.
    threading.Thread(target=start_daemon, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if http is None:
        from sandboxd.shim import stdio

        stdio.serve(connector, caller)
    else:
        from sandboxd.shim.http import Endpoint, serve

        endpoint = Endpoint(http, not no_auth, allow_host or [], allow_origin or [])
        serve(connector, caller, endpoint)
