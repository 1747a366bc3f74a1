"""The dangerous combination: private data, untrusted content, and a way out."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from sandboxd.config.sections.gate import Labels
from sandboxd.gate.access import Decision, Verdict
from sandboxd.policy.profile import Profile

FLAG = "dangerous_combination"


class Exposure(StrEnum):
    PRIVATE = "private"
    UNTRUSTED = "untrusted"


@dataclass(frozen=True)
class ExposingCall:
    """The call that last exposed a host in some way."""

    call_id: str
    tool: str


def exposures(profile: Profile, labels: Labels, *, received: bool) -> list[Exposure]:
    """What a call that ran may have shown its host. `received`: anything, from the network."""
    # Reads of files are not observed, so a grant counts. A credential opens private data too.
    private = bool(profile.read or profile.write or profile.overlay) or any(
        received or secret.is_exposed for secret in profile.network.secrets
    )
    found = {
        Exposure.PRIVATE: private if labels.private is None else labels.private,
        Exposure.UNTRUSTED: received if labels.untrusted is None else labels.untrusted,
    }
    return [exposure for exposure, holds in found.items() if holds]


def can_send(profile: Profile, labels: Labels) -> bool:
    """Even a GET carries data, in its address."""
    return profile.network.is_enabled if labels.sends is None else labels.sends


def decide(mode: str, seen: Mapping[Exposure, ExposingCall]) -> Verdict | None:
    """For a call that can send data out. None unless its host has been exposed in both ways."""
    if len(seen) < len(Exposure):
        return None
    private, untrusted = seen[Exposure.PRIVATE], seen[Exposure.UNTRUSTED]
    reason = (
        f"this call can send data out, after {private.tool} (call {private.call_id}) had access to "
        f"private data and {untrusted.tool} (call {untrusted.call_id}) took in untrusted content"
    )
    decision = Decision(mode) if mode in ("ask", "deny") else Decision.ALLOW
    return Verdict(decision, reason, f'trust.combination = "{mode}"')
