"""Which trees are searched for a profile, and their indexes."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from anyio.to_thread import run_sync
from cachetools import LRUCache

from sandboxd.base.errors import RequestError
from sandboxd.base.pathnames import is_within
from sandboxd.policy import deny_patterns
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.secrets import notes
from sandboxd.sandbox.secrets.tree_index import TreeIndex

Findings = dict[TreeIndex, frozenset[str]]  # what each index held when a plan was made

_indexes: LRUCache[tuple[str, tuple[str, ...]], TreeIndex] = LRUCache(32)


def of_secrets(profile: Profile, home: str, state: Path) -> list[TreeIndex]:
    """The project as far as it is granted, and the granted repositories."""
    if profile.show_secrets:
        return []
    granted = _granted(profile)
    roots = _overlap(granted, profile.project) if profile.project else []
    for tree in granted:
        is_repository = os.path.lexists(f"{tree}/.git") or os.path.isfile(f"{tree}/HEAD")
        # The note, since a tool can remove `.git`.
        if not is_within(home, tree) and (
            is_repository or notes.place(state, "searched", tree).exists()
        ):
            roots.append(tree)
    return _indexes_of(roots, ())


def of_patterns(profile: Profile) -> list[TreeIndex]:
    if not profile.deny_patterns:
        return []
    granted = _granted(profile)
    roots = [root for one in profile.deny_patterns for root in _overlap(granted, one.base or "/")]
    return _indexes_of(roots, pattern_lines(profile))


def pattern_lines(profile: Profile) -> tuple[str, ...]:
    if not profile.deny_patterns:
        return ()
    files = (path for path in _named(profile) if not os.path.isdir(path))
    trees = {*_granted(profile), *map(os.path.dirname, files), *filter(None, [profile.project])}
    return deny_patterns.from_root(profile.deny_patterns, sorted(trees))


async def refresh(indexes: Iterable[TreeIndex]) -> None:
    """In a thread, since a first search may take seconds. Raises RequestError."""
    for index in indexes:
        if index.needs_refresh():
            await run_sync(index.refresh)


async def catch_up(indexes: Iterable[TreeIndex]) -> None:
    """Searches what a call has made, so that the next one need not wait for that."""
    with suppress(RequestError):  # the next call says it
        await refresh(indexes)


def are_unchanged(findings: Findings) -> bool:
    """As of the last refresh."""
    return all(index.paths is paths for index, paths in findings.items())


def are_current(findings: Findings) -> bool:
    with suppress(RequestError):
        for index in filter(TreeIndex.needs_refresh, findings):
            index.refresh()
        return are_unchanged(findings)
    return False


def _named(profile: Profile) -> set[str]:
    return set(map(os.path.realpath, (*profile.read, *profile.write, *profile.overlay)))


def _granted(profile: Profile) -> list[str]:
    return sorted(filter(os.path.isdir, _named(profile)))


def _overlap(granted: list[str], tree: str) -> list[str]:
    tree = os.path.realpath(tree)
    if any(is_within(tree, one) for one in granted):
        return [tree]
    return [one for one in granted if is_within(one, tree)]


def _indexes_of(roots: list[str], patterns: tuple[str, ...]) -> list[TreeIndex]:
    indexes = []
    for root in sorted(set(roots)):
        if (root, patterns) not in _indexes:
            if len(_indexes) == _indexes.maxsize:  # a user has only so many inotify instances
                _indexes.popitem()[1].stop_watching()
            _indexes[root, patterns] = TreeIndex(root, patterns)
        indexes.append(_indexes[root, patterns])
    return indexes
