"""What stays hidden or read-only, whatever is granted."""

import os
import pwd
import site
import stat
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandboxd.launcher import PACKAGE
from sandboxd.places import Places
from sandboxd.policy.config import Config
from sandboxd.policy.profile import Profile
from sandboxd.policy.sensitive import GIT_EXECUTES, HOST_EXECUTES, credential_stores, is_within
from sandboxd.sandbox.survey import Resolved, Survey
from sandboxd.sandbox.view import Entry, View, ancestors

# How much of a write grant is searched for files that the host executes.
MAX_DEPTH, MAX_DIRECTORIES, MAX_NAMES = 3, 200, 2000
_NOT_SEARCHED = frozenset({"node_modules", "__pycache__", "venv", "build", "dist", "target"})
_OF_INTEREST = {name.partition("/")[0] for name in HOST_EXECUTES} | {*GIT_EXECUTES, "HEAD"}

# Whoever connects to one of these can run programs outside the sandbox.
_SYSTEM_SOCKETS = (
    *("/run/docker.sock", "/run/docker", "/run/containerd", "/run/podman", "/run/libvirt"),
    *("/run/dbus", "/run/systemd", "/run/snapd.socket", "/run/screen"),
    *("/tmp/.X11-unix", "/tmp/.ICE-unix", "/tmp/tmux-{uid}"),
)
_SOCKET_VARIABLES = ("DOCKER_HOST", "CONTAINER_HOST", "SSH_AUTH_SOCK")


@dataclass(frozen=True)
class Protected:
    """What the daemon knows about itself."""

    home: str
    hidden: tuple[str, ...]  # whatever is granted
    hidden_unless_named: tuple[str, ...]
    read_only: tuple[str, ...]
    writable: tuple[str, ...]  # by some profile, so a link there may be a tool's

    @classmethod
    def of(cls, places: Places, config: Config) -> "Protected":
        both = (places, Places.standard())  # the user's main daemon may be another one
        sessions = (f"/run/user/{os.geteuid()}", os.environ.get("XDG_RUNTIME_DIR", ""))
        sockets = [
            *(path.format(uid=os.geteuid()) for path in _SYSTEM_SOCKETS),
            *(os.environ.get(name, "").removeprefix("unix://") for name in _SOCKET_VARIABLES),
            *(f"{one}/{name}" for one in sessions if one for name in ("docker.sock", "podman")),
            (config.daemon.engine or "").removeprefix("unix://"),
        ]
        own = [str(path) for one in both for path in (one.config, one.state, one.runtime)]
        tables = (
            t for d in (config.document, *config.supplied) for t in _settings(d.data, "secrets")
        )
        files = (file for table in tables for file in _settings(table, "file"))
        secrets = [os.path.expanduser(file) for file in files if isinstance(file, str)]
        code = [sys.prefix, sys.base_prefix, site.getusersitepackages(), PACKAGE]
        return cls(
            str(Path.home().resolve()),
            _absolute([*own, *sockets, *secrets, os.environ.get("CREDENTIALS_DIRECTORY", "")]),
            _absolute([*(str(one.config_dir) for one in both), *sessions]),
            _absolute(
                [
                    *code,
                    *site.getsitepackages(),
                    sys.executable,
                    "/etc/sandboxd",
                    *_paths(config, "authorities"),
                ]
            ),
            _absolute(_paths(config, "write")),
        )


def guard(view: View, profile: Profile, protected: Protected, survey: Survey) -> None:
    granted = [entry for entry in view.entries.values() if entry.why.startswith("granted")]
    named = {survey.resolve(p).path for p in (*profile.read, *profile.write, *profile.overlay)}
    for path in protected.read_only if named else ():
        _freeze(view, survey, path, "what sandboxd runs or trusts", wholly=True)
    for tree in [entry.target for entry in granted if entry.access == "write"]:
        for path in _executed_by_host(tree, survey):
            if survey.resolve(path).path not in named:
                _freeze(view, survey, path, "run by the host, and so read-only unless named")
    if named or any(is_within(path, protected.home) for path in view.entries):
        for path in (*protected.hidden_unless_named, *_credentials(protected.home, granted)):
            if (found := survey.resolve(path)).path not in named:
                _hide(view, survey, found, "private, and so hidden unless named")
    # Each path that is surveyed is checked again on every call, so skip those that can't show.
    hidden = [path for path in protected.hidden if named or _touches(view, os.path.realpath(path))]
    for paths, why in (
        (hidden, "hidden from every sandbox"),
        (profile.deny_paths, "hidden by `deny_paths`"),
    ):
        for found in map(survey.resolve, paths):
            _hide(view, survey, found, why, wholly=True)
    for directory in sorted(_unguardable(view, survey)):
        _hide(view, survey, survey.resolve(directory), "closed by its mode", wholly=True)
    _pin_ancestors(view, survey)


def _touches(view: View, path: str) -> bool:
    return bool(view.at(path) or view.beneath(path))


def _unguardable(view: View, survey: Survey) -> Iterator[str]:
    """Directories in which a guard may be needed, and cannot be put."""
    for directory in survey.closed:
        # One call could close it to hide its contents from us, and the next open it again.
        info = survey.lstat(directory)
        if info and info.st_uid == os.geteuid() and view.access(directory) in ("write", "overlay"):
            yield directory
    # A root daemon sees into directories that its sandbox cannot enter.
    guarded = [e.target for e in view.entries.values() if not e.source and os.geteuid() == 0]
    for directory in {parent for target in guarded for parent in ancestors(target)}:
        outer, info = view.at(directory), survey.lstat(directory)
        own = outer and info and outer.as_owner and info.st_uid == outer.info.st_uid
        if outer and info and not (own or info.st_mode & stat.S_IXOTH):
            yield directory


def _hide(view: View, survey: Survey, found: Resolved, why: str, wholly: bool = False) -> None:
    _pin_links(view, survey, found, why)
    for target in view.beneath(found.path) if wholly else [found.path]:
        view.entries.pop(target, None)
    if found.info and view.access(found.path) not in (None, "hidden"):
        survey.stamp(found.path)
        view.add(Entry(found.path, "hidden", why, found.info, final=wholly))


def _freeze(view: View, survey: Survey, path: str, why: str, wholly: bool = False) -> None:
    found = survey.resolve(path)
    _pin_links(view, survey, found, why)
    for target in (found.path, *(view.beneath(found.path) if wholly else ())):
        entry, info = view.at(target), survey.lstat(target)
        if entry and info and entry.access == "write":
            source = entry.source if entry.target == target else None
            view.add(Entry(target, "read", why, info, source, entry.as_owner, final=wholly))


def _pin_links(view: View, survey: Survey, found: Resolved, why: str) -> None:
    """A link on the way to a guarded file could otherwise be turned to another."""
    for link in found.links:
        if view.access(link) == "write" and (info := survey.lstat(link)):
            view.add(Entry(link, "read", why, info))


def _pin_ancestors(view: View, survey: Survey) -> None:
    """A mount point can't be renamed. Without this, a guarded file could be moved aside."""
    for target in list(view.entries):
        for parent in ancestors(target):
            outer = view.at(parent)
            movable = outer and outer.access == "write" and outer.target != parent
            if outer and movable and (info := survey.lstat(parent)):
                view.add(Entry(parent, "write", outer.why, info))


def _credentials(home: str, grants: Iterable[Entry]) -> set[str]:
    homes = {home}
    for uid in {os.geteuid(), *(entry.info.st_uid for entry in grants)}:
        with suppress(KeyError):
            homes.add(pwd.getpwuid(uid).pw_dir)
    return {store for one in homes for store in credential_stores(one)}


def _executed_by_host(tree: str, survey: Survey) -> Iterator[str]:
    for outer in ancestors(tree):  # the grant may be ~/.config, or a repository's .git
        yield from (p for name in HOST_EXECUTES if is_within(p := f"{outer}/{name}", tree))
    pending = deque([(tree, 0)])
    for _ in range(MAX_DIRECTORIES):
        if not pending:
            return
        directory, depth = pending.popleft()
        names = _names(directory, survey)
        yield from (f"{directory}/{n}" for n in HOST_EXECUTES if n.partition("/")[0] in names)
        if ".git" in names:
            git = f"{directory}/.git"
            yield from _executed_by_git(git, survey) if names[".git"] else [git]
        if directory.endswith("/.git") or {"HEAD", "objects", "refs"} <= names.keys():
            yield from _executed_by_git(directory, survey)
        if depth < MAX_DEPTH:
            wanted = (n for n, is_dir in names.items() if is_dir and n not in _NOT_SEARCHED)
            pending += [(f"{directory}/{n}", depth + 1) for n in wanted if not n.startswith(".")]


def _executed_by_git(repository: str, survey: Survey) -> Iterator[str]:
    """In a repository's own directory, and in those of its submodules and worktrees."""
    pending = deque([repository])
    for _ in range(MAX_DIRECTORIES):
        if not pending:
            return
        names = _names(directory := pending.popleft(), survey)
        found = [name for name in GIT_EXECUTES if name in names]
        yield from (f"{directory}/{name}" for name in found)
        inner = ("modules", "worktrees") if found or directory == repository else names
        pending += [f"{directory}/{name}" for name in inner if names.get(name)]


def _names(directory: str, survey: Survey) -> dict[str, bool]:
    names = survey.listing(directory, MAX_NAMES)
    if len(names) < MAX_NAMES:
        return names
    found = {name: survey.lstat(f"{directory}/{name}") for name in sorted(_OF_INTEREST)}
    return {name: stat.S_ISDIR(info.st_mode) for name, info in found.items() if info}


def _settings(table: object, key: str) -> Iterator[Any]:
    """Every value of a key, in whichever profile, tool or server."""
    if isinstance(table, dict):
        yield from [table[key]] if key in table else []
        for inner in table.values():
            yield from _settings(inner, key)


def _paths(config: Config, key: str) -> list[str]:
    documents = (config.document, *config.supplied)
    values = (value for document in documents for value in _settings(document.data, key))
    texts = (one for value in values for one in (value if isinstance(value, list) else [value]))
    return [os.path.expanduser(text) for text in texts if isinstance(text, str)]


def _absolute(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(path for path in paths if path.startswith("/")))
