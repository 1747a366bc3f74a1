"""How a call ended, and what was measured of it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sandboxd.base.errors import (
    DeniedError,
    HostError,
    RequestError,
    SandboxdError,
    UnknownToolError,
    first_of,
)
from sandboxd.base.json_values import map_strings
from sandboxd.base.report import Changes, Denial, Enforced, Flag, Outcome, Report, Usage
from sandboxd.call.cancellation import CallCancelledError
from sandboxd.call.connection import Json
from sandboxd.changes.store import UpperLayers
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.supervisor_client import HeldWrites
from sandboxd.sandbox.usage.call_meter import CallMeter

log = logging.getLogger(__name__)


class ApprovalRequiredError(DeniedError):
    """The user must answer on a terminal, and the caller then repeat the call."""

    def __init__(self, message: str, approval_id: str) -> None:
        super().__init__(message)
        self.approval_id = approval_id


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    body: Json | None = None  # the MCP result; a streamed command or a refusal has none
    error: Json | None = None  # or a server's JSON-RPC error
    exit_code: int | None = None
    reason: str | None = None  # why sandboxd refused or stopped it, and what to do
    annotate: bool = False  # the report's notes join the body's text even if the outcome is ok
    usage: Usage = Usage()  # noqa: RUF009 (it is frozen)
    denials: tuple[Denial, ...] = ()
    unrelated: frozenset[Denial] = frozenset()  # those that the report has, and the text leaves out
    enforced: Enforced | None = None  # None if it never reached a sandbox
    hosts: Sequence[Mapping[str, Any]] = ()  # reached, for the audit record
    received: bool = False  # it may hold something from the network
    unsent: bool = False  # a remote server did not take the request, so it had no effect
    draft: UpperLayers | None = None  # where its `overlay` grants were written
    changes: Changes | None = None
    approval_id: str | None = None
    replay_of: str | None = None
    # For a model, and not for the record:
    status: str | None = None  # in place of the exit code
    remarks: tuple[str, ...] = ()
    has_notes: bool = False  # the body holds the report's notes already

    @classmethod
    def of_error(cls, error: Exception) -> "Result":
        """The outcome says whose fault it was."""
        if isinstance(cancelled := first_of(error), CallCancelledError):
            return cls(Outcome.CANCELLED, reason=str(cancelled) or None)
        match cause := explained(error):
            case ApprovalRequiredError(approval_id=approval_id):
                return cls(Outcome.APPROVAL_REQUIRED, reason=str(cause), approval_id=approval_id)
            case DeniedError() | UnknownToolError():
                return cls(Outcome.DENIED, reason=str(cause))
            case RequestError():
                return cls(Outcome.FAILED, reason=str(cause))
        return cls(Outcome.SANDBOX_ERROR, reason=str(cause))

    @classmethod
    def of_reply(cls, reply: Json) -> "Result":
        """From a server's JSON-RPC reply."""
        body = reply.get("result")
        outcome = Outcome.FAILED if body is None or body.get("isError") is True else Outcome.OK
        return cls(outcome, body, reply.get("error"))

    def measured(self, sandbox: Sandbox, meter: CallMeter) -> "Result":
        """With what the call used and was refused. The meter has been closed."""
        return replace(
            self,
            usage=replace(meter.usage, setup_ms=sandbox.setup_ms),
            denials=self.denials + meter.denials,
            enforced=sandbox.enforced,
            hosts=meter.traffic.hosts,
            received=bool(meter.usage.net_received_bytes),
        )

    def with_held(self, held: HeldWrites) -> "Result":
        if held == HeldWrites():
            return self
        denials, reason = self.denials + held.denials, self.reason or held.reminder
        return replace(self, denials=denials, reason=reason, annotate=True)

    def with_hints(self, hints: tuple[Denial, ...]) -> "Result":
        """A path that has a denial already needs no second one."""
        named = {denial.target for denial in self.denials}
        new = tuple(hint for hint in hints if hint.target not in named)
        return replace(self, denials=self.denials + new, annotate=True) if new else self

    def redacted(self, clean: Callable[[str], str]) -> "Result":
        """With `clean` applied to all text that a tool can choose and the record keeps."""
        if not (self.reason or self.denials or self.hosts or self.changes):
            return self
        if changes := self.changes:
            lists = (changes.created, changes.changed, changes.deleted)
            created, changed, deleted = (tuple(map(clean, paths)) for paths in lists)
            changes = Changes(created, changed, deleted, changes.count)
        return replace(
            self,
            reason=self.reason and clean(self.reason),
            denials=tuple(
                replace(d, target=clean(d.target), hint=clean(d.hint)) for d in self.denials
            ),
            hosts=map_strings(list(self.hosts), clean),
            changes=changes,
        )

    def with_usage(self, **figures: Any) -> "Result":
        return replace(self, usage=replace(self.usage, **figures))

    def report(self, call_id: str, flags: tuple[Flag, ...] = ()) -> Report:
        return Report(
            call_id,
            self.outcome,
            self.exit_code,
            self.usage,
            self.denials,
            self.enforced,
            self.reason,
            flags,
            self.approval_id,
            self.replay_of,
            self.changes,
        )


def explained(error: Exception) -> SandboxdError:
    """An error that can be shown. Any other kind is a bug, and is logged as one."""
    if isinstance(cause := first_of(error), SandboxdError):
        return cause
    log.error("unexpected error", exc_info=error)
    return HostError(f"sandboxd failed with {type(cause).__name__}; its log has the details")


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}
