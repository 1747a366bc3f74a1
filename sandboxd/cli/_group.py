"""Finds the commands, and imports only the one that runs."""

import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from sandboxd.base.errors import HostError
from sandboxd.base.locations import require_linux

_WITH_A_REMOTE_DAEMON = ("run", "call", "tools", "mcp")


def _only_on_linux() -> typer.Typer:
    any_words = {"ignore_unknown_options": True, "allow_extra_args": True}
    (app := typer.Typer()).command(help="Only on Linux.", context_settings=any_words)(require_linux)
    return app


class _Commands(Mapping[str, Any]):
    def __init__(self) -> None:
        stems = (
            name[:-3]
            for name in sorted(os.listdir(os.path.dirname(__file__)))
            if name.endswith(".py")
        )
        self._modules = {s.rstrip("_").replace("_", "-"): s for s in stems if s[0].isalpha()}

    def __getitem__(self, name: str) -> Any:
        module = f"{__package__}.{self._modules[name]}"
        is_usable = sys.platform == "linux" or name in _WITH_A_REMOTE_DAEMON
        app = importlib.import_module(module).app if is_usable else _only_on_linux()
        app.rich_markup_mode = None
        command = typer.main.get_command(app)
        command.name = name
        # Completion is installed once, from the top.
        command.params = [p for p in command.params if not str(p.name).endswith("_completion")]
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)


class _Group(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        settings["commands"] = _Commands()
        super().__init__(**settings)

    def list_commands(self, ctx: Any) -> list[str]:
        return list(self.commands)


_app = typer.Typer(
    cls=_Group,
    no_args_is_help=True,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"sandboxd {version('sandboxd')}")
        raise typer.Exit


@_app.callback()
def _top(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run each MCP tool call, or any command, in a fresh Linux sandbox."""


def command() -> Any:
    return typer.main.get_command(_app)


def run() -> None:
    """Raises SandboxdError, also for a failed syscall that no command expected."""
    try:
        try:
            command().main(prog_name="sandboxd")
        finally:
            sys.stdout.flush()
    except OSError as error:
        if not error.errno:
            raise
        # Or Python would try the same output again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):
            sys.exit(1)  # quietly, as typer does
        if isinstance(error, FileNotFoundError) and not error.filename:  # from getcwd
            raise HostError("the current directory has been deleted; change to another") from None
        where = f"{error.filename}: " if error.filename else ""
        raise HostError(f"{where}{error.strerror}") from None
