"""Whether git tracks a file. A tool can write the index, so an entry alone proves nothing."""

import hashlib
import os
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from glob import escape, glob

from sandboxd.base.pathnames import ancestors
from sandboxd.policy import git_index
from sandboxd.sandbox.mounts.user_files import UserFiles, read_text


def is_tracked(path: str, content: bytes | None, files: UserFiles, was_tracked: bool) -> bool:
    """An entry counts once it has had the file's hash, or was in an index that no tool wrote."""
    index, name, is_own = _index_of(path, files)
    stamp = files.host_fs.stamp(index) if index else None
    blob = _entries(index, stamp).get(name) if stamp else None
    if not blob:
        return False
    is_users = is_own and not files.writable.may_have_written(index)
    return was_tracked or is_users or _has_hash(content, blob)


def _index_of(path: str, files: UserFiles) -> tuple[str, bytes, bool]:
    for root in ancestors(path):
        if files.host_fs.lstat(git := f"{root}/.git"):
            named = files.host_fs.head(git).removeprefix("gitdir: ").strip()
            index = files.host_fs.resolve(os.path.join(root, named or ".git", "index"))
            # Or a tool could point at an old index of some other repository.
            is_own = not (index.links or (named and files.writable.may_have_written(git)))
            return index.path, os.fsencode(path[len(root) + 1 :]), is_own
    return "", b"", False


@lru_cache(maxsize=8)
def _entries(index: str, _stamp: Hashable) -> dict[bytes, bytes]:
    """The hash of each name. A split index keeps most of them in another file."""
    found = {}
    for path in (*glob(f"{escape(os.path.dirname(index))}/sharedindex.*")[:8], index):
        with suppress(ValueError):
            for entry in git_index.entries(os.fsencode(read_text(path, git_index.MAX_BYTES) or "")):
                found[entry.name] = entry.blob
    return found


def _has_hash(content: bytes | None, blob: bytes) -> bool:
    digest = hashlib.sha256 if len(blob) == 32 else hashlib.sha1
    forms = () if content is None else (content, content.replace(b"\r\n", b"\n"))
    return any(digest(b"blob %d\0%b" % (len(one), one)).digest() == blob for one in forms)
