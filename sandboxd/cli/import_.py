"""`sandboxd import`."""

import json
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandboxd.base.errors import ConfigError, RequestError
from sandboxd.base.paths import Dirs
from sandboxd.cli._options import Json, repeatable
from sandboxd.cli._output import print_json, say

if TYPE_CHECKING:
    from sandboxd.admin.importing.importer import ImportPlan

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
    yes: Annotated[
        bool,
        typer.Option("--yes", "-y", help="Allow the hosts and paths that a trial start asks for."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Move an MCP host's servers into sandboxes. Without --write, only show how.

    Reads the configs of Claude Desktop, Claude Code, Cursor, VS Code, Codex, Gemini CLI,
    Windsurf, Zed, Cline, OpenCode and Copilot CLI.
    """
    from sandboxd.admin.importing import hosts, importer
    from sandboxd.admin.importing.config_editor import ConfigEditor
    from sandboxd.admin.importing.host_config import HostConfig
    from sandboxd.cli._importing import check_skipped, describe, write_plans

    dirs, home = Dirs.find(), Path.home().resolve()
    if undo:
        if write or file is None:
            raise RequestError("--undo needs the file that was imported, and no --write")
        lines: list[str] = []
        importer.undo_import(_absolute(file), ConfigEditor(dirs, str(home)), lines.append)
        say(json.dumps({"undone": lines}) if as_json else "\n".join(lines))
        return
    paths = [_absolute(file)] if file else hosts.find(home, Path.cwd())
    if not paths:
        raise RequestError("found no MCP host's config; name the file")
    files, unreadable = [], []
    for path in paths:
        try:
            files.append(HostConfig(path, home))
        except ConfigError as error:  # one host's broken file does not hold back the others
            if len(paths) == 1:
                raise
            unreadable.append(str(error))
    files = [one for one in files if one.entries or file]
    check_skipped(files, skip or ())
    if file and not files[0].entries:
        raise RequestError(f"{file}: has no server under `mcpServers`, `servers` or `mcp_servers`")
    editor, plans = ConfigEditor(dirs, str(home)), []
    for one in files:
        plans.append(plan := importer.make_plan(one, editor, skip or (), ask=ask))
        if not as_json:
            say(describe(plan, dirs))
    backups = dict(write_plans(plans, editor, yes=yes)) if write else {}
    if as_json:
        print_json({"files": [_as_json(plan, backups.get(plan.file.path)) for plan in plans]})
    elif backups:
        for path, backup in backups.items():
            say(f"Rewrote {path}. The original is in {backup}.")
        say("Restart the host. `sandboxd import --undo FILE` takes this back.")
    elif any(plan.changes for plan in plans):
        say("Nothing was written. Add --write to do this.")
    elif not any(plan.failed for plan in plans):
        say("Nothing to import.")
    if unreadable:
        raise ConfigError("\n".join(unreadable))
    if write and (failed := dict.fromkeys(at[-1] for plan in plans for at in plan.failed)):
        raise RequestError(
            f"not imported: {', '.join(failed)}. To grant a server more, `sandboxd add` it under "
            "the same name, and import again. To leave it alone, add "
            + " ".join(f"--skip {shlex.quote(name)}" for name in failed)
        )


def _as_json(plan: "ImportPlan", backup: Path | None) -> dict[str, Any]:
    from sandboxd.admin.importing.config_editor import masked

    return {
        "path": str(plan.file.path),
        "host": plan.file.host.client,
        "servers": [
            {"name": at[-1], "server": one.name, "config": masked(one.tables)}
            | {"entry": plan.changes[at], "notes": one.notes}
            for at, one in plan.additions.items()
        ],
        "clients": plan.client_tables.get("clients", {}),
        "denied_to": plan.hidden,
        "left_alone": [{"name": at[-1], "reason": why} for at, why in plan.skipped.items()],
        "failed": [{"name": at[-1], "reason": why} for at, why in plan.failed.items()],
        "backup": backup and str(backup),
    }


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path.expanduser()))
