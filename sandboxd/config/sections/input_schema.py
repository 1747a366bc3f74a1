"""Checks a JSON Schema in the config for errors and misspelt keywords."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from sandboxd.config.sections.fields import Key, SettingError
from sandboxd.parsing.arguments import Schema
from sandboxd.parsing.suggestions import nearest, suggest

_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
# Keywords for which jsonschema has no check of their own.
_PASSIVE = (
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("then", "else", "minContains", "maxContains", "exclusiveMinimum", "exclusiveMaximum"),
    *("contentEncoding", "contentMediaType", "contentSchema", "definitions", "required", "id"),
    *("$schema", "$id", "$defs", "$comment", "$anchor", "$dynamicAnchor", "$recursiveAnchor"),
)


def verify(schema: Mapping[str, Any]) -> None:
    """Raises ValueError unless the schema is valid, self-contained and free of misspellings."""
    if not _is_plain(schema):
        try:
            text = json.dumps(schema, allow_nan=False)
        except ValueError:
            raise ValueError("JSON has no inf or nan") from None
        _verify(text)


def _is_plain(schema: Mapping[str, Any]) -> bool:
    """Whether it is only a type, as most are. Those are checked without importing jsonschema."""
    return (
        schema.get("type") in _TYPES
        and schema.keys() <= {"type", "description"}
        and isinstance(schema.get("description", ""), str)
    )


@lru_cache(maxsize=1024)
def _verify(text: str) -> None:
    from jsonschema import SchemaError, validators
    from referencing import Registry
    from referencing.jsonschema import specification_with

    schema = json.loads(text)
    if "$schema" in schema and not (
        isinstance(schema["$schema"], str) and validators.validator_for(schema, default=None)  # type: ignore[arg-type]
    ):
        raise SettingError(("$schema",), "unknown dialect; leave it out to use JSON Schema 2020-12")
    dialect = type(Schema(schema).validator)
    try:
        dialect.check_schema(schema)
    except SchemaError as error:
        raise _explain(tuple(error.absolute_path), error.instance, error.message) from None
    resource = specification_with(dialect.META_SCHEMA["$schema"]).create_resource(schema)
    _walk(resource, Registry().resolver_with_root(resource), {*dialect.VALIDATORS, *_PASSIVE})


def _explain(key: Key, value: object, message: str) -> SettingError:
    if key[-1:] == ("type",) and isinstance(value, str):
        return SettingError(key, f"unknown type {value!r}{suggest(value, _TYPES)}")
    if key == ("required",) and isinstance(value, bool):
        return SettingError(key, "leave this out: an argument is required unless it has a default")
    return SettingError(key, f"not valid JSON Schema: {message}")


def _walk(resource: Any, resolver: Any, keywords: set[str]) -> None:
    from referencing.exceptions import Unresolvable

    if not isinstance(resource.contents, dict):
        return
    for keyword, value in resource.contents.items():
        # JSON Schema ignores unknown keywords, so a misspelt `pattern` would guard nothing.
        unknown = keyword not in keywords and not keyword.startswith("x-")
        if unknown and (match := nearest(keyword, keywords, cutoff=0.75)):
            raise ValueError(f"unknown keyword {keyword!r}; did you mean {match!r}?")
        if keyword in ("$ref", "$dynamicRef"):
            try:
                resolver.lookup(value)
            except Unresolvable:
                raise ValueError(
                    f"{keyword} {value!r} is not within this schema, and none is ever fetched"
                ) from None
    for child in resource.subresources():
        _walk(child, resolver.in_subresource(child), keywords)
