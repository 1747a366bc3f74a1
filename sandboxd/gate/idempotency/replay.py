"""Runs a call that has an idempotency key once, and gives each repeat the first result."""

import json
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from anyio.to_thread import run_sync

from sandboxd.base.errors import BusyError, DeniedError, HostError
from sandboxd.base.keyed_locks import KeyedLocks
from sandboxd.base.report import Outcome
from sandboxd.call.request import Call
from sandboxd.call.result import Result
from sandboxd.config.sections.gate import Idempotency
from sandboxd.gate import remote_callers
from sandboxd.gate.authorization import Authorization
from sandboxd.gate.idempotency.keys import digest, key_of
from sandboxd.gate.idempotency.store import FirstCall, ResultStore, Slot
from sandboxd.parsing.arguments import ArgumentError

log = logging.getLogger(__name__)

_MAX_WAITING = 64
# Part of the stored format.
_STORED = ("outcome", "body", "error", "exit_code", "reason", "received")


class LockedKey:
    """A call's idempotency key, while no other call can use it."""

    def __init__(self, store: ResultStore, slot: Slot, call_id: str, settings: Idempotency) -> None:
        self._store, self._slot, self._call_id, self._settings = store, slot, call_id, settings

    async def replay(self) -> Result | None:
        """The first call's result, if this one repeats it. Raises ArgumentError."""
        first = await run_sync(self._store.first, self._slot)
        return self._result_of(first) if first else None

    @asynccontextmanager
    async def claimed(self) -> AsyncIterator[None]:
        """On disk before the tool starts, so that no crash lets it start twice.

        The key is free again if the block fails.
        """
        await run_sync(self._store.claim, self._slot, self._call_id, self._settings.expires)
        try:
            yield
        except Exception as error:
            await self.settle(Result.of_error(error), ran=False)
            raise

    async def settle(self, result: Result, *, ran: bool) -> None:
        """A call that was cut short keeps its key, and no result."""
        try:
            if not ran or result.unsent:
                await run_sync(self._store.release, self._slot)
            elif result.outcome not in (Outcome.CANCELLED, Outcome.SANDBOX_ERROR):
                content = json.dumps({name: getattr(result, name) for name in _STORED}).encode()
                await run_sync(self._store.finish, self._slot, content, self._settings.expires)
        except HostError as error:
            log.warning("a repeat of call %s will be reported as unknown: %s", self._call_id, error)

    def _result_of(self, first: FirstCall) -> Result:
        if not first.same_request:
            named = " and ".join(self._settings.arguments) or "idempotency key"
            raise ArgumentError(
                f"call {first.call_id} had the same {named} but another tool, project or "
                "arguments, so this one was not run; repeat that call exactly, or use a new "
                + named
            )
        if first.result is None:
            return Result(
                Outcome.UNKNOWN,
                reason=f"this repeats call {first.call_id}, which was interrupted and may or may "
                "not have taken effect; it was not run again. Ask the user to check what happened",
                replay_of=first.call_id,
            )
        stored = json.loads(first.result)
        return Result(Outcome(stored.pop("outcome")), replay_of=first.call_id, **stored)


class IdempotencyKeys:
    def __init__(self, directory: Path) -> None:
        self.store = ResultStore(directory)
        self._locks = KeyedLocks()

    @asynccontextmanager
    async def lock(self, call: Call, authz: Authorization) -> AsyncIterator[LockedKey | None]:
        """Waits for any call with the same key. None if this call has no key."""
        subject, settings = authz.subject, authz.tool.settings.idempotency
        is_tool = subject.kind == "tool"
        key = key_of(settings, subject, call.arguments, call.meta) if is_tool else None
        if key is None:
            yield None
            return
        if remote_callers.is_one_of_several(call):
            raise DeniedError(
                "nothing was run: the call has an idempotency key, and a repeat could reach a "
                "daemon that does not know it. If only one daemon has this address, set "
                "only_daemon = true in its [listen]; otherwise call without a key"
            )
        request = digest(subject.name, call.arguments, authz.require_allowed().project)
        if (lock := self._locks[call.caller.client, key]).waiting >= _MAX_WAITING:
            raise BusyError(f"{_MAX_WAITING} repeats of this call already wait for its result")
        async with lock:
            yield LockedKey(self.store, Slot(call.caller.client, key, request), call.id, settings)
