"""Turns `network = ["@registries"]` into the hosts that one caller's package managers use."""

import os
import re
from collections.abc import Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import anyio
from cachetools import LRUCache, TTLCache

from sandboxd.base import caller_environment
from sandboxd.base.errors import HostError
from sandboxd.base.keyed_locks import KeyedLocks
from sandboxd.call.request import Caller
from sandboxd.egress import ca_bundle
from sandboxd.egress.registry_links import Link, with_links
from sandboxd.policy.network import NetworkPolicy
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.servers.packages.user_programs import UserPrograms

if TYPE_CHECKING:
    from sandboxd.servers.packages.managers import Found

# These choose a registry or the version of a program. Others, such as PYTHONPATH, could load code.
_VARIABLES = re.compile(
    r"PIP_((EXTRA_)?INDEX_URL|FIND_LINKS|CERT|CONFIG_FILE)|XDG_(CONFIG|DATA)_HOME"
    r"|UV_((DEFAULT_)?INDEX|(EXTRA_)?INDEX_URL|FIND_LINKS|CONFIG_FILE|NO_CONFIG)"
    r"|(?i:npm_config_(registry|userconfig|cafile))|CARGO_(HOME|REGISTRIES_\w+_INDEX)"
    r"|GO(PROXY|SUMDB|ENV|ROOT)|JAVA_HOME|RUSTUP_(HOME|TOOLCHAIN)|VOLTA_HOME"
    r"|PYENV_(ROOT|VERSION)|(ASDF|MISE)_DATA_DIR"
)
# When one of these changes, the managers are asked again.
_SETTINGS = (
    *("/etc/pip.conf", "/etc/xdg/pip/pip.conf", "~/.pip/pip.conf", "{config}/pip/pip.conf"),
    *("/etc/uv/uv.toml", "{config}/uv/uv.toml", "~/.npmrc", "~/.netrc", "{config}/go/env"),
    *("{cargo}/config.toml", "{cargo}/config", "~/.m2/settings.xml"),
)
_SECONDS = 3600  # and after this long, for settings in other places


class CallersRegistries:
    def __init__(self) -> None:
        self._found: TTLCache[Hashable, Found] = TTLCache(64, _SECONDS)
        self._policies: LRUCache[Hashable, NetworkPolicy] = LRUCache(64)
        self._locks = KeyedLocks()

    async def added_to(self, profile: Profile, snapshot: ConfigSnapshot, caller: Caller) -> Profile:
        if not profile.network.wants_registries:
            return profile
        # A tool must not choose its own registries, so nothing counts that it can write.
        untrusted = (*filter(None, [caller.project]), *profile.write, *snapshot.protected.writable)
        programs = UserPrograms(caller.home, caller.search_path, untrusted)
        sent = {
            name: value
            for name, value in caller.environment
            if _VARIABLES.fullmatch(name) or name in caller_environment.CERTIFICATES
            if not value.startswith(("/", ".")) or programs.is_trusted(value)
        }
        variables = {name: value for name, value in sent.items() if _VARIABLES.fullmatch(name)}
        variables |= {"HOME": caller.home, "LANG": "C.UTF-8"}
        path = ":".join(filter(programs.is_trusted, caller.search_path.split(":")))
        key = path, tuple(variables.items()), _stamps(variables)
        async with self._locks[key]:
            if (found := self._found.get(key)) is None:
                from sandboxd.servers.packages.managers import ask_all

                found = await anyio.to_thread.run_sync(
                    ask_all, programs, variables, abandon_on_cancel=True
                )
                self._found[key] = found
            files = (*found.authorities, *certificate_files(sent))
            use = snapshot, profile.network, tuple(found.registries), files
            if (policy := self._policies.get(use)) is None:
                wanted = replace(profile.network, registries=tuple(found.registries))
                policy = await with_registries(wanted, filter(programs.is_trusted, files), snapshot)
                self._policies[use] = policy
        return replace(profile, network=with_other_ports(policy, snapshot))


def certificate_files(variables: Mapping[str, str]) -> list[str]:
    return [variables[name] for name in caller_environment.CERTIFICATES if name in variables]


async def with_registries(
    policy: NetworkPolicy,
    authorities: Iterable[str],
    snapshot: ConfigSnapshot,
    *,
    probing: bool = True,
) -> NetworkPolicy:
    """Allows reading from `policy.registries`, as far as the ceiling does."""
    from sandboxd.servers.packages.probe import probe

    egress, registries = snapshot.egress, policy.registries
    if not snapshot.ceiling.allows_secrets_from("file"):
        registries = tuple(replace(one, authorization="") for one in registries)
    egress.secret_store.used |= {
        one.authorization.split()[-1].encode() for one in registries if one.authorization
    }
    trusted = (*policy.authorities, *filter(_has_certificates, authorities))
    policy = replace(policy, registries=registries, authorities=tuple(dict.fromkeys(trusted)))
    hosts = dict.fromkeys(
        Link(*one.endpoint, internal=True, is_redirect=False) for one in registries
    )
    policy = with_links(policy, hosts, egress)
    new = [one for one in registries if probing and one.url not in egress.registry_links]
    egress.registry_links.update({one.url: [] for one in new})

    def probe_all() -> None:
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda one: probe(one, policy, egress), new))

    with anyio.move_on_after(5):  # a resolver can take much longer to give up
        await anyio.to_thread.run_sync(probe_all, abandon_on_cancel=True)
    return policy


def with_other_ports(policy: NetworkPolicy, snapshot: ConfigSnapshot) -> NetworkPolicy:
    """The gateway allows linked hosts by itself, but their ports must be open from the start."""
    known = snapshot.egress.registry_links
    links = [link for one in policy.registries for link in known.get(one.url, ())]
    return with_links(
        policy, (one for one in links if one.port not in policy.ports), snapshot.egress
    )


def _has_certificates(path: str) -> bool:
    with suppress(HostError):
        return os.path.isfile(path) and bool(ca_bundle.read_authorities([path]))
    return False


def _stamps(variables: Mapping[str, str]) -> tuple[int, ...]:
    home = variables["HOME"]
    places = {
        "config": variables.get("XDG_CONFIG_HOME", f"{home}/.config"),
        "cargo": variables.get("CARGO_HOME", f"{home}/.cargo"),
    }
    paths = [home + one[1:] if one[0] == "~" else one.format(**places) for one in _SETTINGS]
    paths += filter(os.path.isfile, variables.values())
    return tuple(os.stat(path).st_ctime_ns if os.path.exists(path) else 0 for path in paths)
