"""Enforces one call's time limit, and measures its usage and denials."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from sandboxd.base.report import Denial, DenialKind, Denials, Outcome, Usage
from sandboxd.egress.traffic import Traffic
from sandboxd.parsing.units import format_duration, format_size
from sandboxd.sandbox.scratch import Scratch
from sandboxd.sandbox.usage.limit_monitor import LimitMonitor, stopped_at
from sandboxd.sandbox.usage.meter import Level

# A timer that is this late shows that the daemon was paused or busy. Then it looks again.
_LATE_SECONDS, _MAX_LOOKS = 0.02, 50


class CallMeter:
    """A context manager. Its public attributes are set on leaving it, however it is left."""

    outcome: Outcome | None  # the limit that ended the sandbox, if one did
    reason: str | None
    usage: Usage
    denials: tuple[Denial, ...]
    traffic: Traffic

    def __init__(
        self,
        monitor: LimitMonitor,
        scratch: Scratch,
        denials: Denials,
        finish_call: Callable[[], Traffic],
        timeout: float | None,
    ) -> None:
        self._monitor, self._scratch, self._denials = monitor, scratch, denials
        self._finish_call = finish_call
        self._timeout = monitor.limits.time if timeout is None else timeout
        self._loop = asyncio.get_running_loop()
        self._highest: Level | None = None
        self._was_full = False
        # Gets the reason. If it is set, it stops the call, and the sandbox lives on.
        self.on_timeout: Callable[[str], None] | None = None
        self._pauses, self._time_left, self._open = 0, self._timeout, False

    def __enter__(self) -> Self:
        self._first = self._monitor.mark()
        self._joined_late = self._monitor.running
        self._note_level(self._monitor.level())
        self._monitor.watchers.add(self._note_level)
        self._timer = self._loop.call_later(self._timeout, self._time_is_up)
        self._open, self._began = True, time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        wall, self._open = time.perf_counter() - self._began, False
        self._timer.cancel()
        self._monitor.watchers.discard(self._note_level)
        self._note_level(self._monitor.level())
        first, last = self._first, self._monitor.mark()
        memory, processes = self._highest or (None, None)
        self.traffic = self._finish_call()
        self.usage = Usage(
            wall_ms=round(wall * 1000, 3),
            cpu_ms=round(max(0, last.cpu_seconds - first.cpu_seconds) * 1000, 3),
            peak_memory_bytes=self._peak(first.peak_memory, last.peak_memory, memory),
            peak_processes=self._peak(first.peak_processes, last.peak_processes, processes),
            scratch_bytes=self._scratch.used_bytes(),
            written_bytes=last.written_bytes and last.written_bytes - (first.written_bytes or 0),
            net_sent_bytes=self.traffic.sent_bytes,
            net_received_bytes=self.traffic.received_bytes,
        )
        limits = self._monitor.limits
        if last.forks_refused > first.forks_refused:
            self._reached("processes", f"{limits.processes} processes and threads")
        if self._was_full or self._scratch.is_full():
            self._reached("scratch", f"{format_size(limits.scratch)} in /scratch and /tmp")
        self.outcome, self.reason = self._monitor.outcome, self._monitor.reason
        self.denials = self._denials.drain()

    def so_far(self) -> Usage:
        """As of the last sample. Empty unless the call is running."""
        if not self._open:
            return Usage()
        memory, processes = self._highest or (None, None)
        cpu = max(0, self._monitor.cpu_seconds - self._first.cpu_seconds)
        wall = time.perf_counter() - self._began
        return Usage(wall * 1000, cpu * 1000, peak_memory_bytes=memory, peak_processes=processes)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the clock of the time limit, as while a person answers a question."""
        if not self._pauses:
            self._time_left = self._timer.when() - self._loop.time()
            self._timer.cancel()
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if self._open and not self._pauses:
                self._timer = self._loop.call_later(self._time_left, self._time_is_up)

    def _note_level(self, level: Level | None) -> None:
        if level and level.processes:
            self._highest = Level(*map(max, level, self._highest or level))
            self._was_full |= self._scratch.is_full()

    def _peak(self, before: int | None, after: int | None, sampled: int | None) -> int | None:
        """The kernel's peak covers the sandbox's whole life, which may hold earlier calls."""
        ours = after if not self._joined_late or (after or 0) > (before or 0) else None
        return max(ours or 0, sampled or 0) or None

    def _time_is_up(self, looks: int = 0, output: int | None = None) -> None:
        """The tool's exit or reply may have come in time and be unread, so that is read first."""
        is_late = self._loop.time() - self._timer.when() > _LATE_SECONDS
        is_flowing = output not in (None, self._monitor.output_bytes())
        if not looks or ((is_late or is_flowing) and looks < _MAX_LOOKS):
            seen = self._monitor.output_bytes() if is_late or is_flowing else None
            self._timer = self._loop.call_later(_LATE_SECONDS, self._time_is_up, looks + 1, seen)
            return
        limit = format_duration(self._timeout)
        reason = f"stopped after {limit}, the time-out that was asked for"
        if self._timeout == self._monitor.limits.time:
            reason = stopped_at(f"time limit of {limit}", "time")
        if self.on_timeout:
            self.on_timeout(reason)
        elif self._monitor.running:
            self._monitor.end(Outcome.TIMEOUT, reason)

    def _reached(self, setting: str, limit: str) -> None:
        hint = f"a call may have {limit}; to allow more, raise limits.{setting} in the profile"
        self._denials.add(DenialKind.LIMIT, setting, hint)
