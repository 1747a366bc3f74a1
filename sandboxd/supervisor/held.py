"""Held writes: a change to an auto-run file goes to a copy, which only the sandbox sees.

The copy is bind-mounted over the original. A new file has nothing to be mounted on, so it stays
invisible until the user accepts it, and git_view.py sees to git. A *top* is the auto-run file
or directory that is copied whole, such as `.vscode`.
"""

import errno
import fcntl
import os
import stat
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.supervisor.files import Files, Refused
from sandboxd.supervisor.git_view import GitView
from sandboxd.supervisor.guard import Guard
from sandboxd.supervisor.shadows import MAX_BYTES as MAX_BYTES
from sandboxd.supervisor.shadows import MAX_NAMES as MAX_NAMES
from sandboxd.supervisor.shadows import Shadows, Tree

MAX_COPIES = 256
_NOWHERE = "/proc/0/held-by-sandboxd"

Delta = dict[str, tuple[int, bytes] | None]  # None is a deletion


@dataclass
class Copy:
    location: str
    original: Tree
    is_mount_point: bool  # the machine has an empty directory there, only for the copy's sake
    since_ns: int = field(default_factory=time.time_ns)
    reported: Delta = field(default_factory=dict)
    mounted: os.stat_result | None = None
    moved: tuple[int, int] = (0, 0)  # how many files were moved into it, and their size
    is_removed: bool = False  # a directory, which the tool goes on seeing as an empty one
    awaited_by: int = 0  # the thread that `show_new_link` shows it to


class Held:
    def __init__(self, files: Files, guard: Guard, mounts: Collection[str], shadows: Shadows):
        self._files, self._guard, self._mounts = files, guard, mounts
        self.shadows = shadows
        self.git = GitView(files, self.shadows)
        self.copies: dict[str, Copy] = {}
        self.touched: set[str] = set()  # since the last `update`
        self.new_directories: set[str] = set()  # auto-run ones that the tool has made
        self.git_configs: Collection[str] = ()  # masks whose changes the daemon writes back
        self.sources: Mapping[str, int] = {}  # of those, to be written where no copy can be mounted
        self._configs: dict[str, tuple[bytes, bytes]] = {}  # as last collected, and as now
        self._dropped: set[str] = set()  # were reported as held, and no longer are
        self._unmeasured: set[str] = set()

    def top_of(self, path: str) -> str | None:
        steps = (path, *ancestors(path)) if self.copies else ()
        return next((step for step in steps if step in self.copies), None)

    def has_copy_near(self, directory: str) -> bool:
        """Whether a path in or beneath it is held for some other reason than its name."""
        by_place = (t for t in self.copies if self._guard.is_ordinary_name(os.path.basename(t)))
        return bool(self.top_of(directory)) or any(is_within(top, directory) for top in by_place)

    def locate(self, path: str) -> str:
        top = self.top_of(path)
        return self.copies[top].location + path[len(top) :] if top else path

    def hold(self, top: str) -> None:
        """Call before changing anything at or beneath `top`. Raises Refused."""
        if top not in self.copies:
            try:
                if any(is_within(other, top) for other in (*self._mounts, *self.copies)):
                    raise OSError(errno.EBUSY, "another grant or a hidden file lies beneath it")
                if len(self.copies) >= MAX_COPIES:
                    raise OSError(errno.ENOSPC, f"{MAX_COPIES} others are already held")
                self.copies[top] = self._copy(top)
            except OSError as failure:
                raise Refused(
                    top,
                    "programs outside the sandbox run what it says, and a change to it cannot be "
                    f"held for review ({failure.strerror}); to allow it, name it under `write`",
                ) from None
        self.touched.add(top)
        self._unmeasured.add(top)

    def check_removal(self, path: str) -> None:
        """Refuses to remove what would then be lost: `mv` removes a file once it has copied it."""
        for top in self._unmeasured & self.copies.keys():
            found = self.shadows.scan(self.copies[top].location, MAX_NAMES).values()
            _check_size(top, len(found), sum(info.st_size for info in found))
        self._unmeasured.clear()
        for top, copy in self.copies.items():
            if copy.reported and top != path and is_within(top, path) and not copy.mounted:
                why = "a change to it is held; `apply` or `discard` that with `sandboxd changes`"
                raise Refused(top, f"{why} before its directory is removed", errno.ENOTEMPTY)

    def check_move(self, top: str, size: int) -> None:
        """Before a file is moved into a copy, after which it exists nowhere else."""
        copy = self.copies[top]
        _check_size(top, copy.moved[0] + 1, copy.moved[1] + size)
        copy.moved = copy.moved[0] + 1, copy.moved[1] + size

    def is_visible(self, top: str) -> bool:
        return self.copies[top].mounted is not None

    def update(self) -> None:
        """After each change: lets git's harmless files through, and shows the other copies."""
        touched, self.touched = self.touched, set()
        for top in touched & self.copies.keys():
            with suppress(OSError):
                if not (self._guard.is_checked_by_content(top) and self._let_through(top)):
                    self._mount(top)
        if touched != self.touched:  # or else they all still wait to be closed
            with suppress(OSError):
                self._ignore_deleted()

    def needs_refresh(self, thread: int, *, is_exec: bool) -> bool:
        """Before a syscall of this thread."""
        has_link = any(copy.awaited_by == thread for copy in self.copies.values())
        return has_link or (is_exec and bool(self.git.flagged))

    def refresh(self, thread: int | None = None) -> None:
        """Takes back the links that a thread, or any, was shown, and renews git's view."""
        for top, copy in self.copies.items():
            if copy.awaited_by and thread in (None, copy.awaited_by):
                with suppress(OSError):
                    self._take_back_link(top)
        self.git.cover([top for top, copy in self.copies.items() if copy.mounted])

    def show_new_link(self, path: str, thread: int) -> None:
        """Git's checkout fails unless it can lstat a link that it has just made.

        So until that thread's next change, the machine has a link there that leads nowhere.
        """
        if (copy := self.copies.get(path)) and not self._files.kind(path):
            self._files.create(path, stat.S_IFLNK, _NOWHERE.encode())
            copy.awaited_by = thread

    def moved(self, old: str, new: str) -> None:
        """A directory was renamed, and the mounts beneath it went along."""
        for top in [top for top in self.copies if is_within(top, old)]:
            copy = self.copies[new + top[len(old) :]] = self.copies.pop(top)
            copy.reported = {}
            self._dropped.add(top)
        self.shadows.moved(old, new)
        self.git.moved(old, new)

    def removed(self, directory: str) -> None:
        for top in [top for top in self.copies if is_within(top, directory)]:
            self._drop(top)

    def flag_in_index(self, lock: str, worktree: str) -> None:
        self.git.flag(lock, worktree, self._changed(visible=False), self._changed(visible=True))

    def collect(self) -> tuple[dict[str, tuple[int, Delta]], list[str]]:
        """What differs from the last report, and the paths that are too large to report."""
        self.refresh()
        found: dict[str, tuple[int, Delta]] = {top: (0, {}) for top in self._dropped}
        self._dropped.clear()
        too_large, room = list[str](), 6 * MAX_BYTES
        for top, copy in self.copies.items():
            if top in self.git_configs:
                continue
            try:
                now = self.shadows.read(
                    copy.location, min(room, 2 * MAX_BYTES), left_out := set[str]()
                )
            except OSError:
                too_large.append(top)
                continue
            too_large += (top + name for name in sorted(left_out)[:8])
            room -= sum(len(content) for _, content in now.values())
            if copy.is_mount_point and len(now) == 1 and not copy.reported:
                continue  # an empty directory runs nothing
            now = {} if copy.is_removed and len(now) == 1 else now
            names = sorted({*now, *copy.original} - left_out)
            delta = {n: now.get(n) for n in names if now.get(n) != copy.original.get(n)}
            if delta != copy.reported:
                found[top], copy.reported = (copy.since_ns, delta), delta
        return found, too_large

    def collect_configs(self) -> dict[str, tuple[bytes, bytes, bool]]:
        """Each changed one: as it was, as it last was harmless, and whether that is all."""
        found = {}
        for top in self.copies.keys() & self.git_configs:
            copy = self.copies[top]
            old, new = self._configs.get(top, (copy.original[""][1],) * 2)
            try:
                is_all = self._files.read(copy.location, MAX_BYTES) == new
            except OSError:
                is_all = False
            if old != new or not is_all:
                found[top], self._configs[top] = (old, new, is_all), (new, new)
        return found

    def show(self, pending: Mapping[str, Delta], flagged: Collection[str]) -> None:
        """Starts over from the machine's files and what earlier calls have had held."""
        self.clear()
        for top, delta in pending.items():
            with suppress(OSError):
                mode, _ = delta.get("") or (0, b"")
                is_auto_run = self._guard.auto_run_prefix(top, stat.S_IFMT(mode)) == top
                if not is_auto_run or top in self.git_configs:
                    continue
                if stat.S_ISDIR(mode) and not self._files.kind(top):
                    self._files.create(top, mode, b"")
                    self.new_directories.add(top)
                self.hold(top)
                copy = self.copies[top]
                if copy.original:
                    self._mount(top)  # first, since what is deleted can no longer be mounted
                self._files.remove_tree(copy.location)
                self.shadows.write(
                    copy.location, {n: e for n, e in (copy.original | delta).items() if e}
                )
                copy.reported = delta
        self.update()
        self.git.flagged.update(flagged)
        self.refresh()

    def clear(self) -> None:
        self.git.clear()
        for top in list(self.copies):
            with suppress(OSError):
                self._drop(top)
        self._dropped.clear()
        with suppress(OSError):
            self._ignore_deleted()

    def _copy(self, top: str) -> Copy:
        tree = self.shadows.read(top, MAX_BYTES)
        is_new = top in self.new_directories and len(tree) == 1
        self.shadows.write(location := self.shadows.new_location(), tree)
        return Copy(location, {} if is_new else tree, is_new)

    def _let_through(self, top: str) -> bool:
        copy = self.copies[top]
        if self._is_open_for_writing(copy.location):
            self.touched.add(top)  # looked at again before the tool's next change or exec
            return False
        mode, content = self.shadows.read(copy.location, MAX_BYTES).get("", (0, b""))
        old_mode, old = copy.original.get("", (0, b""))
        if not all(stat.S_ISREG(one) for one in (mode, old_mode) if one) or top in self._mounts:
            return False
        is_pointer = os.path.basename(top) in (".git", "commondir")
        if not ((is_pointer and not mode) or self._guard.is_harmless(top, content, old)):
            return False
        if top in self.git_configs:
            if mode:
                self._configs[top] = self._configs.get(top, (old,))[0], content
                if (source := self.sources.get(top)) is not None:
                    os.ftruncate(source, os.pwrite(source, content, 0))
            return False
        self._unmount(top)
        if (
            now := self.shadows.read(top, MAX_BYTES)
        ) != copy.original:  # the user changed it meanwhile
            copy.original = now
            return False
        if mode:
            self._files.replace(top, mode, content)
            self._guard.note_written(top, content)
        else:
            self._files.remove(top)
        self._drop(top)
        return True

    def _is_open_for_writing(self, path: str) -> bool:
        """The kernel then refuses a read lease."""
        with suppress(OSError), open(self._files.open(path, os.O_NONBLOCK), "rb") as file:
            try:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except BlockingIOError:
                return True
        return False

    def _mount(self, top: str) -> None:
        copy = self.copies[top]
        wanted, shown = self._files.lstat(copy.location), self._files.lstat(top)
        if wanted is None and not copy.original:
            self._drop(top)
        elif wanted is None and stat.S_ISDIR(mode := copy.original[""][0]):
            self._files.create(copy.location, mode, b"")
            copy.is_removed = True
            self._mount(top)
        elif wanted and self.shadows.can_mount and not (shown and os.path.samestat(wanted, shown)):
            self._unmount(top)
            if copy.is_mount_point and not shown:  # another sandbox has tidied it away
                self._files.create(top, wanted.st_mode, b"")
            self.shadows.bind(copy.location, top)
            copy.mounted = wanted

    def _unmount(self, top: str) -> None:
        if (copy := self.copies[top]).mounted:
            self.shadows.unbind(top, copy.mounted)
        copy.mounted = None

    def _take_back_link(self, top: str) -> None:
        self.copies[top].awaited_by = 0
        self._unmount(top)
        if self._files.kind(top) == stat.S_IFLNK and self._files.readlink(top) == _NOWHERE:
            self._files.remove(top)

    def _drop(self, top: str) -> None:
        if self.copies[top].awaited_by:
            self._take_back_link(top)
        self._unmount(top)
        copy = self.copies.pop(top)
        self._configs.pop(top, None)
        if copy.reported:
            self._dropped.add(top)
        with suppress(OSError):
            is_empty = self._files.kind(copy.location) and not self._files.listing(copy.location)
            if copy.is_mount_point and not is_empty:
                self._files.remove(top)
        with suppress(OSError):
            self._files.remove_tree(copy.location)

    def _changed(self, *, visible: bool) -> list[str]:
        paths: list[str] = []
        for top, copy in self.copies.items():
            if bool(copy.mounted) == visible and not self._guard.is_checked_by_content(top):
                with suppress(OSError):
                    now = self.shadows.read(copy.location, MAX_BYTES)
                    paths += (top + name for name in now if now[name] != copy.original.get(name))
        return paths

    def _ignore_deleted(self) -> None:
        copies = self.copies.items()
        self.git.ignore(top for top, c in copies if c.original and not self._files.kind(c.location))


def _check_size(top: str, names: int, size: int) -> None:
    if names > MAX_NAMES or size > MAX_BYTES:
        why = f"a change of over {MAX_NAMES} files or {MAX_BYTES >> 20} MiB to it cannot be held"
        raise Refused(top, f"{why}; to allow that, name it under `write`")
