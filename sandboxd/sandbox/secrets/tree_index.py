"""Keeps track of the files in a tree that may have to be hidden, without walking it each time."""

import os
import stat
import threading
import time
from collections.abc import Hashable
from typing import NamedTuple

from sandboxd.base.errors import RequestError
from sandboxd.policy import auto_run, deny_patterns, secret_files
from sandboxd.sandbox.secrets import inotify

MAX_DIRECTORIES = 250_000
_GITS_OWN = ("objects", "refs", "logs", "lfs", "rr-cache")
_NEVER = ("/proc", "/sys", "/dev")
_SECOND = 10**9


class _Directory(NamedTuple):
    stamp: Hashable  # None if a change might not show in it
    watch: int | None
    inner: dict[str, int]  # directories, with their inodes


class TreeIndex:
    """Of what `patterns` match or, with none, of the files that are named like secrets."""

    def __init__(self, root: str, patterns: tuple[str, ...]) -> None:
        self.root, self._patterns = root, patterns
        self._matches = deny_patterns.matcher(patterns)
        self._inotify = inotify.Inotify()
        self._directories: dict[str, _Directory] = {}
        self._watched: dict[int, str] = {}
        self._unwatched: set[str] = set()
        self._found: dict[str, list[str]] = {}  # by directory; one that is closed lists itself
        self._pending = {root}
        self._identity: Hashable = None
        self._mounts: object = None
        self._lock = threading.Lock()
        self.paths: frozenset[str] = frozenset()  # the same object until it differs

    def has_changes(self) -> bool:
        """Whether some are known to wait for `refresh`."""
        return not self._lock.locked() and self._inotify.has_events()

    def needs_refresh(self) -> bool:
        """Quick. Where there are no watches, only `refresh` can tell."""
        if self._lock.locked() or self._pending or self._unwatched:
            return True
        return self._inotify.has_events() or _stamp(self.root)[:2] != self._identity

    def refresh(self, mounts: object = None) -> frozenset[str]:
        """`mounts` are those in the tree, which come with no event. Raises RequestError."""
        with self._lock:
            check_all = mounts is not None and self._mounts not in (None, mounts)
            self._mounts = self._mounts if mounts is None else mounts
            for watch, name in self._inotify.events():
                check_all |= watch == inotify.OVERFLOW
                directory = self._watched.get(watch)
                if directory and (not name or self._is_wanted(directory, name, False)):
                    self._pending.add(directory)
            if (identity := _stamp(self.root)[:2]) != self._identity:
                self._identity = identity
                self._forget(self.root)
                self._pending.add(self.root)
            for path in self._directories if check_all else self._unwatched:
                if _stamp(path) != self._directories[path].stamp:
                    self._pending.add(path)
            while self._pending:
                for path in sorted(self._pending):
                    if path == self.root or self._is_linked(path):
                        self._scan(path)
                    self._pending.discard(path)
            paths = frozenset(path for paths in self._found.values() for path in paths)
            self.paths = self.paths if paths == self.paths else paths
            return self.paths

    def stop_watching(self) -> None:
        """It stays usable, and checks each directory instead."""
        with self._lock:
            self._inotify.close()
            self._watched.clear()
            self._unwatched = set(self._directories)

    def _is_linked(self, path: str) -> bool:
        parent = self._directories.get(os.path.dirname(path))
        return bool(parent and path in parent.inner)

    def _is_wanted(self, directory: str, name: str, is_directory: bool) -> bool:
        if self._patterns:
            return self._matches(os.path.join(directory, name) + "/" * is_directory)
        return not is_directory and secret_files.kind_of(name) is not None

    def _scan(self, path: str) -> None:
        if path not in self._directories and len(self._directories) >= MAX_DIRECTORIES:
            fix = (
                "use fewer patterns in `deny_paths`"
                if self._patterns
                else "set show_secrets = true"
            )
            raise RequestError(
                f"{self.root} has over {MAX_DIRECTORIES} directories, too many to search for "
                f"files to hide; grant less, or {fix}"
            )
        stamp, watch = _stamp(path), None
        old = self._directories.get(path, _Directory(None, None, {}))
        # Before the listing, so that nothing falls between the two.
        if stamp and (old.watch or len(self._watched) < inotify.allowance()):
            watch = self._inotify.watch(path, stamp[0])
        if watch != old.watch:
            self._unwatch(path, old.watch)
        if watch:
            if (other := self._watched.get(watch, path)) != path and other in self._directories:
                self._unwatched.add(other)  # moved, or mounted twice
            self._watched[watch] = path
        (self._unwatched.discard if watch else self._unwatched.add)(path)
        # Within one tick of the file system's clock, a second change leaves the same stamp.
        tick = _SECOND // 50 if stamp and stamp[2] % _SECOND else 2 * _SECOND
        is_fresh = stamp and time.time_ns() - stamp[2] < tick
        found, inner = self._list(path) if stamp else ([], {})
        for gone, _ in old.inner.items() - inner.items():
            self._forget(gone)
        self._pending.update(new for new, _ in inner.items() - old.inner.items())
        self._directories[path] = _Directory(None if is_fresh else stamp, watch, inner)
        self._found.pop(path, None)
        if found:
            self._found[path] = found

    def _list(self, path: str) -> tuple[list[str], dict[str, int]]:
        try:
            with os.scandir(os.path.join(path, ".")) as listing:  # the dot needs it searchable
                entries = list(listing)
        except (FileNotFoundError, NotADirectoryError):
            return [], {}
        except OSError:
            return [path], {}
        skipped: tuple[str, ...] = () if self._patterns else (*auto_run.PACKAGE_DIRECTORIES,)
        if skipped and ".git/" in f"{path}/" and any(one.name == "HEAD" for one in entries):
            skipped += _GITS_OWN
        found, inner = [], {}
        for one in entries:
            is_directory = one.is_dir(follow_symlinks=False)
            if self._is_wanted(path, one.name, is_directory):
                found.append(os.path.join(path, one.name))
            elif is_directory and one.name not in skipped:
                inner[os.path.join(path, one.name)] = one.inode()
        return found, {name: inode for name, inode in inner.items() if name not in _NEVER}

    def _forget(self, top: str) -> None:
        paths = [top]
        while paths:
            if directory := self._directories.pop(path := paths.pop(), None):
                self._unwatch(path, directory.watch)
                self._unwatched.discard(path)
                self._found.pop(path, None)
                paths += directory.inner

    def _unwatch(self, path: str, watch: int | None) -> None:
        if watch and self._watched.get(watch) == path:
            del self._watched[watch]
            self._inotify.unwatch(watch)


def _stamp(path: str) -> tuple[int, ...]:
    """Empty unless it is a directory."""
    try:
        info = os.lstat(path)
    except OSError:
        return ()
    return (info.st_dev, info.st_ino, info.st_ctime_ns) if stat.S_ISDIR(info.st_mode) else ()
