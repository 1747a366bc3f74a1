"""`sandboxd inventory`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from sandboxd.base.errors import RequestError
from sandboxd.base.text import printable
from sandboxd.cli._options import Json, repeatable
from sandboxd.cli._output import print_json, print_table

app = typer.Typer()

UNSANDBOXED, INCOMPLETE = 10, 11


@app.command()
def inventory(
    search: Annotated[
        list[Path] | None, repeatable("DIR", "Look for projects here, besides the home directory.")
    ] = None,
    depth: Annotated[
        int, typer.Option(min=0, max=64, metavar="N", help="How deep to look for projects.")
    ] = 4,
    as_json: Json = False,
) -> None:
    """List every server that your MCP hosts would start, and what was not searched.

    Starts nothing. Exits with 10 if a server runs without sandboxd, or else with 11 if a config
    could not be read.
    """
    from sandboxd.admin.importing import hosts, unsandboxed
    from sandboxd.audit.origin import machine, user

    if missing := next((one for one in search or () if not one.is_dir()), None):
        raise RequestError(f"--search {missing}: no such directory")
    roots = [one.absolute() for one in search or ()]
    found = unsandboxed.inventory(Path.home(), hosts.current_project(), roots, depth)
    count = sum(one.status == "unsandboxed" for one in found.servers)
    if as_json:
        print_json({"machine": machine(), "user": user(), "unsandboxed": count} | asdict(found))
    else:
        rows = [(s.status, s.host, s.name, s.config, s.target) for s in found.servers]
        if rows:
            print_table(("STATUS", "HOST", "SERVER", "CONFIG", "RUNS"), rows)
        print(f"{count} of {len(rows)} servers run without sandboxd.")
        for one in found.unreadable:
            print(printable(f"Not read: {one.problem}"))
        print("Not searched:", *(f"  {printable(line)}" for line in found.not_searched), sep="\n")
    raise typer.Exit(UNSANDBOXED if count else INCOMPLETE if found.unreadable else 0)
