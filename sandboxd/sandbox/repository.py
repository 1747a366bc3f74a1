"""Finds the git repository around a project, and grants it as the project is granted.

A tool can write `.git` files, so a directory counts only if it names the working tree in return.
"""

import hashlib
import os
import re
import stat
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from sandboxd.base.errors import DeniedError
from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.policy.profile import Profile
from sandboxd.policy.sensitive_paths import credential_stores, private_entry
from sandboxd.sandbox.config_snapshot import ConfigSnapshot


class Repository(NamedTuple):
    root: str  # of the working tree
    git_directory: str | None  # None if `.git` is a file that proves nothing
    common: str | None  # where the objects, refs and config are


def with_repository(profile: Profile, snapshot: ConfigSnapshot) -> Profile:
    """Unchanged if there is nothing to add, or if the ceiling would not allow it."""
    project, home = profile.project, snapshot.protected.home
    if not (profile.repository and project and (found := find(project, home))):
        return profile
    if not is_within(found.root, _innermost_root(snapshot.dirs.state, project, found.root)):
        return profile
    outside = found.common and not is_within(found.common, found.root)
    trees = (found.root, str(found.common)) if outside else (found.root,)
    if trees == (project,):
        return profile
    wider = _granting(profile, trees)
    try:
        snapshot.ceiling.admit(wider, project=project)
    except DeniedError:
        return profile
    return wider


def find(project: str, home: str) -> Repository | None:
    """As git would, except that no tree counts which holds the user's private files."""
    for root in (project, *ancestors(project)):
        try:
            marker = os.lstat(f"{root}/.git")
        except OSError:
            continue
        with suppress(OSError):
            if root != project and not _may_widen(project, root, marker, home):
                return None
            if stat.S_ISDIR(marker.st_mode):
                is_real = root == project or _is_git_directory(f"{root}/.git")
                return Repository(root, f"{root}/.git", f"{root}/.git") if is_real else None
            linked = _linked(root, home)
            return linked or (Repository(root, None, None) if root == project else None)
        return None
    return None


def _may_widen(project: str, root: str, marker: os.stat_result, home: str) -> bool:
    own, outer = os.stat(project), os.stat(root)
    same_owner = own.st_uid == outer.st_uid == marker.st_uid
    is_shared = outer.st_mode & stat.S_ISVTX
    return same_owner and own.st_dev == outer.st_dev and not (is_shared or _is_private(root, home))


@lru_cache(maxsize=256)
def _is_private(tree: str, home: str) -> bool:
    holds_stores = any(is_within(store, tree) for store in credential_stores(home))
    return holds_stores or private_entry(tree, home) == tree


def _linked(root: str, home: str) -> Repository | None:
    """A linked worktree or a submodule."""
    if not (named := re.fullmatch(r"gitdir: ([^\0]+?)\s*", _text(f"{root}/.git"))):
        return None
    directory = os.path.realpath(os.path.join(root, named[1]))
    group = os.path.dirname(directory)
    if os.path.basename(group) == "worktrees" and (back := _text(f"{directory}/gitdir").strip()):
        common, expected = os.path.dirname(group), f"{root}/.git"
    else:
        setting = re.search(r'^\s*worktree = "?(.+?)"?$', _text(f"{directory}/config"), re.M)
        common, expected, back = directory, root, setting[1] if setting else ""
    # Only `directory` is resolved, as a tool may have made links on the way back.
    names_it = back and os.path.normpath(os.path.join(directory, back)) == expected
    if not names_it or is_within(directory, root) or is_within(home, common):
        return None
    return Repository(root, directory, common) if _is_git_directory(common) else None


def _is_git_directory(path: str) -> bool:
    return os.path.isfile(f"{path}/HEAD") and os.path.isdir(f"{path}/objects")


def _text(path: str) -> str:
    with suppress(OSError), open(os.open(path, os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        return os.fsdecode(file.read(1 << 16) or b"")
    return ""


def _innermost_root(state: Path, project: str, root: str) -> str:
    """Of all that the project has had, so that removing a `.git` wins no outer repository."""
    note = f"{state}/repositories/{hashlib.sha256(os.fsencode(project)).hexdigest()[:32]}"
    with suppress(FileNotFoundError):
        if is_within(known := os.readlink(note), root):
            return known
        os.unlink(note)
    os.makedirs(os.path.dirname(note), 0o700, exist_ok=True)
    with suppress(FileExistsError):
        os.symlink(root, note)
    return root


@lru_cache(maxsize=256)
def _granting(profile: Profile, trees: tuple[str, ...]) -> Profile:
    """A tree that the profile names keeps the access that it has there."""
    named = {*profile.read, *profile.write, *profile.overlay} - {profile.project}
    trees = tuple(tree for tree in trees if tree not in named)

    def widened(paths: tuple[str, ...]) -> tuple[str, ...]:
        if profile.project not in paths:
            return paths
        covered = any(is_within(str(profile.project), tree) for tree in trees)
        kept = (path for path in paths if not (covered and path == profile.project))
        return (*trees, *kept)

    return replace(
        profile,
        read=widened(profile.read),
        write=widened(profile.write),
        overlay=widened(profile.overlay),
    )
