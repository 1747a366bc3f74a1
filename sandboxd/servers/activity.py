"""Audits what servers do outside calls: downloads, starts, and the time between calls."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Protocol

from sandboxd.audit import masking
from sandboxd.audit.format import BETWEEN_CALLS
from sandboxd.audit.thread import AuditThread
from sandboxd.audit.writer import AuditWriter, CallInfo
from sandboxd.base.paths import Dirs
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

    @classmethod
    @contextmanager
    def of_command_line(cls, dirs: Dirs) -> Iterator["ActivityLog"]:
        """For a command that starts a server without the daemon."""
        with closing(AuditThread(AuditWriter(dirs.database, writer="cli"))) as audit:
            yield cls(audit)

    async def begin(self, owner: Owner, what: str, arguments: Json | None = None) -> str:
        """The entry's id. Raises HostError unless it is written, and then nothing may run."""
        intent = replace(
            _intent(owner, what), arguments=masking.without_credentials(arguments or {}, [])
        )
        await self._audit.begun(intent)
        return intent.call_id

    async def end(self, entry: str, owner: Owner, result: Result) -> None:
        kept = result.redacted(owner.snapshot.egress.scrub)
        await self._audit.ended(kept.report(entry, _report_only(owner, kept)), kept.hosts)

    async def add(self, owner: Owner, result: Result, redact: Callable[[str], str]) -> None:
        """What has already happened between calls."""
        intent, kept = _intent(owner, BETWEEN_CALLS), result.redacted(redact)
        report = kept.report(intent.call_id, _report_only(owner, kept))
        await self._audit.happened(intent, report, kept.hosts)


def _report_only(owner: Owner, result: Result) -> tuple[Flag, ...]:
    candidate = owner.snapshot.candidate
    why = candidate and candidate.refusal_of_use(owner.profile.network, result.hosts, None)
    return (Flag("would_refuse", why, ()),) if why else ()


def _intent(owner: Owner, what: str) -> CallInfo:
    tool, profile = f"{what} {owner.name}", owner.profile.name
    facts = {**owner.snapshot.hashes, "kind": "activity"}
    if owner.name in owner.snapshot.config.settings.servers:
        facts["server"] = owner.name
    return CallInfo(
        new_id(), owner.client, tool, {}, profile, owner.caller.project, "allow", None, facts
    )
