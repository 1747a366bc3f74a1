"""What the gate refuses to a caller that came over TCP, beyond its client's lists."""

import os
from dataclasses import replace

from sandboxd.base.errors import DeniedError
from sandboxd.base.text import shorten
from sandboxd.call.request import Call, Caller
from sandboxd.call.tool import Tool
from sandboxd.config.config import Config
from sandboxd.config.paths import NoProjectError
from sandboxd.gate import access
from sandboxd.gate.identity.identities import Peer
from sandboxd.policy.profile import Profile

# These lend a sandbox the setup of the daemon's user, or leave something that only they can use.
_LOCAL_KEYS = ("toolchains", "git_identity", "ssh_agent", "gpg_agent", "publish", "overlay")


def identified(described: Caller, peer: Peer, config: Config) -> Caller:
    """Takes from its own description only what tells nothing of this machine."""
    if described.client not in ("", peer.client):
        raise DeniedError(f"the credentials are those of client {peer.client!r}; drop --client")
    directories = config.settings.listen.search_path if config.settings.listen else ()
    return replace(
        described,
        is_remote=True,
        client=peer.client,
        token="",
        search_path=":".join(map(os.path.expanduser, directories)),
        host_process=described.host_process and f"{peer.principal}:{described.host_process}",
        # Its roots are paths of another machine.
        capabilities={key: one for key, one in described.capabilities.items() if key != "roots"},
    )


def check_profile_name(clients: access.Clients, client: str, name: str) -> None:
    """Before the profile is looked up, so that the refusal tells of no other."""
    listed = access.settings_of(clients, client).profiles
    if name not in listed:
        raise DeniedError(
            f"this client may not use the profile {shorten(name, 80)!r}; choose one of its own "
            f"({', '.join(listed) or 'it has none'}), or add that one to `profiles` in the "
            f"daemon's [clients.{client}]"
        )


def profile_of(config: Config, caller: Caller, tool: Tool) -> Profile:
    """Raises DeniedError if it has a use for the daemon's user, or for a project."""
    if tool.chosen_profile:
        check_profile_name(config.settings.clients, caller.client, tool.chosen_profile)
    try:
        profile = tool.profile(caller)
    except NoProjectError:
        raise DeniedError(
            "its profile uses {project}, and a remote caller has none on the daemon's machine; "
            "use a profile without it, and send files as inputs"
        ) from None
    if key := next((key for key in _LOCAL_KEYS if getattr(profile, key)), None):
        raise DeniedError(
            f"profile {profile.name!r} has `{key}`, which is only for callers on the daemon's "
            "machine; use a profile without it"
        )
    if tool.server and config.settings.servers[tool.server].ask_paths:
        raise DeniedError(
            f"server {tool.server!r} has `ask_paths`, which lets a caller name files of the "
            f"daemon's machine; set ask_paths = false in the daemon's [servers.{tool.server}]"
        )
    return profile


def is_one_of_several(call: Call) -> bool:
    """Whether the caller's other calls may have gone to other daemons."""
    listen = call.snapshot.config.settings.listen
    return call.caller.is_remote and not (listen and listen.only_daemon)
