"""Runs a call whose writes are held back, and keeps them as a change set."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import anyio

from sandboxd.base.errors import RequestError
from sandboxd.base.paths import Dirs
from sandboxd.base.report import Changes, Outcome
from sandboxd.call.request import Call, Permit
from sandboxd.call.result import Result
from sandboxd.call.tool import Tool
from sandboxd.changes.model import ChangeSet
from sandboxd.changes.store import ChangeStore, remove

MAX_PENDING = 128  # of one connection: each is a layer, and a mount's options fit in one page
_MAX_LISTED = 100


class HeldChanges:
    def __init__(self, dirs: Dirs, wrote: Callable[[Sequence[str]], None]) -> None:
        self._wrote, self._known = wrote, set[str]()
        self._store = ChangeStore(dirs.state)
        self._store.clear_drafts()

    async def expire(self, max_age: float) -> None:
        await anyio.to_thread.run_sync(self._store.expire, max_age)

    async def run(self, tool: Tool, call: Call, permit: Permit) -> Result:
        if not (profile := permit.profile).overlay:
            return await tool.run(call, permit)
        if tool.keeps_sandbox:
            raise RequestError('`overlay` needs a sandbox for each call; set lifetime = "call"')
        connection = call.caller.connection
        pending: list[str] = connection.state.setdefault(HeldChanges, []) if connection else []
        pending[:] = seen = self._store.pending(pending)
        if len(seen) >= MAX_PENDING:
            raise RequestError(
                f"{MAX_PENDING} change sets are pending; the user must first run "
                f"`sandboxd changes apply {seen[-1]}` or `sandboxd changes discard {seen[0]}`"
            )
        if gone := self._known - set(self._store.pending(list(self._known))):
            # Perhaps applied: a server's list of resources would show the files as they were.
            self._known -= gone
            self._wrote(profile.overlay)
        began_ns = time.time_ns()
        result = await tool.run(
            call, replace(permit, profile=replace(profile, pending=tuple(seen)))
        )
        if not (draft := result.draft):
            return result
        await draft.finished.wait()
        if result.outcome in (Outcome.CANCELLED, Outcome.SANDBOX_ERROR):
            await anyio.to_thread.run_sync(remove, draft.directory)
            return result
        about = ChangeSet(
            call.id, time.time(), call.name, call.caller.client, draft.trees, seen, []
        )
        try:
            kept = await anyio.to_thread.run_sync(self._store.keep, draft, about, began_ns)
        except (RequestError, OSError) as error:
            reason = f"the writes under `overlay` were discarded: {error}"
            body = result.body and result.body | {"isError": True}
            return replace(result, outcome=Outcome.FAILED, reason=reason, body=body)
        if not kept:
            return result
        pending.append(call.id)
        self._known.add(call.id)
        return replace(result, changes=_summary(kept))


def _summary(kept: ChangeSet) -> Changes:
    changes = kept.visible()
    created, changed, deleted = (
        tuple(change.absolute for change in changes if change.action == one)[:_MAX_LISTED]
        for one in ("created", "changed", "deleted")
    )
    return Changes(created, changed, deleted, len(changes))
