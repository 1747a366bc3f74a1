"""Finds the local paths that a call's arguments name."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import unquote

from sandboxd.parsing.arguments import as_object

MAX_PATHS = 256
_MAX_LENGTH, _MAX_VALUES, _MAX_SCRIPT = 4096, 4096, 16384

_PATH_KEY = re.compile(
    r"(path|file|file_?name|dir|director(y|ie)|folder|cwd|root|workspace|destination|dest"
    r"|repo(sitory)?|database|db)s?$",
    re.IGNORECASE,
)
_NOT_LOCAL = re.compile(r"(x|json|url|api|uri|endpoint)_?path|profile", re.IGNORECASE)
_DESCRIBED = re.compile(r"\b(path (to|of)|(file|absolute|relative|directory) ?path)\b", re.I)
_SCRIPT_KEY = re.compile(r"(command|cmd|query|sql|script)$", re.IGNORECASE)
_SPELT_AS_PATH = re.compile(r"/|~(/|$)|\.\.?/|file://")
_WORD = re.compile(r"""'([^'\n]+)'|"([^"\n]+)"|([^\s'"`;|&<>(),=]+)""")


class Named(NamedTuple):
    path: str  # absolute, with its links not followed
    argument: str | None  # None for where the server's recipe says that it writes


def find(
    arguments: Mapping[str, Any], schema: Any, home: str, workdir: str, only: Sequence[str] | None
) -> list[Named]:
    """What only looks like a path counts if it exists. `only` names the arguments to look at."""
    found: dict[str, Named] = {}
    for key, text, described in islice(_strings("", arguments, schema), _MAX_VALUES):
        if only is not None and key not in only:
            continue
        is_meant = bool(_PATH_KEY.search(key) or _DESCRIBED.search(described) or only)
        is_meant &= not _NOT_LOCAL.search(key) and not key.lower().endswith(("url", "uri"))
        if _SCRIPT_KEY.search(key) and not is_meant:
            words = ("".join(groups) for groups in _WORD.findall(text[:_MAX_SCRIPT]))
            texts = [word for word in words if re.search(r"\w[./]\w|^[~.]?/\w", word)]
        else:
            texts = [text] if is_meant or _SPELT_AS_PATH.match(text) else []
        for one in texts:
            path = absolute(one, home, workdir)
            may_be_new = is_meant or (one == text and not one.startswith("/"))
            if path and len(found) < MAX_PATHS and (may_be_new or os.path.lexists(path)):
                found.setdefault(path, Named(path, key))
    return list(found.values())


def absolute(text: str, home: str, workdir: str) -> str | None:
    if text.startswith("file://"):
        text = unquote(re.sub(r"^file://(localhost)?", "", text))
    if not text or len(text) > _MAX_LENGTH or not text.isprintable() or "://" in text:
        return None
    if text == "~" or text.startswith("~/"):
        text = home + text[1:]
    return "/" + os.path.normpath(os.path.join(workdir, text)).lstrip("/")


def _strings(key: str, value: Any, schema: Any) -> Iterator[tuple[str, str, str]]:
    """Each string, with the name and the description of the argument that holds it."""
    schema = as_object(schema)
    if isinstance(value, str):
        yield key, value, str(schema.get("description", ""))[:500]
    elif isinstance(value, list):
        items = {"description": schema.get("description", "")} | as_object(schema.get("items"))
        for item in value:
            yield from _strings(key, item, items)
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _strings(name, item, as_object(schema.get("properties")).get(name))
