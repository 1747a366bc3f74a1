"""Tracks what each MCP host process has seen, and the hostnames approved for it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from anyio.to_thread import run_sync
from cachetools import LRUCache

from sandboxd.base.errors import HostError
from sandboxd.base.report import Flag, Outcome
from sandboxd.call.request import Call
from sandboxd.call.result import Result
from sandboxd.gate import remote_callers
from sandboxd.gate.access import Decision
from sandboxd.gate.authorization import Authorization, label
from sandboxd.gate.exposure import combination
from sandboxd.gate.exposure.combination import ExposingCall, Exposure
from sandboxd.gate.exposure.store import ExposureStore

_MAX_IN_MEMORY = 4096
_ELSEWHERE = ExposingCall("not recorded here", "a tool on another daemon")
# With --only, the host's other servers have shims of their own.
_UNSEEN = ExposingCall(
    "not recorded here", "for all this daemon knows, another of the host's servers"
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class History:
    """Of one host process. It holds in memory what a full disk could not take."""

    process: str
    seen: dict[Exposure, ExposingCall]
    approved_hosts: set[str]


class Exposures:
    def __init__(self, directory: Path) -> None:
        self.store = ExposureStore(directory)
        self._histories: LRUCache[str, History] = LRUCache(_MAX_IN_MEMORY)

    async def history(self, call: Call) -> History | None:
        """None if the call is from no MCP host, or nothing is tracked."""
        caller = call.caller
        process = caller.host_process or (caller.connection.id if caller.connection else "")
        if not process or call.snapshot.config.settings.trust.combination == "off":
            return None
        if process not in self._histories:
            seen = await run_sync(self.store.of, process)
            hosts = await run_sync(self.store.approved_hosts, process)
            self._histories.setdefault(process, History(process, seen, hosts))
        history = self._histories[process]
        for kind in Exposure if caller.is_remote else ():
            if kind in caller.exposed_earlier:
                history.seen.setdefault(kind, _ELSEWHERE)
            elif caller.only_server and remote_callers.is_one_of_several(call):
                history.seen.setdefault(kind, _UNSEEN)
        return history

    async def check_combination(self, call: Call, authz: Authorization) -> Authorization:
        """Flags a call that can send, after its host has had private and untrusted data."""
        sends = combination.can_send(authz.require_allowed(), authz.tool.labels)
        history = await self.history(call) if sends else None
        mode = call.snapshot.config.settings.trust.combination
        if not (history and (verdict := combination.decide(mode, history.seen))):
            return authz
        calls = tuple(dict.fromkeys(exposing.call_id for exposing in history.seen.values()))
        authz = replace(authz, flags=(Flag(combination.FLAG, verdict.reason, calls),))
        if verdict.decision is Decision.DENY:
            return authz.denied(verdict)
        if verdict.decision is Decision.ASK:
            already_asks = authz.verdict.decision is Decision.ASK
            return replace(
                authz,
                combination_verdict=verdict,
                verdict=authz.verdict if already_asks else verdict,
            )
        return authz

    async def note(self, call: Call, authz: Authorization, result: Result) -> Result:
        """Before the host gets the result, which is withheld if that cannot be remembered."""
        tool = authz.tool
        ran = result.enforced or result.replay_of or not tool.is_confined
        ran = ran and (result.received or not result.unsent)
        kinds = combination.exposures(
            authz.require_allowed(), tool.labels, received=result.received
        )
        try:
            history = await self.history(call) if ran and kinds else None
        except HostError as error:
            reason = f"the call ran, but its result is withheld: {error}"
            return replace(result, outcome=Outcome.SANDBOX_ERROR, reason=reason, body=None)
        if history:
            exposing = ExposingCall(call.id, label(call, authz))
            history.seen.update(dict.fromkeys(kinds, exposing))
            for kind in kinds:
                await _save(self.store.add, history.process, kind, exposing)
        return result

    async def approve_host(self, history: History, host: str) -> None:
        history.approved_hosts.add(host)
        await _save(self.store.approve_host, history.process, host)


async def _save(write: Callable[..., None], *row: object) -> None:
    try:
        await run_sync(write, *row)
    except HostError as error:
        log.warning("a restart will forget what an MCP host was shown or allowed: %s", error)
