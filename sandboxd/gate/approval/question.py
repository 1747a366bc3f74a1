"""Builds the approval prompt (an MCP elicitation), and reads the user's answer."""

import json
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

from sandboxd.base.text import printable
from sandboxd.policy.profile import Profile

_MAX_SHOWN_ARGUMENTS = 50
_MAX_SHOWN_LENGTH = 2000


class Answer(StrEnum):
    NO = "no"
    ONCE = "once"
    CONNECTION = "connection"  # until the MCP host disconnects
    ALWAYS = "always"  # written to the config


def reach(profile: Profile) -> list[str]:
    network = profile.network
    grants = {
        "reads": profile.read,
        "writes": profile.write,
        "proposes changes to": profile.overlay,
        "connects to": [str(rule) for rule in network.allow],
        "asks before it connects to": ["other hosts"] * network.asks,
        "publishes the ports": [str(outside) for outside, _ in profile.publish],
        "uses the secrets": [secret.name for secret in network.secrets],
        "uses the keys of": [key for key in ("ssh_agent", "gpg_agent") if getattr(profile, key)],
    }
    lines = [f"{verb} {', '.join(what)}" for verb, what in grants.items() if what]
    return lines or ["no host files and no network"]


def instructions(request_id: str, reason: str) -> str:
    problem = f"this call needs the user's approval, and has not run ({reason})"
    return f"{problem}. {in_a_terminal(request_id)}"


def in_a_terminal(request_id: str) -> str:
    return (
        f'Tell the user: "To allow this, run `sandboxd approve {request_id}` in a terminal." Do '
        "not run that yourself. Once they have, repeat the call with exactly the same arguments."
    )


def can_elicit(capabilities: Mapping[str, Any]) -> bool:
    """A host that names no mode has forms."""
    modes = capabilities.get("elicitation")
    return isinstance(modes, Mapping) and ("form" in modes or "url" not in modes)


def elicitation(
    request_id: str,
    client: str,
    action: str,
    arguments: Mapping[str, Any],
    reach: Sequence[str],
    reason: str,
    *,
    can_remember: bool,
    saves_to: str = "",
) -> dict[str, Any]:
    """The params of `elicitation/create`. No argument can add a line or hide a character."""
    whole = [f"  {_json(name)}: {_json(value)}" for name, value in arguments.items()]
    shown = [line[:_MAX_SHOWN_LENGTH] for line in whole[:_MAX_SHOWN_ARGUMENTS]]
    if shown != whole:
        shown.append(f"NOT ALL IS SHOWN. `sandboxd approvals {request_id}` prints the rest.")
    lines = [
        f"sandboxd: allow {client or 'this host'} to {action}?",
        f"Why it asks: {reason}",
        f"Its sandbox: {'; '.join(reach)}",
        "Arguments:" if shown else "It has no arguments.",
        *shown,
    ]
    # Never an empty form, which some hosts accept without showing it.
    fields = {"approve": {"type": "boolean", "title": "Allow this", "default": True}}
    if can_remember:
        title = "Do not ask again until the host disconnects"
        fields["remember"] = {"type": "boolean", "title": title, "default": False}
    if saves_to:
        title = printable(f"Never ask again (adds to {saves_to} in the config)")
        fields["always"] = {"type": "boolean", "title": title, "default": False}
    schema = {"type": "object", "properties": fields}
    return {"message": "\n".join(map(printable, lines)), "requestedSchema": schema}


def read(reply: Mapping[str, Any], can_remember: bool, can_save: bool = False) -> Answer:
    content = reply.get("content") or {}
    if reply.get("action") != "accept" or not isinstance(content, Mapping):
        return Answer.NO
    if content.get("approve", True) is not True:
        return Answer.NO
    if can_save and content.get("always") is True:
        return Answer.ALWAYS
    return Answer.CONNECTION if can_remember and content.get("remember") is True else Answer.ONCE


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
