"""Tries a new server and prompts for its secrets, for `add` and `import`."""

import os
import sys
from collections.abc import Sequence
from getpass import getpass
from pathlib import Path

import typer

from sandboxd.admin.importing import importer
from sandboxd.admin.importing.config_editor import ConfigEditor
from sandboxd.admin.importing.importer import ImportPlan
from sandboxd.admin.importing.trials import Trials
from sandboxd.base.errors import RequestError, SandboxdError
from sandboxd.base.text import printable
from sandboxd.cli._output import counted, print_progress, warn
from sandboxd.servers.remote.errors import LoginNeededError, login_command


def try_server(editor: ConfigEditor, name: str) -> int:
    """Starts a server once, printing progress. Returns its number of tools."""
    if isinstance(outcome := _outcomes(editor, [name], yes=False)[name], SandboxdError):
        raise outcome
    return outcome


def try_plans(plans: Sequence[ImportPlan], editor: ConfigEditor, *, yes: bool = False) -> None:
    """Starts the plans' servers side by side, and leaves out each that does not start."""
    names = [addition.name for plan in plans for addition in plan.additions.values()]
    outcomes = _outcomes(editor, names, yes=yes)
    failed = {name: one for name, one in outcomes.items() if isinstance(one, SandboxdError)}
    for name, error in failed.items():
        warn(f"{name} is left as it is, outside a sandbox: {error}")
    importer.leave_out(plans, editor, failed)


def _outcomes(
    editor: ConfigEditor, names: list[str], *, yes: bool
) -> dict[str, int | SandboxdError]:
    def progress(name: str, line: str) -> None:
        print_progress(f"{name}: {line}")

    def confirm(name: str, question: str) -> bool:
        if yes or sys.stdin is None or not sys.stdin.isatty():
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
