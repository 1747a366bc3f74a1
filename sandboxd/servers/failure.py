"""Errors of a server or its download, with the end of its stderr."""

from dataclasses import replace

import anyio
from anyio.abc import ByteReceiveStream

from sandboxd.base.errors import SandboxdError
from sandboxd.base.report import Denial, Outcome, Report
from sandboxd.base.text import printable
from sandboxd.call.connection import INTERNAL_ERROR
from sandboxd.call.request import CALL_TOOL
from sandboxd.call.result import Result, text_block
from sandboxd.sandbox.pipes import PIPE_CLOSED

# Output that nobody asked for is read no faster than this, so a flood costs the daemon little.
SECONDS_PER_BYTE = 1 / (16 << 20)
_TAIL_BYTES = 4096
_TAIL_LINES = 20


class ProtocolError(Exception):
    """The server broke the protocol. The text follows its name, as in "pages for ever"."""


class ServerError(SandboxdError):
    def __init__(
        self,
        reason: str,
        stderr: str = "",
        denials: tuple[Denial, ...] = (),
        outcome: Outcome = Outcome.FAILED,
        exit_code: int | None = None,
    ) -> None:
        self.reason, self.stderr, self.denials = reason, stderr, denials
        self.outcome, self.exit_code = outcome, exit_code
        tail = f"its last lines on stderr:\n{stderr}" if stderr else ""
        notes = Report("", outcome, denials=denials, reason=reason).notes()
        super().__init__("\n".join(filter(None, [*notes, tail])))

    def adding(self, remark: str) -> "ServerError":
        reason = f"{self.reason}; {remark}"
        return ServerError(reason, self.stderr, self.denials, self.outcome, self.exit_code)

    def result(self, method: str) -> Result:
        """The server's own words stay out of the reason, which the audit record keeps."""
        text = self.stderr and f"The server's last lines on stderr:\n{self.stderr}"
        result = Result(
            self.outcome, exit_code=self.exit_code, reason=self.reason, denials=self.denials
        )
        if method != CALL_TOOL:
            return replace(result, error={"code": INTERNAL_ERROR, "message": text})
        return replace(
            result, body={"content": [text_block(text)] if text else [], "isError": True}
        )


class Tail:
    """The end of a stream."""

    def __init__(self) -> None:
        self._data = b""
        self.ended = anyio.Event()

    async def read(self, stream: ByteReceiveStream) -> None:
        try:
            async for chunk in stream:
                self._data = (self._data + chunk)[-_TAIL_BYTES:]
                await anyio.sleep(0.001 + len(chunk) * SECONDS_PER_BYTE)
        except PIPE_CLOSED:
            pass
        self.ended.set()

    def __str__(self) -> str:
        lines = self._data.decode(errors="replace").expandtabs(4).splitlines()
        return "\n".join([printable(line) for line in lines if line.strip()][-_TAIL_LINES:])
