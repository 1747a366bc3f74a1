"""The options that several commands have in common."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer

from sandboxd.base.errors import RequestError


def repeatable(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{text} May be repeated.")


Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Use this config, not your own.")
]
ClientName = Annotated[
    str | None,
    typer.Option("--client", metavar="NAME", help="Act as this client of the config."),
]
Project = Annotated[
    str | None,
    typer.Option(
        metavar="DIR",
        help="What {project} stands for. By default $CLAUDE_PROJECT_DIR, or the current directory.",
    ),
]
Explain = Annotated[
    bool, typer.Option("--explain", help="Also name the files that were refused. Slower.")
]
Timeout = Annotated[
    str | None,
    typer.Option(metavar="DURATION", help="Stop it sooner than the profile would, such as 10s."),
]
Read = Annotated[list[str] | None, repeatable("PATH", "Also let it read this.")]
Write = Annotated[list[str] | None, repeatable("PATH", "Also let it write this.")]
Network = Annotated[list[str] | None, repeatable("HOST", "Also let it reach this.")]
Publish = Annotated[
    list[str] | None,
    repeatable("[OUTSIDE:]PORT", "Let this machine reach a port inside, on its loopback."),
]
Env = Annotated[list[str] | None, repeatable("NAME[=VALUE]", "Set a variable, or pass yours on.")]


_REMOTE = {
    "address": ("HOST:PORT", "Use the daemon there."),
    "token_file": ("FILE", "The token for it, in place of $SANDBOXD_TOKEN."),
    "ca": ("FILE", "The authority of its certificate."),
    "certificate": ("FILE", "A client certificate for it."),
    "key": ("FILE", "That certificate's private key."),
    "server_name": ("NAME", "The name in its certificate, if not HOST."),
}


def with_remote_options(command: Callable[..., None]) -> Callable[..., None]:
    """Declares the options for a remote daemon, which the command gets as its `**remote`."""
    *parameters, _ = inspect.signature(command).parameters.values()
    for name, (metavar, text) in _REMOTE.items():
        flag, default = f"--{name.replace('_', '-')}", f"By default $SANDBOXD_{name.upper()}."
        option = Annotated[
            str | None, typer.Option(flag, metavar=metavar, help=f"{text} {default}")
        ]
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=option))
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


def list_by_default(app: typer.Typer, list_: Callable[..., None]) -> None:
    """Gives a group the command `list`, which also runs when none is named."""
    app.command("list")(list_)

    @app.callback(invoke_without_command=True)
    def group(context: typer.Context, as_json: Json = False) -> None:
        if not context.invoked_subcommand:
            list_(as_json=as_json)
        elif as_json:
            raise RequestError(f"put options after `{context.invoked_subcommand}`")
