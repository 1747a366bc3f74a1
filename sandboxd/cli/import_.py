"""`sandboxd import`."""

import json
import os
import shlex
from contextlib import ExitStack
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandboxd.base.errors import RequestError, SandboxdError
from sandboxd.base.paths import Dirs
from sandboxd.cli._options import Json, repeatable
from sandboxd.cli._output import print_json, printable_lines, warn

if TYPE_CHECKING:
    from sandboxd.admin.importing.draft import Draft
    from sandboxd.admin.importing.takeover import Plan

app = typer.Typer()


@app.command()
def import_(
    file: Annotated[
        Path | None,
        typer.Argument(help="A host's config. By default, all that are in the usual places."),
    ] = None,
    write: Annotated[bool, typer.Option("--write", help="Do it, keeping a backup.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Give the servers back.")] = False,
    skip: Annotated[list[str] | None, repeatable("NAME", "Leave this server as it is.")] = None,
    ask: Annotated[bool, typer.Option(help="Have destructive calls wait for approval.")] = True,
    as_json: Json = False,
) -> None:
    """Move an MCP host's servers into sandboxes. Without --write, only show how.

    Reads the configs of Claude Desktop, Claude Code, Cursor, VS Code, Codex and Gemini CLI.
    """
    from sandboxd.admin.importing import hosts, takeover
    from sandboxd.admin.importing.draft import Draft
    from sandboxd.admin.importing.host_file import HostFile
    from sandboxd.parsing.suggestions import suggest

    dirs, home = Dirs.find(), Path.home().resolve()
    if undo:
        if write or file is None:
            raise RequestError("--undo needs the file that was imported, and no --write")
        lines: list[str] = []
        takeover.take_back(_absolute(file), Draft(dirs, str(home)), lines.append)
        _say(json.dumps({"undone": lines}) if as_json else "\n".join(lines))
        return
    paths = [_absolute(file)] if file else hosts.find(home, Path.cwd())
    if not paths:
        raise RequestError("found no MCP host's config; name the file")
    files = [HostFile(path, home) for path in paths]
    names = {entry.name for one in files for entry in one.entries.values()}
    if unknown := next((name for name in skip or () if name not in names), None):
        raise RequestError(f"--skip: no server is called {unknown!r}{suggest(unknown, names)}")
    if file and not names:
        raise RequestError(f"{file}: has no server under `mcpServers`, `servers` or `mcp_servers`")
    draft, plans = Draft(dirs, str(home)), []
    for one in files:
        plans.append(made := takeover.plan(one, draft, skip or (), ask=ask))
        if not as_json:
            _say(_describe(made, dirs))
    backups = _write(plans, draft) if write else {}
    if as_json:
        print_json({"files": [_as_json(made, backups.get(made.file.path)) for made in plans]})
    elif backups:
        for path, backup in backups.items():
            _say(f"Rewrote {path}. The original is in {backup}.")
        _say("Restart the host. `sandboxd import --undo FILE` takes this back.")
    elif any(made.changes for made in plans):
        _say("Nothing was written. Add --write to do this.")
    else:
        _say("Nothing to import.")


def _write(plans: "list[Plan]", draft: "Draft") -> dict[Path, Path]:
    """Nothing is rewritten unless every server starts."""
    from sandboxd.admin.importing import takeover
    from sandboxd.cli._adding import ask_secret, started

    failed = [location[-1] for made in plans for location in made.failed]
    with ExitStack() as undo:
        if not failed:
            draft.keep_secrets(undo, ask_secret)
            for made in plans:
                for location, addition in made.additions.items():
                    try:
                        started(draft, addition.name)
                    except SandboxdError as error:
                        warn(f"{location[-1]}: {error}")
                        failed.append(location[-1])
        if failed:
            raise RequestError(
                "nothing was written. To import the rest, add "
                + " ".join(f"--skip {shlex.quote(name)}" for name in dict.fromkeys(failed))
                + ". To grant a server more, `sandboxd add` it under the same name first"
            )
        backups = {}
        for made in plans:
            if made.changes:
                backups[made.file.path] = takeover.carry_out(made, draft, undo)
                undo.pop_all()
    return backups


def _describe(made: "Plan", dirs: Dirs) -> str:
    from sandboxd.admin.importing.draft import shown

    parts = [f"{made.file.path} ({made.file.host.title})"]
    for location, addition in made.additions.items():
        lines = [shown(addition.tables) or f"# The config has it already, as {addition.name}.\n"]
        lines += [f"# {path.name} moves to {path}\n" for path in addition.files if addition.tables]
        lines += [f"# Note: {note}.\n" for note in addition.notes]
        lines.append(f"# The host's entry: {json.dumps(made.changes[location])}")
        parts.append(f"{location[-1]}: to add to {dirs.config}\n" + indent("".join(lines), "    "))
    if made.client_tables:
        parts.append("Who may call them\n" + indent(shown(made.client_tables).rstrip(), "    "))
    elif made.client:
        parts.append(f"[clients.{made.client}] will allow them.")
    if denying := dict.fromkeys(name for names in made.hidden.values() for name in names):
        tables = ", ".join(f"[clients.{name}]" for name in denying)
        parts.append(f"They are added to `deny` in {tables}, so that no other entry offers them.")
    others = [f"{at[-1]}: left alone, as {why}" for at, why in made.left_alone.items()]
    others += [f"{at[-1]}: cannot be imported: {why}" for at, why in made.failed.items()]
    return "\n\n".join([*parts, *filter(None, ["\n".join(others)])]) + "\n"


def _as_json(made: "Plan", backup: Path | None) -> dict[str, Any]:
    from sandboxd.admin.importing.draft import masked

    return {
        "path": str(made.file.path),
        "host": made.file.host.client,
        "servers": [
            {"name": at[-1], "server": one.name, "config": masked(one.tables)}
            | {"entry": made.changes[at], "notes": one.notes}
            for at, one in made.additions.items()
        ],
        "clients": made.client_tables.get("clients", {}),
        "denied_to": made.hidden,
        "left_alone": [{"name": at[-1], "reason": why} for at, why in made.left_alone.items()],
        "failed": [{"name": at[-1], "reason": why} for at, why in made.failed.items()],
        "backup": backup and str(backup),
    }


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path.expanduser()))


def _say(text: str) -> None:
    print(printable_lines(text), flush=True)
