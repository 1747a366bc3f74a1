"""Tries a new server and prompts for its secrets, for `add` and `import`."""

import os
import sys
from getpass import getpass
from pathlib import Path

from sandboxd.admin.importing.config_editor import ConfigEditor
from sandboxd.base.errors import RequestError
from sandboxd.base.text import printable
from sandboxd.cli._output import counted, print_progress


def try_server(editor: ConfigEditor, name: str) -> int:
    """Starts a server once, printing progress. Returns its number of tools."""
    count = editor.try_start(name, os.getcwd(), lambda line: print_progress(f"{name}: {line}"))
    print_progress(f"{name}: started in its sandbox, with {counted(count, 'tool')}")
    return count


def ask_secret(prompt: str, path: Path) -> str:
    if not sys.stdin.isatty():
        raise RequestError(
            f"the host asks you for {path.name}; run this on a terminal, or put it in {path} first"
        )
    return getpass(printable(f"{prompt} (kept in {path}): "))
