"""Says which secrets were kept from a call, if that may be why it went as it did."""

import os
import re
from collections.abc import Callable

from sandboxd.base.report import Denial, DenialKind
from sandboxd.base.text import printable
from sandboxd.sandbox.mounts.table import MountTable
from sandboxd.sandbox.mounts.user_files import to_allow
from sandboxd.sandbox.secrets import dotenv
from sandboxd.sandbox.secrets.hiding import GIT_CONFIG, PATTERN, REDACTED, SECRET, masked

_MAX_TOLD, _MAX_COMMAND = 12, 16 << 10
_LOGIN = re.compile(r"\b(push|pull|fetch|clone|ls-remote|submodule)\b")


def denials(table: MountTable, failed: bool, words: Callable[[], str]) -> tuple[Denial, ...]:
    """`words` are the call's own, and its complaints. The kernel tells nobody of a refused open."""
    paths = masked(table, SECRET, REDACTED, GIT_CONFIG, PATTERN)
    text = words() if paths else ""
    named = [path for path in paths if _is_named(path, table, text)]
    # A config's tokens matter only to a login, so other failures are not laid at their door.
    is_login = _LOGIN.search(text)
    likely = (path for path in paths if is_login or table.entries[path].why != GIT_CONFIG)
    if not failed:
        nearest = sorted(masked(table, SECRET), key=lambda path: path.count("/"))[:_MAX_TOLD]
        likely = (path for path in nearest if dotenv.may_load(path, text[:_MAX_COMMAND]))
    told = list(dict.fromkeys([*named, *likely]))
    found: list[Denial] = []
    for path in told[:_MAX_TOLD]:
        why = table.entries[path].why
        fix = "to allow it, change that pattern" if why == PATTERN else to_allow(path)
        # With this ending, `profile learn` does not take it for advice.
        hint = f"it is {why}; {fix}{'' if path in named else ', if the tool needs it'}"
        if len(told) > _MAX_TOLD == len(found) + 1:
            hint = f"like {len(told) - _MAX_TOLD} more files, {hint}"
        found.append(Denial(DenialKind.FILE, printable(path), 1, hint))
    return tuple(found)


def _is_named(path: str, table: MountTable, text: str) -> bool:
    is_config = table.entries[path].why == GIT_CONFIG
    name = "/".join(path.split("/")[-2:]) if is_config else os.path.basename(path)
    return name in text and bool(re.search(rf"(?<![\w.-]){re.escape(name)}(?!\.?[\w-])", text))
