"""Derives the idempotency key of a call."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from sandboxd.config.sections.gate import Idempotency
from sandboxd.parsing.arguments import ArgumentError
from sandboxd.policy.subjects import Subject

META_KEY = "sandboxd/idempotency-key"
MAX_KEY_LENGTH = 256


def key_of(
    settings: Idempotency, subject: Subject, arguments: Mapping[str, Any], meta: Mapping[str, Any]
) -> bytes | None:
    """The config's key comes first: a caller that invents a key for each retry can't undo it."""
    if settings.arguments:
        values = subject.with_defaults(arguments)
        if missing := [name for name in settings.arguments if name not in values]:
            raise ArgumentError(f"{missing[0]!r} is required: it tells a repeat from a new call")
        return digest("derived", subject.name, {name: values[name] for name in settings.arguments})
    if META_KEY not in meta:
        return None
    key = meta[META_KEY]
    if not isinstance(key, str) or not 0 < len(key) <= MAX_KEY_LENGTH:
        raise ArgumentError(f"an idempotency key is a string of 1 to {MAX_KEY_LENGTH} characters")
    return digest("given", key)


def digest(*values: Any) -> bytes:
    """Equal for equal JSON, however its members are ordered and its numbers spelt."""
    plain = json.loads(json.dumps(values), parse_float=_whole_if_it_is)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).digest()


def _whole_if_it_is(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
