"""Held writes: a change to an auto-run file goes to a copy, which only the sandbox sees.

The copy is bind-mounted over the original. A new file has nothing to be mounted on, so it stays
invisible until the user accepts it, and git is told not to miss it. A *top* is the auto-run file
or directory that is copied whole, such as `.vscode`.
"""

import errno
import fcntl
import os
import re
import stat
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.launcher import linux
from sandboxd.policy import git_index
from sandboxd.supervisor.files import Files, Refused, error
from sandboxd.supervisor.guard import Guard

MAX_COPIES, MAX_NAMES, MAX_BYTES = 256, 4096, 16 << 20
_DIRECTORY = "/dev/shm/.sandboxd-held"
_GIT_IGNORE = "/etc/gitignore"

# By path beneath the top ("" or "/name/name"): the mode, and the content or a link's target.
Tree = dict[str, tuple[int, bytes]]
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


class Held:
    def __init__(self, files: Files, guard: Guard, mounts: Collection[str], can_mount: bool):
        self._files, self._guard, self._mounts, self._can_mount = files, guard, mounts, can_mount
        self.copies: dict[str, Copy] = {}
        self.touched: set[str] = set()  # since the last `update`
        self.new_directories: set[str] = set()  # auto-run ones that the tool has made
        self.flagged: set[str] = set()  # files that git's index was told to assume unchanged
        self.secrets: Collection[str] = ()  # masks, which must not get into git's index
        self.git_configs: Collection[str] = ()  # masks whose changes the daemon writes back
        self.sources: Mapping[str, int] = {}  # of those, to be written where no copy can be mounted
        self._configs: dict[str, tuple[bytes, bytes]] = {}  # as last collected, and as now
        self._dropped: set[str] = set()  # were reported as held, and no longer are
        self._unmeasured: set[str] = set()
        self._locations = (f"{_DIRECTORY}/{number}" for number in count())
        self._ignored: tuple[bytes, str] | None = None  # the user's patterns, and our copy of them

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
            found = self._scan(self.copies[top].location, MAX_NAMES).values()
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

    def moved(self, old: str, new: str) -> None:
        """A directory was renamed, and the mounts beneath it went along."""
        for top in [top for top in self.copies if is_within(top, old)]:
            copy = self.copies[new + top[len(old) :]] = self.copies.pop(top)
            copy.reported = {}
            self._dropped.add(top)
        self.flagged |= {path for path in self._invisible() if is_within(path, new)}

    def removed(self, directory: str) -> None:
        for top in [top for top in self.copies if is_within(top, directory)]:
            self._drop(top)

    def flag_in_index(self, index: str, worktree: str) -> None:
        """Without this, git would take an invisible file as deleted, and commit that."""
        self._refuse_secrets(index, worktree)
        names = {
            os.fsencode(os.path.relpath(path, worktree)): path
            for path in self._invisible()
            if is_within(path, worktree)
        }
        with suppress(ValueError):
            if names and (info := self._files.lstat(index)):
                content = self._files.read(index, git_index.MAX_BYTES)
                content, changed = git_index.assume_unchanged(content, names, on=True)
                self._files.replace(index, info.st_mode, content)
                self.flagged |= {names[name] for name in changed}

    def collect(self) -> tuple[dict[str, tuple[int, Delta]], list[str]]:
        """What differs from the last report, and the paths that are too large to report."""
        found: dict[str, tuple[int, Delta]] = {top: (0, {}) for top in self._dropped}
        self._dropped.clear()
        too_large, room = list[str](), 6 * MAX_BYTES
        for top, copy in self.copies.items():
            if top in self.git_configs:
                continue
            try:
                now = self._read(copy.location, min(room, 2 * MAX_BYTES), left_out := set[str]())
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

    def show(self, pending: Mapping[str, Delta]) -> None:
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
                self._write(copy.location, {n: e for n, e in (copy.original | delta).items() if e})
                copy.reported = delta
        self.update()

    def clear(self) -> None:
        for top in list(self.copies):
            with suppress(OSError):
                self._drop(top)
        self._dropped.clear()
        with suppress(OSError):
            self._ignore_deleted()

    def _copy(self, top: str) -> Copy:
        tree = self._read(top, MAX_BYTES)
        is_new = top in self.new_directories and len(tree) == 1
        if not self._files.kind(_DIRECTORY):
            self._files.create(_DIRECTORY, stat.S_IFDIR, b"")
        self._write(location := next(self._locations), tree)
        return Copy(location, {} if is_new else tree, is_new)

    def _scan(self, top: str, most: int) -> dict[str, os.stat_result]:
        """Stops once it has more than `most` names."""
        found, pending = dict[str, os.stat_result](), [""]
        while pending and len(found) <= most:
            if info := self._files.lstat(top + (name := pending.pop())):
                found[name] = info
                if stat.S_ISDIR(info.st_mode):
                    pending += (f"{name}/{inner}" for inner in self._files.listing(top + name))
        return found

    def _read(self, top: str, room: int, left_out: set[str] | None = None) -> Tree:
        """Raises EFBIG. Or, with `left_out`, leaves out the largest files and lists them there."""
        found = self._scan(top, most := MAX_NAMES if left_out is None else 4 * MAX_NAMES)
        if len(found) > most:
            raise error(errno.EFBIG)
        tree: Tree = {}
        for name, info in sorted(found.items(), key=lambda item: item[1].st_size):
            mode = info.st_mode & (stat.S_IFMT(info.st_mode) | 0o777)
            if stat.S_ISDIR(mode):
                tree[name] = mode | stat.S_IRWXU, b""
            elif stat.S_ISLNK(mode):
                tree[name] = mode, os.fsencode(self._files.readlink(top + name))
            elif left_out is not None and info.st_size > room:
                left_out.add(name)
            elif stat.S_ISREG(mode):
                tree[name] = mode, self._files.read(top + name, room)
                room -= len(tree[name][1])
        return tree

    def _write(self, top: str, tree: Tree) -> None:
        for name in sorted(tree):
            self._files.create(top + name, *tree[name])

    def _let_through(self, top: str) -> bool:
        copy = self.copies[top]
        if self._is_open_for_writing(copy.location):
            self.touched.add(top)  # looked at again before the tool's next change or exec
            return False
        mode, content = self._read(copy.location, MAX_BYTES).get("", (0, b""))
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
        if (now := self._read(top, MAX_BYTES)) != copy.original:  # the user changed it meanwhile
            copy.original = now
            return False
        if mode:
            self._files.replace(top, mode, content)
            self._guard.note_written(top, content)
        else:
            self._files.remove(top)
        self._drop(top)
        return True

    def _refuse_secrets(self, index: str, worktree: str) -> None:
        """`git add` can read a mask that only leaves out credentials, and would commit that."""
        inside = (path for path in self.secrets if is_within(path, worktree))
        names = {os.fsencode(os.path.relpath(path, worktree)): path for path in inside}

        def listed(path: str) -> set[bytes]:
            with suppress(ValueError, FileNotFoundError):
                content = self._files.read(path, git_index.MAX_BYTES)
                is_compressed = content[4:8] == b"\0\0\0\4"
                if is_compressed or any(name + b"\0" in content for name in names):
                    return {one.name for one in git_index.entries(content)} & names.keys()
            return set()

        if names and (added := listed(index)) and (added := added - listed(index[: -len(".lock")])):
            raise Refused(
                names[min(added)],
                "it holds secrets, and git would commit its mask; list it in .gitignore, or name "
                "it under `read`",
            )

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
        elif wanted and self._can_mount and not (shown and os.path.samestat(wanted, shown)):
            self._unmount(top)
            if copy.is_mount_point and not shown:  # another sandbox has tidied it away
                self._files.create(top, wanted.st_mode, b"")
            self._bind(copy.location, top)
            copy.mounted = wanted

    def _bind(self, source: str, target: str) -> None:
        fds = [self._files.open(source, os.O_PATH)]
        try:
            fds.append(self._files.open(target, os.O_PATH))
            fds.append(linux.open_tree(fds[0]))
            linux.move_mount(fds[2], fds[1])
        finally:
            for fd in fds:
                os.close(fd)

    def _unmount(self, top: str) -> None:
        copy, shown = self.copies[top], self._files.lstat(top)
        if copy.mounted and shown and os.path.samestat(copy.mounted, shown):
            fd = self._files.open(top, os.O_PATH)
            try:
                linux.umount2(
                    b"self/fd/%d" % fd, linux.MNT_DETACH
                )  # /proc is the working directory
            finally:
                os.close(fd)
        copy.mounted = None

    def _drop(self, top: str) -> None:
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

    def _invisible(self) -> list[str]:
        paths: list[str] = []
        for top, copy in self.copies.items():
            if not (copy.mounted or self._guard.is_checked_by_content(top)):
                with suppress(OSError):
                    now = self._read(copy.location, MAX_BYTES)
                    paths += (top + name for name in now if now[name] != copy.original.get(name))
        return paths

    def _ignore_deleted(self) -> None:
        """A deleted file cannot be hidden. Git must not take it for a new one."""
        patterns = b""
        for top, copy in self.copies.items():
            if copy.original and not self._files.kind(copy.location):
                worktree = next((d for d in ancestors(top) if self._files.kind(f"{d}/.git")), "")
                name = re.sub(r"[][*?\\ ]", r"\\\g<0>", top[len(worktree) :]).replace("\n", "?")
                patterns += os.fsencode(f"\n{name}\n")
        if patterns and self._can_mount and not self._ignored:
            self._ignored = self._files.read(_GIT_IGNORE, MAX_BYTES), next(self._locations)
            self._files.create(self._ignored[1], 0o644, b"")
            self._bind(self._ignored[1], _GIT_IGNORE)
        if self._ignored:
            flags = os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK
            with open(self._files.open(self._ignored[1], flags), "wb") as file:
                file.write(self._ignored[0] + patterns)


def _check_size(top: str, names: int, size: int) -> None:
    if names > MAX_NAMES or size > MAX_BYTES:
        why = f"a change of over {MAX_NAMES} files or {MAX_BYTES >> 20} MiB to it cannot be held"
        raise Refused(top, f"{why}; to allow that, name it under `write`")
