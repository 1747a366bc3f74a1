"""What each server was last seen to offer, kept across restarts of the daemon."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from cachetools import LRUCache

from sandboxd.base.errors import HostError
from sandboxd.base.paths import Dirs
from sandboxd.base.report import Denial, DenialKind
from sandboxd.parsing.hostnames import split_port
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.servers import state_files
from sandboxd.servers.instance import Instance, StartedFor
from sandboxd.servers.launch import Launch, digest, move_keys, overlap
from sandboxd.servers.listing import LIST_CHANGES, LIST_RESOURCES, Listing

_MAX_IN_MEMORY = 256
_MAX_ON_DISK = 512
_RECHECK_SECONDS = 60.0

log = logging.getLogger(__name__)


@dataclass
class _Seen:
    listing: Listing
    stamp: str
    checked: float = -math.inf
    written: bool = False  # a call has since written where its resources may lie
    variants: set[str] = field(default_factory=set)


class ListingCache:
    def __init__(self, dirs: Dirs, announce: Callable[[str], None]) -> None:
        self._directory = dirs.state / "listings"
        self._announce = announce
        self._seen: LRUCache[Launch, _Seen] = LRUCache(_MAX_IN_MEMORY)

    def current(self, launch: Launch, method: str) -> Listing | None:
        """The same object for as long as nothing changes."""
        seen = self._recall(launch)
        if not seen or (seen.written and method == LIST_RESOURCES):
            return None
        return seen.listing if seen.stamp == launch.stamp() else None

    def is_due(self, launch: Launch) -> bool:
        """Whether an instance that is being started anyway should list everything."""
        seen = self._seen.get(launch)
        recent = seen and not seen.written and time.monotonic() < seen.checked + _RECHECK_SECONDS
        return launch.is_kept or not (launch.origin or recent)

    def learn(self, instance: Instance) -> None:
        """Every start lists the tools and prompts, which catches changes that no stamp shows."""
        launch, listing = instance.launch.origin or instance.launch, instance.listing
        seen = self._recall(launch)
        if instance.started_for is StartedFor.LISTING or (
            instance.lists_resources and not instance.launch.origin
        ):
            self._store(launch, instance, seen)
        elif seen and listing.callable != seen.listing.callable:
            variant = digest(listing.callable)
            # Under another profile a server may always differ, so there a difference counts once.
            if not (instance.launch.origin and variant in seen.variants):
                seen.variants, seen.stamp = {variant, *list(seen.variants)[:8]}, ""
                with suppress(OSError):
                    self._path(launch).unlink()
                self.announce()

    def wrote(self, paths: Sequence[str]) -> None:
        for launch, seen in self._seen.items():
            if LIST_RESOURCES in seen.listing.lists and not seen.written:
                seen.written = overlap(paths, launch.paths)

    def move_to(self, snapshot: ConfigSnapshot) -> None:
        move_keys(self._seen, snapshot)

    def announce(self) -> None:
        for method in LIST_CHANGES:
            self._announce(method)

    def _store(self, launch: Launch, instance: Instance, seen: _Seen | None) -> None:
        listing, stamp = instance.listing, instance.stamp
        if instance.launch.origin and any(_would_reach(launch, one) for one in instance.denials):
            listing = replace(listing, partial=True)
        same = seen and (seen.listing, seen.listing.partial) == (listing, listing.partial)
        new = _Seen(listing, stamp, time.monotonic())
        if seen and same:
            new.listing, new.variants = seen.listing, seen.variants
        self._seen[launch] = new
        if seen and not same:
            self.announce()
        if not (seen and same and seen.stamp == stamp):
            try:
                state_files.write(self._path(launch), {"stamp": stamp, **listing.to_json()})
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
            record = state_files.read(self._path(launch)) or {}
            if listing := Listing.from_json(record):
                seen = self._seen[launch] = _Seen(listing, str(record.get("stamp")))
        return seen

    def _path(self, launch: Launch) -> Path:
        return self._directory / f"{launch.digest()}.json"


def _would_reach(launch: Launch, denial: Denial) -> bool:
    """Whether a start with all of its profile would have got there. An update check would not."""
    with suppress(ValueError):
        if denial.kind is DenialKind.NETWORK:
            return launch.profile.network.decide(*split_port(denial.target)).allowed
    return False
