"""Walks the strings in a JSON value."""

from collections.abc import Callable, Mapping
from typing import Any


def map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    """A copy with `change` applied to each string. Keys stay as they are."""
    if isinstance(value, Mapping):
        return {name: map_strings(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def strings_in(value: Any) -> list[str]:
    found: list[str] = []
    map_strings(value, found.append)
    return found
