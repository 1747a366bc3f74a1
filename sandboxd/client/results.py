"""The results of commands and tool calls, and how they are collected from the stream."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from sandboxd.base.errors import DeniedError, HostError, SandboxdError, UnavailableError
from sandboxd.base.report import META_KEY, Outcome, Report
from sandboxd.rpc.convert import report_from_wire
from sandboxd.rpc.v1 import sandboxd_pb2 as wire

OnOutput = Callable[[bytes], object]
OnProgress = Callable[[dict[str, Any]], object]

_STDERR_TAIL = 2000


class ToolError(SandboxdError):
    """The tool failed, or a limit stopped it."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


def failure(report: Report, message: str) -> SandboxdError:
    """Picks the exception for a call that did not succeed, by its outcome."""
    if report.outcome in (Outcome.DENIED, Outcome.APPROVAL_REQUIRED):
        return DeniedError(message)
    if report.outcome is Outcome.SANDBOX_ERROR:
        return HostError(message)
    return ToolError(message, report)


@dataclass(frozen=True)
class RunResult:
    stdout: bytes
    stderr: bytes
    files: dict[str, bytes]
    report: Report

    @property
    def exit_code(self) -> int | None:
        """128 plus the signal if one ended the command; None if nothing ran."""
        return self.report.exit_code

    def check(self) -> Self:
        """Raises unless the command succeeded."""
        if self.report.outcome is Outcome.OK:
            return self
        status = f"the command exited with status {self.exit_code}" if self.exit_code else ""
        said = self.stderr[-_STDERR_TAIL:].decode(errors="replace").strip()
        raise failure(self.report, "\n".join(filter(None, [status, said, *self.report.notes()])))


@dataclass(frozen=True)
class CallResult:
    raw: dict[str, Any]
    report: Report

    @property
    def content(self) -> list[dict[str, Any]]:
        return list(self.raw.get("content", ()))

    @property
    def text(self) -> str:
        return "\n".join(block["text"] for block in self.content if block.get("type") == "text")

    @property
    def structured_content(self) -> Any:
        return self.raw.get("structuredContent")

    @property
    def is_error(self) -> bool:
        return bool(self.raw.get("isError"))

    def check(self) -> Self:
        """Raises if the result is an error."""
        if self.is_error:
            raise failure(self.report, self.text)
        return self

    def to_json(self) -> dict[str, Any]:
        """The MCP result as a host gets it, with the report in its `_meta`."""
        meta = self.raw.get("_meta")
        theirs = meta if isinstance(meta, dict) else {}
        return self.raw | {"_meta": theirs | {META_KEY: self.report.to_json()}}


class RunCollector:
    """Gathers the responses to a command. Output that is handed to a callback is not kept."""

    def __init__(self, on_stdout: OnOutput | None, on_stderr: OnOutput | None) -> None:
        self._stdout: list[bytes] = []
        self._stderr: list[bytes] = []
        self._on_stdout = on_stdout or self._stdout.append
        self._on_stderr = on_stderr or self._stderr.append
        self._files: dict[str, bytes] = {}
        self._report: Report | None = None

    @property
    def is_complete(self) -> bool:
        return self._report is not None

    def add(self, response: wire.RunResponse) -> object:
        """Takes one response. Returns the callback's result, which may need awaiting."""
        match response.WhichOneof("event"):
            case "stdout":
                return self._on_stdout(response.stdout)
            case "stderr":
                return self._on_stderr(response.stderr)
            case "file":
                self._files[response.file.path] = response.file.content
            case "report":
                self._report = report_from_wire(response.report)
        return None

    def result(self) -> RunResult:
        if not self._report:
            raise UnavailableError("the daemon ended the call without a report")
        return RunResult(b"".join(self._stdout), b"".join(self._stderr), self._files, self._report)


class CallCollector:
    """Gathers the responses to a tool call."""

    def __init__(self, on_progress: OnProgress | None) -> None:
        self._on_progress = on_progress
        self._reply: wire.Reply | None = None

    @property
    def is_complete(self) -> bool:
        return self._reply is not None

    def add(self, response: wire.CallToolResponse) -> object:
        """Takes one response. Returns the callback's result, which may need awaiting."""
        if response.HasField("reply"):
            self._reply = response.reply
        elif self._on_progress and response.notification.method == "notifications/progress":
            return self._on_progress(json.loads(response.notification.params_json))
        return None

    def result(self) -> CallResult:
        if not self._reply:
            raise UnavailableError("the daemon ended the call without a reply")
        report = report_from_wire(self._reply.report)
        if self._reply.HasField("error_json"):
            error = json.loads(self._reply.error_json)
            raise ToolError(f"{error.get('message')} (error {error.get('code')})", report)
        return CallResult(json.loads(self._reply.result_json), report)
