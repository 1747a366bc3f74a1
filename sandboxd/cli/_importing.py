"""What `add`, `import` and `setup` share: showing a plan, trying its servers, and asking."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from getpass import getpass
from pathlib import Path
from textwrap import indent

import typer

from sandboxd.admin.importing import importer
from sandboxd.admin.importing.config_editor import ConfigEditor, masked_toml
from sandboxd.admin.importing.host_config import HostConfig
from sandboxd.admin.importing.importer import ImportPlan
from sandboxd.admin.importing.trials import Trials
from sandboxd.base.errors import RequestError, SandboxdError
from sandboxd.base.paths import Dirs
from sandboxd.base.text import printable
from sandboxd.cli._output import counted, print_progress, warn
from sandboxd.parsing.suggestions import suggest
from sandboxd.servers.remote.errors import LoginNeededError, login_command


def try_server(editor: ConfigEditor, name: str) -> int:
    """Starts a server once, printing progress. Returns its number of tools."""
    if isinstance(outcome := _outcomes(editor, [name], yes=False)[name], SandboxdError):
        raise outcome
    return outcome


def check_skipped(files: Iterable[HostConfig], skip: Iterable[str]) -> None:
    names = {entry.name for file in files for entry in file.entries.values()}
    if unknown := next((name for name in skip if name not in names), None):
        raise RequestError(f"--skip: no server is called {unknown!r}{suggest(unknown, names)}")


def describe(plan: ImportPlan, dirs: Dirs) -> str:
    parts = [f"{plan.file.path} ({plan.file.host.title})"]
    for location, addition in plan.additions.items():
        lines = [
            masked_toml(addition.tables) or f"# The config has it already, as {addition.name}.\n"
        ]
        lines += [f"# {path.name} moves to {path}\n" for path in addition.files if addition.tables]
        lines += [f"# Note: {note}.\n" for note in addition.notes]
        lines.append(f"# The host's entry: {json.dumps(plan.changes[location])}")
        parts.append(f"{location[-1]}: to add to {dirs.config}\n" + indent("".join(lines), "    "))
    if plan.client_tables:
        parts.append(
            "Who may call them\n" + indent(masked_toml(plan.client_tables).rstrip(), "    ")
        )
    elif plan.client:
        parts.append(f"[clients.{plan.client}] will allow them.")
    if denying := dict.fromkeys(name for names in plan.hidden.values() for name in names):
        tables = ", ".join(f"[clients.{name}]" for name in denying)
        parts.append(f"They are added to `deny` in {tables}, so that no other entry offers them.")
    others = [f"{at[-1]}: left alone, as {why}" for at, why in plan.skipped.items()]
    others += [f"{at[-1]}: cannot be imported: {why}" for at, why in plan.failed.items()]
    return "\n\n".join([*parts, *filter(None, ["\n".join(others)])]) + "\n"


def write_plans(
    plans: Sequence[ImportPlan], editor: ConfigEditor, *, yes: bool = False
) -> Iterator[tuple[Path, Path]]:
    """Imports the servers that start in their sandboxes. Yields each file with its backup."""
    with ExitStack() as undo:
        try:
            editor.write_secrets(undo, ask_secret)
        except RequestError as error:
            raise RequestError(f"{error}, or leave that server out with --skip") from None
        names = [addition.name for plan in plans for addition in plan.additions.values()]
        outcomes = _outcomes(editor, names, yes=yes)
        failed = {name: one for name, one in outcomes.items() if isinstance(one, SandboxdError)}
        for name, why in failed.items():
            warn(f"{name} is left as it is, outside a sandbox: {why}")
        importer.leave_out(plans, editor, failed)
        for plan in plans:
            if plan.changes:
                backup = importer.apply(plan, editor, undo)
                undo.pop_all()
                yield plan.file.path, backup


def _outcomes(
    editor: ConfigEditor, names: list[str], *, yes: bool
) -> dict[str, int | SandboxdError]:
    def progress(name: str, line: str) -> None:
        print_progress(f"{name}: {line}")

    def confirm(name: str, question: str) -> bool:
        if yes or not sys.stdin.isatty():
            progress(
                name, f"{question} {'Yes.' if yes else 'No, as there is no terminal to ask on.'}"
            )
            return yes
        return typer.confirm(printable(f"{name}: {question}"), default=False, err=True)

    outcomes = Trials(editor, progress, confirm).run(names, os.getcwd())
    settings = editor.config.settings
    for name, outcome in outcomes.items():
        if isinstance(outcome, LoginNeededError):
            clients = [
                one for one, own in settings.clients.items() if f"server:{name}" in own.allow
            ]
            commands = " and ".join(f"`{login_command(name, one)}`" for one in clients or [""])
            progress(name, f"answers, and needs a login. Next, run {commands}")
            outcomes[name] = 0
        elif isinstance(outcome, int):
            how = "answers" if settings.servers[name].url else "started in its sandbox"
            progress(name, f"{how}, with {counted(outcome, 'tool')}")
    return outcomes


def ask_secret(prompt: str, path: Path) -> str:
    if not sys.stdin.isatty():
        raise RequestError(
            f"the host asks you for {path.name}; run this on a terminal, or put it in {path} first"
        )
    return getpass(printable(f"{prompt} (kept in {path}): "))
