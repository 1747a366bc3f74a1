"""Usage where there is no cgroup, sampled from the sandbox's own /proc."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from sandboxd.policy.profile import Limits
from sandboxd.sandbox.scratch import Scratch
from sandboxd.sandbox.usage.meter import Level, Reading
from sandboxd.sandbox.usage.procfs import Procfs, counters

_TICKS = os.sysconf("SC_CLK_TCK")
# The bytes that one unit of a column in /proc/sysvipc stands for. The kernel has headers too.
_IPC_BYTES = {b"rss": 1, b"swap": 1, b"cbytes": 1, b"qnum": 64, b"nsems": 64}
_MEMFD_MAPPING = re.compile(rb"^(\w+)-(\w+) \S+ \w+ \S+ (\d+) +/memfd:", re.MULTILINE)
_SMAPS_ENTRY = re.compile(
    rb"^\w+-\w+ \S+ \w+ (\w+):(\w+) \d+ *([^\n]*)\n.*?^Pss: +(\d+).*?^Anonymous: +(\d+)",
    re.MULTILINE | re.DOTALL,
)


class ProcMeter:
    layers: tuple[str, ...] = ("rlimits", "watchdog")
    enforces = False

    def __init__(self, proc: int, ipc: Sequence[int], limits: Limits, scratch: Scratch) -> None:
        """`ipc` are the files of /proc/sysvipc, opened in the sandbox's IPC namespace."""
        self._proc, self._ipc, self._limits, self._scratch = Procfs(proc), ipc, limits, scratch
        self._ticks: dict[int, tuple[int, int]] = {}  # a process's own, and its children's
        self._unreaped_ticks = self._total_ticks = self._times_full = 0
        self._memfds: dict[int, int] = {}  # sizes, by inode
        self._machine_shmem = -1

    def read(self) -> Reading:
        before, now = self._ticks, {}
        for pid in self._proc.numbers():
            if fields := self._proc.read(f"{pid}/stat").rpartition(b")")[2].split():
                user, system, *reaped = map(int, fields[11:15])
                now[pid] = (user + system if pid != 1 else 0), sum(reaped)
        # The kernel forgets a child's time if its parent ignores SIGCHLD, so keep what was seen.
        ended = sum(sum(ticks) for pid, ticks in before.items() if pid not in now)
        passed_on = sum(ticks[1] - before.get(pid, (0, 0))[1] for pid, ticks in now.items())
        self._ticks, self._unreaped_ticks = now, max(0, self._unreaped_ticks + ended - passed_on)
        total = self._unreaped_ticks + sum(map(sum, now.values()))
        self._total_ticks = max(self._total_ticks, total)
        return Reading(self._total_ticks / _TICKS, forks_refused=self._times_full)

    def level(self) -> Level:
        processes = dict(map(self._proc.live_thread, self._proc.numbers()[1:]))
        resident, mapped, threads = (
            sum(status.get(name, 0) for status in processes.values())
            for name in (b"VmRSS", b"RssShmem", b"Threads")
        )
        # These hold memory whether or not a process has them mapped.
        shared = self._scratch.used_bytes() + self._ipc_bytes() + self._memfd_bytes(processes)
        if resident + shared > self._limits.memory:
            resident = sum(self._own_bytes(t, s.get(b"VmRSS", 0)) for t, s in processes.items())
        else:
            resident -= min(mapped, shared)
        self._times_full += threads >= self._limits.processes
        return Level(resident + shared, threads)

    def _own_bytes(self, thread: str, rss: int) -> int:
        """RSS counts a shared page once for each process. PSS is exact, but slow to read."""
        rollup = self._proc.counters(f"{thread}/smaps_rollup")
        if not rollup.get(b"Pss_Shmem"):
            return rollup.get(b"Pss", rss)
        total, scratch, smaps = 0, self._scratch.device, self._proc.read(f"{thread}/smaps")
        for major, minor, name, pss, copied in _SMAPS_ENTRY.findall(smaps):
            in_scratch = os.makedev(int(major, 16), int(minor, 16)) == scratch
            is_counted = in_scratch or name.startswith((b"/memfd:", b"/SYSV"))
            total += 1024 * (min(int(pss), int(copied)) if is_counted else int(pss))
        return total

    def _ipc_bytes(self) -> int:
        total = 0
        for fd in self._ipc:
            with open(fd, "rb", 0, closefd=False) as file:
                file.seek(0)
                heading, *rows = map(bytes.split, file.read().splitlines() or [b""])
            for column, name in enumerate(heading):
                if name in _IPC_BYTES:
                    total += _IPC_BYTES[name] * sum(int(row[column]) for row in rows)
        return total

    def _memfd_bytes(self, threads: Iterable[str]) -> int:
        """Searching is slow, and needless while the machine's shared memory stays the same."""
        shmem = counters(Path("/proc/meminfo").read_bytes())[b"Shmem"]
        if shmem == self._machine_shmem and not self._memfds:
            return 0
        opened: dict[int, int] = {}
        mapped: dict[int, int] = {}
        for thread in threads:
            for path in self._proc.descriptors(thread):
                with suppress(OSError):
                    if os.readlink(path).startswith("/memfd:"):
                        info = os.stat(path)
                        opened[info.st_ino] = info.st_blocks * 512
            for start, end, inode in _MEMFD_MAPPING.findall(self._proc.read(f"{thread}/maps")):
                # Only root could ask a closed one for its size.
                length = min(int(end, 16) - int(start, 16), shmem)
                known = (one.get(int(inode), 0) for one in (mapped, self._memfds))
                mapped[int(inode)] = max(length, *known)
        self._machine_shmem, self._memfds = shmem, mapped | opened
        return sum(self._memfds.values())
