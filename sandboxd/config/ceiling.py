"""The administrator's ceiling: the most that any config on the machine may ask for."""

import hashlib
import json
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from sandboxd.base.errors import DeniedError, RequestError
from sandboxd.config import floors
from sandboxd.config.ceiling_settings import CeilingSettings, GrantSettings
from sandboxd.config.config import Config
from sandboxd.config.document import Document
from sandboxd.config.paths import PathVariables
from sandboxd.config.sections.export import ExportSettings
from sandboxd.config.sections.fields import SettingError
from sandboxd.config.sections.rules import Rule
from sandboxd.config.sections.servers import ServerSettings
from sandboxd.config.validation_errors import format_error
from sandboxd.policy.compare import (
    SWITCHES,
    ExtraAccess,
    access,
    excess,
    network_excess,
    with_real_paths,
)
from sandboxd.policy.network import NetworkPolicy
from sandboxd.policy.profile import Limits, Profile
from sandboxd.policy.secrets import Source


def digest(data: object) -> str:
    """A SHA-256 of parsed TOML, which ignores comments, order and file locations."""
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=str).encode()).hexdigest()


class Ceiling:
    """Checks profiles against the ceiling. `home` is from passwd, and `real` resolves symlinks."""

    def __init__(self, document: Document, home: str, real: Callable[[str], str]) -> None:
        self.document = document
        self._home, self._real = home, real
        self._settings = document.validate(CeilingSettings) if document.data else None
        self.ask: Sequence[Rule] = self._settings.ask if self._settings else ()
        self.allows_preload = not self._settings or self._settings.preload

    def allows_backend(self, name: str) -> bool:
        allowed = self._settings.backends if self._settings else None
        return allowed is None or name in allowed

    @cached_property
    def settings(self) -> CeilingSettings:
        return self._settings or CeilingSettings()

    @cached_property
    def digest(self) -> str | None:
        return digest(self.document.data) if self._settings else None

    @property
    def export(self) -> ExportSettings | None:
        return self._settings.export if self._settings and self._settings.export.is_on else None

    def overrides(self, config: Config) -> list[floors.Override]:
        if not (own := self._settings):
            return []
        return list(floors.overrides(config.settings, own.trust, own.daemon, own.proxy))

    def bind(self, config: Config) -> Config:
        """The config with every setting raised to its floor."""
        if not (changes := self.overrides(config)):
            return config
        return Config(config.document, floors.applied(config.settings, changes), config.supplied)

    def refusal(
        self,
        profile: Profile,
        server: ServerSettings | None,
        project: str | None,
        *,
        preload: bool = False,
        uses: Sequence[str] = (),
    ) -> str | None:
        """What `admit` would raise."""
        try:
            self.admit(profile, server, project, preload=preload, uses=uses)
        except DeniedError as error:
            return str(error)
        return None

    def refusal_of_use(
        self, policy: NetworkPolicy, hosts: Sequence[Mapping[str, Any]], backend: str | None
    ) -> str | None:
        """For what only a call's end shows: the back end, and hosts from answers or registries."""
        if backend and not self.allows_backend(backend):
            return f"it ran on {backend!r}, which is not in the ceiling's `backends`"
        for one in hosts:
            name, port = one["host"], one["port"]
            if port and not policy.decide(name, port).allowed:
                alone = replace(policy, allow=(), internal=()).allowing(name, port)
                if why := self.network_refusal(alone):
                    return f"it reached {name}:{port}, and {why}"
        return None

    def admit(
        self,
        profile: Profile,
        server: ServerSettings | None = None,
        project: str | None = None,
        *,
        preload: bool = False,
        uses: Sequence[str] = (),
    ) -> None:
        """Raises DeniedError if it exceeds the ceiling.

        `preload`: a tool's code is preloaded. `uses`: the switches, such as `run`, that it needs.
        """
        if self._settings is None:
            return
        found = [
            *_switched_off(self._settings, profile, server, uses),
            *_beyond_lists(
                self._settings, profile, server, PathVariables(self._home, project), preload
            ),
            *self._beyond_grants(self._settings.grants, profile, project),
        ]
        if found:
            lines = [f"{self.document.where(m.key)}: {format_error(m)}" for m in found[:5]]
            raise DeniedError("beyond the administrator's ceiling: " + "; ".join(lines))

    def network_refusal(self, policy: NetworkPolicy) -> str | None:
        """Why a policy that grew after its profile was admitted is too wide, if it is."""
        if self._settings is None:
            return None
        grants = self._settings.grants
        for one in network_excess(policy, _network_bound(grants, policy)):
            if key := _rule(one, grants.model_fields_set):
                where = self.document.where(("grants", *key))
                return f"it is beyond the administrator's ceiling ({where})"
        return None

    def allows_secrets_from(self, source: Source) -> bool:
        sources = self._settings.secret_sources if self._settings else None
        return sources is None or source in sources

    def _beyond_grants(
        self, grants: GrantSettings, profile: Profile, project: str | None
    ) -> Iterator[SettingError]:
        written = grants.model_fields_set
        bound = self._bound(grants, profile, project)
        for one in excess(with_real_paths(profile, self._real), bound, self._home, ceiling=True):
            if key := _rule(one, written):
                yield SettingError(("grants", *key), f"profile {profile.name!r} {one.what}")

    def _bound(self, grants: GrantSettings, profile: Profile, project: str | None) -> Profile:
        """The widest profile that passes."""
        written = grants.model_fields_set
        free = "allow" not in grants.syscalls.model_fields_set
        # Links in what it grants are not followed, since a user could point them anywhere.
        read = self._paths(grants.read, project)
        bound = Profile(
            name="ceiling",
            limits=Limits(**dict(grants.limits)),
            write=self._paths(grants.write, project) if "write" in written else read,
            deny_paths=tuple(map(self._real, self._paths(grants.deny_paths, project))),
            network=_network_bound(grants, profile.network),
            publish=profile.publish if grants.publish else (),
            allow_syscalls=profile.allow_syscalls if free else frozenset(grants.syscalls.allow),
            deny_syscalls=frozenset(grants.syscalls.deny),
            **{name: getattr(grants, name) for name in SWITCHES},
        )
        # An overlay changes nothing until the user applies it, so it counts as reading.
        overlay = tuple(path for path in read if access(bound, path, self._home, True) != "write")
        return replace(bound, overlay=overlay)

    def _paths(self, texts: list[str], project: str | None) -> tuple[str, ...]:
        paths = []
        for text in texts:
            with suppress(RequestError):  # this caller has no project
                paths.append(PathVariables(self._home, project).path(text))
        return tuple(paths)


def _network_bound(grants: GrantSettings, policy: NetworkPolicy) -> NetworkPolicy:
    bound = grants.network_policy
    if "network" in grants.model_fields_set:
        return bound
    return replace(policy, deny=bound.deny, requests=bound.requests)


def _rule(found: ExtraAccess, written: set[str]) -> tuple[str, ...] | None:
    """The key of `[grants]` that bounds it, if any does."""
    bounds = {
        "overlay": ["read"],
        "inputs": ["read"],
        "ssh_agent": ["ssh_agent", "read"],
        "gpg_agent": ["gpg_agent", "read"],
        "write": ["write", "read"],
        "resolve": ["network"],
        "publish": ["publish", "network"],
        "internal_hosts": ["internal_hosts", "network"],
    }
    key, *rest = found.key
    return next(((name, *rest) for name in bounds.get(key, [key]) if name in written), None)


def _switched_off(
    settings: CeilingSettings, profile: Profile, server: ServerSettings | None, uses: Sequence[str]
) -> Iterator[SettingError]:
    of_server = {"remote_servers": "url", "ask_paths": "ask_paths", "sampling": "sampling"}
    for key in (*uses, *(key for key, own in of_server.items() if getattr(server, own, None))):
        if not getattr(settings, key):
            yield SettingError((key,), "is turned off")
    if profile.network.asks and not settings.grants.ask_network:
        yield SettingError(("grants", "ask_network"), f"profile {profile.name!r} sets it")


def _beyond_lists(
    settings: CeilingSettings,
    profile: Profile,
    server: ServerSettings | None,
    variables: PathVariables,
    preload: bool,
) -> Iterator[SettingError]:
    if server and settings.servers is not None:
        program, *arguments = server.argv(variables)
        words = [program or profile.image or "", *arguments]
        if not any(_starts(words, shlex.split(pattern)) for pattern in settings.servers):
            yield SettingError(("servers",), f"`{shlex.join(words)}` is not listed")
    images = settings.images
    if profile.image and images is not None and not any(_fits(profile.image, i) for i in images):
        yield SettingError(("images",), f"{profile.image} is not listed")
    if settings.backends is not None and profile.backend not in settings.backends:
        yield SettingError(("backends",), f"profile {profile.name!r} uses {profile.backend!r}")
    for secret in profile.network.secrets:
        if settings.secret_sources is not None and secret.source not in settings.secret_sources:
            yield SettingError(("secret_sources",), f"{secret.name} comes from {secret.source!r}")
    if not settings.preload and (preload or getattr(server, "preload", False)):
        yield SettingError(("preload",), "code may not be preloaded")


def _starts(words: list[str], patterns: list[str]) -> bool:
    return len(words) >= len(patterns) and all(map(_fits, words, patterns))


def _fits(word: str, pattern: str) -> bool:
    segments, patterns = word.split("/"), pattern.split("/")
    if ".." in segments or len(segments) != len(patterns):
        return word == pattern
    return all(map(fnmatchcase, segments, patterns))
