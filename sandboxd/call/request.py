"""The caller, the call, and the permit that the gate gives it."""

import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import anyio

from sandboxd.audit.format import RUN as RUN
from sandboxd.base.caller_environment import Variables
from sandboxd.call.cancellation import Cancellation
from sandboxd.call.connection import Connection, Json, NoAnswerError
from sandboxd.call.live import LiveUsage
from sandboxd.egress.consent import Consent
from sandboxd.policy.profile import Profile
from sandboxd.policy.subjects import Kind
from sandboxd.sandbox.config_snapshot import ConfigSnapshot

CALL_TOOL = "tools/call"

_ANSWER_SECONDS = 600.0


@dataclass(frozen=True)
class ShellOptions:
    """As in caller.proto. `grants` is one more layer of the profile."""

    profile: str = ""
    grants: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    keep: bool = False


@dataclass(frozen=True)
class Caller:
    """As in caller.proto, with links in `home` and `project` resolved."""

    home: str
    client: str = ""
    token: str | None = field(default=None, repr=False)
    project: str | None = None
    search_path: str = ""
    only_server: str = ""
    host_process: str = ""
    capabilities: Mapping[str, Any] = field(default_factory=dict, compare=False)
    connection: Connection | None = None
    environment: Variables = field(default=(), repr=False)
    shell: ShellOptions = ShellOptions()
    is_remote: bool = False  # it came over TCP
    # Its `history`:
    exposed_earlier: tuple[str, ...] = field(default=(), compare=False)
    kept_earlier: tuple[str, ...] = field(default=(), compare=False)


def new_id() -> str:
    return secrets.token_hex(8)


async def _ignore(method: str, params: Json) -> None:
    pass


@dataclass(frozen=True)
class Call:
    snapshot: ConfigSnapshot
    caller: Caller
    method: str  # CALL_TOOL, RUN, or a forwarded one such as "resources/read"
    name: str  # as the caller knows it: a tool, a prompt or a resource's URI
    arguments: Json  # of a forwarded request: its params
    cancellation: Cancellation
    meta: Json = field(default_factory=dict)
    tag: str = ""
    explain: bool = False
    # Sends a notification about this call, such as progress. Waits for a slow caller.
    notify: Callable[[str, Json], Awaitable[None]] = _ignore
    id: str = field(default_factory=new_id)
    live: LiveUsage = field(default_factory=LiveUsage, compare=False)

    @property
    def kind(self) -> Kind:
        return kind_of(self.method, self.arguments)

    async def ask(self, method: str, params: Json) -> Json:
        """Puts a question to the MCP host that made this call. Raises NoAnswerError."""
        if not self.caller.connection:
            raise NoAnswerError.because("the caller cannot be asked questions")
        return await self.caller.connection.ask(self.tag, method, params)

    async def ask_for(self, server: str, method: str, params: Json) -> Json:
        """A server's question says whose it is, so that it cannot pass for sandboxd's own."""
        if method == "elicitation/create":
            params = params | {"message": f"[{server}] {params.get('message', '')}"}
        with anyio.move_on_after(_ANSWER_SECONDS):
            return await self.ask(method, params)
        raise NoAnswerError.because("nobody answered in 10 minutes")


@dataclass(frozen=True)
class Permit:
    """The terms on which a call runs."""

    profile: Profile  # the tool's own, or a narrower one
    approved: bool  # a person said yes to this one call, so nothing may be started ahead like it
    consent: Consent | None  # for hosts that the profile does not name
    redact: Callable[[str], str]  # takes the call's sensitive values out of text for the record
    outputs: tuple[str, ...] = ()  # paths that the call names and may create


def kind_of(method: str, params: Json) -> Kind:
    """What a request is about. The catalog looks it up as that, and the rules see it as that."""
    if method == "completion/complete":
        return "prompt" if params["ref"].get("uri") is None else "resource"
    if method in (CALL_TOOL, "tools/list"):
        return "tool"
    return "command" if method == RUN else "prompt" if method.startswith("prompts") else "resource"
