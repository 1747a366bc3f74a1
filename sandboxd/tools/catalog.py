"""Everything that is on offer under the config in force."""

import math
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anyio
from anyio.abc import TaskGroup

from sandboxd.errors import RequestError, SandboxdError, UnknownToolError
from sandboxd.places import Places
from sandboxd.policy.config import Config
from sandboxd.policy.settings import shorten, suggest
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.tools.caller import Caller
from sandboxd.tools.command import CommandTool
from sandboxd.tools.servers.directory import PATIENCE, Directory, Inquiry, wait_for
from sandboxd.tools.servers.dispatch import Dispatcher
from sandboxd.tools.servers.failure import ServerError
from sandboxd.tools.servers.fleet import Fleet
from sandboxd.tools.servers.launch import Launch, is_offered
from sandboxd.tools.servers.names import claim_to
from sandboxd.tools.servers.offered import ServerTool, Unavailable, qualified_name
from sandboxd.tools.servers.surface import KINDS, LIST_PROMPTS, LIST_RESOURCES, LIST_TOOLS, Surface
from sandboxd.tools.servers.surfaces import Surfaces
from sandboxd.tools.tool import Call, Tool, kind_of

# For each MCP list, the key of its result.
LISTS = {method: kind.key for method, kind in KINDS.items()}
_LISTED_IN = {"tool": LIST_TOOLS, "prompt": LIST_PROMPTS, "resource": LIST_RESOURCES}
_PATIENCE_ALONE = 25.0  # under --only, where no other server is held up


@dataclass(frozen=True)
class Listing:
    tools: Sequence[Tool] = ()
    instructions: Mapping[str, str] = field(default_factory=dict)  # of each server that answered
    problems: Sequence[str] = ()


class Catalog:
    """It knows nothing of who may call what: the daemon decides that."""

    def __init__(
        self,
        places: Places,
        sandboxes: Sandboxes,
        config: Config,
        announce: Callable[[str], None],
        tasks: TaskGroup,
    ) -> None:
        self._places, self._sandboxes = places, sandboxes
        surfaces = Surfaces(places, announce)
        self._fleet = Fleet(sandboxes, surfaces, tasks, config)
        self._dispatcher = Dispatcher(self._fleet, tasks, config)
        self._directory = Directory(surfaces, self._fleet, self._dispatcher, tasks)
        self.configure(config)

    @classmethod
    @asynccontextmanager
    async def open(
        cls, places: Places, sandboxes: Sandboxes, config: Config, announce: Callable[[str], None]
    ) -> AsyncIterator["Catalog"]:
        """`announce(method)` sends a notification, such as of a changed list, to every host."""
        tasks = await anyio.create_task_group().__aenter__()
        try:
            yield cls(places, sandboxes, config, announce, tasks)
        finally:
            tasks.cancel_scope.cancel()
            # Not given the caller's exception, which it would wrap in a group.
            await tasks.__aexit__(None, None, None)

    def configure(self, config: Config) -> None:
        """Tools that were already found keep their old config."""
        self._config = config
        self._commands = {name: CommandTool(name, config, self._sandboxes) for name in config.tools}
        self._fleet.configure(config)
        self._dispatcher.configure(config)

    @property
    def parked(self) -> int:
        return self._fleet.parked

    def wrote(self, paths: Sequence[str]) -> None:
        """A call that could write to these host paths has ended."""
        if paths:
            self._fleet.wrote(paths)

    async def listing(self, caller: Caller, method: str = LIST_TOOLS) -> Listing:
        """`method` is one of LISTS."""
        servers, problems = self._servers(caller), []
        if caller.only_server and not servers:
            problems.append(_not_offered(caller.only_server))
        commands = self._commands if method == LIST_TOOLS and not caller.only_server else {}
        inquiries, errors = self._inquire(caller, servers, method, listing=True)
        await wait_for(inquiries, _PATIENCE_ALONE if caller.only_server else PATIENCE)
        problems += [_problem(name, error) for name, error in errors.items()]
        instructions, by_name = {}, defaultdict[str, list[Tool]](list)
        for name, command in commands.items():
            by_name[name].append(command)
        for inquiry in inquiries:
            launch, surface = inquiry.launch, inquiry.surface
            if inquiry.error:
                problems.append(_problem(launch.name, inquiry.error))
            elif not surface:
                problems.append(f"server {launch.name!r} is still {inquiry.doing}")
            else:
                instructions[launch.name] = surface.instructions
                problems += _stray_settings(launch, surface)
                for own_name in surface.lists.get(method, ()):
                    tool = ServerTool(launch, method, own_name, surface, self._dispatcher)
                    by_name[tool.name].append(tool)
        problems += [_collision(rivals) for rivals in by_name.values() if len(rivals) > 1]
        # The user's own command keeps its name. Between servers, neither gets it.
        tools = [one for one, *others in by_name.values() if not (others and one.server)]
        return Listing(tools, instructions, problems)

    async def surface(self, caller: Caller, server: str) -> Surface:
        """The same object for as long as nothing changes. Raises SandboxdError."""
        settings = self._config.settings.servers.get(server)
        if not settings or not is_offered(settings, caller):
            raise RequestError(_not_offered(server))
        launch = Launch.plan(self._places, self._config, server, caller)
        await wait_for([inquiry := self._directory.inquire(launch, LIST_TOOLS)], math.inf)
        if inquiry.error:
            raise inquiry.error
        assert inquiry.surface
        return inquiry.surface

    async def find(self, call: Call) -> Tool:
        """Raises UnknownToolError, naming no other tool: the caller may not know of them."""
        caller, name = call.caller, call.name
        kind = _LISTED_IN[kind_of(call.method, call.arguments)]
        if kind == LIST_TOOLS and not caller.only_server and name in self._commands:
            return self._commands[name]
        servers = self._servers(caller)
        if kind != LIST_RESOURCES and not caller.only_server:
            settings = self._config.settings.servers
            servers = [one for one in servers if name.startswith(settings[one].prefix_for(one))]
        inquiries, errors = self._inquire(caller, servers, "")
        await wait_for(inquiries, PATIENCE)
        # One that is slow is waited for only while no other has the name.
        while not (found := self._matching(inquiries, kind, name)):
            if not (pending := [inquiry for inquiry in inquiries if inquiry.is_pending]):
                break
            await _first_of(pending)
        if len(found) > 1:
            raise RequestError(_collision(found))
        if found:
            return found[0]
        for inquiry in inquiries:
            if inquiry.error:
                return Unavailable(inquiry.launch, kind, name, inquiry.error, self._fleet)
        for server, error in errors.items():
            raise RequestError(_problem(server, error))
        noun = KINDS[kind].capability.removesuffix("s")
        raise UnknownToolError(f"unknown {noun} {shorten(name, 80)!r}")

    def _servers(self, caller: Caller) -> list[str]:
        servers = self._config.settings.servers
        wanted = (name for name in servers if caller.only_server in ("", name))
        return [name for name in wanted if is_offered(servers[name], caller)]

    def _inquire(
        self, caller: Caller, servers: list[str], method: str, *, listing: bool = False
    ) -> tuple[list[Inquiry], dict[str, SandboxdError]]:
        inquiries, errors = [], {}
        for name in servers:
            try:
                launch = Launch.plan(self._places, self._config, name, caller)
                inquiries.append(self._directory.inquire(launch, method, listing=listing))
            except SandboxdError as error:
                errors[name] = error
        return inquiries, errors

    def _matching(self, inquiries: list[Inquiry], kind: str, name: str) -> Sequence[Tool]:
        known = [(one.launch, one.surface) for one in inquiries if one.surface]
        if kind == LIST_RESOURCES:
            claims = [claim_to(name, surface) for _, surface in known]
            best = max([1, *claims])
            matches = [(*one, name) for one, c in zip(known, claims, strict=True) if c == best]
            if best == 1 and len(matches) > 1:
                return []
        else:
            matches = [
                (launch, surface, own)
                for launch, surface in known
                for own in surface.lists.get(kind, ())
                if name == (own if launch.caller.only_server else qualified_name(launch, kind, own))
            ]
        return [ServerTool(one, kind, own, found, self._dispatcher) for one, found, own in matches]


async def _first_of(inquiries: list[Inquiry]) -> None:
    async def watch(inquiry: Inquiry) -> None:
        await inquiry.done.wait()
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        for inquiry in inquiries:
            tasks.start_soon(watch, inquiry)


def _not_offered(server: str) -> str:
    return f"no server {shorten(server, 80)!r} is offered here; see [servers] in the config"


def _problem(server: str, error: SandboxdError) -> str:
    return str(error) if isinstance(error, ServerError) else f"server {server!r}: {error}"


def _stray_settings(launch: Launch, surface: Surface) -> list[str]:
    """A misspelt name would quietly leave its tool under the server's own profile."""
    return [
        f"server {launch.name!r} has no tool {name!r}, which its `tools` table names"
        + suggest(name, surface.tools)
        for name in launch.settings.tools
        if "*" not in name and name not in surface.tools
    ]


def _collision(rivals: Sequence[Tool]) -> str:
    sides = [
        f"{shorten(one.own_name, 80)!r} of server {one.server!r}"
        if isinstance(one, ServerTool)
        else f"[tools.{one.name}]"
        for one in rivals[:4]
    ]
    return (
        f"{' and '.join(sides)} would share the name {shorten(rivals[0].name, 80)!r}; "
        "give a server another `prefix`, or serve it with `sandboxd mcp --only`"
    )
