"""Finds tools by name and lists them: the config's commands and every server's tools."""

import math
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import anyio

from sandboxd.audit.thread import AuditThread
from sandboxd.base.errors import RequestError, SandboxdError, UnknownToolError
from sandboxd.base.tasks import background_tasks
from sandboxd.base.text import shorten
from sandboxd.call.definitions import Definitions
from sandboxd.call.request import Call, Caller
from sandboxd.call.tool import Tool
from sandboxd.config.config import built_in
from sandboxd.parsing.suggestions import suggest
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.servers.activity import ActivityLog
from sandboxd.servers.discovery import (
    LIST_WAIT_SECONDS,
    Discovery,
    Lookup,
    StartApprovals,
    wait_for,
)
from sandboxd.servers.failure import ServerError
from sandboxd.servers.instances import Instances
from sandboxd.servers.launch import Launch, is_offered
from sandboxd.servers.listing import KINDS, LIST_PROMPTS, LIST_RESOURCES, LIST_TOOLS, Listing
from sandboxd.servers.listing_cache import ListingCache
from sandboxd.servers.names import claim_to
from sandboxd.servers.tool import ServerTool, Unavailable, qualified_name
from sandboxd.tools.built_in import BuiltInTool
from sandboxd.tools.command import CommandTool
from sandboxd.tools.paging import ReadResult
from sandboxd.tools.shell import tools as shell
from sandboxd.tools.shell.sessions import Sessions

# For each MCP list, the key of its result.
LISTS = {method: kind.key for method, kind in KINDS.items()}
_LISTED_IN = {"tool": LIST_TOOLS, "prompt": LIST_PROMPTS, "resource": LIST_RESOURCES}
_LIST_WAIT_SECONDS_ALONE = 25.0  # under --only, where no other server is held up


@dataclass(frozen=True)
class Found:
    tools: Sequence[Tool]
    problems: Sequence[str]
    # Of each server that answered:
    instructions: Mapping[str, str]
    definitions: Mapping[str, Definitions]
    extensions: Mapping[str, Mapping[str, Any]]


class Catalog:
    """It knows nothing of who may call what: the gate decides that."""

    def __init__(
        self, sandboxes: Sandboxes, instances: Instances, discovery: Discovery, shells: Sessions
    ) -> None:
        self._sandboxes, self.instances, self._discovery = sandboxes, instances, discovery
        self._shells = shells
        self._commands = lru_cache(maxsize=1)(self._commands_of)

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        snapshot: ConfigSnapshot,
        sandboxes: Sandboxes,
        audit: AuditThread,
        starts: StartApprovals,
        announce: Callable[[str], None],
    ) -> AsyncIterator["Catalog"]:
        """`announce(method)` notifies every MCP host. Leaving waits until each server has ended."""
        async with background_tasks() as tasks:
            cache = ListingCache(snapshot.dirs, announce)
            activity = ActivityLog(audit)
            instances = Instances(snapshot, sandboxes, activity, cache, tasks)
            discovery = Discovery(cache, instances, starts, activity, tasks)
            shells = Sessions(sandboxes, activity, tasks)
            try:
                yield cls(sandboxes, instances, discovery, shells)
            finally:
                shells.close()
                instances.retire_outdated(None)

    def retire_outdated(self, newest: ConfigSnapshot) -> None:
        self.instances.retire_outdated(newest)
        self._discovery.retire_outdated(newest)
        self._shells.end_outdated(newest)

    async def search(
        self, snapshot: ConfigSnapshot, caller: Caller, method: str = LIST_TOOLS
    ) -> Found:
        """`method` is one of LISTS."""
        servers, problems = _servers(snapshot, caller), []
        if caller.only_server and not servers:
            problems.append(_not_offered(caller.only_server))
        with_commands = method == LIST_TOOLS and not caller.only_server
        commands = self._own_tools(snapshot, caller) if with_commands else {}
        lookups, errors = self._look_up(snapshot, caller, servers, method, listing=True)
        await wait_for(
            lookups, _LIST_WAIT_SECONDS_ALONE if caller.only_server else LIST_WAIT_SECONDS
        )
        problems += [_problem(name, error) for name, error in errors.items()]
        instructions, definitions, by_name = {}, {}, defaultdict[str, list[Tool]](list)
        for name, command in commands.items():
            if isinstance(command, BuiltInTool):
                command.describe()
            by_name[name].append(command)
        for lookup in lookups:
            launch, listing = lookup.launch, lookup.listing
            if lookup.error:
                problems.append(_problem(launch.name, lookup.error))
            elif not listing:
                problems.append(f"server {launch.name!r} is still {lookup.doing}")
            else:
                instructions[launch.name] = listing.instructions
                definitions[launch.name] = listing.definitions(launch.project)
                problems += filter(None, [self._discovery.problem(launch, listing)])
                problems += _unknown_tool_settings(launch, listing)
                for own_name in listing.lists.get(method, ()):
                    tool = self._tool(launch, method, own_name, listing)
                    by_name[tool.name].append(tool)
        problems += [_collision(same_name) for same_name in by_name.values() if len(same_name) > 1]
        # The user's own command keeps its name. Between servers, neither gets it.
        tools = [one for one, *others in by_name.values() if not (others and one.server)]
        extensions = {one.launch.name: one.listing.extensions for one in lookups if one.listing}
        return Found(tools, problems, instructions, definitions, extensions)

    async def definitions(
        self, snapshot: ConfigSnapshot, caller: Caller, server: str
    ) -> Definitions:
        """What a server offers, in the form that is pinned. Raises SandboxdError."""
        settings = snapshot.config.settings.servers.get(server)
        if not settings or not is_offered(settings, caller):
            raise RequestError(_not_offered(server))
        launch = Launch.plan(snapshot, server, caller)
        await wait_for([lookup := self._discovery.look_up(launch, LIST_TOOLS)], math.inf)
        if lookup.error:
            raise lookup.error
        assert lookup.listing
        return lookup.listing.definitions(launch.project)

    async def find(self, call: Call) -> Tool:
        """Raises UnknownToolError, naming no other tool: the caller may not know of them."""
        snapshot, caller, name = call.snapshot, call.caller, call.name
        kind = _LISTED_IN[call.kind]
        with_commands = kind == LIST_TOOLS and not caller.only_server
        if with_commands and (own := self._own_tool(snapshot, caller, name)):
            return own
        servers = _servers(snapshot, caller)
        if kind != LIST_RESOURCES and not caller.only_server:
            settings = snapshot.config.settings.servers
            servers = [one for one in servers if name.startswith(settings[one].prefix_for(one))]
        lookups, errors = self._look_up(snapshot, caller, servers, "")
        await wait_for(lookups, LIST_WAIT_SECONDS)
        # One that is slow is waited for only while no other has the name.
        while not (found := self._matching(lookups, kind, name)):
            if not (pending := [lookup for lookup in lookups if lookup.is_pending]):
                break
            await _first_of(pending)
        if len(found) > 1:
            raise RequestError(_collision(found))
        if found:
            return found[0]
        for lookup in lookups:
            if lookup.error:
                return Unavailable(lookup.launch, kind, name, lookup.error, self.instances)
        for server, error in errors.items():
            raise RequestError(_problem(server, error))
        noun = KINDS[kind].noun
        raise UnknownToolError(f"unknown {noun} {shorten(name, 80)!r}")

    def _own_tools(self, snapshot: ConfigSnapshot, caller: Caller) -> dict[str, Tool]:
        names = [*snapshot.config.tools, *shell.TOOLS, ReadResult.name]
        return {name: one for name in names if (one := self._own_tool(snapshot, caller, name))}

    def _own_tool(self, snapshot: ConfigSnapshot, caller: Caller, name: str) -> Tool | None:
        """One that no server offers."""
        tools = snapshot.config.tools
        if caller.shell.keep and caller.connection and shell.is_offered(name, tools):
            return shell.TOOLS[name](snapshot, self._shells, caller)
        if name in tools and name in built_in().data["tools"]:
            return BuiltInTool(name, snapshot, self._sandboxes, caller)
        if name in tools:
            return self._commands(snapshot)[name]
        return ReadResult(tools) if caller.connection and name == ReadResult.name else None

    def _commands_of(self, snapshot: ConfigSnapshot) -> dict[str, CommandTool]:
        config = snapshot.config
        return {name: CommandTool(name, config, self._sandboxes) for name in config.tools}

    def _tool(self, launch: Launch, kind: str, own_name: str, listing: Listing) -> Tool:
        if launch.settings.url:
            from sandboxd.servers.remote.tool import RemoteTool

            return RemoteTool(launch, kind, own_name, listing, self.instances, self._discovery)
        return ServerTool(launch, kind, own_name, listing, self.instances, self._discovery)

    def _look_up(
        self,
        snapshot: ConfigSnapshot,
        caller: Caller,
        servers: list[str],
        method: str,
        *,
        listing: bool = False,
    ) -> tuple[list[Lookup], dict[str, SandboxdError]]:
        lookups, errors = [], {}
        for name in servers:
            try:
                launch = Launch.plan(snapshot, name, caller)
                if not self._discovery.is_left_alone(launch):
                    lookups.append(self._discovery.look_up(launch, method, listing=listing))
            except SandboxdError as error:
                errors[name] = error
        return lookups, errors

    def _matching(self, lookups: list[Lookup], kind: str, name: str) -> Sequence[Tool]:
        known = [(one.launch, one.listing) for one in lookups if one.listing]
        if kind == LIST_RESOURCES:
            claims = [claim_to(name, listing) for _, listing in known]
            best = max([1, *claims])
            matches = [(*one, name) for one, c in zip(known, claims, strict=True) if c == best]
            if best == 1 and len(matches) > 1:
                return []
        else:
            matches = [
                (launch, listing, own)
                for launch, listing in known
                for own in listing.lists.get(kind, ())
                if name == (own if launch.caller.only_server else qualified_name(launch, kind, own))
            ]
        return [self._tool(one, kind, own, found) for one, found, own in matches]


def _servers(snapshot: ConfigSnapshot, caller: Caller) -> list[str]:
    servers = snapshot.config.settings.servers
    wanted = (name for name in servers if caller.only_server in ("", name))
    return [name for name in wanted if is_offered(servers[name], caller)]


async def _first_of(lookups: list[Lookup]) -> None:
    async def watch(lookup: Lookup) -> None:
        await lookup.done.wait()
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        for lookup in lookups:
            tasks.start_soon(watch, lookup)


def _not_offered(server: str) -> str:
    return f"no server {shorten(server, 80)!r} is offered here; see [servers] in the config"


def _problem(server: str, error: SandboxdError) -> str:
    return str(error) if isinstance(error, ServerError) else f"server {server!r}: {error}"


def _unknown_tool_settings(launch: Launch, listing: Listing) -> list[str]:
    """A misspelt name would quietly leave its tool under the server's own profile."""
    return [
        f"server {launch.name!r} has no tool {name!r}, which its `tools` table names"
        + suggest(name, listing.tools)
        for name in launch.settings.tools
        if "*" not in name and name not in listing.tools
    ]


def _collision(same_name: Sequence[Tool]) -> str:
    sides = [
        f"{shorten(one.own_name, 80)!r} of server {one.server!r}"
        if one.server
        else f"[tools.{one.name}]"
        for one in same_name[:4]
    ]
    return (
        f"{' and '.join(sides)} would share the name {shorten(same_name[0].name, 80)!r}; "
        "give a server another `prefix`, or serve it with `sandboxd mcp --only`"
    )
