"""Where change sets are kept: a directory each, with its manifest and its overlay layers."""

import asyncio
import fcntl
import json
import os
import re
import secrets
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from sandboxd.base.errors import HostError, RequestError
from sandboxd.base.text import printable
from sandboxd.changes import git_flags
from sandboxd.changes.capture import Capture, make_readable, size_of
from sandboxd.changes.model import Change, ChangeSet, State
from sandboxd.parsing.units import format_size

FORMAT = 1
_DRAFTS = "drafts"


@dataclass
class UpperLayers:
    """The overlay upper directories of one sandbox, until they become a change set."""

    directory: Path
    trees: list[str]
    limit: int
    finished: asyncio.Event = field(default_factory=asyncio.Event)  # nothing can write to it now
    claimed: bool = False  # a call owns it, and must keep or remove it

    def is_too_large(self) -> bool:
        layers = (f"{self.directory}/{number}" for number in range(len(self.trees)))
        return sum(size_of(layer, self.limit) for layer in layers) > self.limit

    def too_large(self) -> str:
        limit = format_size(self.limit)
        return f"they exceed {limit}; to allow more, raise limits.scratch in the profile"


class ChangeStore:
    def __init__(self, state: Path) -> None:
        self.directory = state / "changes"

    def create_layers(self, trees: list[str], limit: int) -> UpperLayers:
        directory = self.directory / _DRAFTS / secrets.token_hex(8)
        for number, tree in enumerate(trees):
            (directory / f"{number}.work").mkdir(parents=True)
            (directory / str(number)).mkdir()
            (directory / str(number)).chmod(os.stat(tree).st_mode & 0o777)  # overlayfs shows this
        return UpperLayers(directory, trees, limit)

    def keep(self, upper: UpperLayers, change_set: ChangeSet, began_ns: int) -> ChangeSet | None:
        """Stores the layers as `change_set`, and fills in its changes. None if there are none."""
        try:
            remove(*upper.directory.glob("*.work"))
            modes = make_readable(str(upper.directory))
            if upper.is_too_large():
                raise RequestError(upper.too_large())
            with self.locked():
                parents = [self.load(one) for one in self.pending(change_set.builds_on)]
                earlier = [change for parent in parents for change in parent.changes]
                for number, tree in enumerate(upper.trees):
                    capture = Capture(tree, earlier, began_ns, modes)
                    layer, kept_as = f"{upper.directory}/{number}", f"{change_set.call_id}/{number}"
                    change_set.changes.extend(capture.changes(layer, kept_as))
                if not change_set.visible():
                    return None
                manifest = {"format": FORMAT, **change_set._asdict()}
                (upper.directory / "manifest.json").write_text(json.dumps(manifest))
                upper.directory.rename(self.directory / change_set.call_id)
            return change_set
        finally:
            remove(upper.directory)

    def pending(self, call_ids: Sequence[str]) -> list[str]:
        return [one for one in call_ids if (self.directory / one).exists()]

    def ids(self) -> list[str]:
        return [manifest.parent.name for manifest in self.directory.glob("*/manifest.json")]

    def all(self) -> list[ChangeSet]:
        return sorted(map(self.load, self.ids()), key=lambda one: one.created)

    def load(self, call_id: str) -> ChangeSet:
        manifest = self.directory / call_id / "manifest.json"
        if not re.fullmatch(r"\w+", call_id) or not manifest.exists():
            raise RequestError(
                f"call {printable(call_id)} has no pending changes; see `sandboxd changes list`"
            )
        try:
            data = json.loads(manifest.read_bytes())
            if data.pop("format") > FORMAT:
                raise HostError(f"{manifest} was written by a newer sandboxd; upgrade sandboxd")
            data["changes"] = [
                Change(tree, path, before and State(*before), after and State(*after), content)
                for tree, path, before, after, content in data["changes"]
            ]
            return ChangeSet(**data)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise HostError(f"cannot read {manifest}: {error}") from None

    def with_parents(self, call_id: str) -> list[ChangeSet]:
        """A change set and the pending ones that it builds on, oldest first."""
        wanted = self.load(call_id)
        return [*map(self.load, self.pending(wanted.builds_on)), wanted]

    def discard(self, call_id: str) -> list[str]:
        """Discards a change set and those that build on it. Returns their ids."""
        with self.locked():
            self.load(call_id)
            discarded = [
                one.call_id for one in self.all() if call_id in (one.call_id, *one.builds_on)
            ]
            self.forget(discarded[::-1])
        return discarded

    def forget(self, call_ids: Sequence[str]) -> None:
        """Deletes change sets. Each is renamed away first, so it disappears atomically."""
        for call_id in call_ids:
            (self.directory / _DRAFTS).mkdir(exist_ok=True)
            remove((self.directory / call_id).rename(self.directory / _DRAFTS / call_id))
        if git_flags.flagged(self.directory):
            still_held = {change.absolute for one in self.all() for change in one.changes}
            git_flags.release(self.directory, still_held)

    def expire(self, max_age: float) -> None:
        for call_id in self.ids():
            with suppress(RequestError, FileNotFoundError):  # discarded with its parent
                directory = self.directory / call_id
                age = time.time() - (directory / "manifest.json").stat().st_mtime
                if age > max_age and not (directory / "applying").exists():
                    self.discard(call_id)

    def clear_drafts(self) -> None:
        remove(self.directory / _DRAFTS)

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.directory.mkdir(parents=True, exist_ok=True)
        with (self.directory / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def remove(*directories: Path) -> None:
    """Deletes directories with coreutils, which copes with any depth and modes a tool chose."""
    if present := [directory for directory in directories if directory.exists()]:
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            # Not by the inherited PATH, which may lead into a project that a tool can write.
            subprocess.run(
                [*command, "--", *present], env={"PATH": os.defpath}, capture_output=True
            )
