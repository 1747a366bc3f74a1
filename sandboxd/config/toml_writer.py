"""Writes values as TOML, for the tables that sandboxd proposes."""

import json
import re
from collections.abc import Mapping
from typing import Any

from sandboxd.base.pathnames import is_within, literal


def toml_key(*parts: str) -> str:
    return ".".join(p if re.fullmatch("[A-Za-z0-9_-]+", p) else toml_value(p) for p in parts)


def toml_value(value: Any) -> str:
    """Formats a value on one line, with unprintable characters escaped."""
    if isinstance(value, Mapping):
        pairs = ", ".join(f"{toml_key(key)} = {toml_value(v)}" for key, v in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_value, value))}]"
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)


def toml_table(header: str, values: Mapping[str, Any]) -> str:
    return "".join(
        [f"{header}\n", *(f"{toml_key(key)} = {toml_value(v)}\n" for key, v in values.items())]
    )


def config_path(path: str, home: str, project: str | None = None) -> str:
    """Writes a real path as a profile would: escaped, and with `~` or `{project}`."""
    for anchor, directory in (("{project}", project), ("~", home)):
        if directory and directory != "/" and is_within(path, directory):
            return anchor + literal(path[len(directory) :])
    return literal(path)
