"""Finds files with ordinary names that are auto-run because a link or git's config names them.

Examples are the target of a linked `.bashrc` or hook, `core.hooksPath`, and an included config.
"""

import errno
import os
import re
import stat
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import islice

from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.policy import auto_run, git_config
from sandboxd.supervisor.files import ABSENT, Files, Refused

MAX_CONFIG_BYTES = 16 << 20
# A reference almost always points beneath its own directory, and those are found at any depth.
# For the others, this many directories at the top of each grant are searched.
_SEARCHED_DIRECTORIES = 200
_MAX_INCLUDES = 64
_SEARCHED_FOR_LINKS = 40  # directories, in each auto-run directory
_HOOKS = """applypatch-msg commit-msg fsmonitor-watchman post-applypatch post-checkout post-commit
    post-index-change post-merge post-receive post-rewrite post-update pre-applypatch pre-auto-gc
    pre-commit pre-merge-commit pre-push pre-rebase pre-receive prepare-commit-msg proc-receive
    push-to-checkout reference-transaction sendemail-validate update"""
_HOLD_OTHER_FILES = {*auto_run.PACKAGE_DIRECTORIES, "worktrees", "extensions", "projects"}
_USER_CONFIGS = (".gitconfig", ".config/git/config")
_BY_FIRST_NAME: dict[str, list[str]] = {}
for _path in auto_run.PATHS:
    _BY_FIRST_NAME.setdefault(_path.partition("/")[0], []).append(_path)


class References:
    def __init__(self, files: Files, home: str) -> None:
        self.files, self._home = files, home  # as they are on the machine, without held copies
        self.overriding_modes: Callable[[], AbstractContextManager[object]] = nullcontext
        self.paths: set[str] = set()  # auto-run, with all that is beneath them
        self.parents: set[str] = set()  # on the way to one, or to a git directory
        self.inspected: set[str] = set()
        self.expires = 0.0
        self._hooks_in_every_repository: list[str] = []

    def inspect_home(self) -> None:
        for config in ("/etc/gitconfig", *(f"{self._home}/{name}" for name in _USER_CONFIGS)):
            with suppress(OSError):
                self._add_config(config, worktree=None)
        with suppress(OSError):
            self._inspect(self._home)

    def inspect_above(self, grants: Iterable[str]) -> None:
        """The repositories around the grants, which the sandbox may not see."""
        for directory in {parent for one in grants for parent in ancestors(one)}:
            with suppress(OSError):
                self._inspect(directory, only_git=True)

    def search(self, grants: Iterable[str]) -> None:
        """Looks again, since the user may have changed something."""
        self.inspected.clear()
        for grant in grants:
            pending = deque([grant])
            for _ in range(_SEARCHED_DIRECTORIES):
                with suppress(OSError, IndexError), self.overriding_modes():
                    names = self._inspect(directory := pending.popleft())
                    pending += (
                        f"{directory}/{name}"
                        for name, kind in names.items()
                        if kind == stat.S_IFDIR
                        and name[0] != "."
                        and name not in auto_run.PACKAGE_DIRECTORIES
                    )
        self.expires = time.monotonic() + 2

    def inspect_parents(self, path: str, grant: str) -> None:
        """Raises Refused if one cannot be read, since a tool may have closed it on purpose."""
        parents = [parent for parent in ancestors(path) if len(parent) >= len(grant)]
        for directory in reversed(parents):
            if directory not in self.inspected:
                with suppress(*ABSENT), self.overriding_modes():
                    self._inspect(directory)

    def would_adopt_files(self, git: str, worktree: str) -> bool:
        """Whether files that are already in `worktree` would be auto-run under that repository."""
        trial = References(self.files, self._home)
        trial._hooks_in_every_repository = self._hooks_in_every_repository
        with self.overriding_modes():
            trial._add_repository(git, worktree)
            adopted = (path for path in trial.paths - self.paths if is_within(path, worktree))
            return any(map(self.files.kind, adopted))

    def add_git_directory(self, path: str) -> None:
        self.parents.update([path, *ancestors(path)])

    def _inspect(self, directory: str, only_git: bool = False) -> dict[str, int]:
        names: dict[str, int] = {}
        with self._reading(directory):
            names = {".git": 0} if only_git else self.files.listing(directory)
        for name in names.keys() & _BY_FIRST_NAME.keys():
            for path in _BY_FIRST_NAME[name]:
                with self._reading(f"{directory}/{name}"):
                    self._add_links(f"{directory}/{path}")
        if "HEAD" in names:
            with self._reading(directory):
                self._add_repository(directory, directory)
        if ".git" in names:
            with self._reading(f"{directory}/.git"):
                git = self._add_links(f"{directory}/.git", beneath=False, is_auto_run=False)
                if self.files.kind(git) == stat.S_IFREG:
                    git = self._named_in(git, directory)
                    self.add_git_directory(git)
                if self.files.kind(git):
                    self._add_repository(git, directory)
        self.inspected.add(directory)
        return names

    @contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        """What is another user's, or too large for a tool to have made, is passed over."""
        try:
            yield
        except OSError as failure:
            info = self.files.lstat(path) if failure.errno == errno.EACCES else None
            if info and info.st_uid == os.geteuid():
                why = "a mode there keeps sandboxd from looking for hooks and links"
                raise Refused(path, f"{why}; run `chmod -R u+rX` on it outside") from None
            if failure.errno not in (errno.EACCES, errno.EFBIG, errno.ELOOP):
                raise

    def _add_repository(self, git: str, worktree: str) -> None:
        common = re.sub(r"(?<=\.git)/worktrees/[^/]+$", "", git)
        if self.files.kind(f"{git}/commondir") == stat.S_IFREG:
            common = self._named_in(f"{git}/commondir", git)
        self._add_links(f"{common}/hooks")
        for config in (f"{common}/config", f"{git}/config.worktree"):
            self._add_config(self._add_links(config), worktree)
        for hooks in self._hooks_in_every_repository:
            self._add_hooks(hooks, worktree)

    def _named_in(self, file: str, directory: str) -> str:
        text = os.fsdecode(self.files.read(file, MAX_CONFIG_BYTES)).removeprefix("gitdir: ")
        return self._resolve(os.path.join(directory, text.rstrip("\r\n")))[0]

    def _add_config(self, config: str, worktree: str | None, seen: set[str] | None = None) -> None:
        real, seen = self._resolve(config)[0], set() if seen is None else seen
        if real in seen or len(seen) > _MAX_INCLUDES or self.files.kind(real) != stat.S_IFREG:
            return
        seen.add(real)
        # One line that git reads and this parser does not must not hide the others.
        text = os.fsdecode(self.files.read(real, MAX_CONFIG_BYTES))
        for setting in git_config.parse(text, strict=False):
            value = re.sub(r"^~(?=/)", lambda _: self._home, setting.value)
            if setting.section in ("include", "includeif"):
                included = os.path.join(os.path.dirname(config), value)
                self._add(included)
                self._add_config(included, worktree, seen)
            elif setting.name == "core.hookspath" and value:
                if worktree or value.startswith("/"):
                    self._add_hooks(value, worktree or "/")
                else:
                    self._hooks_in_every_repository.append(value)
            elif setting.names_a_program:
                self._add_programs(value, worktree)

    def _add_hooks(self, hooks: str, worktree: str) -> None:
        is_top = self._resolve(os.path.join(worktree, hooks))[0] == worktree
        self._add_links(os.path.join(worktree, hooks), beneath=not is_top, is_auto_run=False)
        for path in _HOOKS.split() if is_top else ["."]:
            self._add(os.path.join(worktree, hooks, path))

    def _add_programs(self, command: str, worktree: str | None) -> None:
        for word in re.findall(r"[^\s'\"!;|&<>()=]+", command):
            path = os.path.join(worktree or "/", re.sub(r"^~(?=/)", lambda _: self._home, word))
            with suppress(OSError):
                kind = self.files.kind(self._resolve(path)[0])
                # If it is absent, a tool may have moved its directory aside.
                if kind == stat.S_IFREG or (
                    not kind and re.fullmatch(r"[\w.~-]*(/[\w.-]+)+", word)
                ):
                    self._add(path)

    def _add_links(self, path: str, *, beneath: bool = True, is_auto_run: bool = True) -> str:
        """Adds where `path` leads, and where the links in it do. Returns its real path."""
        real, links = self._resolve(path)
        self.paths.update(links)
        if links and is_auto_run:
            self._add(path)
        elif links:
            self.add_git_directory(real)
        directories = [real] if beneath and self.files.kind(real) == stat.S_IFDIR else []
        for directory in islice(directories, _SEARCHED_FOR_LINKS):
            for name, kind in self.files.listing(directory).items():
                if kind == stat.S_IFLNK:
                    self._add(f"{directory}/{name}")
                elif kind == stat.S_IFDIR and name not in _HOLD_OTHER_FILES:
                    directories.append(f"{directory}/{name}")
        return real

    def _add(self, path: str) -> None:
        real, links = self._resolve(path)
        for one in (real, *links):
            self.paths.add(one)
            self.parents.update(ancestors(one))

    def _resolve(self, path: str) -> tuple[str, list[str]]:
        """A loop of links, or a missing directory before `..`, leads nowhere."""
        try:
            return self.files.resolve(path)
        except PermissionError:
            raise
        except (OSError, ValueError):
            return "/nonexistent", []
