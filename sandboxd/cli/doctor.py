"""`sandboxd doctor`."""

import textwrap
from dataclasses import asdict

import typer

from sandboxd.base.paths import Dirs
from sandboxd.cli._options import Json
from sandboxd.cli._output import print_json, printable_lines

app = typer.Typer()

_COLOURS = {"ok": "green", "note": None, "warning": "yellow", "failed": "red"}


@app.command()
def doctor(as_json: Json = False) -> None:
    """Show what this machine enforces, and how to add what is missing.

    Builds a sandbox on each back end, and lists the MCP servers that still run unsandboxed.
    Exits with 1 if a check failed.
    """
    from sandboxd.admin.doctor import examine

    found = examine(Dirs.find())
    if as_json:
        print_json(asdict(found))
    else:
        print(f"sandboxd {found.version}, Python {found.python}, Linux {found.kernel}\n")
        for check in found.checks:
            text = printable_lines(check.detail + (f"\nfix: {check.fix}" if check.fix else ""))
            typer.secho(f"{check.status:9}", fg=_COLOURS[check.status], nl=False)
            typer.echo(f"{check.name:11}{textwrap.indent(text, ' ' * 20).lstrip()}")
    if any(check.status == "failed" for check in found.checks):
        raise typer.Exit(1)
