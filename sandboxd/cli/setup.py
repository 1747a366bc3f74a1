"""`sandboxd setup`."""

import json
import os
import sys
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Annotated

import typer

from sandboxd.base.errors import RequestError
from sandboxd.base.paths import Dirs
from sandboxd.cli._options import Yes, repeatable
from sandboxd.cli._output import say, warn

if TYPE_CHECKING:
    from sandboxd.admin.setup.edits import Edit
    from sandboxd.admin.setup.hosts import Installed
    from sandboxd.admin.setup.plan import Plan

app = typer.Typer()

_SHELL = """\
The shell can change the project that the host is started in, run your programs, and download from
your package registries. It asks you about any other hostname, and sees none of your other files."""


@app.command()
def setup(
    host: Annotated[
        list[str] | None, repeatable("NAME", "Only this host, such as claude-code or codex.")
    ] = None,
    skip: Annotated[list[str] | None, repeatable("NAME", "Do not import this server.")] = None,
    project: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The project of a host that has none, as Claude Desktop."),
    ] = None,
    disable_host_shell: Annotated[
        bool | None,
        typer.Option(
            "--disable-host-shell/--keep-host-shell",
            help="Whether to turn off each host's own shell. Asked if absent; --yes keeps it.",
            show_default=False,
        ),
    ] = None,
    yes: Yes = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what it would do.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Take back all that it has done.")] = False,
) -> None:
    """Give each MCP host a sandboxed shell in its project, and sandbox the host's servers.

    Shows what it would change, and asks first.
    """
    from sandboxd.admin.setup.plan import make_plan
    from sandboxd.admin.setup.record import Setup
    from sandboxd.cli._importing import check_skipped, write_plans

    dirs, home = Dirs.find(), Path.home().resolve()
    record = Setup(dirs, home)
    if undo:
        if host or skip or project or dry_run or disable_host_shell is not None:
            raise RequestError("--undo takes back everything, and goes with no other option")
        record.undo(say)
        return say("Restart your hosts.")
    found = _hosts(home, host or [])
    if project and not (project := Path(os.path.abspath(project.expanduser()))).is_dir():
        raise RequestError(f"--project: {project} is not a directory")

    plan = make_plan(found, dirs, home, project, skip or [])
    check_skipped((one.file for one in plan.imports), skip or [])
    shells = {one.installed.host.title: one.shell_off for one in plan.hosts if one.shell_off}
    _show(plan, {} if disable_host_shell is False else shells, bool(disable_host_shell))
    has_work = plan.edits or any(one.changes for one in plan.imports)
    if dry_run:
        return say("Nothing was written.")
    if (has_work or (shells and disable_host_shell)) and not yes and not _agrees("Do this?"):
        warn("nothing was changed")
        raise typer.Exit(1)
    for _, backup in write_plans(plan.imports, plan.editor):
        record.note_import(backup)
    record.apply(plan.edits)
    if shells and disable_host_shell is None and not yes and (has_work or sys.stdin.isatty()):
        question = f"Also turn off the host's own unconfined shell, in {', '.join(shells)}?"
        disable_host_shell = _agrees(question)
    if disable_host_shell:
        record.apply(list(shells.values()))
    elif shells:
        say(f"The model can still use the host's own unconfined shell, in {', '.join(shells)}.")
        say("`sandboxd setup --disable-host-shell` turns it off.")
    if has_work or (shells and disable_host_shell):
        say("Done. Restart your hosts. `sandboxd setup --undo` takes this back.")
    else:
        say("Nothing was changed.")
    raise typer.Exit(1 if plan.problems or any(one.failed for one in plan.imports) else 0)


def _hosts(home: Path, wanted: list[str]) -> "list[Installed]":
    from sandboxd.admin.importing.hosts import HOSTS
    from sandboxd.admin.setup import hosts

    found = hosts.find(home)
    names = list(dict.fromkeys(one.host.client for one in found))
    if not found:
        raise RequestError(
            f"found none of {', '.join(host.title for host in HOSTS)}; "
            "start yours once, or have it run `sandboxd mcp --profile project --keep`"
        )
    if unknown := [name for name in wanted if name not in names]:
        raise RequestError(f"--host: {unknown[0]!r} was not found; there is {', '.join(names)}")
    return [one for one in found if one.host.client in (wanted or names)]


def _show(plan: "Plan", shells: "dict[str, Edit]", is_decided: bool) -> None:
    from sandboxd.cli._importing import describe

    for one in plan.imports:
        if one.changes or one.failed:
            say(describe(one, plan.editor.dirs))
    if plan.config:
        say("sandboxd's config\n" + indent("\n".join(map(_edit, plan.config)), "    ") + "\n")
    for host in plan.hosts:
        title = host.installed.host.title
        lines = [_edit(host.entry) if host.entry else "It has its shell already."]
        if off := shells.get(title):
            lines.append(f"To turn off its own shell{'' if is_decided else ', if you wish'}:")
            lines.append(_edit(off))
        lines += [f"Note: {note}." for note in host.notes]
        say(f"{title}\n" + indent("\n".join(lines), "    ") + "\n")
    if plan.edits:
        say(_SHELL + "\n")
    for problem in plan.problems:
        warn(f"left alone: {problem}")


def _edit(edit: "Edit") -> str:
    value = edit.value
    for key in ("env", "environment"):
        if isinstance(value, dict) and key in value:  # the user's own may hold tokens
            value = value | {key: dict.fromkeys(value[key], "...")}
    verb = "gets" if edit.is_item else "="
    return f"{edit.path}: {'.'.join(edit.key)} {verb} {json.dumps(value, ensure_ascii=False)}"


def _agrees(question: str) -> bool:
    if not sys.stdin.isatty():
        raise RequestError("nothing was changed; run this on a terminal, or add --yes")
    return typer.confirm(question, default=False)
