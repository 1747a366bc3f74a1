"""Turns pydantic's errors into a key, a cause and a spelling suggestion."""

import json
import re
from collections.abc import Iterator
from functools import reduce
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from sandboxd.base.text import printable, shorten
from sandboxd.config.schema_walker import SchemaNode
from sandboxd.config.sections.fields import Key, SettingError
from sandboxd.parsing.suggestions import suggest

_CAUSES = {
    "missing": "this key is required",
    **dict.fromkeys(["too_short", "string_too_short"], "must not be empty"),
    "string_type": "must be a string, in quotes",
    **dict.fromkeys(["list_type", "tuple_type"], "must be a list, in [square brackets]"),
    **dict.fromkeys(["dict_type", "model_type"], "must be a table, such as { key = value }"),
    **dict.fromkeys(["bool_type", "bool_parsing"], "must be true or false"),
    **dict.fromkeys(["int_type", "int_parsing", "int_from_float"], "must be a whole number"),
    "invalid-json-value": "JSON has no dates or times; put this in quotes",
    "recursion_loop": "is nested too deeply",
}


def explain(error: ValidationError, model: type[BaseModel], data: Any) -> Iterator[SettingError]:
    root = SchemaNode.of(model)
    details = error.errors()
    # A required key is usually missing because it is misspelt, which is reported anyway.
    misspelt = {d["loc"][:-1] for d in details if d["type"] == "extra_forbidden"}
    for detail in details:
        key = _written(detail["loc"], data)
        if detail["type"] == "missing":
            if detail["loc"][:-1] in misspelt:
                continue
            key += detail["loc"][-1:]
        raised = detail.get("ctx", {}).get("error")
        if isinstance(raised, SettingError):
            key += raised.key
        yield SettingError(key, str(raised) if raised else _cause(detail, key, root))


def format_error(problem: SettingError) -> str:
    """`profiles.repo.read[0]: cause`, safe to show."""
    key = ""
    for part in problem.key:
        if isinstance(part, int):
            key += f"[{part}]"
        else:
            key += "." + (part if re.fullmatch(r"[\w-]+", part) else json.dumps(part))
    return printable(f"{shorten(key.removeprefix('.'), 200)}: {shorten(str(problem), 500)}")


def _written(location: Key, data: Any) -> Key:
    """The location without the steps that pydantic adds, such as the names of a union's arms."""
    key: Key = ()
    for part in location:
        in_table = isinstance(data, dict) and part in data
        if in_table or (isinstance(data, list) and isinstance(part, int)):
            key, data = (*key, part), data[part]
    return key


def _cause(detail: ErrorDetails, key: Key, root: SchemaNode) -> str:
    if detail["type"] == "extra_forbidden":
        return "unknown key" + _suggest_key(str(key[-1]), reduce(SchemaNode.child, key[:-1], root))
    if detail["type"] == "literal_error":
        value = detail["input"]
        choices = reduce(SchemaNode.child, key, root).choices()
        return f"unknown value {value!r}{suggest(str(value), choices)}"
    return _CAUSES.get(detail["type"], detail["msg"].replace("Input should", "must"))


def _suggest_key(name: str, table: SchemaNode) -> str:
    for key, _ in table.walk():
        if key.endswith(f".{name}"):
            return f"; did you mean {key!r}?"
    return suggest(name, table.keys())
