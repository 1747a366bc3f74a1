"""Lets a tool use the user's caches without changing them.

Each is an overlay: the user's at the bottom, what earlier calls wrote above it, and a draft on top.
Two overlays cannot share a top layer, so a draft is moved down when its sandbox has ended.
"""

import asyncio
import logging
import os
import secrets
import shutil
import stat
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from dataclasses import dataclass, field, replace
from pathlib import Path

import anyio
from cachetools import LRUCache

from sandboxd.base.errors import HostError
from sandboxd.base.pathnames import is_within
from sandboxd.changes.store import ChangeStore, remove
from sandboxd.launcher import linux
from sandboxd.launcher.spec import LAYERS, LaunchSpec
from sandboxd.sandbox.backend import Interrupted, SandboxHandles
from sandboxd.sandbox.mounts.host_snapshot import machine_mounts
from sandboxd.sandbox.mounts.table import Entry
from sandboxd.sandbox.mounts.user_setup import LayeredCache
from sandboxd.sandbox.native import launch_spec
from sandboxd.sandbox.native.builder import Launch

_log = logging.getLogger(__name__)

_OPAQUE = "user.overlay.opaque"
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_SPARE = 64
# Comparing with the user's files is done before each call, or if that is slow, 1% of the time.
_CHEAP_SECONDS, _CHECK_SHARE = 0.005, 100


@dataclass(frozen=True)
class Build:
    """Builds a sandbox, in two steps so that the first need not be repeated."""

    encode: Callable[[LaunchSpec], Launch]
    start: Callable[[Launch], AbstractAsyncContextManager[SandboxHandles]]

    def __call__(self, launch: LaunchSpec) -> AbstractAsyncContextManager[SandboxHandles]:
        return self.start(self.encode(launch))


@dataclass(eq=False)
class _Draft:
    directory: Path
    caches: Sequence[LayeredCache]
    launch: LaunchSpec | None = None  # what `payload` was made from
    payload: Launch | None = None
    done: asyncio.Event = field(default_factory=asyncio.Event)

    def has_writes(self) -> bool:
        with suppress(FileNotFoundError):
            return any(os.listdir(f"{self.directory}/{n}") for n in range(len(self.caches)))
        return True  # it is being moved


class LayeredCaches:
    def __init__(self) -> None:
        self._ended: set[_Draft] = set()
        self._spare: list[_Draft] = []
        self._next_check: LRUCache[tuple[str, ...], float] = LRUCache(256)
        self._unusable: dict[str, str] = {}  # and why, for as long as the machine has `_mounts`
        self._mounts = machine_mounts()
        self._moving = anyio.CapacityLimiter(1)

    async def settle(self, caches: Sequence[LayeredCache]) -> None:
        """Before a call: it must see what the last one wrote, and what the user has since."""
        kept = _kept(caches)
        for draft in [one for one in self._ended if _kept(one.caches) == kept]:
            with suppress(OSError):
                if draft.has_writes():
                    await draft.done.wait()
        is_due = time.monotonic() >= self._next_check.get(kept, 0)
        if is_due and (written := [cache for cache in caches if _has_changing_files(cache)]):
            took = await anyio.to_thread.run_sync(_drop_outdated, written, limiter=self._moving)
            if took > _CHEAP_SECONDS:
                self._next_check[kept] = time.monotonic() + took * _CHECK_SHARE

    @asynccontextmanager
    async def build(
        self,
        build: Build,
        launch: LaunchSpec,
        caches: Sequence[LayeredCache],
        store: ChangeStore,
        failed_once: frozenset[str] = frozenset(),
    ) -> AsyncIterator[SandboxHandles]:
        """Where the machine cannot overlay one of them, the tool has only its private cache.

        That takes two failures in a row, since a change during the mount can cause one.
        """
        if self._mounts is not (mounts := machine_mounts()):
            self._mounts, self._unusable = mounts, {}
        usable = [cache for cache in caches if cache.target not in self._unusable]
        missing = {c.target: self._unusable[c.target] for c in caches if c not in usable}
        draft = self._draft(usable, store)
        if not draft.payload or draft.launch is not launch or missing:
            bare = without_caches(launch, [cache for cache in caches if cache not in usable])
            draft.launch, draft.payload = launch, build.encode(_layered(bare, draft, store))
        try:
            async with AsyncExitStack() as stack:
                try:
                    handles = await stack.enter_async_context(build.start(draft.payload))
                except HostError as error:
                    failed = _blamed(error, usable, store)
                    if not failed or isinstance(error, Interrupted):
                        raise
                    if failed <= failed_once:
                        self._unusable |= {target: _obstacle(target, error) for target in failed}
                        _log.warning("sandboxes will do without the user's cache: %s", error)
                    handles = await stack.enter_async_context(
                        self.build(build, launch, caches, store, failed_once | failed)
                    )
                    yield handles
                else:
                    yield replace(
                        handles, missing_caches=missing, released=lambda: self._note_end(draft)
                    )
        finally:
            with anyio.CancelScope(shield=True):
                reuse = bool(_kept(usable)) and len(self._spare) < _MAX_SPARE
                if await anyio.to_thread.run_sync(_keep, draft, reuse, limiter=self._moving):
                    self._spare.append(draft)
            draft.done.set()
            self._ended.discard(draft)

    def _draft(self, caches: Sequence[LayeredCache], store: ChangeStore) -> _Draft:
        """Making and removing the directories would cost more than all else in a short call."""
        for spare in self._spare:
            if _kept(spare.caches) == _kept(caches):
                self._spare.remove(spare)
                if spare.directory.exists():
                    return _Draft(spare.directory, caches, spare.launch, spare.payload)
                break
        directory = store.create_layers([cache.target for cache in caches], 0).directory
        for number in range(len(caches)):
            (directory / f"{number}.kept").mkdir()
        return _Draft(directory, caches)

    def _note_end(self, draft: _Draft) -> None:
        if not draft.done.is_set():
            self._ended.add(draft)


def _blamed(error: HostError, caches: Sequence[LayeredCache], store: ChangeStore) -> set[str]:
    """All of them, if the directory of their top layers cannot be mounted."""
    is_all = f"{os.path.realpath(store.directory)}: " in str(error)
    return {cache.target for cache in caches if is_all or cache.target in str(error)}


def _obstacle(target: str, error: HostError) -> str:
    """The kernel gives the same error for a mount beneath the cache as for an unfit top layer."""
    for place, _ in machine_mounts():
        if place != target and is_within(place, target):
            return f"it cannot be overlaid with {place} mounted beneath it; unmount that"
    if "idmapped" in str(error) and target in str(error):
        return "a root daemon cannot overlay files without idmapped mounts; run it as their owner"
    return (
        "the state directory cannot hold an overlay; move it to a local file system with xattrs, "
        "and point XDG_STATE_HOME or SANDBOXD_HOME there"
    )


def _kept(caches: Sequence[LayeredCache]) -> tuple[str, ...]:
    return tuple(str(cache.kept.source) for cache in caches if cache.kept)


def without_caches(launch: LaunchSpec, caches: Sequence[LayeredCache]) -> LaunchSpec:
    binds = [
        b for b in launch["binds"] if not any(is_within(b["target"], c.target) for c in caches)
    ]
    for kept in (cache.kept for cache in caches if cache.kept):
        binds.append(launch_spec.bind(replace(kept, access="write"), launch["user"]))
    return launch | {"binds": binds}


def _layered(launch: LaunchSpec, draft: _Draft, store: ChangeStore) -> LaunchSpec:
    user, binds, directories = launch["user"], list(launch["binds"]), launch["directories"]
    if draft.caches and LAYERS not in directories:
        source = os.path.realpath(store.directory)
        layers = Entry(LAYERS, "write", "kept by sandboxd", os.stat(source), source, as_owner=True)
        binds.insert(0, launch_spec.bind(layers, user))
        directories = [LAYERS, *directories]
    for number, cache in enumerate(draft.caches):
        top = f"{LAYERS}/{draft.directory.relative_to(store.directory)}/{number}"
        lower = ""
        if cache.kept:
            # Mounted, and not named, since a tool can put a link where that directory is.
            binds.insert(1, launch_spec.bind(replace(cache.kept, target=f"{top}.kept"), user))
            lower = f".{top}.kept:"
        options = f"userxattr,volatile,upperdir=.{top},workdir=.{top}.work,lowerdir={lower}"
        for index, bind in enumerate(binds):
            if bind["target"] == cache.target:
                binds[index] = bind | {"access": "write", "overlay": options}
            elif bind["origin"] == "blank" and is_within(bind["target"], cache.target):
                binds[index] = bind | {"identity": None}  # an overlay has device numbers of its own
    return launch | {"binds": binds, "directories": directories}


def _keep(draft: _Draft, reuse: bool) -> bool:
    """Returns whether the draft is as new again. If not, it is gone."""
    directory = draft.directory.resolve()
    for number, cache in enumerate(draft.caches):
        top = f"{directory}/{number}"
        try:
            os.chmod(top, 0o755)
            if cache.kept and os.listdir(top):
                reuse = False
                with _opened(top) as upper, _opened(str(cache.kept.source)) as kept:
                    _move_down(upper, kept, cache.target, draft.directory)
        except (OSError, RecursionError) as error:
            _log.warning("cannot keep what was written to %s: %s", cache.target, error)
            reuse = False
        try:  # the mark that a `volatile` overlay leaves, which would refuse the next mount
            os.chmod(f"{top}.work/work", stat.S_IRWXU)
            os.unlink(f"{top}.work/work/incompat/volatile/dirty")
            os.rmdir(f"{top}.work/work/incompat/volatile")
            os.rmdir(f"{top}.work/work/incompat")
        except OSError:
            reuse = False
    if not reuse:
        with suppress(RecursionError):
            shutil.rmtree(directory, ignore_errors=True)
        remove(directory)
    return reuse


def _move_down(upper: int, kept: int, users: str, trash: Path) -> None:
    """A tool may be changing `kept`, so no link is followed. The user's files cannot be deleted."""
    for name in os.listdir(upper):
        mode, old = _mode(upper, name), _mode(kept, name)
        is_directory = stat.S_ISDIR(mode)
        is_new = not is_directory or _take_opaque_mark(upper, name)
        if old and (is_new or not stat.S_ISDIR(old)) and (is_directory or not stat.S_ISREG(old)):
            _open_up(kept, name)
            os.rename(name, trash / secrets.token_hex(8), src_dir_fd=kept)
            old = 0
        if stat.S_ISCHR(mode):  # how an overlay notes a deletion
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=kept)
        elif is_directory and (old or os.path.isdir(f"{users}/{name}")):
            if not old:
                os.mkdir(name, dir_fd=kept)
            _open_up(kept, name)
            with _opened(name, upper) as inner, _opened(name, kept) as inner_kept:
                _move_down(inner, inner_kept, f"{users}/{name}", trash)
        else:
            os.rename(name, name, src_dir_fd=upper, dst_dir_fd=kept)


def _take_opaque_mark(parent: int, name: str) -> bool:
    """A directory has it if it was removed and made again."""
    _open_up(parent, name)
    with suppress(OSError):
        os.removexattr(f"/proc/self/fd/{parent}/{name}", _OPAQUE, follow_symlinks=False)
        return True
    return False


def _has_changing_files(cache: LayeredCache) -> bool:
    for part in cache.changing if cache.kept else ():
        path = f"{cache.kept and cache.kept.source}/{part}"
        with suppress(OSError):
            if os.listdir(path) if part == "." else os.access(path, os.F_OK):
                return True
    return False


def _drop_outdated(caches: Sequence[LayeredCache]) -> float:
    """Returns the CPU time that it took."""
    began = time.thread_time()
    for cache in caches:
        for part in cache.changing if cache.kept else ():
            directory, name = os.path.split(part)
            source = os.path.normpath(f"{cache.kept and cache.kept.source}/{directory}")
            with suppress(OSError, RecursionError), _opened(source) as kept:
                _drop_if_older(kept, name, f"{cache.target}/{part}")
    return time.thread_time() - began


def _drop_if_older(parent: int, name: str, users: str) -> None:
    own = os.lstat(name, dir_fd=parent)
    if stat.S_ISDIR(own.st_mode):
        with _opened(name, parent) as directory:
            for inner in set(os.listdir(directory)).intersection(os.listdir(users)):
                with suppress(OSError):
                    _drop_if_older(directory, inner, f"{users}/{inner}")
    elif os.lstat(users).st_ctime_ns > own.st_ctime_ns:
        os.unlink(name, dir_fd=parent)


def _mode(parent: int, name: str) -> int:
    try:
        return os.lstat(name, dir_fd=parent).st_mode
    except FileNotFoundError:
        return 0


def _open_up(parent: int, name: str) -> None:
    """Go makes its directories read-only, and one of those can be neither moved nor filled."""
    fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
    try:
        if stat.S_ISDIR(mode := os.fstat(fd).st_mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(f"/proc/self/fd/{fd}", stat.S_IMODE(mode) | stat.S_IRWXU)
    finally:
        os.close(fd)


@contextmanager
def _opened(path: str, parent: int | None = None) -> Iterator[int]:
    """A directory, by a path with no link in it."""
    if parent is None:
        fd = linux.openat2(linux.AT_FDCWD, path, _DIRECTORY, linux.RESOLVE_NO_SYMLINKS)
    else:
        fd = os.open(path, _DIRECTORY, dir_fd=parent)
    try:
        yield fd
    finally:
        os.close(fd)
