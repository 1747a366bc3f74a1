"""`sandboxd run`."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from sandboxd.cli import _run
from sandboxd.cli._calling import ClientName, Explain, Project, Timeout
from sandboxd.cli._output import Json

app = typer.Typer()


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            error.exit_code = _run.OWN_FAILURE
            raise


def _repeatable(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{text} May be repeated.")


@app.command(cls=_Command, context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", show_default=False)],
    profile: Annotated[
        str, typer.Option(metavar="NAME", help="What the command may reach.")
    ] = "default",
    read: Annotated[list[str] | None, _repeatable("PATH", "Also let it read this.")] = None,
    write: Annotated[list[str] | None, _repeatable("PATH", "Also let it write this.")] = None,
    network: Annotated[list[str] | None, _repeatable("HOST", "Also let it reach this.")] = None,
    env: Annotated[
        list[str] | None, _repeatable("NAME[=VALUE]", "Set a variable, or pass yours on.")
    ] = None,
    timeout: Timeout = None,
    client: ClientName = None,
    project: Project = None,
    explain: Explain = False,
    as_json: Json = False,
) -> None:
    """Run one command in a fresh sandbox.

    Its input, output, signals and exit status pass through. If sandboxd itself fails or refuses,
    the status is 125.
    """
    lists = (read or [], write or [], network or [], env or [])
    _run.run(_run.Options(command, profile, *lists, timeout, client, project, explain, as_json))
