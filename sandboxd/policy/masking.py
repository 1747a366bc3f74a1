"""Keeps the values of sensitive arguments out of what is stored and shown."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from urllib.parse import quote

from sandboxd.policy.rules import Subject

MASK = "[sensitive]"
_MAX_WORDS = 256


def paths(listed: Iterable[str], subject: Subject) -> list[str]:
    """Those that the config lists, and those that the tool's own schema marks."""
    marked = [
        name
        for name, schema in subject.parameters.items()
        if isinstance(schema, Mapping)
        and (schema.get("writeOnly") is True or schema.get("format") == "password")
    ]
    return [*listed, *marked]


def masked(value: Any, paths: Iterable[str], found: list[Any] | None = None) -> Any:
    """A copy without what lies at each dotted path. The values taken out are added to `found`."""
    if not (paths := list(paths)):
        return value
    if isinstance(value, list):
        return [masked(item, paths, found) for item in value]
    if not isinstance(value, Mapping):
        # Something else stands where an object was expected, and may hold the value all the same.
        return _take(value, found)
    return {
        name: _take(item, found)
        if name in paths
        else masked(item, (p[len(name) + 1 :] for p in paths if p.startswith(f"{name}.")), found)
        for name, item in value.items()
    }


def without(values: list[Any], text: str) -> str:
    """The text with each of the values masked, also as a host's name or a path would spell it."""
    words = {str(value) for value in values if type(value) is int}
    mapped(values, words.add)
    # A value of one or two characters would mask the wrong things.
    words = {word for word in words if 2 < len(word) <= len(text)}
    words |= {quote(word, safe) for word in words for safe in ("", "/")}
    for word in sorted(words, key=len, reverse=True)[:_MAX_WORDS]:
        text = re.sub(re.escape(word), MASK, text, flags=re.IGNORECASE)
    return text


def mapped(value: Any, change: Callable[[str], Any]) -> Any:
    """A copy with each string changed, but for the names of members."""
    if isinstance(value, Mapping):
        return {name: mapped(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [mapped(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _take(value: Any, found: list[Any] | None) -> str:
    if found is not None:
        found.append(value)
    return MASK
