"""Walks nested JSON or TOML values."""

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


def deeper_than(depth: int, value: Any) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(deeper_than(depth - 1, child) for child in children)
