"""Finds files with ordinary names that are auto-run because a link or git's config names them.

Examples are the target of a linked `.bashrc` or hook, `core.hooksPath`, and an included config.
"""

import os
import re
import stat
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from sandboxd.base.pathnames import ancestors
from sandboxd.policy import auto_run, git_config
from sandboxd.supervisor.files import ABSENT, Files

MAX_CONFIG_BYTES = 1 << 20
# A reference almost always points beneath its own directory, and those are found at any depth.
# For the others, this many directories at the top of each grant are searched.
_SEARCHED_DIRECTORIES = 200
_MAX_INCLUDES = 10
_HOOKS = """applypatch-msg commit-msg fsmonitor-watchman post-applypatch post-checkout post-commit
    post-index-change post-merge post-receive post-rewrite post-update pre-applypatch pre-auto-gc
    pre-commit pre-merge-commit pre-push pre-rebase pre-receive prepare-commit-msg proc-receive
    push-to-checkout reference-transaction sendemail-validate update"""
_USER_CONFIGS = (".gitconfig", ".config/git/config")
_BY_FIRST_NAME: dict[str, list[str]] = {}
for _path in auto_run.PATHS:
    _BY_FIRST_NAME.setdefault(_path.partition("/")[0], []).append(_path)


class References:
    def __init__(self, files: Files, home: str) -> None:
        self.files, self._home = files, home
        self.paths: set[str] = set()  # auto-run, with all that is beneath them
        self.parents: set[str] = set()  # on the way to one, or to a git directory
        self.inspected: set[str] = set()
        self.expires = 0.0
        self._hooks_in_every_repository: list[str] = []

    def inspect_machine(self, grants: Iterable[str]) -> None:
        """What lies outside the sandbox: the home directory, and the grants' parents."""
        for config in ("/etc/gitconfig", *(f"{self._home}/{name}" for name in _USER_CONFIGS)):
            with suppress(OSError):
                self._add_config(config, worktree=None)
        for directory in (self._home, *(parent for one in grants for parent in ancestors(one))):
            with suppress(OSError):
                self._inspect(directory, ["."] if directory != self._home else None)

    def search(self, grants: Iterable[str]) -> None:
        """Looks again, since the user may have changed something."""
        self.inspected.clear()
        for grant in grants:
            pending = deque([grant])
            for _ in range(_SEARCHED_DIRECTORIES):
                with suppress(OSError, IndexError):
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
        """Raises OSError if one cannot be read, since a tool may have closed it on purpose."""
        parents = [parent for parent in ancestors(path) if len(parent) >= len(grant)]
        for directory in reversed(parents):
            if directory not in self.inspected:
                with suppress(*ABSENT):
                    self._inspect(directory)

    def add_git_directory(self, path: str) -> None:
        self.parents.update([path, *ancestors(path)])

    def _inspect(self, directory: str, only: list[str] | None = None) -> dict[str, int]:
        names = self.files.listing(directory) if only is None else {}
        for name in names.keys() & _BY_FIRST_NAME.keys():
            for path in _BY_FIRST_NAME[name]:
                self._add_links(f"{directory}/{path}")
        if "HEAD" in names:
            self._add_repository(directory, directory)
        if ".git" in names or only:
            git = self._add_links(f"{directory}/.git", beneath=False, is_auto_run=False)
            if self.files.kind(git) == stat.S_IFREG:
                git = self._named_in(git, directory)
                self.add_git_directory(git)
            if self.files.kind(git):
                self._add_repository(git, directory)
        self.inspected.add(directory)
        return names

    def _add_repository(self, git: str, worktree: str) -> None:
        common = git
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

    def _add_config(self, config: str, worktree: str | None, depth: int = 0) -> None:
        if (
            depth > _MAX_INCLUDES
            or self.files.kind(real := self._resolve(config)[0]) != stat.S_IFREG
        ):
            return
        # One line that git reads and this parser does not must not hide the others.
        text = os.fsdecode(self.files.read(real, MAX_CONFIG_BYTES))
        for setting in git_config.parse(text, strict=False):
            value = re.sub(r"^~(?=/)", lambda _: self._home, setting.value)
            if setting.section in ("include", "includeif"):
                included = os.path.join(os.path.dirname(config), value)
                self._add(included)
                self._add_config(included, worktree, depth + 1)
            elif setting.name == "core.hookspath" and value:
                if worktree or value.startswith("/"):
                    self._add_hooks(value, worktree or "/")
                else:
                    self._hooks_in_every_repository.append(value)
            elif not setting.is_harmless:
                self._add_programs(value, worktree)

    def _add_hooks(self, hooks: str, worktree: str) -> None:
        directory = self._add_links(os.path.join(worktree, hooks), is_auto_run=False)
        for path in _HOOKS.split() if directory == worktree else ["."]:
            self._add(os.path.join(worktree, hooks, path))

    def _add_programs(self, command: str, worktree: str | None) -> None:
        for word in re.findall(r"[^\s'\"!;|&<>()=]+", command):
            path = os.path.join(worktree or "/", re.sub(r"^~(?=/)", lambda _: self._home, word))
            with suppress(OSError):
                if self.files.kind(self._resolve(path)[0]) == stat.S_IFREG:
                    self._add(path)

    def _add_links(self, path: str, *, beneath: bool = True, is_auto_run: bool = True) -> str:
        """Adds where `path` leads, and where the links in it do. Returns its real path."""
        real, links = self._resolve(path)
        self.paths.update(links)
        if links and is_auto_run:
            self._add(path)
        elif links:
            self.add_git_directory(real)
        if beneath and self.files.kind(real) == stat.S_IFDIR:
            for name, kind in self.files.listing(real).items():
                if kind == stat.S_IFLNK:
                    self._add(f"{real}/{name}")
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
