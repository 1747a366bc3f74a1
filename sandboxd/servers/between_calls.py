"""Measures what an instance or a lasting shell does between calls, for the audit record."""

import asyncio
import math
from collections.abc import Callable

from anyio.abc import TaskGroup

from sandboxd.base.report import Denial, Outcome
from sandboxd.call.result import Result
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.usage.call_meter import CallMeter
from sandboxd.servers.activity import ActivityLog, Owner

# Seconds until traffic goes on record. It doubles with each entry, to bound a chatty server's.
_SOONEST, _LATEST = 1.0, 600.0


class BetweenCalls:
    def __init__(
        self, owner: Owner, sandbox: Sandbox, activity: ActivityLog, tasks: TaskGroup
    ) -> None:
        self._owner, self._sandbox, self._activity, self._tasks = owner, sandbox, activity, tasks
        self.redact: Callable[[str], str] = owner.snapshot.egress.scrub  # then the last call's
        self._meter: CallMeter | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._interval = _SOONEST

    def begin(self) -> None:
        if self._owner.has_effects and not self._meter:
            self._meter = self._sandbox.meter(math.inf).__enter__()
            self._look_later()

    def end(self, failure: str | None = None, held: tuple[Denial, ...] = ()) -> Result:
        """Records the time since `begin`, if anything happened in it."""
        meter, self._meter = self._meter, None
        if self._timer:
            self._timer.cancel()
        if not meter:
            return Result(Outcome.OK)
        meter.__exit__()
        outcome = meter.outcome or (Outcome.FAILED if failure else Outcome.OK)
        result = Result(outcome, reason=meter.reason or failure, denials=held)
        result = result.measured(self._sandbox, meter)
        if result.reason or result.hosts or result.denials or result.usage.written_bytes:
            self._tasks.start_soon(self._activity.add, self._owner, result, self.redact)
        return result

    def _look_later(self) -> None:
        if self._owner.profile.network.is_enabled:
            self._timer = asyncio.get_running_loop().call_later(self._interval, self._look)

    def _look(self) -> None:
        if self._sandbox.gateway.has_traffic:
            self._interval = min(2 * self._interval, _LATEST)
            self.end()
            self.begin()
        else:
            self._look_later()
