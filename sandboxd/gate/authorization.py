"""The result of authorizing a call."""

from dataclasses import dataclass, replace

from sandboxd.base.errors import DeniedError, RequestError, SandboxdError
from sandboxd.base.report import Flag
from sandboxd.call import annotations
from sandboxd.call.connection import Json
from sandboxd.call.request import CALL_TOOL, Call, Caller
from sandboxd.call.tool import Tool
from sandboxd.gate.access import Verdict
from sandboxd.parsing.arguments import as_object
from sandboxd.policy.profile import Profile
from sandboxd.policy.subjects import Kind, Subject


@dataclass(frozen=True)
class Authorization:
    """A refusal is a value too, since the record needs all that was known by then."""

    tool: Tool
    subject: Subject
    verdict: Verdict  # the strictest so far
    profile: Profile | None = None
    refusal: SandboxdError | None = None
    flags: tuple[Flag, ...] = ()
    combination_verdict: Verdict | None = None  # the dangerous combination needs approval
    outputs: tuple[str, ...] = ()  # as in a Permit

    def denied(self, verdict: Verdict, error: SandboxdError | None = None) -> "Authorization":
        return replace(self, verdict=verdict, refusal=error or DeniedError(verdict.reason))

    def require_allowed(self) -> Profile:
        """The profile that the call may run under, maybe once approved. Raises the refusal."""
        if self.refusal:
            raise self.refusal
        assert self.profile
        return self.profile


def label(call: Call, authz: Authorization | None) -> str:
    """For logs. A resource's name is the caller's choice, and so as private as an argument."""
    name = authz.subject.name if authz else call.name
    return name[:256] if call.method == CALL_TOOL else call.method


def rule_arguments(call: Call) -> Json:
    """Those that a rule can name. A prompt's lie within its request."""
    if call.method != "prompts/get":
        return call.arguments
    return as_object(call.arguments.get("arguments"))


def subject_of(tool: Tool, kind: Kind, caller: Caller) -> Subject:
    name = tool.qualified_name
    if kind != "tool":
        return Subject(kind, name, tool.server)
    labels = tool.labels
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
