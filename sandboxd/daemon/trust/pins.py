"""Withholds what a server did not offer when it was first seen, until a person accepts it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sandboxd.daemon import logs
from sandboxd.errors import DeniedError, SandboxdError
from sandboxd.policy import pins
from sandboxd.policy.config import Config
from sandboxd.policy.pins import INSTRUCTIONS, Change, Definitions
from sandboxd.store.pins import PinStore
from sandboxd.tools.caller import Caller
from sandboxd.tools.catalog import Catalog
from sandboxd.tools.servers.launch import is_offered
from sandboxd.tools.servers.names import qualify
from sandboxd.tools.servers.offered import ServerTool
from sandboxd.tools.servers.surface import Surface

_MAX_VIEWS = 16


class Pins:
    def __init__(self, directory: Path) -> None:
        self.store = PinStore(directory)
        self._pinned: dict[str, Definitions] = {}
        # What a server offers can depend on who asks. These are the latest to have asked each.
        self._views: dict[str, dict[Caller, tuple[Surface | None, frozenset[str]]]] = {}

    def check(self, config: Config, caller: Caller, tool: ServerTool) -> None:
        """Raises DeniedError if the tool is withheld."""
        server = str(tool.server)
        if tool.own_name in self.changed(config, caller, server, tool.surface) | {INSTRUCTIONS}:
            raise DeniedError(f"its definition {withheld(server)}")
        # The catalog sees a clash only while both servers answer, and rules go by the name.
        for other, settings in () if caller.only_server else config.settings.servers.items():
            prefix = settings.prefix_for(other)
            rival = (
                other != server and tool.name.startswith(prefix) and is_offered(settings, caller)
            )
            if rival and any(qualify(prefix, own) == tool.name for own in self.of(other)):
                raise DeniedError(
                    f"server {server!r} offers it, and server {other!r} has a tool of that name "
                    "pinned; give one of them another `prefix`"
                )

    def of(self, server: str) -> Definitions:
        """Empty only for a server that was never seen."""
        if server not in self._pinned:
            self._pinned[server] = self.store.of(server)
        return self._pinned[server]

    def changed(
        self, config: Config, caller: Caller, server: str, surface: Surface
    ) -> frozenset[str]:
        """The names to withhold. A server that is seen for the first time is pinned as it is."""
        if server in config.settings.trust.unpinned:
            return frozenset()
        views = self._views.setdefault(server, {})
        view = replace(caller, connection=None, host_process=str(sorted(caller.capabilities)))
        known, names = views.pop(view, (None, frozenset()))
        if known is not surface:
            offered = _definitions(config, caller, server, surface)
            if not self.of(server):
                self._pin(server, offered)
                logs.event("pinned", server=server, tools=len(surface.tools))
            names = frozenset(change.name for change in pins.changes(self.of(server), offered))
        views[view] = surface, names
        if len(views) > _MAX_VIEWS:
            del views[next(iter(views))]
        return names

    async def diff(
        self, config: Config, catalog: Catalog, caller: Caller, server: str
    ) -> list[Change]:
        """As this caller and recent ones see it. Raises SandboxdError if none gets an answer."""
        seen, failures = [], []
        for view in [caller, *self._views.get(server, ())]:
            try:
                surface = await catalog.surface(view, server)
            except SandboxdError as error:
                failures.append(error)
            else:
                self.changed(config, view, server, surface)
                seen.append(_definitions(config, view, server, surface))
        if not seen:
            raise failures[0]
        pinned = self.of(server)
        offered: dict[str, str] = {}
        for name, text in (item for definitions in seen for item in definitions.items()):
            if offered.get(name) in (None, pinned.get(name)):
                offered[name] = text
        return pins.changes(pinned, offered)

    def accept(self, server: str, shown: Sequence[Change]) -> None:
        self._pin(server, {change.name: change.offered for change in shown})
        views = self._views.get(server, {})
        views.update(dict.fromkeys(views, (None, frozenset())))
        logs.event("pins_accepted", server=server, names=[change.name for change in shown])

    def _pin(self, server: str, definitions: Definitions) -> None:
        self.store.pin(server, definitions)
        self._pinned.pop(server, None)


def withheld(server: str) -> str:
    return (
        "is not as it was when the server was trusted, and is withheld until the user has looked "
        f"at `sandboxd pins diff {server}` and run `sandboxd pins accept {server}`"
    )


def _definitions(config: Config, caller: Caller, server: str, surface: Surface) -> Definitions:
    settings = config.settings.servers.get(server)
    layers = [layer.values for layer in config.layers(settings.profile)] if settings else []
    project = caller.project if "{project}" in repr((settings, layers)) else None
    return pins.definitions(surface.tools, surface.instructions, project)
