"""Writes a call's audit entry and log line, with its secrets masked."""

import json
from dataclasses import replace
from functools import cached_property
from typing import Any

from sandboxd.audit import masking
from sandboxd.audit.thread import AuditThread
from sandboxd.audit.writer import CallInfo
from sandboxd.base.events import event
from sandboxd.base.json_values import map_strings
from sandboxd.base.report import Outcome, Report
from sandboxd.call.request import CALL_TOOL, Call
from sandboxd.call.result import Result
from sandboxd.gate import call_facts
from sandboxd.gate.access import Decision
from sandboxd.gate.authorization import Authorization, label, rule_arguments


class AuditEntry:
    """One call's entry. Without `authz`, the call was refused before its tool was found."""

    def __init__(self, audit: AuditThread, call: Call, authz: Authorization | None) -> None:
        self._audit, self.call, self.authz = audit, call, authz
        self._scrub = call.snapshot.egress.scrub

    @cached_property
    def arguments(self) -> Any:
        """As they may be kept and shown."""
        arguments, _ = self._masked
        if not self.call.snapshot.egress.secret_store.used:
            return arguments
        text = json.dumps(arguments, ensure_ascii=False)
        return arguments if self._scrub(text) == text else map_strings(arguments, self._scrub)

    def redact(self, text: str) -> str:
        """A tool may repeat an argument in a host name, a path or an error."""
        _, sensitive = self._masked
        return self._scrub(masking.without(sensitive, text) if sensitive else text)

    async def begin(self, *, replay: bool = False) -> None:
        """Raises HostError unless it is written."""
        await self._audit.begun(self._intent("replay" if replay else self._decision))

    async def end(self, result: Result) -> Report:
        kept = self._redacted(result)
        await self._audit.ended(self._recorded(kept), kept.hosts)
        return self._logged(result)

    async def refuse(self, result: Result) -> Report:
        """In place of `begin` and `end`."""
        kept, authz = self._redacted(result), self.authz
        if authz and self._decision is Decision.DENY:
            kept = replace(kept, reason=authz.verdict.reason)
        decision = Decision.ASK if self._decision is Decision.ASK else Decision.DENY
        await self._audit.refused(self._intent(decision), self._recorded(kept))
        return self._logged(result)

    @property
    def _decision(self) -> Decision | None:
        return self.authz.verdict.decision if self.authz else None

    @cached_property
    def _masked(self) -> tuple[Any, list[Any]]:
        """The arguments, and the values that were taken out of them."""
        call, authz = self.call, self.authz
        sensitive: list[Any] = []
        if authz is None:  # nothing says which are sensitive, so none is kept
            return None, sensitive
        tool = authz.tool
        listed = tool.settings.sensitive if tool.is_defined else list(rule_arguments(call))
        paths = masking.paths(listed, authz.subject)
        if paths and call.method != CALL_TOOL:
            paths = [*(f"arguments.{path}" for path in paths), "argument.value", "context"]
        arguments = masking.masked(call.arguments, paths, sensitive)
        return masking.without_credentials(arguments, sensitive), sensitive

    def _redacted(self, result: Result) -> Result:
        kept = result.redacted(self.redact)
        # Such a reason may quote a part of the value, or spell it in some other way.
        quotes = result.reason and result.outcome in (Outcome.FAILED, Outcome.SANDBOX_ERROR)
        if quotes and self._masked[1]:
            return replace(kept, reason="not kept, as it may quote a sensitive argument")
        return kept

    def _report(self, result: Result) -> Report:
        return result.report(self.call.id, self.authz.flags if self.authz else ())

    def _recorded(self, result: Result) -> Report:
        """What a report-only ceiling finds is for the record alone, so that no caller notices."""
        report = self._report(result)
        if result.outcome is Outcome.DENIED:
            return report
        found = call_facts.report_only(self.call, self.authz, result)
        flags = (replace(flag, message=self.redact(flag.message)) for flag in found)
        return replace(report, flags=(*report.flags, *flags)) if found else report

    def _name(self, name: str) -> str:
        """A resource's name is a URI, which may hold a password."""
        return self._scrub(masking.without_credentials(name, []))

    def _intent(self, decision: str | None) -> CallInfo:
        call, authz = self.call, self.authz
        facts = call_facts.facts(call, authz)
        if "added" in facts:  # paths from the call's arguments
            facts["added"] = map_strings(facts["added"], self.redact)
        return CallInfo(
            call.id,
            call.caller.client,
            self._name(authz.subject.name if authz else call.name),
            self.arguments,
            authz.profile.name if authz and authz.profile else "",
            call.caller.project,
            decision or Decision.ALLOW,
            authz.verdict.rule if authz else None,
            facts,
            call_facts.particulars(call, authz),
        )

    def _logged(self, result: Result) -> Report:
        """Neither the reason nor a denial's target is logged: both can quote an argument."""
        report = self._report(result)
        event(
            "call",
            call_id=report.call_id,
            client=self.call.caller.client[:256],
            tool=self._name(label(self.call, self.authz)),
            profile=report.enforced and report.enforced.profile,
            outcome=report.outcome,
            exit_code=report.exit_code,
            wall_ms=report.usage.wall_ms,
            cpu_ms=report.usage.cpu_ms,
            peak_memory_bytes=report.usage.peak_memory_bytes,
            denials=sum(denial.count for denial in report.denials),
            flags=[flag.kind for flag in report.flags],
            audit_head=self._audit.head,
        )
        return report
