"""Periodic background work, such as expiring old records."""

import ctypes
import gc
import logging
from contextlib import suppress
from pathlib import Path

import anyio

from sandboxd.base.errors import HostError
from sandboxd.base.events import event
from sandboxd.changes.held import HeldStore
from sandboxd.daemon import logs
from sandboxd.daemon.daemon import Daemon
from sandboxd.daemon.exporter import Exporter
from sandboxd.export import cursor
from sandboxd.launcher import PACKAGE

log = logging.getLogger(__name__)

_WATCH_SECONDS = 1
_PRUNE_SECONDS = 60
# glibc keeps freed memory that lies between live blocks. musl returns it by itself.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)


async def watch(daemon: Daemon) -> None:
    exporter = Exporter(daemon)
    try:
        await _watch(daemon, exporter)
        await anyio.sleep_forever()  # the calls that are still ending are exported too
    finally:
        await exporter.stop()


async def _watch(daemon: Daemon, exporter: Exporter) -> None:
    dirs, held = daemon.dirs, HeldStore(daemon.dirs.state)
    rotation = logs.Rotation(dirs.log)
    ours = _inode(dirs.socket), _inode(dirs.lock)
    installed = _inode(code := Path(PACKAGE, "__init__.py"))
    trimmed_at = last_head = daemon.audit.head
    while not daemon.stopping.is_set():
        if _inode(code) != installed and not (daemon.slots.calls or daemon.connections.keep_any):
            log.info("sandboxd was upgraded or removed, and nothing is running")
            daemon.stop()
        if None in ours or (_inode(dirs.socket), _inode(dirs.lock)) != ours:
            log.warning("%s or its lock was removed, so no client can come here", dirs.socket)
            daemon.stop()
        if daemon.connections:  # only a connected host can be told of a change
            await daemon.live_config.refresh()
        await exporter.update()
        with suppress(OSError, ValueError):  # the next call reports a damaged store
            if held.has_marks():
                await anyio.to_thread.run_sync(held.notice_edits)
        rotation.check()
        if not daemon.slots.calls and daemon.audit.head == last_head != trimmed_at:
            trimmed_at = last_head  # calls have run, and then none for a while
            gc.collect()  # some leave cycles, and full collections are rare
            _malloc_trim(ctypes.c_size_t(0))
        last_head = daemon.audit.head
        await anyio.sleep(_WATCH_SECONDS)


async def prune(daemon: Daemon) -> None:
    while True:
        await daemon.live_config.refresh()  # a new ceiling holds even if no call has come
        snapshot = daemon.live_config.snapshot
        # A broken config or ceiling may be one that asks to keep more.
        if not (daemon.live_config.error or snapshot.ceiling_error):
            settings = snapshot.config.daemon
            exported = cursor.delivered(cursor.streams(daemon.dirs.state, snapshot.exports))
            limits = settings.audit_max_age, settings.audit_max_size, exported
            daemon.audit.writer.policy = dict(snapshot.hashes)
            try:
                # Closing the audit record ends the thread's work.
                if count := await anyio.to_thread.run_sync(
                    daemon.audit.writer.prune, *limits, abandon_on_cancel=True
                ):
                    event("pruned", events=count, audit_head=daemon.audit.head)
                await daemon.changes.expire(settings.changes_max_age)
            except (HostError, OSError) as error:
                log.warning("cannot remove old records: %s", error)
        await anyio.sleep(_PRUNE_SECONDS)


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None
