"""Matches the patterns of `allow`, `ask` and `deny` against tools, prompts and resources."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal
from urllib.parse import unquote

Kind = Literal["tool", "prompt", "resource", "command"]

CLASSES = ("@read_only", "@destructive")
# A server may resolve these, and so serve another resource than the one that a pattern saw.
_ROUNDABOUT = re.compile(r"(^|/)\.\.?($|[/;?#])|[^:/]//|////|[\\\x00-\x1f]|%[0-9A-Fa-f]{2}")


@dataclass(frozen=True)
class Subject:
    """What a rule is matched against. `name` has its server's prefix; a resource's is its URI."""

    kind: Kind
    name: str
    server: str | None = None
    read_only: bool = False
    destructive: bool = False
    parameters: Mapping[str, Any] = field(default_factory=dict)  # a JSON Schema for each

    def with_defaults(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        defaults = {
            name: schema["default"]
            for name, schema in self.parameters.items()
            if isinstance(schema, Mapping) and "default" in schema
        }
        return {**defaults, **arguments}


def covers(pattern: str, subject: Subject, *, in_doubt: bool) -> bool:
    """Whether a pattern matches. Returns `in_doubt` if that depends on how a server reads a URI."""
    if pattern in CLASSES:
        return subject.read_only if pattern == "@read_only" else subject.destructive
    kind, _, glob = pattern.partition(":")
    if kind == "server":
        return subject.server is not None and fnmatchcase(subject.server, glob)
    if kind not in ("tool", "prompt", "resource"):
        kind, glob = "", pattern
    if kind and kind != subject.kind:
        return False
    if subject.kind != "resource" or glob == "*":
        return fnmatchcase(subject.name, glob)
    uri = unquote(subject.name)
    if _ROUNDABOUT.search(uri) and (kind or ":" in glob or not in_doubt):
        return in_doubt
    if fnmatchcase(uri, glob := unquote(glob)):
        return True
    spellings = (uri, re.split("[?#]", uri)[0])
    return in_doubt and any(fnmatchcase(_loosely(one), _loosely(glob)) for one in spellings)


def _loosely(uri: str) -> str:
    """Normalises a URI loosely. To a URL parser, `FILE://localhost/a` is `file:///a`."""
    return re.sub(":/*(localhost/+)?", ":", uri.strip().lower(), count=1)
