"""Converts between a host's own form of an entry and the usual `command`, `args` and `env`."""

from collections.abc import Mapping
from typing import Any

from sandboxd.admin.importing import hosts

Table = dict[str, Any]

_OF_A_COMMAND = ("command", "args", "env")


def usual(host: hosts.Host, table: Mapping[str, Any]) -> Table:
    found = dict(table)
    if inner := _inner_key(table):
        found |= found.pop(inner)
        if inner == "command":
            found["command"] = found.pop("path", "")
    if host is hosts.OPENCODE:
        if isinstance(words := found.get("command"), list):
            found |= {"command": words[0] if words else "", "args": words[1:]}
        if "environment" in found:
            found["env"] = found.pop("environment")
    return found


def own(
    host: hosts.Host, table: Mapping[str, Any], values: Mapping[str, Any]
) -> tuple[tuple[str, ...], Table]:
    """New values for an entry in its own form, and the key beneath which they belong."""
    found, inner = dict(values), _inner_key(table)
    if inner == "command" and "command" in found:
        found["path"] = found.pop("command")
    if host is hosts.OPENCODE and "command" in found:
        found |= {"type": "local", "command": [found["command"], *found.pop("args", ())]}
        if "env" in found:
            found["environment"] = found.pop("env")
    return (inner,) if inner else (), found


def _inner_key(table: Mapping[str, Any]) -> str | None:
    """Zed once had `command = {path, args, env}`, and Cline's CLI has a `transport` table."""
    for key, marks in (("command", ("path",)), ("transport", (*_OF_A_COMMAND, "url"))):
        if isinstance(inner := table.get(key), dict) and inner.keys() & marks:
            return key
    return None
