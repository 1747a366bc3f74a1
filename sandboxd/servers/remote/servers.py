"""Finds each caller's RemoteServer, and ends those that a new config has outdated."""

import json
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from anyio.abc import TaskGroup

from sandboxd.base.errors import RequestError, SandboxdError
from sandboxd.parsing.arguments import as_object
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.servers.activity import ActivityLog
from sandboxd.servers.launch import Launch, is_offered
from sandboxd.servers.remote.server import RemoteServer
from sandboxd.servers.remote.session import OWN_MARK


class RemoteServers:
    def __init__(self, activity: ActivityLog, tasks: TaskGroup) -> None:
        self._activity, self._tasks = activity, tasks
        self._servers: dict[Hashable, RemoteServer] = {}

    def of(self, launch: Launch) -> RemoteServer:
        """Raises RequestError."""
        if OWN_MARK in as_object(launch.caller.capabilities.get("experimental")):
            raise RequestError("this daemon has called itself; remove its own URL from the config")
        connection = launch.caller.connection
        key = (connection, launch.name, launch.client, _questions_only(launch.declared))
        server = self._servers.get(key)
        if server and not server.released.is_set() and _is_same(server.launch, launch):
            return server
        if server:
            server.release()
        server = RemoteServer(narrowed(launch), self._activity, self._tasks)
        if connection:
            connection.keep(key, server)
        self._servers[key] = server
        self._tasks.start_soon(self._watch, key, server)
        return server

    def retire_outdated(self, newest: ConfigSnapshot) -> None:
        for server in self._servers.values():
            old, is_current = server.launch, False
            settings = newest.config.settings.servers.get(old.name)
            if settings and is_offered(settings, old.caller):
                with suppress(SandboxdError):
                    new = narrowed(Launch.plan(newest, old.name, old.caller))
                    new.admit()
                    is_current = _is_same(old, new)
            if is_current:
                server.launch = new
            else:
                server.release()

    async def _watch(self, key: Hashable, server: RemoteServer) -> None:
        await server.watch()
        if self._servers.get(key) is server:
            del self._servers[key]


def narrowed(launch: Launch) -> Launch:
    """Without what only a sandbox could be given: files, variables and other servers' secrets."""
    return replace(
        launch, profile=remote_profile(launch), declared=_questions_only(launch.declared)
    )


def remote_profile(launch: Launch) -> Profile:
    return only_network(launch.profile, frozenset(launch.settings.secrets))


@lru_cache(maxsize=256)
def only_network(profile: Profile, names: frozenset[str]) -> Profile:
    secrets = tuple(secret for secret in profile.network.secrets if secret.name in names)
    network = replace(profile.network, secrets=secrets, asks=False, wants_registries=False)
    return Profile(profile.name, profile.limits, profile.backend, profile.image, network=network)


@lru_cache(maxsize=256)
def _questions_only(declared: str) -> str:
    asked = ("elicitation", "sampling")
    return json.dumps({key: value for key, value in json.loads(declared).items() if key in asked})


def _is_same(old: Launch, new: Launch) -> bool:
    """Whether a session that was opened for one would be opened the same way for the other."""
    if old.snapshot is new.snapshot:
        return True
    keys = {"url", "transport", "headers", "oauth", "secrets", "revision"}
    before, after = (
        (
            one.settings.model_dump(include=keys),
            remote_profile(one).network,
            one.config.settings.proxy,
        )
        for one in (old, new)
    )
    return before == after
