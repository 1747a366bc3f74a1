"""Tells the model what a built-in tool's sandbox is like, so that it need not find out by error."""

from collections.abc import Iterable, Mapping
from typing import Any

from sandboxd.base.text import printable, shorten
from sandboxd.parsing.units import format_duration, format_size
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.mounts.base_system import SCRATCH

# Claude Code cuts a description at 2 KB.
_MAX_LIST = 220
_HOSTS = {"*": "any public host", "@registries": "the user's package registries, to read"}
FRESH = (
    "Each call gets a fresh sandbox: no variable, process or file in /scratch or /tmp outlasts "
    "it, so do dependent steps in one call."
)
APART = " It does not share run_shell's directory, variables, /tmp or servers."


def describe(profile: Profile, written: Mapping[str, Any], lasts: str) -> str:
    """`written` is the profile as the config spells it."""
    limits = profile.limits
    lines = [
        f"Working directory: {_listed([profile.workdir])}.",
        _files(profile),
        _network(profile, written),
        f"Limits: {format_duration(limits.time)} for a call, {format_size(limits.memory)} of "
        "memory.",
        lasts,
        f"Files left in {SCRATCH}/out come back with the result, images as images.",
    ]
    return "\n".join(lines)


def _files(profile: Profile) -> str:
    if not (profile.read or profile.write or profile.overlay):
        return (
            f"Writable: only {SCRATCH} and /tmp. It sees none of the user's files, nor the "
            f"project, as its profile {profile.name!r} grants none; the user can run `sandboxd "
            "setup` for a shell in the project."
        )
    parts = [f"Writable: {_listed([*profile.write, SCRATCH, '/tmp'])}."]
    if profile.overlay:
        parts.append(f"Writes to {_listed(profile.overlay)} are held back for the user's review.")
    if profile.read:
        parts.append(f"Read-only: {_listed(profile.read)}.")
    programs = ", but their programs are there" if profile.toolchains else ""
    return " ".join([*parts, f"The user's other files are hidden{programs}."])


def _network(profile: Profile, written: Mapping[str, Any]) -> str:
    hosts = [_HOSTS.get(host, host) for host in dict.fromkeys(written.get("network", ()))]
    text = f"Network: {_listed(hosts, '; ') or 'none'}."
    if profile.network.asks:
        text += " For any other host the user is asked, and the connection waits."
    if ports := [f"{inside} as {outside}" for outside, inside in profile.publish]:
        text += f" Ports that the user reaches on localhost: {_listed(ports)}."
    if names := [secret.name for secret in profile.network.secrets]:
        text += f" Credentials are in {_listed(f'${name}' for name in names)}."
    return text


def _listed(items: Iterable[str], separator: str = ", ") -> str:
    return shorten(printable(separator.join(items)), _MAX_LIST)
