"""What everything that can be called has in common: commands, and what MCP servers offer."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from sandboxd.policy.governed import Governed
from sandboxd.policy.profile import Profile
from sandboxd.policy.rules import Kind
from sandboxd.report import Changes, Denial, Enforced, Outcome, Report, Usage
from sandboxd.tools.caller import Caller, Json, NoAnswerError

if TYPE_CHECKING:
    from sandboxd.sandbox.sandbox import Sandbox
    from sandboxd.sandbox.span import Span
    from sandboxd.store.changes.store import Draft

CALL_TOOL = "tools/call"
# The method and the name of an ad-hoc command. No tool can have that name.
RUN = "(run)"


@dataclass(frozen=True)
class Result:
    """How a call ended. A streamed command has no body, and neither need a refusal."""

    outcome: Outcome
    body: Json | None = None  # the MCP result
    error: Json | None = None  # or a server's JSON-RPC error
    exit_code: int | None = None
    reason: str | None = None  # why sandboxd refused or stopped it, and what to do
    annotate: bool = False  # the report's notes join the body's text even if the outcome is ok


async def _ignore(method: str, params: Json) -> None:
    pass


@dataclass
class Call:
    """One request, and what has been measured of it. That outlasts a cancellation."""

    caller: Caller
    method: str  # CALL_TOOL, RUN, or a forwarded one such as "resources/read"
    name: str  # as the caller knows it: a tool, a prompt or a resource's URI
    arguments: Json  # of a forwarded request: its params
    meta: Json = field(default_factory=dict)
    tag: str = ""
    explain: bool = False
    # Sends a notification about this call, such as progress. Waits for a slow caller.
    notify: Callable[[str, Json], Awaitable[None]] = _ignore
    id: str = field(default_factory=lambda: secrets.token_hex(8))

    usage: Usage = field(default_factory=Usage)
    denials: tuple[Denial, ...] = ()
    enforced: Enforced | None = None
    hosts: Sequence[Mapping[str, Any]] = ()  # reached, for the audit record
    received_at_startup: bool = False  # its server had data from the network before `usage` counts
    draft: "Draft | None" = None  # where its `overlay` grants are written
    changes: Changes | None = None

    async def ask(self, method: str, params: Json) -> Json:
        """Puts a question to the host that made this call. Raises NoAnswerError."""
        if not self.caller.connection:
            raise NoAnswerError.because("the caller cannot be asked questions")
        return await self.caller.connection.ask(self.tag, method, params)

    @contextmanager
    def span(self, sandbox: "Sandbox", timeout: float | None = None) -> Iterator["Span"]:
        """`sandbox.span`, with its measurements kept for this call however the block ends."""
        self.draft = sandbox.claim_draft()
        self.enforced = sandbox.enforced
        span = sandbox.span(timeout)
        try:
            with span:
                yield span
        finally:
            self.usage = replace(
                span.usage,
                queue_ms=self.usage.queue_ms,
                setup_ms=self.usage.setup_ms,
                startup_ms=self.usage.startup_ms,
            )
            self.denials += span.denials
            self.hosts = span.traffic.hosts

    def report(self, result: Result) -> Report:
        return Report(
            self.id,
            result.outcome,
            result.exit_code,
            self.usage,
            self.denials,
            self.enforced,
            result.reason,
            changes=self.changes,
        )


class Tool(ABC):
    """A tool, a prompt, a resource or an ad-hoc command, under the config that it was found in."""

    name: str  # as the caller knows it
    definition: Json  # the MCP object that lists it
    server: str | None = None  # the [servers.NAME] that offers it
    own_name: str  # its name on that server, if there is one
    settings: Governed = Governed()  # its [tools.NAME] or [servers.NAME]
    preloads = False  # it is forked from a template, which the ceiling may forbid
    keeps_sandbox = False  # for a whole connection, so that one call's profile cannot be narrowed

    @abstractmethod
    def profile(self, caller: Caller) -> Profile:
        """Raises RequestError, as when the caller lacks a project."""

    @abstractmethod
    def check(self, call: Call) -> None:
        """Raises ArgumentError. Starts nothing."""

    @abstractmethod
    async def run(self, call: Call, profile: Profile) -> Result:
        """Runs under `profile`, which is this tool's or a narrower one.

        A HostError becomes the outcome `sandbox_error`, and a RequestError `failed`.
        """


def kind_of(method: str, params: Json) -> Kind:
    """What a request is about. The catalog looks it up as that, and the rules see it as that."""
    if method == "completion/complete":
        return "prompt" if params["ref"].get("uri") is None else "resource"
    if method in (CALL_TOOL, "tools/list"):
        return "tool"
    return "command" if method == RUN else "prompt" if method.startswith("prompts") else "resource"
