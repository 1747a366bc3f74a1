"""Decides which paths under a write grant are auto-run, and which git files are harmless."""

import errno
import os
import re
import stat
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.policy import auto_run, git_config
from sandboxd.supervisor.files import ABSENT, Files, Refused
from sandboxd.supervisor.references import MAX_CONFIG_BYTES, References

_GIT_NAMES = frozenset({*auto_run.GIT_FILES, "head"})
_NAMES = auto_run.NAMES | _GIT_NAMES | {"", ".", ".."}
_SUFFIXES = (".git", auto_run.SUFFIX)
UNUSUAL_NAMES = (*_NAMES, *(f"*{suffix}" for suffix in _SUFFIXES))  # as globs
_CHECKED_BY_CONTENT = (*auto_run.GIT_CONFIGS, "commondir", ".git")
_IN_GIT = re.compile(
    r"/\.git/|\.git(/[^/]+)?$|\.git/(info|logs|modules|objects|refs|worktrees)/", re.IGNORECASE
)
_IN_PACKAGES = re.compile(f"/({'|'.join(auto_run.PACKAGE_DIRECTORIES)})(/|$)", re.IGNORECASE)
_WORKTREE_ENTRY = re.compile(r".*\.git/worktrees/[^/]+", re.DOTALL)
# With such a link, `git init` finds out whether the file system has links.
_SYMLINK_PROBE = re.compile(r"\.git(/modules(/(?!logs/|refs/)[^/]+)+)?/t[A-Za-z0-9]{6}$")
_GITFILE = re.compile(r"gitdir: ((?:\.\./)*[^\n\r\0]*\.git(?:/worktrees/[^/\n]+|/modules/.+)?)\n?")


class Guard:
    """For the paths of one sandbox. The *top* of a path is what `auto_run_prefix` returns."""

    def __init__(self, files: Files, grants: Sequence[str], home: str, references: References):
        self._files, self._home, self.references = files, home, references
        self._own_worktrees: set[str] = set()
        self.grants = sorted(grants, key=len, reverse=True)

    def grant_of(self, path: str) -> str | None:
        """The innermost. What the user named there is theirs to give away."""
        return next((grant for grant in self.grants if is_within(path, grant)), None)

    def is_ordinary(self, directory: str) -> bool:
        """Whether only `is_ordinary_name` needs to be asked about the files in it."""
        if (grant := self.grant_of(directory)) is None:
            return not any(os.path.dirname(one) == directory for one in self.grants)
        self._inspect(f"{directory}/", grant)
        return not (
            directory == self._home
            or directory in self.references.parents
            or self._is_in_git(directory)
            or any(name in _GIT_NAMES for name in directory[len(grant) :].lower().split("/"))
            or self.auto_run_prefix(directory)
        )

    def passes_on(self, directory: str) -> bool:
        """Of an ordinary directory: whether a new one in it, with an ordinary name, is so too."""
        return bool(self.grant_of(directory)) and not is_within(self._home, directory)

    @staticmethod
    def is_ordinary_name(name: str) -> bool:
        name = name.lower()
        return not (name in _NAMES or name.endswith(_SUFFIXES))

    def auto_run_prefix(
        self, path: str, kind: int = 0, locate: Callable[[str], str] = str
    ) -> str | None:
        """The auto-run file or directory that `path` is or lies in.

        `kind` is the type of file that is about to be put there. `locate` says where the
        directories on the way are now, if they are about to be moved.
        """
        if (grant := self.grant_of(path)) is None or path == grant:
            return None
        self._inspect(locate(path), grant)
        by_name = auto_run.auto_run_prefix(path, grant, self._home)
        steps = [step for step in (path, *ancestors(path)) if len(step) > len(grant)]
        for step in reversed(steps):
            directory, _, name = step.rpartition("/")
            if step == by_name or step in self.references.paths:
                return step
            if name.lower() in auto_run.GIT_FILES and self._is_git_directory(directory, locate):
                is_sample = path.endswith(".sample") and os.path.dirname(path) == step
                return None if is_sample and path not in self.references.paths else step
        name = os.path.basename(path).lower()
        if name == ".git" and (kind or self._files.kind(locate(path))) != stat.S_IFDIR:
            return path
        if kind != stat.S_IFLNK:
            return None
        # Git on the machine would write its logs and messages through a link, wherever it leads.
        in_git = self._is_in_git(path) and not _SYMLINK_PROBE.search(path)
        return path if in_git or self._leads(path) else None

    def is_checked_by_content(self, path: str) -> bool:
        """Of an auto-run path: whether it is one of git's own files, which may be harmless."""
        grant = self.grant_of(path) or "/"
        by_name = auto_run.auto_run_prefix(path, grant, self._home)
        is_referenced = not self.references.paths.isdisjoint([path, *ancestors(path)])
        return os.path.basename(path) in _CHECKED_BY_CONTENT and not (by_name or is_referenced)

    def is_harmless(self, path: str, new: bytes, old: bytes = b"") -> bool:
        """Whether a file that `is_checked_by_content` gives git nothing new to run."""
        directory, name = os.path.split(path)
        text = os.fsdecode(new)
        if name == "commondir":
            return text == "../..\n" and bool(re.search(r"\.git/worktrees/[^/]+$", directory))
        if name == ".git":
            found = _GITFILE.fullmatch(text)
            if not (found and self._is_guarded(directory, found[1])):
                return False
            git = os.path.normpath(os.path.join(directory, found[1]))
            return new == old or not self.references.would_adopt_files(git, directory)
        try:
            return self._risky(directory, text) == self._risky(directory, os.fsdecode(old))
        except ValueError:
            return False

    def note_written(self, path: str, content: bytes) -> None:
        """No link may later take the place of a directory that a `.git` file names."""
        if found := path.endswith("/.git") and _GITFILE.fullmatch(os.fsdecode(content)):
            target = os.path.join(os.path.dirname(path), found[1])
            self.references.add_git_directory(os.path.normpath(target))
            self.references.expires = 0  # its repository's settings now apply in that directory

    def note_new_directory(self, path: str) -> None:
        self.references.inspected.add(path)
        if _WORKTREE_ENTRY.fullmatch(path):
            self._own_worktrees.add(path)

    def check_removal(self, path: str) -> None:
        """A worktree that the sandbox cannot see looks deleted to `git worktree prune`."""
        entry = _WORKTREE_ENTRY.match(path)
        if not entry or entry[0] in self._own_worktrees or path.endswith(".lock"):
            return
        with suppress(*ABSENT):
            named = os.fsdecode(self._files.read(f"{entry[0]}/gitdir", MAX_CONFIG_BYTES))
            if not self.grant_of(os.path.normpath(os.path.join(entry[0], named.rstrip("\n")))):
                why = "it belongs to a worktree that the sandbox cannot see"
                raise Refused(entry[0], f"{why}; run `git worktree prune` outside the sandbox")

    def check_new_head(self, path: str) -> None:
        """A HEAD makes a git directory of its parent, whose other files then start to count."""
        directory, name = os.path.split(path)
        if name.lower() != "head" or not self.grant_of(path):
            return
        has_head = self._files.kind(path) in (stat.S_IFREG, stat.S_IFLNK)
        if has_head or directory.lower().endswith(".git") or _is_in_refs(directory):
            return
        for other in auto_run.GIT_FILES:
            # Unless the name is HEAD itself, only where the file system ignores case.
            if kind := self._files.kind(
                f"{directory}/{other if name == 'HEAD' else other.upper()}"
            ):
                self._admit(f"{directory}/{other}", f"{directory}/{other}", kind)

    def check_move(self, old: str, new: str) -> None:
        """A directory that was prepared elsewhere must not bring auto-run files into place."""
        grant = self.grant_of(new) or "/"
        leaves_packages = is_in_packages(old) and not is_in_packages(new)
        is_git = self._is_in_git(old) or self._is_in_git(new) or _is_in_refs(old)
        in_hooks = "hooks" in f"{old}/{new}".lower().split("/")
        changes_grant = self.grant_of(old) != grant
        if not (leaves_packages or is_git or in_hooks or changes_grant or self._leads(new)):
            return

        def locate(path: str) -> str:
            return old + path.removeprefix(new) if is_within(path, new) else path

        for name, kind in self._files.walk(old):
            info = self._files.lstat(old + name) if leaves_packages else None
            if info and stat.S_ISREG(info.st_mode) and info.st_nlink > 1:
                self._files.unshare(old + name)
            top = None if kind == stat.S_IFDIR else self.auto_run_prefix(new + name, kind, locate)
            if not top:
                continue
            if not (is_git or self.is_checked_by_content(new + name)):
                raise only_by_copying(top)
            self._admit(old + name, new + name, kind)

    def _admit(self, path: str, seen_as: str, kind: int) -> None:
        """Lets an existing file become one of git's own, or raises Refused."""
        if kind == stat.S_IFDIR:
            names = self._files.listing(path) if path.endswith("/hooks") else ()
            if all(name.endswith(".sample") for name in names):
                return
        elif kind == stat.S_IFREG and self.is_checked_by_content(seen_as):
            content, info = self._files.read(path, MAX_CONFIG_BYTES), self._files.lstat(path)
            if info and self.is_harmless(seen_as, content):
                self._files.replace(path, info.st_mode, content)  # the tool may hold it open
                self.note_written(seen_as, content)
                return
        raise Refused(
            seen_as,
            "git would run what this says once the repository is in place; make the repository "
            "without it and add it afterwards, or do this outside the sandbox",
        )

    def _risky(self, directory: str, config: str) -> list[git_config.Setting]:
        """A submodule's config names its working tree, which git on the machine writes to."""
        return [
            setting
            for setting in git_config.parse(config)
            if not setting.is_harmless
            and not (
                setting.name == "core.worktree" and self._is_worktree(directory, setting.value)
            )
        ]

    def _is_worktree(self, git: str, relative: str) -> bool:
        top, is_submodule, _ = git.partition("/.git/")
        path = os.path.normpath(os.path.join(git, relative))
        # If the repository can be moved, only a path within it keeps its meaning.
        stays = is_within(path, top) or top in self.grants or f"{top}/.git" in self.grants
        if not (is_submodule and stays and self._is_guarded(git, relative)):
            return False
        if self._is_in_git(path):
            return False
        self.references.add_git_directory(path)
        return (
            path != self._home and not self.auto_run_prefix(path) and not self._leads_by_name(path)
        )

    def _is_guarded(self, directory: str, relative: str) -> bool:
        """Whether it leads, through no link, to a place where this guard applies too."""
        spelt = os.path.join(directory, relative)
        path = os.path.normpath(spelt)
        is_plain = os.path.normpath(relative) == relative and not self._files.resolve(path)[1]
        return is_plain and bool(self.grant_of(path)) and not _is_in_refs(path)

    def _is_git_directory(self, path: str, locate: Callable[[str], str] = str) -> bool:
        if path.lower().endswith(".git"):
            return True
        return not _is_in_refs(path) and bool(self._files.kind(locate(f"{path}/HEAD")))

    def _is_in_git(self, path: str) -> bool:
        """By name. A bare repository may also hold working trees, and anything may hold a grant."""
        above = os.path.dirname(self.grant_of(path) or "/").rstrip("/")
        return bool(_IN_GIT.search(path[len(above) :]))

    def _leads(self, path: str) -> bool:
        return path in self.references.parents or self._leads_by_name(path)

    def _leads_by_name(self, path: str) -> bool:
        is_listed = auto_run.leads_to_auto_run(path) and not is_in_packages(path)
        return is_listed or is_within(self._home, path)

    def _inspect(self, path: str, grant: str) -> None:
        if time.monotonic() > self.references.expires:
            self.references.search(self.grants)
        self.references.inspect_parents(path, grant)


def only_by_copying(path: str) -> Refused:
    """`mv` and many others copy after this error, and a copy can be held."""
    why = "programs outside the sandbox run what it says, so it cannot be linked, or moved whole"
    return Refused(path, f"{why}; copy it, or name it under `write`", errno.EXDEV)


def _is_in_refs(path: str) -> bool:
    """There, HEAD and `config` are the names of branches."""
    return bool(re.search(r"\.git/(?:(?:modules|worktrees)/.+/)?(?:logs/)?refs/remotes/", path))


def is_in_packages(path: str) -> bool:
    return bool(_IN_PACKAGES.search(path))
