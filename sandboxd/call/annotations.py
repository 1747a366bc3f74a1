"""MCP tool annotations (read-only, destructive), and the profile that enforces them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from sandboxd.config.sections.gate import Labels
from sandboxd.parsing.arguments import as_object
from sandboxd.policy.profile import Profile


def of_profile(layers: Iterable[Mapping[str, Any]]) -> dict[str, bool]:
    """The annotations of a command tool. What reaches a host may change things there."""
    granted = {key for layer in layers for key, value in layer.items() if value}
    granted |= {"network"} if "ask_network" in granted else set()
    changes = bool(granted & {"write", "network"})
    return {
        "readOnlyHint": not changes,
        "destructiveHint": changes,
        "openWorldHint": "network" in granted,
    }


def claims_read_only(definition: Mapping[str, Any], labels: Labels) -> bool:
    if labels.read_only is not None:
        return labels.read_only
    return _hint(definition, "readOnlyHint") is True


def is_destructive(definition: Mapping[str, Any], labels: Labels, *, read_only: bool) -> bool:
    """As in MCP, a tool that says nothing is. So is one whose claim to only read can't be held."""
    if labels.destructive is not None:
        return labels.destructive
    if claims_read_only(definition, labels):
        return not read_only or _hint(definition, "destructiveHint") is True
    return _hint(definition, "destructiveHint") is not False


def labelled(definition: dict[str, Any], labels: Labels) -> dict[str, Any]:
    """The definition as a host should see it: the config's word stands over the tool's."""
    hints = {"readOnlyHint": labels.read_only, "destructiveHint": labels.destructive}
    if hints := {name: value for name, value in hints.items() if value is not None}:
        return definition | {"annotations": {**as_object(definition.get("annotations")), **hints}}
    return definition


def without_writes(profile: Profile) -> Profile:
    """An overlay stays, since it changes no host file."""
    if not profile.write:
        return profile
    return replace(profile, read=tuple(dict.fromkeys(profile.read + profile.write)), write=())


def _hint(definition: Mapping[str, Any], name: str) -> object:
    return as_object(definition.get("annotations")).get(name)
