"""Audits what servers do outside calls: downloads, starts, and the time between calls."""

from collections.abc import Callable
from dataclasses import replace

from sandboxd.audit import masking
from sandboxd.audit.format import BETWEEN_CALLS
from sandboxd.audit.thread import AuditThread
from sandboxd.audit.writer import CallInfo
from sandboxd.call.connection import Json
from sandboxd.call.request import new_id
from sandboxd.call.result import Result
from sandboxd.servers.launch import Launch


class ActivityLog:
    def __init__(self, audit: AuditThread) -> None:
        self._audit = audit

    async def begin(self, launch: Launch, what: str, arguments: Json | None = None) -> str:
        """The entry's id. Raises HostError unless it is written, and then nothing may run."""
        intent = replace(
            _intent(launch, what), arguments=masking.without_credentials(arguments or {}, [])
        )
        await self._audit.begun(intent)
        return intent.call_id

    async def end(self, entry: str, launch: Launch, result: Result) -> None:
        kept = result.redacted(launch.snapshot.egress.scrub)
        await self._audit.ended(kept.report(entry), kept.hosts)

    async def add(self, launch: Launch, result: Result, redact: Callable[[str], str]) -> None:
        """What has already happened between calls."""
        intent, kept = _intent(launch, BETWEEN_CALLS), result.redacted(redact)
        await self._audit.happened(intent, kept.report(intent.call_id), kept.hosts)


def _intent(launch: Launch, what: str) -> CallInfo:
    tool, profile = f"{what} {launch.name}", launch.profile.name
    return CallInfo(
        new_id(), launch.client, tool, {}, profile, launch.caller.project, "allow", None
    )
