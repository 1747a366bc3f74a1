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
    repeatable,
    with_remote_options,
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
@with_remote_options
def run(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="With its arguments.")],
    profile: Annotated[
        str, typer.Option(metavar="NAME", help="What the command may reach.")
    ] = "default",
    read: Read = None,
    write: Write = None,
    network: Network = None,
    publish: Publish = None,
    env: Env = None,
    input: Annotated[
        list[str] | None, repeatable("PATH", "Copy this file or directory to /scratch.")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="Copy what it leaves in /scratch/out to this new directory."
        ),
    ] = None,
    timeout: Timeout = None,
    client: ClientName = None,
    project: Project = None,
    explain: Explain = False,
    no_terminal: Annotated[
        bool, typer.Option("--no-terminal", help="Give it pipes, even from a terminal.")
    ] = False,
    json: Json = False,
    **remote: str | None,
) -> None:
    """Run one command in a fresh sandbox.

    Its input, output, signals and exit status pass through. Exits with 125 if sandboxd itself
    fails or refuses.
    """
    _run.run(_run.with_command(command, locals() | remote))
