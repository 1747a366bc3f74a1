"""`sandboxd run`."""

import os
import signal
import sys
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from sandboxd.cli._calling import ClientName, Explain, Project, Timeout, print_notes, seconds
from sandboxd.cli._output import Json, print_json, warn
from sandboxd.errors import RequestError, SandboxdError

app = typer.Typer()

# As with env, timeout and docker run, so that it is not taken for the command's own status.
OWN_FAILURE = 125


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            error.exit_code = OWN_FAILURE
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
    _fill_closed_streams()
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from sandboxd.client import requests
    from sandboxd.client.attached import AttachedCommand, die_of

    try:
        options = requests.RunOptions(
            profile=profile,
            read=read or (),
            write=write or (),
            network=network or (),
            env=dict(map(_variable, env or ())),
            timeout=seconds(timeout),
            explain=explain,
        )
        request = requests.command(requests.caller(client, project), command, options)
        attached = AttachedCommand(request)
        result = attached.run(capture=as_json)
    except SandboxdError as error:
        warn(str(error))
        sys.exit(OWN_FAILURE)
    with suppress(BrokenPipeError):
        if as_json:
            streams = {"stdout": result.stdout, "stderr": result.stderr}
            texts = {name: data.decode(errors="replace") for name, data in streams.items()}
            print_json(texts | {"report": result.report.to_json()})
            sys.stdout.flush()
        else:
            print_notes(result.report)
    status = OWN_FAILURE if result.exit_code is None else result.exit_code
    if status - 128 in attached.signals:
        die_of(status - 128)
    # Tearing down the interpreter and gRPC would take longer than the call did.
    os._exit(status)


def _variable(setting: str) -> tuple[str, str]:
    name, has_value, value = setting.partition("=")
    if not has_value and name not in os.environ:
        raise RequestError(f"--env {name}: there is no such variable; write {name}=VALUE")
    return name, value if has_value else os.environ[name]


def _fill_closed_streams() -> None:
    """Or the connection to the daemon could become this process's input or output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)
    sys.stdout = sys.stdout or open(1, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(2, "w")  # noqa: SIM115
