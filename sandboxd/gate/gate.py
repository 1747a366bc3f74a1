"""Authorizes tool listings and calls: client rules, pins, the ceiling and approval."""

import time
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import anyio

from sandboxd.base.errors import (
    DeniedError,
    HostError,
    RequestError,
    SandboxdError,
    UnknownToolError,
)
from sandboxd.base.text import shorten
from sandboxd.call import annotations
from sandboxd.call.connection import Json
from sandboxd.call.definitions import INSTRUCTIONS
from sandboxd.call.request import Call, Caller, kind_of
from sandboxd.call.result import ApprovalRequiredError
from sandboxd.call.tool import Tool
from sandboxd.config.sections.rules import first_match
from sandboxd.gate import access, remote_callers
from sandboxd.gate.access import Decision, Verdict
from sandboxd.gate.approval import question
from sandboxd.gate.approval.approvals import Approvals, Request
from sandboxd.gate.approval.question import Answer
from sandboxd.gate.approval.remembered import is_remembered, tool_edit
from sandboxd.gate.authorization import Authorization, label, rule_arguments, subject_of
from sandboxd.gate.call_facts import switches
from sandboxd.gate.exposure.tracker import Exposures
from sandboxd.gate.idempotency.keys import digest
from sandboxd.gate.idempotency.replay import IdempotencyKeys
from sandboxd.gate.identity.identities import Identities
from sandboxd.gate.pins.pins import Pins, withheld
from sandboxd.gate.record import AuditEntry
from sandboxd.policy.profile import Profile
from sandboxd.policy.subjects import Subject
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.sandbox.repository import with_repository
from sandboxd.servers.listing import LIST_RESOURCES, LIST_TOOLS
from sandboxd.servers.packages.callers_registries import CallersRegistries
from sandboxd.tools.catalog import Catalog

# In a call's `_meta`: refuse the call unless its tool only reads.
READS_ONLY = "sandboxd/reads_only"

_PRUNE_SECONDS = 300
_FOLLOWS_UP = Verdict(Decision.ALLOW, "it follows up on this connection's own calls")
_NO_NAME = "clients are defined, and this caller has no name; give it one with --client"


@dataclass
class VisibleListing:
    definitions: list[Json] = field(default_factory=list)
    instructions: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    subjects: list[Subject] = field(default_factory=list)  # one for each definition
    instructions_of: dict[str, str] = field(default_factory=dict)  # by server
    capabilities: Json = field(default_factory=dict)  # the servers' extensions


class Gate:
    def __init__(self, directory: Path, catalog: Catalog, approvals: Approvals) -> None:
        self.identities = Identities(directory)
        self.pins = Pins(directory)
        self.exposures = Exposures(directory)
        self.idempotency = IdempotencyKeys(directory)
        self.approvals = approvals
        self._catalog = catalog
        self._registries = CallersRegistries()
        self._recent: defaultdict[str, deque[float]] = defaultdict(deque)

    async def prune_forever(self) -> None:
        while True:
            await anyio.sleep(_PRUNE_SECONDS)
            self.approvals.prune()
            for store in (self.idempotency.store, self.exposures.store):
                with suppress(HostError):
                    await anyio.to_thread.run_sync(store.prune)

    def close(self) -> None:
        self.identities.tokens.close()
        for part in (self.pins, self.exposures, self.idempotency):
            part.store.close()

    async def offered(
        self, snapshot: ConfigSnapshot, caller: Caller, method: str
    ) -> VisibleListing:
        """What this caller may know of."""
        config, _ = snapshot.config, snapshot.ceiling  # this raises if the ceiling is broken
        clients = config.settings.clients
        found = await self._catalog.search(snapshot, caller, method)
        offered, servers = VisibleListing(problems=list(found.problems)), set()
        for tool in found.tools:
            subject = subject_of(tool, kind_of(method, {}), caller)
            if tool.follows:
                if not any(one["name"] in tool.follows for one in offered.definitions):
                    continue
            elif access.decide(clients, caller.client, subject, None).decision is Decision.DENY:
                continue
            try:
                offered.definitions.append(await self._definition(snapshot, caller, tool, method))
                offered.subjects.append(subject)
                servers.add(tool.server)
            except (DeniedError, HostError) as error:
                offered.problems.append(f"{tool.name}: {error}")
        for server, text in found.instructions.items() if method == LIST_TOOLS else ():
            whole = access.decide(clients, caller.client, Subject("tool", "", server), None)
            try:
                pinned_form = found.definitions[server]
                if INSTRUCTIONS in await self.pins.changed(config, caller, server, pinned_form):
                    raise DeniedError(f"the text of its instructions {withheld(server)}")
            except SandboxdError as error:
                offered.problems.append(f"{server}: {error}")
                continue
            if text and (server in servers or whole.decision is not Decision.DENY):
                offered.instructions.append(text)
                offered.instructions_of[server] = text
        for server in filter(servers.__contains__, found.extensions):
            for key, declared in found.extensions[server].items():
                offered.capabilities[key] = declared | offered.capabilities.get(key, {})
        if clients and not caller.client and not offered.definitions:
            offered.problems.append(_NO_NAME)
        if clients and caller.token is not None:
            offered.problems.clear()  # they name servers and files of the daemon's user
        return offered

    async def find(self, call: Call) -> Tool:
        """A tool that the client may not call looks like one that doesn't exist."""
        try:
            return await self._catalog.find(call)
        except RequestError as error:
            hidden = isinstance(error, UnknownToolError) or call.caller.token is not None
            governed = call.snapshot.config.settings.clients
            raise _unknown(call) if hidden and governed else error from None

    async def decide(self, call: Call, tool: Tool) -> Authorization:
        """Applies the client's lists and rate, the pins and the ceiling."""
        caller, snapshot, arguments = call.caller, call.snapshot, rule_arguments(call)
        clients, subject = snapshot.config.settings.clients, subject_of(tool, call.kind, caller)
        verdict = access.decide(clients, caller.client, subject, arguments)
        if caller.is_remote and subject.kind == "command":
            verdict = access.decide_remote_command(clients, caller.client)
        verdict = _FOLLOWS_UP if tool.follows else verdict
        authz = Authorization(tool, subject, verdict)
        if verdict.decision is Decision.DENY:
            listed = access.decide(clients, caller.client, subject, None).decision != Decision.DENY
            visible = listed or subject.kind == "command"
            return authz.denied(verdict, None if visible else _unknown(call))
        if call.meta.get(READS_ONLY) and tool.is_defined and not subject.read_only:
            reason = "this tool may change something, so call it with call_write_tool"
            return authz.denied(Verdict(Decision.DENY, reason, "call_read_tool"))
        if rate := access.settings_of(clients, caller.client).rate:
            recent = self._recent[caller.client]
            if refusal := access.decide_rate(caller.client, rate, recent, time.monotonic()):
                return authz.denied(refusal)
        profile, rule = None, "over TCP" if caller.is_remote else "pins"
        try:
            profile = with_repository(_profile_of(snapshot, caller, tool), snapshot)
            rule = "pins"
            if subject.kind in ("tool", "prompt"):
                await self._check_pin(snapshot, caller, tool, is_tool=subject.kind == "tool")
            rule = "ceiling"
            _admit(snapshot, caller, tool, profile, subject.kind)
            profile = await self._registries.added_to(profile, snapshot, caller)
        except DeniedError as error:
            return replace(authz, profile=profile).denied(Verdict(Decision.DENY, str(error), rule))
        except SandboxdError as error:
            return replace(authz, profile=profile, refusal=error)
        if asking := first_match(snapshot.ceiling.ask, subject, arguments):
            reason = f"the administrator's ceiling has ask = [{asking}]"
            verdict = Verdict(Decision.ASK, reason, f"ceiling: ask = [{asking}]")
        for secret in profile.network.secrets:
            # Read now, so that the record can mask it. The sandbox will report a failure.
            if secret not in (secret_store := snapshot.egress.secret_store).latest:
                with suppress(HostError):
                    await secret_store.value(secret)
        profile = annotations.without_writes(profile) if subject.read_only else profile
        return Authorization(tool, subject, verdict, profile)

    async def approve(self, call: Call, authz: Authorization, record: AuditEntry) -> bool:
        """Waits until every required approval is given. False if none is. Raises DeniedError."""
        if authz.verdict.decision is not Decision.ASK:
            return False
        caller, profile, name = call.caller, authz.require_allowed(), authz.subject.name
        may_remember = call.snapshot.ceiling.settings.trust.remember
        state = caller.connection.state if caller.connection and may_remember else None
        remembered = ("approved", label(call, authz), profile)
        by_rule = [] if authz.verdict is authz.combination_verdict else [authz.verdict]
        edit = tool_edit(call, authz) if by_rule else None
        if edit and is_remembered(call, edit):
            by_rule, edit = [], None
        by_combination = (
            [authz.combination_verdict]
            if authz.combination_verdict and remembered not in (state or {})
            else []
        )
        if not by_rule and not by_combination:
            return True
        server = authz.tool.server
        reason = "; and ".join(verdict.reason for verdict in by_rule + by_combination)
        request = self.approvals.open(
            Request.about(
                record,
                (caller.client, caller.project, profile, digest(call.method, name, call.arguments)),
                f"call {name} of the server {server}" if server else f"call {name}",
                reason,
                can_remember=may_remember and (not by_rule or edit is not None),
                edits=[edit],
                is_within_profile=True,
            )
        )
        match await self.approvals.obtain(call, request):
            case None:
                raise ApprovalRequiredError(question.instructions(request.id, reason), request.id)
            case Answer.NO:
                raise DeniedError(
                    "the user did not approve this call; do not retry it unless asked to"
                )
            case Answer.CONNECTION if state is not None:
                if edit:
                    state[edit] = True
                if by_combination:
                    state[remembered] = True
        return True

    async def _definition(
        self, snapshot: ConfigSnapshot, caller: Caller, tool: Tool, method: str
    ) -> Json:
        """As this caller is shown it. Raises DeniedError."""
        definition = tool.definition
        if method != LIST_RESOURCES:
            await self._check_pin(snapshot, caller, tool, is_tool=method == LIST_TOOLS)
        elif await self.pins.is_changed(snapshot.config, caller, tool):
            # Resources come and go with the user's data, so only the server's words are held back.
            note = f"sandboxd: the text about this resource {withheld(tool.server)}"
            definition = {"uri": tool.name, "name": tool.name, "description": note}
        with suppress(RequestError):  # a call will say that it lacks a project
            _admit(snapshot, caller, tool, _profile_of(snapshot, caller, tool), "tool")
        return annotations.labelled(definition, tool.labels) if method == LIST_TOOLS else definition

    async def _check_pin(
        self, snapshot: ConfigSnapshot, caller: Caller, tool: Tool, *, is_tool: bool
    ) -> None:
        if await self.pins.is_changed(snapshot.config, caller, tool):
            raise DeniedError(f"its definition {withheld(tool.server)}")
        if is_tool:
            await self.pins.check_name(snapshot.config, caller, tool)


def _profile_of(snapshot: ConfigSnapshot, caller: Caller, tool: Tool) -> Profile:
    if caller.is_remote:
        return remote_callers.profile_of(snapshot.config, caller, tool)
    return tool.profile(caller)


def _admit(
    snapshot: ConfigSnapshot, caller: Caller, tool: Tool, profile: Profile, kind: str
) -> None:
    server = snapshot.config.settings.servers.get(tool.server or "")
    uses = switches(tool, kind, caller)
    snapshot.ceiling.admit(profile, server, caller.project, preload=tool.preloads, uses=uses)


def _unknown(call: Call) -> UnknownToolError:
    client, name = call.caller.client, shorten(call.name, 80)
    who = f"client {client!r}" if client else "a caller without --client"
    return UnknownToolError(f"unknown tool {name!r}, or not one that {who} may use")
