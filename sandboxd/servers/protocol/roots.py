"""The MCP host's roots, as far as a server's grants reach them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from sandboxd.base.pathnames import is_within
from sandboxd.call.connection import Json
from sandboxd.parsing.arguments import as_object

LIST_ROOTS = "roots/list"
_MAX_ROOTS = 256


@dataclass(frozen=True)
class Roots:
    grants: Sequence[str] = ()
    is_visible: Callable[[str], bool] = lambda _: True  # for a path beneath a grant
    project: str | None = None

    def assumed(self) -> Json:
        """For a server that asks as it starts, when no host can be asked."""
        project = [Path(self.project)] if self.project else []
        return self.narrowed({"roots": [{"uri": one.as_uri()} for one in project]})

    def narrowed(self, answer: Json) -> Json:
        """A root that is wider than the grants gives way to the granted directories in it."""
        found: dict[str, Json] = {}
        listed = answer.get("roots")
        for root in map(as_object, listed[:_MAX_ROOTS] if isinstance(listed, list) else ()):
            if not (path := _path(root.get("uri"))):
                continue
            if any(is_within(path, grant) for grant in self.grants):
                if self.is_visible(path):
                    found.setdefault(path, root)
                continue
            for grant in self.grants:
                if is_within(grant, path) and os.path.isdir(grant):
                    found.setdefault(grant, {"uri": Path(grant).as_uri()})
        return {"roots": list(found.values())}


def _path(uri: object) -> str | None:
    try:
        parts = urlsplit(str(uri))
        is_local = parts.scheme == "file" and parts.netloc in ("", "localhost")
        is_usable = is_local and parts.path.startswith("/")
        return os.path.realpath(unquote(parts.path)) if is_usable else None
    except ValueError:
        return None
