"""Puts calls on record and in the log, without their secrets."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sandboxd.daemon import logs
from sandboxd.daemon.trust.case import Case
from sandboxd.egress.shared import Egress
from sandboxd.policy import masking
from sandboxd.policy.access import Decision
from sandboxd.policy.approval import Answer
from sandboxd.report import Changes, Outcome, Report
from sandboxd.store.audit import Audit, Intent
from sandboxd.tools.tool import CALL_TOOL


class Record:
    def __init__(self, audit: Audit, egress: Callable[[], Egress]) -> None:
        self._audit = audit
        self._egress = egress

    def arguments(self, case: Case) -> Any:
        """As they may be kept. Without a tool, nothing says which are sensitive: none is kept."""
        if case.subject is None:
            return None
        arguments = self._masked(case, [])
        if not self._egress().vault.latest:
            return arguments
        text = json.dumps(arguments, ensure_ascii=False)
        return arguments if self._scrub(text) == text else masking.mapped(arguments, self._scrub)

    def begun(self, case: Case) -> None:
        """Raises HostError unless it is written."""
        decision = case.verdict.decision if case.verdict else Decision.ALLOW
        self._audit.begun(self._intent(case, "replay" if case.replay_of else decision))
        case.begun = True

    def answered(self, call_id: str, request_id: str, answer: Answer, **how: str) -> None:
        """Raises HostError unless it is written."""
        details = {"approval_id": request_id, "answer": answer, **how}
        self._audit.answered(call_id, details, approved=answer is not Answer.NO)
        logs.event("approval", call_id=call_id, **details, audit_head=self._audit.head()[1])

    def ended(self, case: Case) -> Report:
        report = kept = case.report()
        hosts = case.call.hosts
        if report.reason or report.denials or report.changes or hosts:
            kept, hosts = self._discreet(case, report)
        if case.begun:
            self._audit.ended(kept, hosts)
        else:
            asked = case.verdict and case.verdict.decision is Decision.ASK
            if case.verdict and case.verdict.decision is Decision.DENY:
                kept = replace(kept, reason=case.verdict.reason)
            self._audit.refused(self._intent(case, Decision.ASK if asked else Decision.DENY), kept)
        self._log(case, report)
        return report

    def _scrub(self, text: str) -> str:
        return self._egress().scrub(text)

    def _name(self, name: str) -> str:
        """A resource's name is a URI, which may hold a password."""
        return self._scrub(masking.without_credentials(name, []))

    def _masked(self, case: Case, found: list[Any]) -> Any:
        paths = masking.paths(case.settings.sensitive, case.subject) if case.subject else []
        if paths and case.call.method != CALL_TOOL:
            paths = [*(f"arguments.{path}" for path in paths), "argument.value", "context"]
        return masking.without_credentials(masking.masked(case.call.arguments, paths, found), found)

    def _discreet(self, case: Case, report: Report) -> tuple[Report, Any]:
        """A tool may repeat an argument in a host's name, a path or an error."""
        found: list[Any] = []
        self._masked(case, found)

        def clean(text: str) -> str:
            return self._scrub(masking.without(found, text))

        reason = report.reason and clean(report.reason)
        # Such a reason may quote a part of the value, or spell it in some other way.
        if found and reason and report.outcome in (Outcome.FAILED, Outcome.SANDBOX_ERROR):
            reason = "not kept, as it may quote a sensitive argument"
        denials = (replace(d, target=clean(d.target), hint=clean(d.hint)) for d in report.denials)
        hosts = masking.mapped(list(case.call.hosts), clean) if found else case.call.hosts
        if found and (changes := report.changes):
            lists = (changes.created, changes.changed, changes.deleted)
            created, changed, deleted = (tuple(map(clean, paths)) for paths in lists)
            report = replace(report, changes=Changes(created, changed, deleted, changes.count))
        return replace(report, reason=reason, denials=tuple(denials)), hosts

    def _intent(self, case: Case, decision: str) -> Intent:
        call, caller = case.call, case.call.caller
        return Intent(
            call.id,
            caller.client,
            self._name(case.subject.name if case.subject else call.name),
            self.arguments(case),
            case.profile.name if case.profile else "",
            caller.project,
            decision,
            case.verdict.rule if case.verdict else None,
        )

    def _log(self, case: Case, report: Report) -> None:
        """Neither the reason nor a denial's target is logged: both can quote an argument."""
        logs.event(
            "call",
            call_id=report.call_id,
            client=case.call.caller.client[:256],
            tool=self._name(case.label),
            profile=report.enforced and report.enforced.profile,
            outcome=report.outcome,
            exit_code=report.exit_code,
            wall_ms=report.usage.wall_ms,
            cpu_ms=report.usage.cpu_ms,
            peak_memory_bytes=report.usage.peak_memory_bytes,
            denials=sum(denial.count for denial in report.denials),
            flags=[flag.kind for flag in report.flags],
            audit_head=self._audit.head()[1],
        )
