"""The command line: one file per command group, which parses, calls and prints.

Every module here whose name has no leading underscore is a command, and exposes a typer `app`.
It is imported only when that command runs, or when help or completion lists the commands.
A trailing underscore is dropped from the name, so `import_.py` is `sandboxd import`.
"""

import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from sandboxd.cli._output import warn
from sandboxd.errors import SandboxdError


class _Commands(Mapping[str, Any]):
    def __init__(self) -> None:
        stems = (name[:-3] for name in sorted(os.listdir(__path__[0])) if name.endswith(".py"))
        self._modules = {s.rstrip("_").replace("_", "-"): s for s in stems if s[0].isalpha()}

    def __getitem__(self, name: str) -> Any:
        app = importlib.import_module(f"{__name__}.{self._modules[name]}").app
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


def main() -> None:
    try:
        typer.main.get_command(_app).main(prog_name="sandboxd")
    except SandboxdError as error:
        warn(str(error))
        sys.exit(1)
