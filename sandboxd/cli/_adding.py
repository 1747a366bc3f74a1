"""What `add` and `import` share."""

import os
import sys
from getpass import getpass
from pathlib import Path

from sandboxd.errors import RequestError
from sandboxd.importing.draft import Draft
from sandboxd.text import printable


def started(draft: Draft, name: str) -> int:
    """Starts a server once, telling how that goes. Returns how many tools it has."""

    def progress(line: str) -> None:
        print(printable(f"{name}: {line}"), file=sys.stderr)

    count = draft.try_start(name, os.getcwd(), progress)
    progress(f"started in its sandbox, with {count} tool{'' if count == 1 else 's'}")
    return count


def ask_secret(prompt: str, path: Path) -> str:
    if not sys.stdin.isatty():
        raise RequestError(
            f"the host asks you for {path.name}; run this on a terminal, or put it in {path} first"
        )
    return getpass(printable(f"{prompt} (kept in {path}): "))
