"""One call on its way through the daemon: what it is, and what has been made of it so far."""

from dataclasses import dataclass, field, replace

from sandboxd.errors import DeniedError, RequestError
from sandboxd.policy import annotations
from sandboxd.policy.access import Verdict
from sandboxd.policy.arguments import as_object
from sandboxd.policy.config import Config
from sandboxd.policy.governed import Governed
from sandboxd.policy.profile import Profile
from sandboxd.policy.rules import Kind, Subject
from sandboxd.report import Flag, Outcome, Report
from sandboxd.tools.caller import Caller, Json
from sandboxd.tools.servers.offered import ServerTool, Unavailable
from sandboxd.tools.tool import CALL_TOOL, Call, Result, Tool

_CANCELLED = Result(Outcome.CANCELLED)


@dataclass
class Case:
    call: Call
    config: Config
    subject: Subject | None = None  # once the tool is found
    settings: Governed = Tool.settings
    profile: Profile | None = None
    verdict: Verdict | None = None  # the strictest so far
    result: Result = _CANCELLED  # until there is a better one
    claimed: bool = False  # its idempotency key
    begun: bool = False  # on the audit record
    flags: list[Flag] = field(default_factory=list)
    approval_id: str | None = None
    replay_of: str | None = None
    received: bool = False  # whether the result may hold something from the network

    @property
    def arguments(self) -> Json:
        """Those that a rule can name. A prompt's lie within its request."""
        if self.call.method != "prompts/get":
            return self.call.arguments
        return as_object(self.call.arguments.get("arguments"))

    @property
    def label(self) -> str:
        """For logs. A resource's name is the caller's choice, and so as private as an argument."""
        name = self.subject.name if self.subject else self.call.name
        return name[:256] if self.call.method == CALL_TOOL else self.call.method

    def deny(self, verdict: Verdict) -> DeniedError:
        self.verdict = verdict
        return DeniedError(verdict.reason)

    def report(self) -> Report:
        report = self.call.report(self.result)
        if not (self.flags or self.approval_id or self.replay_of):
            return report
        return replace(
            report, flags=tuple(self.flags), approval_id=self.approval_id, replay_of=self.replay_of
        )


def subject_of(tool: Tool, kind: Kind, caller: Caller) -> Subject:
    name = tool.qualified if isinstance(tool, ServerTool | Unavailable) else tool.name
    if kind != "tool":
        return Subject(kind, name, tool.server)
    labels = tool.settings.labels
    read_only = annotations.claims_read_only(tool.definition, labels)
    # A sandbox that is kept serves the server's other tools too, so it cannot be narrowed.
    if read_only and tool.keeps_sandbox:
        try:
            read_only = not tool.profile(caller).write
        except RequestError:
            read_only = False
    destructive = annotations.is_destructive(tool.definition, labels, read_only=read_only)
    parameters = as_object(as_object(tool.definition.get("inputSchema")).get("properties"))
    return Subject(kind, name, tool.server, read_only, destructive, parameters)
