"""Usage where there is no cgroup: psutil samples the sandbox's own /proc."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

from sandboxd.policy.profile import Limits
from sandboxd.sandbox.meter import Level, Reading


class Watchdog:
    layers: tuple[str, ...] = ("rlimits", "watchdog")
    enforces = False

    def __init__(self, proc: int, limits: Limits, scratch_bytes: Callable[[], int]) -> None:
        self._proc, self._limits, self._scratch_bytes = proc, limits, scratch_bytes
        self._cpu = 0.0
        self._times_full = 0

    def read(self) -> Reading:
        total = 0.0
        with self._processes() as processes:
            for process in processes:
                with suppress(psutil.Error):
                    user, system, *reaped = process.cpu_times()[:4]
                    total += sum(reaped) + (user + system if process.pid != 1 else 0)
        self._cpu = max(self._cpu, total)  # a process may be reaped between two looks
        return Reading(self._cpu, forks_refused=self._times_full)

    def level(self) -> Level:
        sizes, threads, scratch = {}, 0, self._scratch_bytes()
        with self._processes() as processes:
            for process in processes[1:]:
                with suppress(psutil.Error):
                    sizes[process] = process.memory_info().rss
                    threads += process.num_threads()
            # RSS counts a shared page once for each process. PSS is exact, but slow to read.
            for process in sizes if sum(sizes.values()) + scratch > self._limits.memory else ():
                with suppress(psutil.Error):
                    sizes[process] = process.memory_full_info().pss
        self._times_full += threads >= self._limits.processes
        return Level(sum(sizes.values()) + scratch, threads)

    @contextmanager
    def _processes(self) -> Iterator[list[psutil.Process]]:
        """PID 1 comes first. Nothing else runs while psutil is pointed away from the host."""
        host, psutil.PROCFS_PATH = psutil.PROCFS_PATH, f"/proc/self/fd/{self._proc}"
        try:
            found = []
            for pid in sorted(map(int, filter(str.isdigit, os.listdir(psutil.PROCFS_PATH)))):
                with suppress(psutil.Error):
                    found.append(psutil.Process(pid))
            yield found
        finally:
            psutil.PROCFS_PATH = host
