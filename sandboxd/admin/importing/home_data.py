"""Finds the data that a server already keeps in the user's home directory."""

import os
import re
from collections.abc import Iterable

from sandboxd.base.pathnames import is_within
from sandboxd.policy import secret_files
from sandboxd.policy.auto_run import is_auto_run
from sandboxd.policy.sensitive_paths import credential_stores

_SHARED = (".local/share", ".local/state", ".config", ".cache")
# What runtimes and libraries look for, whichever server they are part of.
_OF_A_RUNTIME = re.compile(
    r"\.?(local|cache|config|node.*|npm|nvm|pnpm|yarn.*|bun|deno|pyenv|python.*|pip|uv|conda.*|cargo"
    r"|rustup|git.*|font.*|matplotlib|terminfo|mime.*|user-dirs\..*|sandboxd|package\.json)"
)
_COMMON = {"mcp", "server", "servers", "modelcontextprotocol", "latest", "index", "main", "python"}


def places(paths: Iterable[str], home: str) -> list[str]:
    """For each path that the server missed, the file or directory that is the server's own."""
    found = []
    for path in (one for one in paths if is_within(one, home) and one != home):
        relative = os.path.relpath(path, home)
        shared = next((one for one in _SHARED if relative.startswith(f"{one}/")), "")
        name = relative.removeprefix(shared).lstrip("/").partition("/")[0]
        place = os.path.join(home, shared, name) if relative.startswith(".") else path
        is_guarded = is_auto_run(place) or bool(secret_files.kind_of(os.path.basename(place)))
        is_guarded = is_guarded or any(
            is_within(a, b) for s in credential_stores(home) for a, b in ((s, place), (place, s))
        )
        # Outside the dot-entries, a directory that it only passed through is the user's.
        is_users = not relative.startswith(".") and "/" not in relative and os.path.isdir(place)
        if os.path.exists(place) and not (
            is_guarded or is_users or os.path.islink(place) or _OF_A_RUNTIME.fullmatch(name)
        ):
            found.append(place)
    return [
        one
        for one in dict.fromkeys(found)
        if not any(o != one and is_within(o, one) for o in found)
    ]


def usual_places(names: Iterable[str], home: str) -> list[str]:
    """Where a program of that name would keep what it opens only once it is called."""
    return [
        f"{home}/{start}{name}" for name in names for start in (".", ".config/", ".local/share/")
    ]


def is_named_after(place: str, names: Iterable[str], home: str) -> bool:
    own = {word for name in names for word in _words(name)}
    return not own.isdisjoint(_words(os.path.relpath(place, home).removeprefix(".local/share")))


def _words(name: str) -> set[str]:
    return (
        {word for word in re.split(r"[^a-z0-9]+", name.lower()) if len(word) > 3}
        - _COMMON
        - {"config", "json"}
    )
