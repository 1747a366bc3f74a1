"""Samples a running sandbox, and kills it at the limits that the kernel does not enforce."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import anyio

from sandboxd.base.report import Outcome
from sandboxd.changes.store import UpperLayers
from sandboxd.parsing.units import format_duration, format_size
from sandboxd.policy.profile import Limits
from sandboxd.sandbox.backend import SandboxHandles
from sandboxd.sandbox.syscalls.seccomp import Attempt
from sandboxd.sandbox.usage.disks import DiskWatch
from sandboxd.sandbox.usage.meter import Level, Reading

# Seconds between looks. They grow longer while a sandbox is quiet, or safe in a cgroup.
_SHORTEST, _LONGEST_UNGUARDED, _LONGEST = 0.02, 0.2, 2.0
# The least time between looks at a nearly full disk: while it is written to, in a call, and else.
_WHILE_WRITING, _IN_A_CALL, _BETWEEN_CALLS = 0.002, 0.01, 0.1
_CORES = os.cpu_count() or 1
_EXEC_SLACK = 2 << 20  # what a parked process may still touch before it runs the tool


class ExitReport(NamedTuple):
    """What PID 1 says once every other process is dead."""

    code: int
    cpu_microseconds: int
    rss_kib: int
    left_behind: int
    blocks_written: int | None = None  # of 512 bytes

    @classmethod
    def parse(cls, packet: bytes) -> "ExitReport | None":
        kind, *numbers = packet.split(b" ")
        with suppress(TypeError, ValueError):
            return cls(*map(int, numbers)) if kind == b"exit" else None
        return None


class LimitMonitor:
    def __init__(self, handles: SandboxHandles, limits: Limits, kill: Callable[[], None]) -> None:
        self._handles, self._meter, self._kill = handles, handles.meter, kill
        self.limits = limits
        self.outcome: Outcome | None = None
        self.reason: str | None = None
        self.watchers: set[Callable[[Level], None]] = set()  # one for each call in progress
        self.running = False
        self._exit_report: ExitReport | None = None
        self._last = self._meter.read() if self._meter.enforces else Reading(0)
        self._cpu_mark = self._last.cpu_seconds
        self._timer: asyncio.TimerHandle | None = None
        self._interval = _SHORTEST
        self.started = False
        self._disks: DiskWatch | None = None
        self._disk_timer: asyncio.TimerHandle | None = None
        if handles.disks and handles.proc is not None:
            self._disks = DiskWatch(handles.proc, handles.disks)

    def start(self) -> None:
        self.running = self.started = True
        self._sample_in(_SHORTEST)
        if self._disks:
            self._disks.start()
            self._watch_disks(self._disks)

    def stop(self, exit_report: ExitReport | None = None) -> None:
        self.running, self._exit_report = False, self._exit_report or exit_report
        for timer in filter(None, (self._timer, self._disk_timer)):
            timer.cancel()

    def mark(self) -> Reading:
        """A call begins or ends here. CPU time is limited from one mark to the next."""
        if self.started:
            self._last = self._read()
            self._cpu_mark = self._last.cpu_seconds
            if self._disks:
                blocks = self._exit_report.blocks_written if self._exit_report else None
                written = self._disks.mark(not self.running, blocks and blocks * 512)
                self._last = self._last._replace(written_bytes=written)
            if self._last.oom_kills:
                self._out_of_memory()
        if self.running:
            self._sample_in(_SHORTEST)
            if self._disks:
                self._watch_disks(self._disks, soon=True)
        return self._last

    @property
    def cpu_seconds(self) -> float:
        return self._last.cpu_seconds

    def level(self) -> Level | None:
        return self._meter.level() if self.running else None

    def output_bytes(self) -> int:
        return self._handles.streams.stdout.received_bytes

    def stops_at(self, attempt: Attempt) -> bool:
        """Ends the sandbox if this `fallocate` would fill a disk. It must then not go on."""
        if not self._disks:
            return False
        if reason := self._disks.check_fallocate(attempt.pid, *attempt.arguments[:4]):
            self.end(Outcome.FAILED, reason)
        else:
            self._watch_disks(self._disks, soon=True)
        return bool(reason)

    def end(self, outcome: Outcome, reason: str) -> None:
        if self.outcome is None:
            self.outcome, self.reason = outcome, reason
        self._kill()

    async def watch_draft(self, draft: UpperLayers) -> None:
        """It lies on the machine's disk, where nothing else bounds it."""
        while self.running:
            await anyio.sleep(_LONGEST_UNGUARDED if self.watchers else _LONGEST)
            too_large = await anyio.to_thread.run_sync(draft.is_too_large)
            if too_large and self.running:
                self.end(Outcome.FAILED, f"stopped for its writes, as {draft.too_large()}")

    def _read(self) -> Reading:
        reading, exit_report, parked = self._meter.read(), self._exit_report, self._handles
        if exit_report is None:
            return reading
        # The kernel's sums for the reaped are exact, but a size starts from that of PID 1.
        rss, inherited = exit_report.rss_kib * 1024, parked.parked_rss_bytes
        if reading.peak_memory is None and rss > (inherited and inherited + _EXEC_SLACK):
            reading = reading._replace(peak_memory=rss)
        if self._meter.enforces:
            return reading
        processes = exit_report.left_behind + 1
        return reading._replace(
            cpu_seconds=max(reading.cpu_seconds, exit_report.cpu_microseconds / 1e6),
            peak_processes=processes if exit_report.left_behind else None,
            forks_refused=reading.forks_refused + (processes >= self.limits.processes > 1),
        )

    def _sample(self) -> None:
        level, reading, scratch = self._meter.level(), self._read(), self._handles.scratch
        for watcher in self.watchers:
            watcher(level)
        cpu_left = self.limits.cpu_time - (reading.cpu_seconds - self._cpu_mark)
        if reading.oom_kills or (not self._meter.enforces and level.memory > self.limits.memory):
            self._out_of_memory()
        elif not scratch.is_capped and scratch.used_bytes() > self.limits.scratch:
            limit = format_size(self.limits.scratch)
            self.end(
                Outcome.FAILED, stopped_at(f"limit of {limit} in /scratch and /tmp", "scratch")
            )
        elif cpu_left <= 0:
            limit = format_duration(self.limits.cpu_time)
            self.end(Outcome.CPU_LIMIT, stopped_at(f"CPU time limit of {limit}", "cpu_time"))
        else:
            busy, self._last = reading.cpu_seconds > self._last.cpu_seconds, reading
            unguarded = not self._meter.enforces
            longest = _LONGEST_UNGUARDED if unguarded and self.watchers else _LONGEST
            interval = _SHORTEST if busy and unguarded else min(self._interval * 1.5, longest)
            self._sample_in(max(_SHORTEST, min(interval, cpu_left / _CORES)))

    def _sample_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._interval = seconds
        self._timer = asyncio.get_running_loop().call_later(seconds, self._sample)

    def _watch_disks(self, disks: DiskWatch, soon: bool = False) -> None:
        idle = _IN_A_CALL if self.watchers else _BETWEEN_CALLS
        spare = 0 if soon else min(disks.seconds_to_spare(), _LONGEST)
        seconds = max(_WHILE_WRITING if disks.is_writing else idle, spare)
        loop = asyncio.get_running_loop()
        if self._disk_timer:  # a look that is due is never put off
            seconds = min(seconds, self._disk_timer.when() - loop.time())
            self._disk_timer.cancel()
        self._disk_timer = loop.call_later(seconds, self._check_disks, disks)

    def _check_disks(self, disks: DiskWatch) -> None:
        self._disk_timer = None
        if reason := disks.check():
            self.end(Outcome.FAILED, reason)
        else:
            self._watch_disks(disks)

    def _out_of_memory(self) -> None:
        limit = format_size(self.limits.memory)
        self.end(Outcome.OUT_OF_MEMORY, stopped_at(f"memory limit of {limit}", "memory"))


def stopped_at(limit: str, setting: str) -> str:
    return f"stopped at the {limit}; to allow more, raise limits.{setting} in the profile"
