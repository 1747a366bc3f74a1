"""What each server was last seen to offer, kept across restarts of the daemon."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sandboxd.errors import HostError
from sandboxd.places import Places
from sandboxd.tools.servers import records
from sandboxd.tools.servers.instance import LIST_CHANGES, Instance
from sandboxd.tools.servers.launch import Launch, digest
from sandboxd.tools.servers.surface import LIST_RESOURCES, Surface

_MAX_IN_MEMORY = 256
_MAX_ON_DISK = 512
_RECHECK_SECONDS = 60.0

log = logging.getLogger(__name__)


@dataclass
class _Seen:
    surface: Surface
    stamp: str
    checked: float = -math.inf
    written: bool = False  # a call has since written where its resources may lie
    variants: set[str] = field(default_factory=set)


class Surfaces:
    def __init__(self, places: Places, announce: Callable[[str], None]) -> None:
        self._directory = places.state / "listings"
        self._announce = announce
        self._seen: dict[Launch, _Seen] = {}

    def current(self, launch: Launch, method: str) -> Surface | None:
        """The same object for as long as nothing changes."""
        seen = self._recall(launch)
        if not seen or (seen.written and method == LIST_RESOURCES):
            return None
        return seen.surface if seen.stamp == launch.stamp() else None

    def is_due(self, launch: Launch) -> bool:
        """Whether an instance that is being started anyway should list everything."""
        seen = self._seen.get(launch)
        recent = seen and not seen.written and time.monotonic() < seen.checked + _RECHECK_SECONDS
        return launch.is_kept or not (launch.origin or recent)

    def hear(self, instance: Instance) -> None:
        """Every start lists the tools, which catches the changes that no stamp shows."""
        launch, surface = instance.launch.origin or instance.launch, instance.surface
        seen = self._recall(launch)
        if instance.whole and not instance.launch.origin:
            self._store(launch, instance, seen)
        elif seen and surface.tools != seen.surface.tools:
            variant = digest(surface.tools)
            # Under another profile a server may always differ, so there a difference counts once.
            if not (instance.launch.origin and variant in seen.variants):
                seen.variants, seen.stamp = {variant, *list(seen.variants)[:8]}, ""
                with suppress(OSError):
                    self._path(launch).unlink()
                self.announce()

    def wrote(self, real_paths: list[str]) -> None:
        for launch, seen in self._seen.items():
            if LIST_RESOURCES in seen.surface.lists and not seen.written:
                seen.written = launch.sees(real_paths)

    def announce(self) -> None:
        for method in LIST_CHANGES:
            self._announce(method)

    def _store(self, launch: Launch, instance: Instance, seen: _Seen | None) -> None:
        surface, stamp = instance.surface, instance.stamp
        same = seen is not None and seen.surface == surface
        new = _Seen(surface, stamp, time.monotonic(), written=instance.stale)
        if seen and same:
            new.surface, new.variants = seen.surface, seen.variants
        self._remember(launch, new)
        if seen and not same:
            self.announce()
        if not (seen and same and seen.stamp == stamp):
            record = {"stamp": stamp, "instructions": surface.instructions, "lists": surface.lists}
            try:
                records.write(self._path(launch), record)
            except HostError as error:
                log.warning("%s", error)
            with suppress(OSError):
                by_age = sorted(self._directory.iterdir(), key=lambda path: path.stat().st_mtime)
                for path in by_age[:-_MAX_ON_DISK]:
                    path.unlink()

    def _recall(self, launch: Launch) -> _Seen | None:
        if seen := self._seen.get(launch):
            return seen
        with suppress(HostError):  # it is only a cache
            match records.read(self._path(launch)):
                case {"stamp": str(stamp), "instructions": str(text), "lists": dict(lists)}:
                    self._remember(launch, seen := _Seen(Surface(text, lists), stamp))
        return seen

    def _remember(self, launch: Launch, seen: _Seen) -> None:
        self._seen.pop(launch, None)
        self._seen[launch] = seen
        if len(self._seen) > _MAX_IN_MEMORY:
            del self._seen[next(iter(self._seen))]

    def _path(self, launch: Launch) -> Path:
        return self._directory / f"{launch.digest()}.json"
