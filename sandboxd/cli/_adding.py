"""What `add` and `import` share."""

import os
import sys
from getpass import getpass
from pathlib import Path

from sandboxd.admin.importing.draft import Draft
from sandboxd.base.errors import RequestError
from sandboxd.base.text import printable
from sandboxd.cli._output import counted, tell


def started(draft: Draft, name: str) -> int:
    """Starts a server once, telling how that goes. Returns how many tools it has."""
    count = draft.try_start(name, os.getcwd(), lambda line: tell(f"{name}: {line}"))
    tell(f"{name}: started in its sandbox, with {counted(count, 'tool')}")
    return count


def ask_secret(prompt: str, path: Path) -> str:
    if not sys.stdin.isatty():
        raise RequestError(
            f"the host asks you for {path.name}; run this on a terminal, or put it in {path} first"
        )
    return getpass(printable(f"{prompt} (kept in {path}): "))
