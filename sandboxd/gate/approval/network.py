"""Asks the user about hosts and tokens while one call's connections wait."""

from dataclasses import replace

import anyio

from sandboxd.base.errors import SandboxdError
from sandboxd.base.report import Denial, DenialKind
from sandboxd.call.request import Call
from sandboxd.call.result import Result
from sandboxd.config.saving import Edit, profile_edit, secret_edit
from sandboxd.egress.consent import About, Consent, Need
from sandboxd.gate.approval import question
from sandboxd.gate.approval.approvals import Approvals, Request
from sandboxd.gate.approval.question import Answer
from sandboxd.gate.authorization import Authorization
from sandboxd.gate.record import AuditEntry
from sandboxd.parsing.addresses import parse_address
from sandboxd.parsing.hostnames import WEB_PORTS, endpoint
from sandboxd.policy import advice, telemetry
from sandboxd.servers import false_leads

# A tool chooses the hostnames, and must not bury the user in questions.
MAX_QUESTIONS = 16
_MAX_REFUSED = 1024


class NetworkQuestions:
    """`wildcards` is asked about a hostname that only a wildcard allows."""

    def __init__(
        self,
        call: Call,
        authz: Authorization,
        record: AuditEntry,
        approvals: Approvals,
        wildcards: Consent | None,
    ) -> None:
        self._call, self._authz, self._record = call, authz, record
        self._approvals, self._wildcards = approvals, wildcards
        self._profile = profile = authz.require_allowed()
        asks = profile.network.asks or any(secret.asks for secret in profile.network.secrets)
        self.consent = Consent(self._is_given, self._ask) if asks else wildcards
        self._owner = call.caller.client, call.caller.project, profile.name, authz.tool.server
        self._given: set[Need] = set()
        self._lasting: set[Need] = set()
        if asks and (connection := call.caller.connection):
            self._lasting = connection.state.setdefault((Need, self._owner), set())
        self._refused: dict[Need, str] = {}  # so that a retry within the call asks no second time
        self._asked = 0
        self._approval_id: str | None = None
        self._one_at_a_time = anyio.Lock()
        self._asking: tuple[Need, Request, anyio.CancelScope] | None = None
        self._ended = False

    def end(self, result: Result) -> Result:
        """Withdraws a question from the MCP host, and has the result tell of what was refused."""
        self._ended = True
        self._given.clear()
        refused, self._refused, self._asked = self._refused, {}, 0
        if self._asking:
            need, request, scope = self._asking
            hint = "the call ended before the user had answered; repeat it"
            if request.waiting:
                scope.cancel()
            else:
                hint, self._approval_id = self._instructions(need, request), request.id
            unanswered = Denial(DenialKind.NETWORK, endpoint(need.hostname, need.port), 1, hint)
            result = replace(result, denials=(*result.denials, unanswered))
            if self._authz.tool.server:  # it replied without waiting, as for an update check
                alone = replace(result, denials=(), hosts=())
                unrelated = false_leads.unrelated(alone, [unanswered], [unanswered])
                result = replace(result, unrelated=result.unrelated | unrelated)
        elif not refused:
            return result
        return replace(result, approval_id=result.approval_id or self._approval_id, annotate=True)

    def _is_given(self, need: Need) -> bool:
        if need.about is About.WILDCARD:
            return not self._wildcards or self._wildcards.is_given(need)
        # The sandbox may be older than the config that this call has.
        network, (about, hostname, port, detail) = self._profile.network, need
        if about is About.SECRET:
            listed = any(one.name == detail for one in network.secrets_for(hostname, port or 0))
        elif about is About.INTERNAL:
            listed = any(rule.matches(hostname, port) for rule in network.internal)
        else:
            listed = network.names(hostname, port)
        return listed or _plain(need) in self._given or _plain(need) in self._lasting

    async def _ask(self, need: Need) -> str | None:
        if self._wildcards and need.about is About.WILDCARD:
            return await self._wildcards.ask(need)
        if self._is_given(need):
            return None
        if reason := self._not_asked(need):
            return reason
        async with self._one_at_a_time:
            if self._is_given(need) or _plain(need) in self._refused:
                return self._refused.get(_plain(need))
            try:
                refusal = await self._put(need)
            except SandboxdError as error:
                refusal = str(error)
            finally:
                self._asking = None
            if refusal and not self._ended and len(self._refused) < _MAX_REFUSED:
                self._refused[_plain(need)] = refusal
            return refusal

    def _not_asked(self, need: Need) -> str | None:
        """Why it is refused with no question, if it is."""
        server = self._authz.tool.server
        if server and self._ended:
            return f"nobody is asked between calls; to allow it, {_fix(need)}"
        if need.about is About.SECRET:
            return None
        if server and telemetry.is_likely(need.hostname, server):
            return f"{telemetry.HINT}; to allow it, {_fix(need)}"
        internal = need.about is About.INTERNAL
        wider = self._profile.network.allowing(need.hostname, need.port or 0, internal=internal)
        return self._call.snapshot.ceiling.network_refusal(wider)

    async def _put(self, need: Need) -> str | None:
        if self._asked >= MAX_QUESTIONS:
            return f"one call may ask {MAX_QUESTIONS} questions; to allow it, {_fix(need)}"
        self._asked += 1
        request = self._approvals.open(self._request(need))
        # If nobody came to the terminal for one question, nobody will for the next.
        wait = 0 if self._approval_id else self._call.snapshot.config.settings.trust.approval_wait
        with anyio.CancelScope() as scope:
            self._asking = need, request, scope
            if not (self._call.caller.connection or request.answer or self._ended):
                text = (
                    f"to {request.action}, run `sandboxd approve {request.id}` in another terminal"
                )
                await self._call.notify("notifications/message", {"level": "notice", "data": text})
            match await self._approvals.obtain(
                self._call, request, in_host=not self._ended, wait=wait
            ):
                case None:
                    self._approval_id = request.id
                    return self._instructions(need, request)
                case Answer.NO:
                    return "the user did not allow it; do not retry unless asked to"
                case Answer.ONCE | Answer.ALWAYS:  # later calls find the latter in the config
                    self._given.add(_plain(need))
                case Answer.CONNECTION:
                    self._lasting.add(_plain(need))
            return None
        return "the call has ended"

    def _request(self, need: Need) -> Request:
        call, entry, name = self._call, _entry(need), self._profile.name
        config, connection = call.snapshot.config, call.caller.connection
        edit: Edit | None
        if need.about is About.SECRET:
            action = f"send the secret {need.detail} to {entry}"
            reason = "it is not for that host yet"
            tool = self._authz.tool
            owners = [("servers", tool.server) if tool.server else ("tools", tool.name)]
            owners += [("profiles", layer.profile) for layer in reversed(config.layers(name))]
            edit = secret_edit(config, owners, need.detail, entry)
        elif need.about is About.INTERNAL:
            action = f"connect to {entry} at {need.detail}"
            reason = "that address is on this machine or a private network"
            edit = profile_edit(config, name, "internal_hosts", need.hostname)
        else:
            action, reason = f"connect to {entry}", f"profile {name!r} does not list it"
            edit = profile_edit(config, name, "network", entry)
        binding = self._owner, connection and connection.id, _plain(need)
        reason = f"{self._authz.subject.name} is waiting for it, and {reason}"
        return Request.about(self._record, binding, action, reason, edits=[edit])

    def _instructions(self, need: Need, request: Request) -> str:
        return (
            f"nothing was sent, as it needs the user's approval to {request.action}. "
            f"{question.in_a_terminal(request.id)} Or they can {_fix(need)}"
        )


def _plain(need: Need) -> Need:
    """As an entry of `network` does, an answer covers both web ports and any address."""
    port = None if need.port in WEB_PORTS else need.port
    return need._replace(port=port, detail=need.detail if need.about is About.SECRET else "")


def _entry(need: Need) -> str:
    return endpoint(need.hostname, _plain(need).port)


def _fix(need: Need) -> str:
    if need.about is About.SECRET:
        return f'add "{_entry(need)}" to the `hosts` of the secret {need.detail}'
    if need.about is About.INTERNAL and parse_address(need.hostname) is None:
        return advice.add_hostname("internal_hosts", need.hostname)
    return advice.add_hostname("network", _entry(need))
