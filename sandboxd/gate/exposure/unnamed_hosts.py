"""After private data was read, a hostname that only a wildcard allows needs approval."""

from dataclasses import replace

import anyio

from sandboxd.base.errors import SandboxdError
from sandboxd.base.report import Denial, DenialKind
from sandboxd.call.request import Call
from sandboxd.call.result import Result
from sandboxd.egress.consent import Consent, Need
from sandboxd.gate.approval import question
from sandboxd.gate.approval.approvals import Approvals, Request
from sandboxd.gate.approval.question import Answer
from sandboxd.gate.authorization import Authorization, label
from sandboxd.gate.exposure import combination
from sandboxd.gate.exposure.combination import ExposingCall, Exposure
from sandboxd.gate.exposure.tracker import Exposures, History
from sandboxd.gate.record import AuditEntry

_MAX_REFUSED = 1024


class UnnamedHosts:
    """Asks about each host name as one call connects to it."""

    def __init__(
        self,
        record: AuditEntry,
        exposing: ExposingCall,
        history: History,
        approvals: Approvals,
        exposures: Exposures,
    ) -> None:
        self._record, self._exposing, self._history = record, exposing, history
        self._approvals, self._exposures = approvals, exposures
        self.consent = Consent(lambda need: self._is_given(need.hostname), self._ask)
        self._denies = record.call.snapshot.config.settings.trust.combination == "deny"
        self._refused: dict[str, str] = {}  # so that a retry within the call asks no second time
        self._approval_id: str | None = None
        self._one_at_a_time = anyio.Lock()
        self._asking: tuple[str, anyio.CancelScope] | None = None
        self._ended = False

    @classmethod
    async def of(
        cls,
        call: Call,
        authz: Authorization,
        record: AuditEntry,
        approvals: Approvals,
        exposures: Exposures,
    ) -> "UnnamedHosts | None":
        """None if the call may reach all that its profile allows."""
        profile, labels = authz.require_allowed(), authz.tool.labels
        trust = call.snapshot.config.settings.trust
        if not profile.network.has_wildcard or labels.sends is False or trust.combination == "flag":
            return None
        if not (history := await exposures.history(call)):
            return None
        exposing = history.seen.get(Exposure.PRIVATE)
        if Exposure.PRIVATE in combination.exposures(profile, labels, received=False):
            exposing = exposing or ExposingCall(call.id, label(call, authz))
        return cls(record, exposing, history, approvals, exposures) if exposing else None

    def end(self, result: Result) -> Result:
        """Withdraws an open question, and has the result tell of what was refused."""
        self._ended = True
        if self._asking:
            host, scope = self._asking
            scope.cancel()
            hint = "the call ended before the user had said whether it may send there; repeat it"
            unanswered = Denial(DenialKind.NETWORK, host, 1, hint)
            return replace(result, denials=(*result.denials, unanswered), annotate=True)
        if self._refused:
            return replace(result, approval_id=self._approval_id, annotate=True)
        return result

    def _is_given(self, host: str) -> bool:
        return not self._denies and host in self._history.approved_hosts

    async def _ask(self, need: Need) -> str | None:
        host = need.hostname
        async with self._one_at_a_time:
            if self._is_given(host) or host in self._refused:
                return self._refused.get(host)
            refusal: str | None = "the call has ended"
            with anyio.CancelScope() as scope:
                self._asking = host, scope
                try:
                    refusal = await self._refusal(host)
                except SandboxdError as error:
                    refusal = str(error)
                finally:
                    self._asking = None
            if refusal and not self._ended and len(self._refused) < _MAX_REFUSED:
                self._refused[host] = refusal
            return refusal

    async def _refusal(self, host: str) -> str | None:
        record, exposing = self._record, self._exposing
        reason = (
            f"{exposing.tool} (call {exposing.call_id}) had access to private data, "
            f"and the config does not name {host}"
        )
        name_it = f'add "{host}" to the profile\'s `network`'
        if self._denies:
            return f'{reason}; trust.combination is "deny". To allow it, {name_it}'
        assert record.authz
        request = self._approvals.open(
            Request.about(
                record,
                ("host", self._history.process, host),
                f"send to {host} from now on, beginning with {record.authz.subject.name}",
                reason,
                can_remember=False,
                is_within_profile=True,
            )
        )
        match await self._approvals.obtain(record.call, request, in_host=not self._ended):
            case None:
                self._approval_id = request.id
                return (
                    f"nothing was sent, as that needs the user's approval ({reason}). "
                    f"{question.in_a_terminal(request.id)} Or they can {name_it}"
                )
            case Answer.NO:
                return "the user did not approve sending there; do not retry unless asked to"
        await self._exposures.approve_host(self._history, host)
        return None
