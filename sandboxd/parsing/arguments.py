"""A call's arguments: reading their JSON within bounds, and checking them against a schema."""

import json
import math
import signal
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, islice
from typing import TYPE_CHECKING, Any

from sandboxd.base.errors import RequestError
from sandboxd.base.text import printable, shorten
from sandboxd.parsing.suggestions import suggest

if TYPE_CHECKING:
    from jsonschema import ValidationError
    from jsonschema.protocols import Validator

MAX_BYTES = 8 * 1024**2
MAX_DEPTH = 128
MAX_CHECK_SECONDS = 1
_MAX_ERRORS = 5

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


class ArgumentError(RequestError):
    """The arguments don't suit the tool. The text tells a model what to change."""


def parse_object(data: bytes, subject: str = "the arguments") -> dict[str, Any]:
    """Parses a strict JSON object of bounded size and depth. Lone surrogates are allowed."""
    if not data.strip():
        return {}
    if len(data) > MAX_BYTES:
        raise RequestError(f"{subject}: {len(data)} bytes is over the limit of 8 MiB")
    if too_deep(data):
        raise RequestError(f"{subject}: nested more than {MAX_DEPTH} deep")
    try:
        value = _decode(data.decode().removeprefix("\ufeff"))
    except UnicodeDecodeError as error:
        cause = f"not UTF-8 at byte {error.start}"
    except json.JSONDecodeError as error:
        cause = f"not valid JSON: {error}"
    except ValueError:
        cause = "an integer has too many digits; send it as a string"
    except OverflowError as error:
        cause = str(error)
    else:
        if isinstance(value, dict):
            return value
        cause = 'must be a JSON object, such as {"name": "value"}'
    raise ArgumentError(f"{subject}: {cause}")


def as_object(value: object) -> dict[str, Any]:
    """The value if it is an object, or else an empty one. For untrusted JSON."""
    return value if isinstance(value, dict) else {}


def too_deep(data: bytes) -> bool:
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return False
    # With escapes gone, every second piece between quotes lies outside the strings.
    pieces = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')
    steps = array("b", b"".join(pieces[::2]).translate(_STEPS, _NOT_BRACKETS))
    return MAX_DEPTH + 1 in accumulate(steps)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise OverflowError(f"{shorten(text, 40)} is not a finite number")
    return number


_decode = json.JSONDecoder(parse_constant=_finite, parse_float=_finite).decode


class Schema:
    """A JSON Schema, of 2020-12 unless `$schema` says otherwise. No `$ref` is ever fetched.

    Making one is free. To learn beforehand that it is sound, see `input_schema.verify`.
    """

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self.schema = schema

    @cached_property
    def validator(self) -> "Validator":
        # Imported on first use, to keep it out of the daemon's start.
        from jsonschema import Draft202012Validator, validators
        from referencing import Registry

        dialect = validators.validator_for(self.schema, default=Draft202012Validator)
        return dialect(self.schema, registry=Registry())

    def check(self, value: object, subject: str = "arguments") -> None:
        if errors := self.errors(value):
            raise ArgumentError(f"invalid {subject}: " + "; ".join(errors))

    def errors(self, value: Any) -> list[str]:
        """The first few things that are wrong with the value. Only for the main thread."""
        try:
            found = (f for error in self.validator.iter_errors(value) for f in _describe(error))
            with _time_limit():
                errors = list(islice(found, _MAX_ERRORS))
        except TimeoutError:
            errors = [f"checking against the schema took over {MAX_CHECK_SECONDS} s; send less"]
        except Exception as error:
            # A server's schema may be invalid, and then jsonschema can raise anything.
            errors = [f"the schema cannot be applied: {type(error).__name__}: {error}"]
        return [printable(shorten(text, 400)) for text in errors]


@contextmanager
def _time_limit() -> Iterator[None]:
    """Bounds the block's CPU time. A `pattern` can backtrack for hours and stall the event loop."""

    def expire(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGVTALRM, expire)
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CHECK_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, lambda *_: None)  # one may still be on its way


def _describe(error: "ValidationError") -> Iterator[str]:
    from jsonschema.exceptions import best_match

    error = best_match([error])
    where = error.json_path.removeprefix("$").removeprefix(".")
    prefix = f"{shorten(where, 100)}: " if where else ""
    schema = error.schema if isinstance(error.schema, Mapping) else {}
    instance: Any = error.instance
    if error.validator == "additionalProperties" and "patternProperties" not in schema:
        known = schema.get("properties", {})
        for name in instance:
            if name not in known:
                yield f"{prefix}{name!r} is not accepted{suggest(name, known) or '; leave it out'}"
    else:
        yield prefix + error.message
