"""`sandboxd run`."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from sandboxd.cli import _run
from sandboxd.cli._options import (
    ClientName,
    Env,
    Explain,
    Json,
    Network,
    Project,
    Publish,
    Read,
    Timeout,
    Write,
)

app = typer.Typer()


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            error.exit_code = _run.OWN_FAILURE
            raise


@app.command(cls=_Command, context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", show_default=False)],
    profile: Annotated[
        str, typer.Option(metavar="NAME", help="What the command may reach.")
    ] = "default",
    read: Read = None,
    write: Write = None,
    network: Network = None,
    publish: Publish = None,
    env: Env = None,
    timeout: Timeout = None,
    client: ClientName = None,
    project: Project = None,
    explain: Explain = False,
    no_terminal: Annotated[
        bool, typer.Option("--no-terminal", help="Give it pipes, even from a terminal.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run one command in a fresh sandbox.

    Its input, output, signals and exit status pass through. Exits with 125 if sandboxd itself
    fails or refuses.
    """
    lists = (tuple(one or ()) for one in (read, write, network, publish, env))
    rest: tuple[Any, ...] = (*lists, timeout, client, project, explain, as_json, no_terminal)
    _run.run(_run.Options(command, profile, *rest))
