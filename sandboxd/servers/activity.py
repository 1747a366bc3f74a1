"""Audits what servers do outside calls: downloads, starts, and the time between calls."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from sandboxd.audit import masking
from sandboxd.audit.format import BETWEEN_CALLS
from sandboxd.audit.thread import AuditThread
from sandboxd.audit.writer import CallInfo
from sandboxd.base.report import Flag
from sandboxd.call.connection import Json
from sandboxd.call.request import Caller, new_id
from sandboxd.call.result import Result
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.config_snapshot import ConfigSnapshot


class Owner(Protocol):
    """Whose activity it is: a server's launch, or a lasting shell."""

    @property
    def name(self) -> str: ...
    @property
    def profile(self) -> Profile: ...
    @property
    def client(self) -> str: ...
    @property
    def caller(self) -> Caller: ...
    @property
    def snapshot(self) -> ConfigSnapshot: ...
    @property
    def has_effects(self) -> bool: ...


class ActivityLog:
    def __init__(self, audit: AuditThread) -> None:
        self._audit = audit

    async def begin(self, launch: Owner, what: str, arguments: Json | None = None) -> str:
        """The entry's id. Raises HostError unless it is written, and then nothing may run."""
        intent = replace(
            _intent(launch, what), arguments=masking.without_credentials(arguments or {}, [])
        )
        await self._audit.begun(intent)
        return intent.call_id

    async def end(self, entry: str, launch: Owner, result: Result) -> None:
        kept = result.redacted(launch.snapshot.egress.scrub)
        await self._audit.ended(kept.report(entry, _report_only(launch, kept)), kept.hosts)

    async def add(self, launch: Owner, result: Result, redact: Callable[[str], str]) -> None:
        """What has already happened between calls."""
        intent, kept = _intent(launch, BETWEEN_CALLS), result.redacted(redact)
        report = kept.report(intent.call_id, _report_only(launch, kept))
        await self._audit.happened(intent, report, kept.hosts)


def _report_only(launch: Owner, result: Result) -> tuple[Flag, ...]:
    candidate = launch.snapshot.candidate
    why = candidate and candidate.refusal_of_use(launch.profile.network, result.hosts, None)
    return (Flag("would_refuse", why, ()),) if why else ()


def _intent(launch: Owner, what: str) -> CallInfo:
    tool, profile = f"{what} {launch.name}", launch.profile.name
    facts = {**launch.snapshot.hashes, "kind": "activity"}
    if launch.name in launch.snapshot.config.settings.servers:
        facts["server"] = launch.name
    return CallInfo(
        new_id(), launch.client, tool, {}, profile, launch.caller.project, "allow", None, facts
    )
