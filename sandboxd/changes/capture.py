"""Turns an overlay's upper layer into a list of changes, after the tool has exited."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress

from sandboxd.base.errors import RequestError
from sandboxd.changes.model import RACING, Change, State

MAX_DEPTH = 64
_BLOCK = 4096


def size_of(directory: str, limit: int) -> int:
    """Adds up sizes until `limit` is passed. Each entry counts as at least one block."""
    total, pending = 0, [directory]
    while pending and total <= limit:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                info = entry.stat(follow_symlinks=False)
                total += max(_BLOCK, info.st_size, info.st_blocks * 512)
                pending += [entry.path] if stat.S_ISDIR(info.st_mode) else []
    return total


def make_readable(directory: str, depth: int = 0) -> dict[str, int]:
    """Lets the owner read everything. Returns the modes that this replaced."""
    if depth > MAX_DEPTH:
        raise RequestError(f"they are nested more than {MAX_DEPTH} directories deep")
    modes = {}
    for name in os.listdir(directory):
        mode = os.lstat(path := f"{directory}/{name}").st_mode
        needed = stat.S_IRWXU if stat.S_ISDIR(mode) else stat.S_IRUSR if stat.S_ISREG(mode) else 0
        if mode & needed != needed:
            modes[path] = mode & 0o777
            os.chmod(path, stat.S_IMODE(mode) | needed)
        if stat.S_ISDIR(mode):
            modes |= make_readable(path, depth + 1)
    return modes


class Capture:
    """Compares one grant's upper layer with the real files at the same paths."""

    def __init__(self, tree: str, earlier: Sequence[Change], began_ns: int, modes: dict[str, int]):
        self._tree, self._began_ns, self._modes = tree, began_ns, modes
        self._earlier = {change.path: change.after for change in earlier if change.tree == tree}
        self._earlier_names: dict[str, set[str]] = {}
        for path in self._earlier:
            parent, _, name = path.rpartition("/")
            self._earlier_names.setdefault(parent, set()).add(name)

    def changes(self, layer: str, kept_as: str) -> Iterator[Change]:
        for path, before, after in self._compare(layer, "", on_disk=True, replaces=False):
            yield Change(self._tree, path, before, after, f"{kept_as}/{path}" if after else "")

    def _compare(
        self, layer: str, directory: str, on_disk: bool, replaces: bool
    ) -> Iterator[tuple[str, State | None, State | None]]:
        """Walks a directory. `replaces`: it is opaque, so what the layer lacks was deleted."""
        upper = os.path.join(layer, directory)
        written = set(os.listdir(upper)) if layer else set()
        for name in sorted(written | (self._names(directory, on_disk) if replaces else set())):
            path = os.path.join(directory, name)
            before = self._before(path, on_disk)
            after = self._after(f"{layer}/{path}") if name in written else None
            if after and before and self._is_same_file(path, before, after):
                before = after
            was, is_now = (bool(s and s.kind == "directory") for s in (before, after))
            hides = replaces or not is_now or _is_opaque(f"{layer}/{path}")
            inside = on_disk and _is_directory(real := f"{self._tree}/{path}")
            # Files moved in during the call look old, and the tool never chose to delete them.
            if before and inside and hides and os.lstat(real).st_ctime_ns > self._began_ns:
                before = before._replace(stamp=RACING)
            if before or after:
                yield path, before, after
            if was or is_now:
                yield from self._compare(layer if is_now else "", path, inside, hides)

    def _names(self, directory: str, on_disk: bool) -> set[str]:
        real = os.listdir(f"{self._tree}/{directory}") if on_disk else []
        return {*real, *self._earlier_names.get(directory, ())}

    def _before(self, path: str, on_disk: bool) -> State | None:
        if path in self._earlier or not on_disk:
            return self._earlier.get(path)
        try:
            info = os.lstat(f"{self._tree}/{path}")
        except FileNotFoundError:
            return None
        state = State.stamped(info)
        racing = state.stamp and info.st_ctime_ns > self._began_ns
        return state._replace(stamp=RACING) if racing else state

    def _after(self, path: str) -> State | None:
        """The state of a file in the layer. None for a whiteout, a socket or a pipe."""
        state = State.digested(os.lstat(path), path)
        mode = self._modes.get(path, state.mode)
        return None if state.kind == "other" else state._replace(mode=mode)

    def _is_same_file(self, path: str, before: State, after: State) -> bool:
        """Whether the file was only copied up, which opening it for writing does."""
        if not before.stamp or before[:2] != after[:2]:
            return False
        with suppress(OSError):
            real = f"{self._tree}/{path}"
            return State.digested(os.lstat(real), real) == after
        return False


def _is_directory(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _is_opaque(directory: str) -> bool:
    name = "user.overlay.opaque"
    return name in os.listxattr(directory) and os.getxattr(directory, name) == b"y"
