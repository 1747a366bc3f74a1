"""`sandboxd changes`."""

import os
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer

from sandboxd.base.paths import Dirs
from sandboxd.base.text import printable
from sandboxd.changes import apply as applying
from sandboxd.changes.model import Change, State
from sandboxd.changes.store import ChangeStore
from sandboxd.cli._diff import hunks
from sandboxd.cli._options import Json, list_by_default
from sandboxd.cli._output import DIFF_COLOURS, print_json, print_table, printable_lines
from sandboxd.cli._times import local, timestamp

app = typer.Typer(help="Review, apply or discard writes that `overlay` held back.")

CallId = Annotated[str, typer.Argument(metavar="CALL_ID", help="As in the call's report.")]

_MAX_DIFFED = 1 << 20


def list_(as_json: Json = False) -> None:
    """List the pending change sets."""
    when = timestamp if as_json else local
    rows = [
        (one.call_id, when(one.created), one.client, one.tool, len(one.visible()), one.trees)
        for one in _store().all()
    ]
    if as_json:
        keys = ("call_id", "created", "client", "tool", "changes", "trees")
        print_json([dict(zip(keys, row, strict=True)) for row in rows])
    elif rows:
        header = ("CALL", "CREATED", "CLIENT", "TOOL", "CHANGES", "TREES")
        print_table(header, [(*row[:-1], " ".join(row[-1])) for row in rows])
    else:
        print("No changes are pending.")


list_by_default(app, list_)


@app.command()
def show(call_id: CallId, as_json: Json = False) -> None:
    """Print what `apply` would do, as a diff."""
    store = _store()
    sets = store.with_parents(call_id)
    changes = [change for change in applying.combine(sets) if change.action]
    flagged = set(applying.auto_executed_paths(changes))
    includes = [one.call_id for one in sets[:-1]]
    if as_json:
        listed = [
            _data(change, store) | {"host_executes": change.absolute in flagged}
            for change in changes
        ]
        print_json({"call_id": call_id, "includes": includes, "changes": listed})
        return
    if includes:
        print(f"With the pending changes that this call saw: {' '.join(includes)}")
    for change in changes:
        typer.secho(f"{change.action} {printable(change.absolute)}{_kind(change)}", bold=True)
        warning = ["! programs outside the sandbox run this"] if change.absolute in flagged else []
        for mark, lines in groupby([*warning, *_diff(change, store)], lambda line: line[:1]):
            typer.secho("\n".join(map(printable_lines, lines)), fg=DIFF_COLOURS.get(mark))


@app.command()
def apply(
    call_id: CallId,
    allow_executed: Annotated[
        bool,
        typer.Option("--allow-executed", help="Also files that run by themselves, like git hooks."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Write the changes to the real files, with any pending ones that the call saw."""
    applied = [one.call_id for one in applying.apply(_store(), call_id, allow_executed)]
    print_json({"applied": applied}) if as_json else print(f"Applied {', '.join(applied)}.")


@app.command()
def discard(call_id: CallId, as_json: Json = False) -> None:
    """Drop the changes, and those of later calls that saw them."""
    dropped = _store().discard(call_id)
    print_json({"discarded": dropped}) if as_json else print(f"Discarded {', '.join(dropped)}.")


def _store() -> ChangeStore:
    return ChangeStore(Dirs.find().state)


def _data(change: Change, store: ChangeStore) -> dict[str, Any]:
    state = change.after or change.before
    assert state
    about = {"path": change.absolute, "action": change.action, "kind": state.kind}
    return about | {"mode": f"{state.mode:03o}", "diff": "\n".join(_diff(change, store))}


def _kind(change: Change) -> str:
    """Describes a change of file type or mode, which a diff would not show."""
    before, after = (s and f"{s.kind} {s.mode:03o}" for s in (change.before, change.after))
    shown = " -> ".join(filter(None, dict.fromkeys((before, after))))
    return "" if before == after or shown == "file 644" else f" ({shown})"


def _diff(change: Change, store: ChangeStore) -> list[str]:
    try:
        old = _content(change.before, Path(change.absolute))
        new = _content(change.after, store.directory / change.content)
    except OSError as error:
        return [f"(cannot be compared: {error.strerror})"]
    except ValueError:
        return ["(binary, or over 1 MiB)"]
    name, lines = printable(change.absolute), hunks(old, new)
    return [f"--- {name}", f"+++ {name}", *lines] if lines else []


def _content(state: State | None, path: Path) -> bytes:
    if state and state.kind == "link":
        return f"link to {printable(os.readlink(path))}\n".encode()
    if not state or state.kind != "file":
        return b""
    with open(os.open(path, os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        content = file.read(_MAX_DIFFED + 1)
    if len(content) > _MAX_DIFFED or b"\0" in content:
        raise ValueError
    return content
