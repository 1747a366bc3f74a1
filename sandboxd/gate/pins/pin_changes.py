"""Compares what a server offers with what was pinned, and finds the changes that break callers."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sandboxd.call.definitions import RESOURCE_PREFIX, Definitions, is_tool
from sandboxd.parsing.arguments import as_object

_FLOORS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_CEILINGS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_OPAQUE = ("const", "pattern", "multipleOf", "$ref", "anyOf", "oneOf", "allOf", "not", "if")
_MAX_DEPTH = 32


@dataclass(frozen=True)
class Change:
    """A side that is missing is empty."""

    name: str
    pinned: str
    offered: str

    def breaks(self) -> list[str]:
        """How a caller of the pinned definition would now fail."""
        if not self.offered:
            return ["the tool is gone" if is_tool(self.name) else "it is gone"]
        if not self.pinned or not is_tool(self.name):
            return []
        old, new = json.loads(self.pinned), json.loads(self.offered)
        found = [
            f"{f'argument {path}' if path else 'the arguments'}: {what}"
            for path, what in _narrowed(old.get("inputSchema"), new.get("inputSchema"), ())
        ]
        # A result breaks its reader the other way round: by promising less.
        promised = _narrowed(new.get("outputSchema", {}), old.get("outputSchema"), (), result=True)
        paths = dict.fromkeys(path for path, _ in promised)
        return found + [f"result {path}".strip() + ": no longer as promised" for path in paths]


def changes(pinned: Definitions, offered: Definitions) -> list[Change]:
    pairs = (Change(n, pinned.get(n, ""), offered.get(n, "")) for n in sorted({*pinned, *offered}))
    # A resource that is gone says nothing to a model.
    shown = (one for one in pairs if one.offered or not one.name.startswith(RESOURCE_PREFIX))
    return [change for change in shown if change.pinned != change.offered]


def _narrowed(
    old: Any, new: Any, path: tuple[str, ...], *, result: bool = False
) -> Iterator[tuple[str, str]]:
    """Where and how `new` refuses a value that `old` accepts. Either may be anything."""
    if not isinstance(old, dict) or not isinstance(new, dict) or len(path) > _MAX_DEPTH:
        return
    here = ".".join(path)
    for key in ("type", "enum"):
        was, now = _members(old.get(key)), _members(new.get(key))
        if key == "type" and '"number"' in now:
            now.add('"integer"')
        if now and not (was and was <= now):
            yield here, f"its {key} is now {json.dumps(new[key])}"
    for key in (*_FLOORS, *_CEILINGS, *_OPAQUE):
        if key in new and new[key] != old.get(key) and not _is_looser(key, old.get(key), new[key]):
            yield here, f"its {key} is new or stricter"
    for name in sorted(_members(new.get("required")) - _members(old.get("required"))):
        yield ".".join((*path, str(json.loads(name)))), "is now required"
    for key in ("properties", "$defs"):
        before, after = as_object(old.get(key)), as_object(new.get(key))
        for name in before:
            if name in after:
                yield from _narrowed(before[name], after[name], (*path, name), result=result)
            elif key == "properties" and not result:
                yield ".".join((*path, name)), "is gone"
    yield from _narrowed(old.get("items", {}), new.get("items"), (*path, "[]"), result=result)


def _members(value: Any) -> set[str]:
    items = value if isinstance(value, list) else [] if value is None else [value]
    return {json.dumps(item) for item in items}


def _is_looser(key: str, old: Any, new: Any) -> bool:
    if key in _OPAQUE or not isinstance(old, int | float) or not isinstance(new, int | float):
        return False
    return new < old if key in _FLOORS else new > old
