"""Keeps the values of sensitive arguments out of what is stored and shown."""

from collections.abc import Iterable, Mapping
from typing import Any

from sandboxd.policy.rules import Subject

MASK = "[sensitive]"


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


def _take(value: Any, found: list[Any] | None) -> str:
    if found is not None:
        found.append(value)
    return MASK
