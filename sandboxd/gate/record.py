"""Puts calls on record and in the log, without their secrets."""

import json
from dataclasses import replace
from functools import cached_property
from typing import Any

from sandboxd.audit import masking
from sandboxd.audit.thread import AuditThread
from sandboxd.audit.writer import Intent
from sandboxd.base.events import event
from sandboxd.base.report import Outcome, Report
from sandboxd.call.request import CALL_TOOL, Call
from sandboxd.call.result import Result
from sandboxd.gate.access import Decision
from sandboxd.gate.ruling import Ruling, label, rule_arguments


class Record:
    """One call's entry. Without a ruling, the call was refused before its tool was found."""

    def __init__(self, audit: AuditThread, call: Call, ruling: Ruling | None) -> None:
        self._audit, self._call, self._ruling = audit, call, ruling
        self._scrub = call.snapshot.egress.scrub

    @cached_property
    def arguments(self) -> Any:
        """As they may be kept and shown."""
        arguments, _ = self._masked
        if not self._call.snapshot.egress.vault.used:
            return arguments
        text = json.dumps(arguments, ensure_ascii=False)
        return arguments if self._scrub(text) == text else masking.mapped(arguments, self._scrub)

    def redact(self, text: str) -> str:
        """A tool may repeat an argument in a host name, a path or an error."""
        _, sensitive = self._masked
        return self._scrub(masking.without(sensitive, text) if sensitive else text)

    async def begin(self, *, replay: bool = False) -> None:
        """Raises HostError unless it is written."""
        await self._audit.begun(self._intent("replay" if replay else self._decision))

    async def end(self, result: Result) -> Report:
        kept = self._redacted(result)
        await self._audit.ended(self._report(kept), kept.hosts)
        return self._logged(result)

    async def refuse(self, result: Result) -> Report:
        """In place of `begin` and `end`."""
        kept, ruling = self._redacted(result), self._ruling
        if ruling and self._decision is Decision.DENY:
            kept = replace(kept, reason=ruling.verdict.reason)
        decision = Decision.ASK if self._decision is Decision.ASK else Decision.DENY
        await self._audit.refused(self._intent(decision), self._report(kept))
        return self._logged(result)

    @property
    def _decision(self) -> Decision | None:
        return self._ruling.verdict.decision if self._ruling else None

    @cached_property
    def _masked(self) -> tuple[Any, list[Any]]:
        """The arguments, and the values that were taken out of them."""
        call, ruling = self._call, self._ruling
        sensitive: list[Any] = []
        if ruling is None:  # nothing says which are sensitive, so none is kept
            return None, sensitive
        tool = ruling.tool
        listed = tool.settings.sensitive if tool.is_defined else list(rule_arguments(call))
        paths = masking.paths(listed, ruling.subject)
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
        return result.report(self._call.id, self._ruling.flags if self._ruling else ())

    def _name(self, name: str) -> str:
        """A resource's name is a URI, which may hold a password."""
        return self._scrub(masking.without_credentials(name, []))

    def _intent(self, decision: str | None) -> Intent:
        call, ruling = self._call, self._ruling
        return Intent(
            call.id,
            call.caller.client,
            self._name(ruling.subject.name if ruling else call.name),
            self.arguments,
            ruling.profile.name if ruling and ruling.profile else "",
            call.caller.project,
            decision or Decision.ALLOW,
            ruling.verdict.rule if ruling else None,
        )

    def _logged(self, result: Result) -> Report:
        """Neither the reason nor a denial's target is logged: both can quote an argument."""
        report = self._report(result)
        event(
            "call",
            call_id=report.call_id,
            client=self._call.caller.client[:256],
            tool=self._name(label(self._call, self._ruling)),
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
