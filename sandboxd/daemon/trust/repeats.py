"""Runs a call that has an idempotency key once, and gives each repeat the first result."""

import json
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from sandboxd.daemon.trust.case import Case
from sandboxd.errors import BusyError, HostError
from sandboxd.policy import idempotency
from sandboxd.policy.arguments import ArgumentError
from sandboxd.report import Outcome
from sandboxd.store.results import First, ResultStore, Slot
from sandboxd.tools.tool import Result
from sandboxd.tools.turns import Turns

log = logging.getLogger(__name__)

_MAX_WAITING = 64
# Part of the stored format.
_STORED = ("outcome", "body", "error", "exit_code", "reason")


class Repeats:
    def __init__(self, directory: Path) -> None:
        self.store = ResultStore(directory)
        self._turns = Turns()

    @asynccontextmanager
    async def turn(self, case: Case) -> AsyncIterator[None]:
        """Waits for any call with the same key. A repeat then has `replay_of` and its result."""
        if not (slot := _slot(case)):
            yield
            return
        if self._turns.waiting(key := (slot.client, slot.key)) >= _MAX_WAITING:
            raise BusyError(f"{_MAX_WAITING} repeats of this call already wait for its result")
        async with self._turns.take(key):
            if first := await run_sync(self.store.first, slot):
                _replay(case, first)
            try:
                yield
            finally:
                if case.claimed:
                    with anyio.CancelScope(shield=True):
                        await run_sync(self._settle, case, slot)

    async def claim(self, case: Case) -> None:
        """On disk before the tool starts, so that no crash lets it start twice."""
        if slot := _slot(case):
            await run_sync(self.store.claim, slot, case.call.id, case.settings.idempotency.expires)
            case.claimed = True

    def _settle(self, case: Case, slot: Slot) -> None:
        """A call that was cut short keeps its key, and no result."""
        result = case.result
        try:
            if case.call.enforced is None:  # it never reached a sandbox
                self.store.release(slot)
            elif result.outcome not in (Outcome.CANCELLED, Outcome.SANDBOX_ERROR):
                stored = {name: getattr(result, name) for name in _STORED}
                content = json.dumps(stored | {"received": case.received}).encode()
                self.store.finish(slot, content, case.settings.idempotency.expires)
        except HostError as error:
            log.warning("a repeat of call %s will be reported as unknown: %s", case.call.id, error)


def _slot(case: Case) -> Slot | None:
    call, subject = case.call, case.subject
    if not subject or subject.kind != "tool":
        return None
    key = idempotency.key_of(case.settings.idempotency, subject, call.arguments, call.meta)
    if key is None:
        return None
    project = case.profile and case.profile.project
    request = idempotency.digest(subject.name, call.arguments, project)
    return Slot(call.caller.client, key, request)


def _replay(case: Case, first: First) -> None:
    if not first.same_request:
        named = " and ".join(case.settings.idempotency.arguments) or "idempotency key"
        raise ArgumentError(
            f"call {first.call_id} had the same {named} but another tool, project or arguments, "
            f"so this one was not run; repeat that call exactly, or use a new {named}"
        )
    case.replay_of = first.call_id
    if first.result is None:
        case.result = Result(
            Outcome.UNKNOWN,
            reason=f"this repeats call {first.call_id}, which was interrupted and may or may not "
            "have taken effect; it was not run again. Ask the user to check what happened",
        )
        return
    stored = json.loads(first.result)
    case.received = stored.pop("received")
    case.result = Result(Outcome(stored.pop("outcome")), **stored)
