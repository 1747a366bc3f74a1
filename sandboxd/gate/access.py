"""Applies a client's allow, ask and deny lists, and its rate limit."""

import math
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from sandboxd.base.errors import DeniedError
from sandboxd.base.text import shorten
from sandboxd.config.sections.clients import DEFAULT, ClientSettings, Rate
from sandboxd.config.sections.rules import first_match
from sandboxd.policy.subjects import Subject, covers

Clients = Mapping[str, ClientSettings]


class Decision(StrEnum):
    ALLOW = "allow"
    ASK = "ask"
    DENY = "deny"


@dataclass(frozen=True)
class Verdict:
    """`rule` is the config line that decided, if one did."""

    decision: Decision
    reason: str
    rule: str | None = None


UNGOVERNED = Verdict(Decision.ALLOW, "no client is defined")
_NOTHING = ClientSettings()


def check_known(clients: Clients, client: str) -> None:
    """Also when none is defined: a config that went missing must not set a named client free."""
    if client not in ("", DEFAULT) and client not in clients:
        name = shorten(client, 64)
        raise DeniedError(f"unknown client {name!r}; the config has no [clients] table for it")


def settings_of(clients: Clients, client: str) -> ClientSettings:
    return clients.get(client or DEFAULT, _NOTHING)


def decide(
    clients: Clients, client: str, subject: Subject, arguments: Mapping[str, Any] | None
) -> Verdict:
    """`client` is empty for a caller without a name. A listing gives no `arguments`."""
    if not clients and not client:
        return UNGOVERNED
    settings, table = settings_of(clients, client), f"clients.{client or DEFAULT}"
    if subject.kind == "command":
        if settings.run or (settings.run is None and not client):
            return Verdict(Decision.ALLOW, "it may run commands", f"{table}.run = true")
        reason = f"this client may not run commands; to allow that, set run = true in [{table}]"
        return Verdict(Decision.DENY, reason, f"{table}.run = false")
    if denying := first_match(settings.deny, subject, arguments):
        line = f"{table}.deny = [{denying}]"
        return Verdict(Decision.DENY, f"the config forbids this call: {line}", line)
    listed = [one for one in settings.allow if covers(one, subject, in_doubt=False)]
    # A wildcard or a class under `ask` only narrows: "@destructive" must not offer more tools.
    named = any(rule.tool == subject.name and not rule.argument for rule in settings.ask)
    if not listed and not (named and not re.search(r"[*?\[@]", subject.name)):
        return Verdict(Decision.DENY, f"{table}.allow does not list it", f"{table}.allow")
    if asking := first_match(settings.ask, subject, arguments):
        line = f"{table}.ask = [{asking}]"
        return Verdict(Decision.ASK, f"the config has {line}", line)
    return Verdict(Decision.ALLOW, "`allow` lists it", f'{table}.allow = ["{listed[0]}"]')


def decide_remote_command(clients: Clients, client: str) -> Verdict:
    """Which of its `profiles` it may use is checked apart."""
    settings, table = settings_of(clients, client), f"clients.{client or DEFAULT}"
    if settings.run is False:
        return decide(clients, client, Subject("command", ""), None)
    if not settings.profiles:
        reason = (
            "this client may not run commands over TCP; to allow that, list `profiles` in the "
            f'daemon\'s [{table}], such as ["default"]'
        )
        return Verdict(Decision.DENY, reason, f"{table}.profiles = []")
    return Verdict(Decision.ALLOW, "it may run commands", f"{table}.profiles")


def decide_rate(client: str, rate: Rate, recent: deque[float], now: float) -> Verdict | None:
    """A refusal, or None. `recent` holds the times of the calls let through, and is kept up."""
    while recent and recent[0] <= now - rate.seconds:
        recent.popleft()
    if len(recent) < rate.calls:
        recent.append(now)
        return None
    wait = math.ceil(recent[-rate.calls] + rate.seconds - now)
    line = f'clients.{client or DEFAULT}.rate = "{rate}"'
    return Verdict(Decision.DENY, f"too many calls for {line}; try again in {wait} s", line)
