"""Withholds what a server did not offer when it was first seen, until a person accepts it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sandboxd.daemon import logs
from sandboxd.errors import SandboxdError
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
        pinned = self.store.of(server)
        offered: dict[str, str] = {}
        for name, text in (item for definitions in seen for item in definitions.items()):
            if offered.get(name) in (None, pinned.get(name)):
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
