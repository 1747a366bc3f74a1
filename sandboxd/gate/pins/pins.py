"""Withholds what a server did not offer when it was first seen, until a person accepts it."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio.to_thread import run_sync
from cachetools import LRUCache

from sandboxd.base.errors import DeniedError, SandboxdError
from sandboxd.base.events import event
from sandboxd.call.definitions import Definitions, is_listed_beside, is_tool
from sandboxd.call.request import Caller
from sandboxd.call.tool import Tool
from sandboxd.config.config import Config
from sandboxd.gate.pins.pin_changes import Change, changes
from sandboxd.gate.pins.store import PinStore
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.servers.launch import is_offered
from sandboxd.servers.names import qualify
from sandboxd.tools.catalog import Catalog

_MAX_CALLERS = 16
# Stored beside a server's pins once they cover its prompts and resources, as format 1's do not.
_ALL_KINDS = "(all kinds)"


class _Seen(NamedTuple):
    """What a server last offered one kind of caller, and the keys that differ from the pins."""

    caller: Caller
    offered: Definitions | None
    changed: frozenset[str] = frozenset()


class Pins:
    def __init__(self, directory: Path) -> None:
        self.store = PinStore(directory)
        self._stored: dict[str, Definitions] = {}
        self._writing = anyio.Lock()
        # What a server offers can depend on who asks. These are the latest to have asked each.
        self._seen: dict[str, LRUCache[Hashable, _Seen]] = {}

    async def is_changed(self, config: Config, caller: Caller, tool: Tool) -> bool:
        if not (tool.server and tool.is_defined):
            return False
        return tool.pin in await self.changed(config, caller, tool.server, tool.offered)

    async def check_name(self, config: Config, caller: Caller, tool: Tool) -> None:
        """The catalog sees a clash only while both servers answer, and rules go by the name."""
        if caller.only_server or not (tool.server and tool.is_defined):
            return
        for other, settings in config.settings.servers.items():
            prefix = settings.prefix_for(other)
            rival = other != tool.server and tool.name.startswith(prefix)
            names = await self.tools(other) if rival and is_offered(settings, caller) else ()
            if any(qualify(prefix, own) == tool.name for own in names):
                raise DeniedError(
                    f"server {tool.server!r} offers it, and server {other!r} has a tool of that "
                    "name pinned; give one of them another `prefix`"
                )

    async def tools(self, server: str) -> list[str]:
        return list(filter(is_tool, await self._pinned(server)))

    async def changed(
        self, config: Config, caller: Caller, server: str, offered: Definitions
    ) -> frozenset[str]:
        """The keys to withhold. A server that is seen for the first time is pinned as it is."""
        if server in config.settings.trust.unpinned:
            return frozenset()
        recent = self._seen.get(server) or self._seen.setdefault(server, LRUCache(_MAX_CALLERS))
        caller = replace(caller, connection=None, host_process="")
        key = caller, frozenset(caller.capabilities)
        if not (seen := recent.get(key)) or seen.offered is not offered:
            await self._pin_at_first_sight(server, offered)
            names = frozenset(one.name for one in changes(await self._pinned(server), offered))
            seen = recent[key] = _Seen(caller, offered, names)
        return seen.changed

    async def diff(
        self, snapshot: ConfigSnapshot, catalog: Catalog, caller: Caller, server: str
    ) -> list[Change]:
        """As this caller and recent ones see it. Raises SandboxdError if none gets an answer."""
        seen, failures = [], []
        recent: Iterable[_Seen] = self._seen[server].values() if server in self._seen else ()
        for asker in [caller, *(one.caller for one in recent)]:
            try:
                definitions = await catalog.definitions(snapshot, asker, server)
            except SandboxdError as error:
                failures.append(error)
            else:
                await self.changed(snapshot.config, asker, server, definitions)
                seen.append(definitions)
        if not seen:
            raise failures[0]
        pinned = await self._pinned(server)
        offered: dict[str, str] = {}
        for name, text in (item for definitions in seen for item in definitions.items()):
            if offered.get(name) in (None, pinned.get(name)):
                offered[name] = text
        return changes(pinned, offered)

    async def accept(self, server: str, shown: Sequence[Change]) -> None:
        async with self._writing:
            await self._pin(server, {change.name: change.offered for change in shown})
        if recent := self._seen.get(server):
            recent.update({key: _Seen(one.caller, None) for key, one in list(recent.items())})
        event("pins_accepted", server=server, names=[change.name for change in shown])

    async def _pinned(self, server: str) -> Definitions:
        return {key: text for key, text in (await self._load(server)).items() if key != _ALL_KINDS}

    async def _load(self, server: str) -> Definitions:
        if server not in self._stored:
            self._stored.setdefault(server, await run_sync(self.store.of, server))
        return self._stored[server]

    async def _pin_at_first_sight(self, server: str, offered: Definitions) -> None:
        if _ALL_KINDS in await self._load(server):
            return
        async with self._writing:
            if _ALL_KINDS not in (stored := self._stored[server]):
                new = {k: v for k, v in offered.items() if not stored or is_listed_beside(k)}
                await self._pin(server, new | {_ALL_KINDS: "true"})
                event("pinned", server=server, tools=sum(map(is_tool, new)))

    async def _pin(self, server: str, definitions: Definitions) -> None:
        with anyio.CancelScope(shield=True):
            await run_sync(self.store.pin, server, definitions)
            self._stored[server] = await run_sync(self.store.of, server)


def withheld(server: str | None) -> str:
    return (
        "is not as it was when the server was trusted, and is withheld until the user has looked "
        f"at `sandboxd pins diff {server}` and run `sandboxd pins accept {server}`"
    )
