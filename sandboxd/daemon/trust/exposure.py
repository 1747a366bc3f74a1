"""Keeps track of what each host process has been shown, and weighs a call that can send."""

import logging
from pathlib import Path

from sandboxd.daemon.trust.case import Case
from sandboxd.errors import HostError
from sandboxd.policy import exposure
from sandboxd.policy.access import Verdict
from sandboxd.policy.exposure import Exposure, Witness
from sandboxd.policy.profile import Profile
from sandboxd.report import Flag
from sandboxd.store.exposure import ExposureStore
from sandboxd.tools.caller import Caller

log = logging.getLogger(__name__)


class Exposures:
    def __init__(self, directory: Path) -> None:
        self.store = ExposureStore(directory)
        self._unsaved: dict[str, dict[Exposure, Witness]] = {}  # as when the disk is full

    def weigh(self, case: Case, profile: Profile) -> Verdict | None:
        """Flags the call if it completes the dangerous combination."""
        mode, host = case.config.settings.trust.combination, _host(case.call.caller)
        if mode == "off" or not host or not exposure.can_send(profile, case.settings.labels):
            return None
        seen = self.store.of(host) | self._unsaved.get(host, {})
        if verdict := exposure.decide(mode, seen):
            calls = tuple(dict.fromkeys(witness.call_id for witness in seen.values()))
            case.flags.append(Flag(exposure.FLAG, verdict.reason, calls))
        return verdict

    def note(self, case: Case) -> None:
        """Before the host gets the result."""
        call, profile, host = case.call, case.profile, _host(case.call.caller)
        if not (host and profile and (call.enforced or case.replay_of)):
            return
        if case.config.settings.trust.combination == "off":
            return
        for kind in exposure.exposures(profile, case.settings.labels, received=case.received):
            witness = Witness(call.id, case.label)
            try:
                self.store.add(host, kind, witness)
            except HostError as error:
                log.warning("a restart will forget what call %s exposed: %s", call.id, error)
                self._unsaved.setdefault(host, {})[kind] = witness


def _host(caller: Caller) -> str:
    return caller.host_process or (caller.connection.id if caller.connection else "")
