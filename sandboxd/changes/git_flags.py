"""Takes back the assume-unchanged flags that hid held files from git, once they are not held."""

import json
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from sandboxd.policy import git_index

_FILE = "git-flags.json"


def flagged(store: Path) -> set[str]:
    return set(json.loads((store / _FILE).read_bytes())) if (store / _FILE).exists() else set()


def remember(store: Path, paths: Sequence[str]) -> None:
    if paths:
        _save(store, flagged(store).union(paths))


def release(store: Path, still_held: Collection[str]) -> None:
    """One that cannot be cleared now, as while git has the index locked, is tried again later."""
    paths = flagged(store)
    for path in paths.difference(still_held):
        with suppress(FileExistsError):
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError, ValueError):
                _clear(Path(path))
            paths.remove(path)
    _save(store, paths)


def _save(store: Path, paths: set[str]) -> None:
    (draft := store / f"{_FILE}.new").write_text(json.dumps(sorted(paths)))
    draft.replace(store / _FILE)


def _clear(path: Path) -> None:
    worktree = next((parent for parent in path.parents if (parent / ".git").exists()), path)
    if (git := worktree / ".git").is_file():
        git = worktree / os.fsdecode(git.read_bytes()).removeprefix("gitdir: ").rstrip("\n")
    if not (git / "index").is_file():
        return
    (lock := git / "index.lock").touch(exist_ok=False)
    try:
        with open(os.open(git / "index", os.O_RDWR | os.O_NOFOLLOW), "r+b") as index:
            names = [os.fsencode(path.relative_to(worktree))]
            content, _ = git_index.assume_unchanged(
                index.read(git_index.MAX_BYTES), names, on=False
            )
            index.seek(0)
            index.write(content)  # in place, which keeps its owner under a root daemon
    finally:
        lock.unlink()
