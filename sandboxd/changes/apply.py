"""Applies change sets to the real files. It follows no symlink and can resume after a crash."""

import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from sandboxd.base.errors import HostError, RequestError
from sandboxd.base.text import printable
from sandboxd.changes.model import Change, ChangeSet, State, matches
from sandboxd.changes.store import ChangeStore
from sandboxd.policy.auto_run import GIT_FILES, is_auto_run, leads_to_auto_run

_TEMPORARY = ".sandboxd-applying"
_DIRECTORY = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_NAMED_IN_A_MESSAGE = 20


def combine(sets: Sequence[ChangeSet]) -> list[Change]:
    """Merges change sets into their net changes, with each directory before its contents."""
    net: dict[str, Change] = {}
    for change in (change for one in sets for change in one.changes):
        earlier = net.get(change.absolute)
        if earlier and earlier.action and not change.action:
            continue
        if earlier and earlier.action and earlier.after != change.before:
            raise RequestError(
                f"two calls changed {printable(change.absolute)} side by side; discard one of them"
            )
        keeps = earlier and (earlier.action or earlier.after == change.before)
        net[change.absolute] = (
            change._replace(before=earlier.before) if earlier and keeps else change
        )
    return [net[path] for path in sorted(net, key=lambda path: path.split("/"))]


def auto_executed_paths(changes: Sequence[Change]) -> list[str]:
    made = {change.absolute for change in changes if change.after}

    def in_repository(change: Change) -> bool:
        """A directory of any name is a repository to git if it holds a HEAD."""
        parts = change.absolute.split("/")
        heads = ("/".join([*parts[:n], "HEAD"]) for n, p in enumerate(parts) if p in GIT_FILES)
        return any(head in made or os.path.isfile(head) for head in heads)

    def flagged(change: Change) -> bool:
        path = change.absolute
        is_on_the_way = leads_to_auto_run(path) or path.endswith("/.git")
        redirects = is_on_the_way and not _is_directory(change.after)
        return is_auto_run(path) or redirects or in_repository(change)

    return [c.absolute for c in changes if c.action and c.after and flagged(c)]


def apply(store: ChangeStore, call_id: str, allow_executed: bool) -> list[ChangeSet]:
    """Applies a change set and its parents, and returns them. Run it again after a crash."""
    with store.locked():
        sets = store.with_parents(call_id)
        changes = combine(sets)
        marker = store.directory / call_id / "applying"
        resuming = marker.exists()
        if not (allow_executed or resuming) and (flagged := auto_executed_paths(changes)):
            raise RequestError(
                f"nothing was applied, since these run outside the sandbox:\n{_list(flagged)}\n"
                "review them with `sandboxd changes show`, then add --allow-executed"
            )
        try:
            if conflicts := list(_conflicts(changes, resuming)):
                raise RequestError(
                    f"nothing was applied, since these changed on disk after the call saw "
                    f"them:\n{_list(conflicts)}\nrun the call again, or discard its changes"
                )
            marker.touch()
            _write_changes(changes, store)
        except OSError as error:
            state = "is partly applied" if marker.exists() else "was not applied"
            raise HostError(f"{error}; the change set {state}: fix that and apply again") from None
        store.forget([one.call_id for one in sets])
    return sets


def _conflicts(changes: Sequence[Change], resuming: bool) -> Iterator[str]:
    listed = {change.absolute for change in changes}
    for tree in {change.tree for change in changes}:
        if os.path.realpath(tree) != tree or not os.path.isdir(tree):
            yield tree
            return
    for change in changes:
        if change.is_existing_directory or not (change.action or _is_directory(change.before)):
            continue
        with _parent(change) as (parent, name):
            if not (matches(change.before, name, parent) or (resuming and _begun(change, parent))):
                yield change.absolute
            elif _is_directory(change.before) and not _is_directory(change.after):
                with suppress(FileNotFoundError, NotADirectoryError):  # already gone, if resuming
                    inside = (f"{change.absolute}/{n}" for n in _names(parent, name))
                    yield from (path for path in inside if path not in listed)


def _begun(change: Change, parent: int | None) -> bool:
    """Whether an interrupted `apply` explains the file's current state."""
    name = os.path.basename(change.path)
    if matches(change.after, name, parent) or matches(None, name, parent):
        return True
    assert parent is not None
    found = State.stamped(os.lstat(name, dir_fd=parent))
    if found.kind == "directory":
        return _is_directory(change.before) or _is_directory(change.after)
    # Removing another name of the same file changed its ctime.
    before = change.before.stamp.rpartition(":")[0] if change.before else None
    return found.stamp.rpartition(":")[0] == before


def _write_changes(changes: Sequence[Change], store: ChangeStore) -> None:
    for change in changes:
        if _is_directory(change.before):
            _set_mode(change, stat.S_IRWXU | (change.before.mode if change.before else 0))
    for change in reversed(changes):
        if change.before and (not change.after or change.after.kind != change.before.kind):
            _delete(change)
    for change in changes:
        if change.after and change.action:
            _create(change, change.after, f"{store.directory}/{change.content}")
    for change in reversed(changes):
        if change.after and _is_directory(change.after):
            _set_mode(change, change.after.mode)


def _delete(change: Change) -> None:
    # When resuming, each of these errors means that it is already deleted.
    done = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
    with _parent(change) as (parent, name), suppress(*done):
        if parent is not None:
            (os.rmdir if _is_directory(change.before) else os.unlink)(name, dir_fd=parent)


def _create(change: Change, after: State, content: str) -> None:
    with _parent(change) as (parent, name):
        if parent is None:
            raise FileNotFoundError(f"the directory of {printable(change.absolute)} is gone")
        if after.kind == "directory":
            with suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=parent)
                _give_to_owner(change, name, parent)
            return
        with suppress(FileNotFoundError):
            os.unlink(_TEMPORARY, dir_fd=parent)
        if after.kind == "link":
            os.symlink(os.readlink(content), _TEMPORARY, dir_fd=parent)
        else:
            fd = os.open(_TEMPORARY, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
            with open(fd, "wb") as target, open(content, "rb") as source:
                shutil.copyfileobj(source, target)
                os.fchmod(fd, after.mode)
                target.flush()
                os.fsync(fd)  # the change set's copy is about to go
        _give_to_owner(change, _TEMPORARY, parent)
        os.rename(_TEMPORARY, name, src_dir_fd=parent, dst_dir_fd=parent)


def _set_mode(change: Change, mode: int) -> None:
    with _parent(change) as (parent, name), suppress(FileNotFoundError, NotADirectoryError):
        if parent is not None:
            fd = os.open(name, _DIRECTORY, dir_fd=parent)
            try:
                if (now := stat.S_IMODE(os.fstat(fd).st_mode)) & 0o777 != mode:
                    os.chmod(f"/proc/self/fd/{fd}", now & ~0o777 | mode)
            finally:
                os.close(fd)


def _give_to_owner(change: Change, name: str, parent: int) -> None:
    if os.geteuid() == 0:
        owner = os.stat(change.tree)
        os.chown(name, owner.st_uid, owner.st_gid, dir_fd=parent, follow_symlinks=False)


@contextmanager
def _parent(change: Change) -> Iterator[tuple[int | None, str]]:
    """Opens the parent directory and yields it with the name. None if a step is no directory."""
    *parents, name = change.path.split("/")
    with ExitStack() as opened:
        directory: int | None = None
        try:
            for step in (change.tree, *parents):
                directory = os.open(step, _DIRECTORY, dir_fd=directory)
                opened.callback(os.close, directory)
        except (FileNotFoundError, NotADirectoryError):
            directory = None
        yield directory, name


def _names(parent: int | None, name: str) -> list[str]:
    if parent is None:
        return []
    fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        return os.listdir(fd)
    finally:
        os.close(fd)


def _is_directory(state: State | None) -> bool:
    return state is not None and state.kind == "directory"


def _list(paths: Sequence[str]) -> str:
    more = len(paths) - _NAMED_IN_A_MESSAGE
    lines = [*map(printable, paths[:_NAMED_IN_A_MESSAGE]), *([f"and {more} more"] * (more > 0))]
    return "\n".join(f"  {line}" for line in lines)
