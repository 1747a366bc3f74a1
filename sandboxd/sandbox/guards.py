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

from sandboxd.launcher import PACKAGE
from sandboxd.places import Places
from sandboxd.policy.config import Config
from sandboxd.policy.profile import Profile
from sandboxd.policy.sensitive import GIT_EXECUTES, HOST_EXECUTES, credential_stores, is_within
from sandboxd.sandbox.survey import Resolved, Survey
from sandboxd.sandbox.view import Entry, View, ancestors

# How much of a write grant is searched for files that the host executes.
MAX_DEPTH, MAX_DIRECTORIES = 3, 200
_NOT_SEARCHED = frozenset({"node_modules", "__pycache__", "venv"})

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

    @classmethod
    def of(cls, places: Places, config: Config) -> "Protected":
        both = (places, Places.standard())  # the user's main daemon may be another one
        sessions = (f"/run/user/{os.geteuid()}", os.environ.get("XDG_RUNTIME_DIR", ""))
        sockets = [
            *(path.format(uid=os.geteuid()) for path in _SYSTEM_SOCKETS),
            *(os.environ.get(name, "").removeprefix("unix://") for name in _SOCKET_VARIABLES),
            (config.daemon.engine or "").removeprefix("unix://"),
        ]
        own = [str(path) for one in both for path in (one.config, one.state, one.runtime)]
        documents = (config.document, *config.supplied)
        secrets = [os.path.expanduser(file) for d in documents for file in _secret_files(d.data)]
        code = [sys.prefix, sys.base_prefix, site.getusersitepackages(), PACKAGE]
        return cls(
            str(Path.home().resolve()),
            _absolute([*own, *sockets, *secrets, os.environ.get("CREDENTIALS_DIRECTORY", "")]),
            _absolute([*(str(one.config_dir) for one in both), *sessions]),
            _absolute([*code, *site.getsitepackages(), sys.executable, "/etc/sandboxd"]),
        )


def guard(view: View, profile: Profile, protected: Protected, survey: Survey) -> None:
    named = {path: entry for path, entry in view.entries.items() if entry.why.startswith("granted")}
    for path in protected.read_only:
        _freeze(view, survey, path, "sandboxd's own code", wholly=True)
    for tree in [path for path, entry in named.items() if entry.access == "write"]:
        for path in _executed_by_host(tree, survey):
            if survey.resolve(path).path not in named:
                _freeze(view, survey, path, "run by the host, and so read-only unless named")
    if named or any(is_within(path, protected.home) for path in view.entries):
        for path in (*protected.hidden_unless_named, *_credentials(protected.home, named.values())):
            if (found := survey.resolve(path)).path not in named:
                _hide(view, survey, found, "private, and so hidden unless named")
    for paths, why in (
        (protected.hidden, "hidden from every sandbox"),
        (profile.deny_paths, "hidden by `deny_paths`"),
    ):
        for found in map(survey.resolve, paths):
            _hide(view, survey, found, why, wholly=True)
    for directory in sorted(_unguardable(view, survey)):
        _hide(view, survey, survey.resolve(directory), "closed by its mode", wholly=True)
    _pin_ancestors(view, survey)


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
        names = survey.listing(directory)
        yield from (f"{directory}/{n}" for n in HOST_EXECUTES if n.partition("/")[0] in names)
        if names.get(".git") is False:  # a file that says where the repository is
            yield f"{directory}/.git"
        in_git = "/.git/" in f"{directory}/" and not names.keys().isdisjoint(GIT_EXECUTES)
        if in_git or {"HEAD", "objects", "refs"} <= names.keys():
            yield from (f"{directory}/{name}" for name in GIT_EXECUTES if name in names)
            pending += [(f"{directory}/{n}", 0) for n in ("modules", "worktrees") if names.get(n)]
            continue
        if names.get(".git"):
            pending.appendleft((f"{directory}/.git", depth))
        if depth < MAX_DEPTH:
            wanted = (n for n, is_dir in names.items() if is_dir and n not in _NOT_SEARCHED)
            pending += [(f"{directory}/{n}", depth + 1) for n in wanted if not n.startswith(".")]


def _secret_files(table: object) -> Iterator[str]:
    """Of every profile, tool and server, so that one cannot read another's."""
    if isinstance(table, dict):
        secrets = table.get("secrets")
        for secret in secrets.values() if isinstance(secrets, dict) else ():
            if isinstance(secret, dict) and isinstance(file := secret.get("file"), str):
                yield file
        for inner in table.values():
            yield from _secret_files(inner)


def _absolute(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(path for path in paths if path.startswith("/")))
