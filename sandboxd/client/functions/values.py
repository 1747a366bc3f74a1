"""A function's arguments and its result, as JSON that is checked against the type hints."""

import base64
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import SchemaValidator

from sandboxd.base.errors import RequestError
from sandboxd.client.functions.runner import JSON_SETTINGS
from sandboxd.client.requests import as_request_error


class _Input:
    """Marks a parameter as an input file."""


InputFile = Annotated[Path, _Input]
Place = Callable[[Path], Path]

_PLAIN = (str, int, float, bool, NoneType, None, Any, list, dict)
_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict")


class Values:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        if any(one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in parameters):
            raise TypeError("*args and **kwargs cannot be sent; name each parameter")
        # Without Annotated metadata: validators have run already, and may not be idempotent.
        hints = get_type_hints(function)
        marked = get_type_hints(function, include_extras=True)
        result = hints.pop("return", Any)
        self._image = result if hasattr(result, "to_image_content") else None
        schema = _adapter("the result", dict[str, str] if self._image else result).core_schema
        # dict() makes pydantic say so if the hint is not fully defined.
        self._result = SchemaValidator(_failing_fast(dict(schema)), JSON_SETTINGS)
        self._adapters = {p.name: _adapter(p.name, hints.get(p.name, Any)) for p in parameters}
        self._inputs = [name for name in hints if _has_input(marked[name])]
        self.positional = [one.name for one in parameters if one.kind is one.POSITIONAL_ONLY]
        self.typed = [name for name, hint in hints.items() if not _is_plain(hint)]

    def encode(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], place: Place) -> bytes:
        """The arguments as JSON. `place` takes each input file, and gives its path inside."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        fields = []
        for name, value in bound.arguments.items():
            adapter = self._adapters[name]
            # As in `limit: int = None`.
            if value is None and self._signature.parameters[name].default is None:
                fields.append(b'"%s":null' % name.encode())
                continue
            try:
                (value,) = adapter.validate_python((value,))
            except ValidationError as error:
                raise RequestError(f"{name}: {_first_problem(error)}") from None
            with as_request_error():
                if name in self._inputs:
                    value = _placed(value, place)
                text = adapter.dump_json((value,), round_trip=True, by_alias=True)
            fields.append(b'"%s":%s' % (name.encode(), text[1:-1]))
        return b"{%s}" % b",".join(fields)

    def decode(self, data: bytes) -> Any:
        """Validates the untrusted result against the return type. Raises ValueError."""
        try:
            (value,) = self._result.validate_json(data, strict=True)
        except ValidationError as error:
            raise ValueError(_first_problem(error)) from None
        if self._image is None:
            return value
        if not value.keys() >= {"data", "format"}:
            raise ValueError("it is no image")
        return self._image(data=base64.b64decode(value["data"]), format=value["format"])


def _adapter(name: str, hint: Any) -> TypeAdapter[Any]:
    try:
        # Wrapped in a tuple, because TypeAdapter takes no config for a model.
        return TypeAdapter(tuple[hint], config=JSON_SETTINGS)
    except PydanticUserError:
        raise TypeError(f"{name} cannot cross as JSON, since it is a {hint}") from None


def _failing_fast(schema: Any) -> Any:
    """A copy that stops at a collection's first wrong item. An error for each takes kilobytes."""
    if type(schema) in (list, tuple):
        return type(schema)(map(_failing_fast, schema))
    if type(schema) is not dict:
        return schema
    copy = {key: _failing_fast(part) for key, part in schema.items()}
    if schema.get("type") == "default" and "default" in schema:
        copy["default"] = schema["default"]  # a value, even if it looks like a schema
    return copy | {"fail_fast": True} if schema.get("type") in _COLLECTIONS else copy


def _first_problem(error: ValidationError) -> str:
    problem = error.errors(include_url=False, include_input=False)[0]
    place = ".".join(map(str, problem["loc"][1:]))
    return problem["msg"] + (f" (at {place[:200]})" if place else "")


def _is_plain(hint: Any) -> bool:
    """Whether json.loads gives it back, so that the sandbox need not import pydantic."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Literal:
        return all(type(part) in _PLAIN for part in parts)
    if origin is dict and parts and parts[0] is not str:
        return False
    return (
        all(map(_is_plain, parts)) if origin in (list, dict, Union, UnionType) else hint in _PLAIN
    )


def _has_input(hint: Any) -> bool:
    return hint is _Input or any(map(_has_input, get_args(hint)))


def _placed(value: Any, place: Place) -> Any:
    if isinstance(value, Path):
        return place(value)
    if isinstance(value, dict):
        return {key: _placed(one, place) for key, one in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(_placed(one, place) for one in value)
    return value
