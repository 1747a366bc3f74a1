"""What the daemon asks before it lists a tool or lets a call start."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from sandboxd.daemon.trust.approvals import Approvals
from sandboxd.daemon.trust.case import Case, subject_of
from sandboxd.daemon.trust.exposure import Exposures
from sandboxd.daemon.trust.identity import Identities
from sandboxd.daemon.trust.pins import Pins, withheld
from sandboxd.daemon.trust.record import Record
from sandboxd.daemon.trust.repeats import Repeats
from sandboxd.egress.shared import Egress
from sandboxd.errors import DeniedError, HostError, RequestError, SandboxdError, UnknownToolError
from sandboxd.policy import access, annotations
from sandboxd.policy.access import Decision, Verdict
from sandboxd.policy.approval import Answer
from sandboxd.policy.ceiling import Ceiling
from sandboxd.policy.config import Config
from sandboxd.policy.pins import INSTRUCTIONS
from sandboxd.policy.profile import Profile
from sandboxd.policy.rules import Subject, first_match
from sandboxd.policy.settings import shorten
from sandboxd.store.administration import ADMINISTRATION
from sandboxd.store.audit import Audit
from sandboxd.tools.caller import Caller, Json
from sandboxd.tools.catalog import Catalog
from sandboxd.tools.servers.offered import ServerTool, Unavailable
from sandboxd.tools.servers.surface import LIST_TOOLS
from sandboxd.tools.tool import Tool, kind_of

_TIDY_SECONDS = 300
_NO_NAME = "clients are defined, and this caller has no name; give it one with --client"


@dataclass
class Offered:
    definitions: list[Json] = field(default_factory=list)
    instructions: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


class Gate:
    def __init__(
        self, directory: Path, audit: Audit, catalog: Catalog, egress: Callable[[], Egress]
    ) -> None:
        self.identities = Identities(directory)
        self.pins = Pins(directory)
        self.exposures = Exposures(directory)
        self.repeats = Repeats(directory)
        self.record = Record(audit, egress)
        self.approvals = Approvals(self.record)
        self._catalog = catalog
        self._egress = egress
        self._recent: defaultdict[str, deque[float]] = defaultdict(deque)

    async def keep_tidy(self) -> None:
        while True:
            await anyio.sleep(_TIDY_SECONDS)
            self.approvals.prune()
            for store in (self.repeats.store, self.exposures.store):
                with suppress(HostError):
                    await anyio.to_thread.run_sync(store.prune)

    def close(self) -> None:
        self.identities.tokens.close()
        for part in (self.pins, self.exposures, self.repeats):
            part.store.close()

    async def offered(self, config: Config, caller: Caller, method: str) -> Offered:
        """What this caller may know of."""
        ceiling, clients = ADMINISTRATION.ceiling(), config.settings.clients
        listing = await self._catalog.listing(caller, method)
        offered, servers = Offered(problems=list(listing.problems)), set()
        for tool in listing.tools:
            subject = subject_of(tool, kind_of(method, {}), caller)
            if access.decide(clients, caller.client, subject, None).decision is Decision.DENY:
                continue
            try:
                self._check_pin(config, caller, tool, subject)
                with suppress(RequestError):  # a call will say that it lacks a project
                    _admit(ceiling, config, caller, tool, tool.profile(caller))
            except (DeniedError, HostError) as error:
                offered.problems.append(f"{tool.name}: {error}")
                continue
            servers.add(tool.server)
            offered.definitions.append(
                annotations.labelled(tool.definition, tool.settings.labels)
                if subject.kind == "tool"
                else tool.definition
            )
        for server in listing.instructions if method == LIST_TOOLS else ():
            whole = access.decide(clients, caller.client, Subject("tool", "", server), None)
            try:
                text = await self._instructions(config, caller, server)
            except SandboxdError as error:
                offered.problems.append(f"{server}: {error}")
                continue
            if text and (server in servers or whole.decision is not Decision.DENY):
                offered.instructions.append(text)
        if clients and not caller.client and not offered.definitions:
            offered.problems.append(_NO_NAME)
        if clients and caller.token is not None:
            offered.problems.clear()  # they name servers and files of the daemon's user
        return offered

    async def find(self, case: Case) -> Tool:
        """A tool that the client may not call looks like one that doesn't exist."""
        try:
            return await self._catalog.find(case.call)
        except RequestError as error:
            hidden = isinstance(error, UnknownToolError) or case.call.caller.token is not None
            raise _unknown(case) if hidden and case.config.settings.clients else error from None

    async def decide(self, case: Case, tool: Tool) -> Profile:
        """The profile that the call may run under, maybe once approved. Raises DeniedError."""
        call, caller, config = case.call, case.call.caller, case.config
        clients = config.settings.clients
        case.settings = tool.settings
        if isinstance(tool, Unavailable):  # so nothing says which arguments are sensitive
            case.settings = case.settings.model_copy(update={"sensitive": list(case.arguments)})
        case.subject = subject = subject_of(tool, kind_of(call.method, call.arguments), caller)
        case.verdict = verdict = access.decide(clients, caller.client, subject, case.arguments)
        if verdict.decision is Decision.DENY:
            listed = access.decide(clients, caller.client, subject, None).decision != Decision.DENY
            raise case.deny(verdict) if listed or subject.kind == "command" else _unknown(case)
        if rate := access.settings_of(clients, caller.client).rate:
            recent = self._recent[caller.client]
            if refusal := access.decide_rate(caller.client, rate, recent, time.monotonic()):
                raise case.deny(refusal)
        case.profile = profile = tool.profile(caller)
        rule = "pins"
        try:
            self._check_pin(config, caller, tool, subject)
            rule, ceiling = "ceiling", ADMINISTRATION.ceiling()
            _admit(ceiling, config, caller, tool, profile)
        except DeniedError as error:
            raise case.deny(Verdict(Decision.DENY, str(error), rule)) from None
        if asking := first_match(ceiling.ask, subject, case.arguments):
            reason = f"the administrator's ceiling has ask = [{asking}]"
            case.verdict = Verdict(Decision.ASK, reason, f"ceiling: ask = [{asking}]")
        if subject.read_only:
            case.profile = profile = annotations.without_writes(profile)
        for secret in profile.network.secrets:
            # Read now, so that the record can mask it. The sandbox will report a failure.
            if secret not in (vault := self._egress().vault).latest:
                with suppress(HostError):
                    await vault.value(secret)
        return profile

    async def approve(self, case: Case, profile: Profile) -> None:
        """Returns once nobody's word is lacking. Raises DeniedError."""
        asks = [case.verdict] if case.verdict and case.verdict.decision is Decision.ASK else []
        danger = self.exposures.weigh(case, profile)
        if danger and danger.decision is Decision.DENY:
            raise case.deny(danger)
        connection, covered = case.call.caller.connection, ("approved", case.label, profile)
        can_remember = not asks and connection is not None
        if danger and danger.decision is Decision.ASK:
            case.verdict = asks[0] if asks else danger
            if not (connection and covered in connection.state):
                asks.append(danger)
        if asks:
            reason = "; and ".join(verdict.reason for verdict in asks)
            answer = await self.approvals.obtain(case, profile, reason, can_remember)
            if answer is Answer.ALWAYS and connection:
                connection.state[covered] = True

    async def _instructions(self, config: Config, caller: Caller, server: str) -> str:
        surface = await self._catalog.surface(caller, server)
        if INSTRUCTIONS in self.pins.changed(config, caller, server, surface):
            raise DeniedError(f"the text of its instructions {withheld(server)}")
        return surface.instructions

    def _check_pin(self, config: Config, caller: Caller, tool: Tool, subject: Subject) -> None:
        if subject.kind == "tool" and isinstance(tool, ServerTool):
            self.pins.check(config, caller, tool)


def _admit(ceiling: Ceiling, config: Config, caller: Caller, tool: Tool, profile: Profile) -> None:
    server = config.settings.servers.get(tool.server or "")
    ceiling.admit(profile, server, caller.project, preload=tool.preloads)


def _unknown(case: Case) -> UnknownToolError:
    client, name = case.call.caller.client, shorten(case.call.name, 80)
    who = f"client {client!r}" if client else "a caller without --client"
    return UnknownToolError(f"unknown tool {name!r}, or not one that {who} may use")
