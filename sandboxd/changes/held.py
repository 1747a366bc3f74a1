"""Change sets of auto-run files, which the supervisor held back under a `write` grant.

Each has the whole difference of a file or directory from the machine's, so none builds on another.
"""

import json
import os
import stat
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from sandboxd.base.errors import RequestError
from sandboxd.base.pathnames import is_within
from sandboxd.changes import git_flags
from sandboxd.changes.model import RACING, Change, ChangeSet, State, matches
from sandboxd.changes.store import FORMAT, ChangeStore
from sandboxd.launcher.linux import AT_FDCWD

# By path beneath the top: the mode and the content, or None for a deletion.
Delta = dict[str, tuple[int, bytes] | None]
Entry = tuple[str, str]  # the id of a change set, and an auto-run file or directory in it
_MARKER = "held"


class HeldStore:
    def __init__(self, state: Path) -> None:
        self._store = ChangeStore(state)
        self._unedited: dict[str, object] = {}

    def version(self) -> tuple[tuple[str, int], ...]:
        """Changes whenever one of these change sets does. It is empty if there is none."""
        found = []
        with suppress(FileNotFoundError):
            for name in sorted(os.listdir(self._store.directory)):
                with suppress(FileNotFoundError, NotADirectoryError):
                    found.append((name, os.stat(self._store.directory / name / _MARKER).st_ino))
        return tuple(found)

    def pending(
        self, grants: Sequence[str]
    ) -> tuple[set[Entry], tuple[dict[str, Delta], list[str]]]:
        """Where what can still be applied under these grants is kept, and what to show of it.

        That is its deltas, and which of its files git's index marks.
        """
        entries, deltas = set(), defaultdict[str, Delta](dict)
        with self._store.locked():
            change_sets = sorted(self._all(), key=lambda one: one.created)
            for change_set in change_sets:
                for top, changes in _by_top(change_set).items():
                    if any(is_within(top, one) for one in grants) and all(map(_applies, changes)):
                        entries.add((change_set.call_id, top))
                        deltas[top] |= {c.absolute[len(top) :]: self._content(c) for c in changes}
            marked = self._unmark_edited(change_sets)
        shown = (path for path in marked if any(is_within(path, one) for one in grants))
        return entries, (dict(deltas), sorted(shown))

    def has_marks(self) -> bool:
        return bool(git_flags.flagged(self._store.directory))

    def notice_edits(self) -> None:
        """Lets git see the user's own edits of the files that its index marks."""
        stamps = {path: _stamp(path) for path in git_flags.flagged(self._store.directory)}
        if stamps != self._unedited:
            with self._store.locked():
                marked = self._unmark_edited(self._all())
            # Any other path makes the next look try again, as git may have had its index locked.
            self._unedited = {path: stamps[path] for path in marked & stamps.keys()}

    def keep(
        self,
        about: ChangeSet,
        held: Mapping[str, tuple[int, Delta]],
        flagged: Sequence[str],
        seen: Collection[Entry],
    ) -> list[str]:
        """A delta takes the place of those that its call has `seen`. Returns what is now held."""
        with self._store.locked():
            draft = self._store.create_layers([], 0).directory
            draft.mkdir(parents=True)
            for top, (since_ns, delta) in held.items():
                for name, entry in sorted(delta.items()):
                    kept = draft / str(len(about.changes))
                    content = f"{about.call_id}/{kept.name}"
                    before, after = _before(top + name, since_ns, entry), _save(kept, entry)
                    tree, path = os.path.dirname(top), os.path.basename(top) + name
                    about.changes.append(Change(tree, path, before, after, content))
            older = self._all()
            if about.changes:
                _write(draft, about)
                draft.rename(self._store.directory / about.call_id)
            else:
                draft.rmdir()
            git_flags.remember(self._store.directory, flagged)
            emptied = []
            for change_set in older:
                replaced = {top for top in held if (change_set.call_id, top) in seen}
                rest = [change for change in change_set.changes if _top(change) not in replaced]
                if not rest:
                    emptied.append(change_set.call_id)
                elif rest != change_set.changes:
                    directory = self._store.directory / change_set.call_id
                    _write(directory, change_set._replace(changes=rest))
            self._store.forget(emptied)
        return list(_by_top(about))

    def _unmark_edited(self, change_sets: Sequence[ChangeSet]) -> set[str]:
        """Returns the marked files whose held change still applies."""
        flagged = git_flags.flagged(self._store.directory)
        changes = [c for one in change_sets for c in one.changes if c.absolute in flagged]
        live = {change.absolute for change in changes if _applies(change)}
        if edited := {change.absolute for change in changes} - live:
            git_flags.release(self._store.directory, flagged - edited)
        return live

    def _all(self) -> list[ChangeSet]:
        found = []
        for call_id, _ in self.version():
            with suppress(RequestError):  # it has just been applied
                found.append(self._store.load(call_id))
        return found

    def _content(self, change: Change) -> tuple[int, bytes] | None:
        if not (after := change.after):
            return None
        path = self._store.directory / change.content
        if after.kind == "link":
            return stat.S_IFLNK | after.mode, os.fsencode(os.readlink(path))
        is_file = after.kind == "file"
        kind, content = (stat.S_IFREG, path.read_bytes()) if is_file else (stat.S_IFDIR, b"")
        return kind | after.mode, content


def new_change_set(call_id: str, tool: str, client: str) -> ChangeSet:
    return ChangeSet(call_id, time.time(), tool, client, [], [], [])


def _top(change: Change) -> str:
    return os.path.join(change.tree, change.path.partition("/")[0])


def _by_top(change_set: ChangeSet) -> dict[str, list[Change]]:
    grouped: dict[str, list[Change]] = {}
    for change in change_set.changes:
        grouped.setdefault(_top(change), []).append(change)
    return grouped


def _applies(change: Change) -> bool:
    try:
        return change.is_existing_directory or matches(change.before, change.absolute, AT_FDCWD)
    except OSError:
        return change.before is None


def _stamp(path: str) -> object:
    with suppress(OSError):
        return (info := os.lstat(path)).st_ino, info.st_ctime_ns
    return None


def _before(path: str, since_ns: int, entry: tuple[int, bytes] | None) -> State | None:
    try:
        info = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    state = State.stamped(info)
    if entry and stat.S_ISDIR(entry[0]) and state.kind == "directory" and not os.listdir(path):
        return None  # only the mount point of the copy
    return state._replace(stamp=RACING) if state.stamp and info.st_ctime_ns > since_ns else state


def _save(path: Path, entry: tuple[int, bytes] | None) -> State | None:
    if entry is None:
        return None
    mode, content = entry
    if stat.S_ISDIR(mode):
        return State("directory", mode & 0o777)
    if stat.S_ISLNK(mode):
        path.symlink_to(os.fsdecode(content))
    else:
        path.write_bytes(content)
    return State.digested(path.lstat(), str(path))._replace(mode=mode & 0o777)


def _write(directory: Path, change_set: ChangeSet) -> None:
    trees = sorted({change.tree for change in change_set.changes})
    manifest = {"format": FORMAT, **change_set._replace(trees=trees)._asdict()}
    for name, text in (("manifest.json", json.dumps(manifest)), (_MARKER, "")):
        (directory / "new").write_text(text)
        (directory / "new").replace(directory / name)
