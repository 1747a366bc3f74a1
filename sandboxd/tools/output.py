"""What a command wrote, as MCP content."""

import base64
import mimetypes
import mmap
from collections.abc import Callable
from urllib.parse import quote

from anyio.abc import ByteReceiveStream

from sandboxd.base.report import Denial, DenialKind
from sandboxd.call.connection import Json
from sandboxd.call.result import Result, text_block
from sandboxd.parsing.units import format_size
from sandboxd.tools.execution import Files

# Whatever the profile says, since a result is held in memory and sent as one message.
MAX_OUTPUT = 32 << 20
_END_BYTES = 128 << 10

# A model's API refuses the whole conversation over an image that is not what it claims to be.
_IMAGE_STARTS = {
    "image/png": b"\x89PNG",
    "image/jpeg": b"\xff\xd8\xff",
    "image/gif": b"GIF8",
    "image/webp": b"RIFF",
}
# Python's own table, so that a type doesn't depend on the host's /etc/mime.types.
_TYPES = mimetypes.types_map | {
    ".webp": "image/webp",
    ".wav": "audio/wav",
    ".ogg": "audio/ogg",
    ".flac": "audio/flac",
    ".md": "text/markdown",
}
NO_OUTPUT = "[no output]"
DISCARDED = (
    "sandboxd: what this call wrote in /scratch and /tmp was discarded; to keep a file, leave it "
    "in /scratch/out or write it under a `write` grant"
)


class Capture:
    """The head and the tail of a stream, in bounded memory."""

    def __init__(self, limit: int) -> None:
        self.size = 0
        self._limit = limit
        self._kept = bytearray()
        self._tail = bytearray()
        self.clean: Callable[[bytes], bytes] = bytes  # applied when it becomes text

    async def read(self, stream: ByteReceiveStream) -> None:
        async for chunk in stream:
            self.add(chunk)

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        room = self._limit // 2 - len(self._kept)
        self._kept += chunk[:room]
        self._tail += chunk[room:]
        del self._tail[: -(self._limit - self._limit // 2)]

    @property
    def whole(self) -> bytes | None:
        return bytes(self._kept + self._tail) if self.size <= self._limit else None

    def end(self) -> bytes:
        """Enough to hold the last two chunks."""
        return bytes((self._kept[-_END_BYTES:] + self._tail[-_END_BYTES:])[-_END_BYTES:])

    def text(self, limit: int) -> str:
        data = self._kept + self._tail
        if self.size > limit:
            head, tail = data[: limit // 2], data[len(data) - (limit - limit // 2) :]
            data = head + b"\n[... %d bytes cut ...]\n" % (self.size - limit) + tail
        return self.clean(bytes(data)).decode(errors="replace")


class Output:
    """The two streams share one limit. The files have another of the same size."""

    def __init__(self, limit: int) -> None:
        self.limit = min(limit, MAX_OUTPUT)
        self.stdout = Capture(self.limit)
        self.stderr = Capture(self.limit)

    def denials(self) -> tuple[Denial, ...]:
        if (size := self.stdout.size + self.stderr.size) <= self.limit:
            return ()
        hint = f"{size} bytes were cut to their head and tail; print less"
        if self.limit < MAX_OUTPUT:
            hint += f", or raise limits.output from {format_size(self.limit)}"
        return (Denial(DenialKind.LIMIT, "output", 1, hint),)

    def content(self, files: Files, result: Result) -> list[Json]:
        exit_code, scratch_bytes = result.exit_code, result.usage.scratch_bytes
        # Each stream is sure of half, and gets what the other leaves.
        for_stderr = min(self.stderr.size, max(self.limit // 2, self.limit - self.stdout.size))
        blocks = []
        if self.stdout.size:
            blocks.append(text_block(self.stdout.text(self.limit - for_stderr)))
        if self.stderr.size:
            blocks.append(text_block("[stderr]\n" + self.stderr.text(for_stderr)))
        blocks += [_file_block(path, content) for path, content in files]
        if exit_code:
            blocks.append(text_block(exit_line(exit_code)))
        if (scratch_bytes or 0) > sum(_in_pages(len(content)) for _, content in files):
            blocks.append(text_block(DISCARDED))
        return blocks or [text_block(NO_OUTPUT)]


def exit_line(exit_code: int | None) -> str:
    return f"[exit code {exit_code}]"


def _in_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def _file_block(path: str, content: bytes) -> Json:
    kind = _TYPES.get("." + path.rpartition(".")[2].lower(), "")
    if kind in _IMAGE_STARTS and content.startswith(_IMAGE_STARTS[kind]):
        return {"type": "image", "data": _base64(content), "mimeType": kind}
    if kind.startswith("audio/"):
        return {"type": "audio", "data": _base64(content), "mimeType": kind}
    try:
        body = {"mimeType": kind or "text/plain", "text": content.decode()}
    except UnicodeDecodeError:
        body = {"mimeType": kind or "application/octet-stream", "blob": _base64(content)}
    uri = "file:///scratch/out/" + quote(path, errors="surrogateescape")
    return {"type": "resource", "resource": {"uri": uri, **body}}


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
