"""Cuts long text to what a model should read at once, and keeps the rest for `read_result`."""

import itertools
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from cachetools import LRUCache

from sandboxd.base.errors import RequestError
from sandboxd.base.report import Outcome
from sandboxd.base.text import shorten
from sandboxd.call.connection import Connection
from sandboxd.call.request import Call, Permit
from sandboxd.call.result import Result, text_block
from sandboxd.tools.follow_up import FollowUp

READ_RESULT = "read_result"
# With markers, and escaped as JSON by a host, this comes to about 30 KB.
PAGE_BYTES = 24_000
# Past about 10 KB Claude Code cuts the middle out of an error, and with it our marker. Codex does
# so to every result, for a model that it does not know.
_SHORT_PAGE_BYTES = 9_000
_MAX_KEPT_BYTES = 64 << 20  # for each connection
_MAX_LINE_BYTES = 400  # how far a cut moves to meet a line's end, and how much a match shows


@dataclass(frozen=True)
class _Text:
    data: bytes
    page_bytes: int


class Pages:
    """The long texts that one connection was shown in part. The least recently read go first."""

    def __init__(self, host_name: str = "") -> None:
        self.page_bytes = _SHORT_PAGE_BYTES if host_name.startswith("codex") else PAGE_BYTES
        self.error_bytes = _SHORT_PAGE_BYTES if host_name == "claude-code" else self.page_bytes
        self._texts: LRUCache[str, _Text] = LRUCache(_MAX_KEPT_BYTES, lambda one: len(one.data))
        # After a restart, or a move to another daemon, an earlier id must not name another text.
        self._names = (f"r{number}" for number in itertools.count(secrets.randbelow(10**9)))

    @classmethod
    def of(cls, connection: Connection) -> "Pages":
        pages: Pages = connection.state.setdefault(READ_RESULT, cls(connection.host_name))
        return pages

    def fit(
        self, texts: Sequence[str], budget: int = PAGE_BYTES, page_bytes: int = PAGE_BYTES
    ) -> list[str]:
        """The texts within `budget` bytes together. Each gets what the shorter ones leave."""
        budget, page_bytes = min(budget, self.page_bytes), min(page_bytes, self.page_bytes)
        encoded = [text.encode(errors="replace") for text in texts]
        fitted, left = list(texts), budget
        by_size = sorted(range(len(texts)), key=lambda index: len(encoded[index]))
        for done, index in enumerate(by_size):
            data, share = encoded[index], left // (len(texts) - done)
            if len(data) > share:
                fitted[index] = self._cut(
                    _Text(data[: _character_start(data, _MAX_KEPT_BYTES)], page_bytes), data, share
                )
            left -= min(len(data), share)
        return fitted

    def read(self, name: str, offset: int) -> str:
        text = self._find(name, offset)
        data, start = text.data, _character_start(text.data, offset)
        end = _cut_before(data, start + max(text.page_bytes, 4), start)
        more = f"{_call(name, end)} continues" if end < len(data) else "that is the end"
        return f"[bytes {start} to {end} of {len(data)}; {more}]\n{data[start:end].decode()}"

    def search(self, name: str, offset: int, wanted: str) -> str:
        """The lines that hold `wanted`, each after its offset."""
        text, needle = self._find(name, offset), wanted.encode(errors="replace").lower()
        haystack, lines, size = text.data.lower(), [], 0
        while (found := haystack.find(needle, offset)) >= 0 and size < text.page_bytes:
            nearest = max(0, found - _MAX_LINE_BYTES // 2)
            start = max(nearest, haystack.rfind(b"\n", nearest, found) + 1)
            line = text.data[start : start + _MAX_LINE_BYTES].partition(b"\n")[0]
            lines.append(f"{start}: {line.decode(errors='ignore')}")
            offset, size = max(found + 1, start + len(line)), size + len(lines[-1].encode()) + 1
        more = f"; there are more from offset {offset}" if found >= 0 else ""
        return "\n".join([f"[{len(lines)} lines match, each after its offset{more}]", *lines])

    def _find(self, name: str, offset: int) -> _Text:
        if not (text := self._texts.get(name)):
            raise RequestError(
                f"no result {shorten(name, 40)!r} is kept. A connection keeps its last "
                f"{_MAX_KEPT_BYTES >> 20} MiB; make the call again"
            )
        if offset > len(text.data):
            raise RequestError(f"offset {offset} is past the end, which is at {len(text.data)}")
        return text

    def _cut(self, kept: _Text, data: bytes, size: int) -> str:
        name = next(self._names)
        self._texts[name] = kept
        head = _cut_before(data, size // 2, 0)
        tail = len(data) - size // 2
        tail = data.find(b"\n", tail, min(tail + _MAX_LINE_BYTES, len(data) - 1)) + 1 or tail
        tail = _character_start(data, tail)
        gap = "" if data[:head].endswith(b"\n") else "\n"
        marker = f"[... {tail - head} bytes left out; {_call(name, head)} reads on ...]"
        return f"{data[:head].decode()}{gap}{marker}\n{data[tail:].decode()}"


class ReadResult(FollowUp):
    name = READ_RESULT
    description = (
        "Read the part of a long result that was left out, a page at a time, or search all of it."
    )
    arguments = {  # noqa: RUF012
        "id": {"type": "string", "description": "As the result gave it."},
        "offset": {"type": "integer", "minimum": 0, "default": 0, "description": "In bytes."},
        "search": {
            "type": "string",
            "default": "",
            "description": "Return only the lines that hold this plain text, in any case.",
        },
    }

    async def run(self, call: Call, permit: Permit) -> Result:
        assert call.caller.connection
        pages, given = Pages.of(call.caller.connection), call.arguments
        where = given["id"].strip(), int(given.get("offset", 0))
        text = pages.search(*where, given["search"]) if given.get("search") else pages.read(*where)
        return Result(Outcome.OK, {"content": [text_block(text)], "isError": False})


def _call(name: str, offset: int) -> str:
    return f"{READ_RESULT} with id {name} and offset {offset}"


def _cut_before(data: bytes, end: int, start: int) -> int:
    """The end of a line if one is near, or else of a character."""
    if end >= len(data):
        return len(data)
    line_end = data.rfind(b"\n", max(start, end - _MAX_LINE_BYTES), end) + 1
    return line_end or _character_start(data, end)


def _character_start(data: bytes, offset: int) -> int:
    while 0 < offset < len(data) and data[offset] & 0xC0 == 0x80:
        offset -= 1
    return offset
