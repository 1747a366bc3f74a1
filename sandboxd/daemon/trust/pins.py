"""Withholds what a server did not offer when it was first seen, until a person accepts it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sandboxd.daemon import logs
from sandboxd.policy import pins
from sandboxd.policy.config import Config
from sandboxd.policy.pins import Change, Definitions
from sandboxd.store.pins import PinStore
from sandboxd.tools.caller import Caller
from sandboxd.tools.catalog import Catalog

Surface = Any
_MAX_VIEWS = 16


class Pins:
    def __init__(self, directory: Path) -> None:
        self.store = PinStore(directory)
        # What a server offers can depend on who asks. These are the latest to have asked each.
        self._views: dict[str, dict[Caller, tuple[Surface, frozenset[str]]]] = {}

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
            if not (pinned := self.store.of(server)):
                self.store.pin(server, pinned := dict(offered))
                logs.event("pinned", server=server, tools=len(surface.tools))
            names = frozenset(change.name for change in pins.changes(pinned, offered))
        views[view] = surface, names
        if len(views) > _MAX_VIEWS:
            del views[next(iter(views))]
        return names

    async def diff(
        self, config: Config, catalog: Catalog, caller: Caller, server: str
    ) -> list[Change]:
        """For this caller and for recent ones. Raises SandboxdError if the server won't say."""
        self.changed(config, caller, server, await catalog.surface(caller, server))
        pinned, offered = self.store.of(server), {}
        for view in list(self._views.get(server, ())):
            surface = await catalog.surface(view, server)
            for name, text in _definitions(config, view, server, surface).items():
                if name not in offered or text != pinned.get(name):
                    offered[name] = text
        return pins.changes(pinned, offered)

    def accept(self, server: str, shown: Sequence[Change]) -> None:
        self.store.pin(server, {change.name: change.offered for change in shown})
        views = self._views.get(server, {})
        views.update(dict.fromkeys(views, (None, frozenset())))
        logs.event("pins_accepted", server=server, names=[change.name for change in shown])


def _definitions(config: Config, caller: Caller, server: str, surface: Surface) -> Definitions:
    settings = config.settings.servers.get(server)
    layers = [layer.values for layer in config.layers(settings.profile)] if settings else []
    project = caller.project if "{project}" in repr((settings, layers)) else None
    return pins.definitions(surface.tools, surface.instructions, project)
