"""Tries a new server and prompts for its secrets, for `add` and `import`."""

import os
import sys
from getpass import getpass
from pathlib import Path

from sandboxd.admin.importing.config_editor import ConfigEditor
from sandboxd.base.errors import RequestError
from sandboxd.base.text import printable
from sandboxd.cli._output import counted, print_progress
from sandboxd.servers.remote.errors import LoginNeededError, login_command


def try_server(editor: ConfigEditor, name: str) -> int:
    """Starts a server once, printing progress. Returns its number of tools."""
    settings = editor.config.settings
    try:
        count = editor.try_start(name, os.getcwd(), lambda line: print_progress(f"{name}: {line}"))
    except LoginNeededError:
        clients = [one for one, own in settings.clients.items() if f"server:{name}" in own.allow]
        commands = " and ".join(f"`{login_command(name, one)}`" for one in clients or [""])
        print_progress(f"{name}: answers, and needs a login. Next, run {commands}")
        return 0
    how = "answers" if settings.servers[name].url else "started in its sandbox"
    print_progress(f"{name}: {how}, with {counted(count, 'tool')}")
    return count


def ask_secret(prompt: str, path: Path) -> str:
    if not sys.stdin.isatty():
        raise RequestError(
            f"the host asks you for {path.name}; run this on a terminal, or put it in {path} first"
        )
    return getpass(printable(f"{prompt} (kept in {path}): "))
