"""Inheritance: lists add, tables merge and scalars replace."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sandboxd.config.document import Document

# Entries here are replaced whole, so that a secret never inherits another's `hosts`.
_WHOLE_ENTRIES = frozenset({"secrets"})


@dataclass(frozen=True)
class Layer:
    """One profile's table as it was written. A value came from the last layer that has it."""

    document: Document
    profile: str
    values: Mapping[str, Any]


def merge(tables: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for table in tables:
        for key, value in table.items():
            if key in _WHOLE_ENTRIES:
                merged[key] = {**merged.get(key, {}), **value}
            else:
                merged[key] = _over(merged.get(key), value)
    return merged


def _over(base: Any, top: Any) -> Any:
    if isinstance(base, Mapping) and isinstance(top, Mapping):
        return {**base, **{key: _over(base.get(key), value) for key, value in top.items()}}
    if isinstance(base, list | tuple) and isinstance(top, list | tuple):
        return [*base, *top]
    return top
