"""Masks secret values in a stream, wherever its chunks happen to end."""

import json
import re
from collections.abc import Iterable
from urllib.parse import quote

_THROUGH_LAST_CONTROL = re.compile(rb".*[\x00-\x1f]", re.DOTALL)


def encodings(value: bytes) -> set[bytes]:
    """A value as it is, in a URL and in a JSON string."""
    in_json = json.dumps(value.decode(errors="replace"))[1:-1]
    return {value, quote(value, safe="").encode(), in_json.encode()}


class Redactor:
    """Replaces each byte of a value with `*`, so that a Content-Length stays true."""

    def __init__(self, values: Iterable[bytes]) -> None:
        self._values = {value for value in values if value}
        # The end of the input, while it may be the start of a value; and the same, masked.
        self._held = self._held_masked = b""

    @property
    def has_values(self) -> bool:
        return bool(self._values)

    def feed(self, data: bytes) -> bytes:
        if not self._values:
            return data
        text = self._held + data
        masked = self._mask(text, self._held_masked + data)
        cut = self._safe_until(text)
        self._held, self._held_masked = text[cut:], masked[cut:]
        return masked[:cut]

    def flush(self) -> bytes:
        rest, self._held, self._held_masked = self._held_masked, b"", b""
        return rest

    def whole(self, text: bytes) -> bytes:
        """Masks a text that is no part of the stream."""
        return self._mask(text, text)

    def _safe_until(self, text: bytes) -> int:
        return min(_unfinished(text, value) for value in self._values)

    def _mask(self, text: bytes, masked: bytes) -> bytes:
        # Values are sought in the original text, so that one cannot hide another by overlapping.
        result = None
        for value in self._values:
            start = text.find(value)
            while start >= 0:
                result = result or bytearray(masked)
                result[start : start + len(value)] = b"*" * len(value)
                start = text.find(value, start + 1)
        return bytes(result) if result else masked


class EchoRedactor(Redactor):
    """For a reader who must not learn the values, none of which has a control character.

    How much is held back does not depend on their bytes. Otherwise a tool could have a host
    repeat its guesses, and find each next byte by seeing which guess arrives late.
    """

    def _safe_until(self, text: bytes) -> int:
        start = max(0, len(text) - max(map(len, self._values)) + 1)
        control = _THROUGH_LAST_CONTROL.match(text, start)
        return control.end() if control else start


def _unfinished(text: bytes, value: bytes) -> int:
    """Where the longest end of `text` begins that `value` would continue."""
    start = text.find(value[0], max(0, len(text) - len(value) + 1))
    while start >= 0 and not value.startswith(text[start:]):
        start = text.find(value[0], start + 1)
    return len(text) if start < 0 else start
