"""`sandboxd pins`."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from sandboxd.base.errors import RequestError
from sandboxd.base.text import printable
from sandboxd.cli._diff import hunks
from sandboxd.cli._options import Json, Project, Yes, list_by_default
from sandboxd.cli._output import DIFF_COLOURS, print_json, print_table, warn
from sandboxd.cli._trust import confirm, trust_service, word
from sandboxd.client.requests import caller
from sandboxd.rpc.v1.trust_pb2 import AcceptPinsRequest, ListPinsRequest, PinChange, PinnedServer

app = typer.Typer(help="Review and accept changes in what servers offer.")


def list_(project: Project = None, as_json: Json = False) -> None:
    """List the servers, and how many definitions differ from their pins."""
    rows = [
        (one.name, one.pinned_tools, len(one.changes), one.problem or None)
        for one in _servers(None, project)
    ]
    if as_json:
        keys = ("server", "pinned_tools", "changes", "problem")
        print_json([dict(zip(keys, row, strict=True)) for row in rows])
    elif rows:
        print_table(("SERVER", "PINNED", "CHANGES", "PROBLEM"), rows)
    else:
        print("No server is pinned.")


list_by_default(app, list_)


@app.command()
def diff(
    server: Annotated[str | None, typer.Argument(help="By default, every server.")] = None,
    project: Project = None,
    as_json: Json = False,
) -> None:
    """Show what has changed since it was pinned."""
    servers = _servers(server, project)
    changes = [change for one in servers for change in one.changes]
    problems = [f"{one.name}: {one.problem}" for one in servers if one.problem]
    if as_json:
        print_json([_data(change) for change in changes])
    elif changes:
        _show(changes)
    elif not problems:
        print("Nothing has changed.")
    if problems:
        warn("\n".join(problems))
        raise typer.Exit(1)


@app.command()
def accept(
    server: Annotated[str, typer.Argument(help="A server in the config.")],
    tools: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TOOL]...", help="As the diff names them. By default, all."),
    ] = None,
    project: Project = None,
    yes: Yes = False,
) -> None:
    """Show a server's changes, ask, and pin them."""
    (found,) = _servers(server, project)
    if found.problem:
        raise RequestError(f"{found.name}: {found.problem}")
    names = [change.name for change in found.changes]
    if unknown := [name for name in tools or () if name not in names]:
        raise RequestError(f"{unknown[0]!r} has not changed; these have: {names}")
    if not (changes := [one for one in found.changes if not tools or one.name in tools]):
        print("Nothing has changed.")
        return
    _show(changes)
    if not yes:
        confirm("Trust these?")
    with trust_service() as service:
        service.AcceptPins(AcceptPinsRequest(caller=caller(None, project), changes=changes))
    print("Accepted.")


def _servers(server: str | None, project: str | None) -> Sequence[PinnedServer]:
    name = "" if server is None else word(server)
    with trust_service() as service:
        return service.ListPins(ListPinsRequest(caller=caller(None, project), server=name)).servers


def _show(changes: Sequence[PinChange]) -> None:
    for change in changes:
        typer.secho(printable(f"{change.server}: {change.name} ({_kind(change)})"), bold=True)
        for sentence in change.breaks:
            typer.secho(f"BREAKS CALLERS: {printable(sentence)}", fg="yellow")
        for line in hunks(_pretty(change.pinned_json), _pretty(change.offered_json))[1:]:
            typer.secho("  ..." if line[0] == "@" else line, fg=DIFF_COLOURS.get(line[0]))
        print()


def _pretty(definition: bytes) -> bytes:
    """Indents a definition in ASCII, so that no character can hide or pass for another."""
    return json.dumps(json.loads(definition), indent=2).encode() + b"\n" if definition else b""


def _kind(change: PinChange) -> str:
    return "new" if not change.pinned_json else "changed" if change.offered_json else "removed"


def _data(change: PinChange) -> dict[str, Any]:
    return {
        "server": change.server,
        "name": change.name,
        "change": _kind(change),
        "pinned": json.loads(change.pinned_json or "null"),
        "offered": json.loads(change.offered_json or "null"),
        "breaks": list(change.breaks),
    }
