"""Reads a sandbox's own /proc. Its processes come and go, so what is missing reads as empty."""

import os
import re
from contextlib import suppress

_COUNTER = re.compile(rb"^(\w+):\s+(\d+)( kB)?$", re.MULTILINE)


class Procfs:
    def __init__(self, fd: int) -> None:
        self.path = f"/proc/self/fd/{fd}"

    def numbers(self, directory: str = "") -> list[int]:
        """Processes, or else the threads or descriptors in a process's `directory`."""
        with suppress(OSError):
            return sorted(map(int, filter(str.isdigit, os.listdir(f"{self.path}/{directory}"))))
        return []

    def read(self, name: str) -> bytes:
        with suppress(OSError), open(f"{self.path}/{name}", "rb", 0) as file:
            return file.read()
        return b""

    def counters(self, name: str) -> dict[bytes, int]:
        return counters(self.read(name))

    def live_thread(self, pid: int) -> tuple[str, dict[bytes, int]]:
        """Its directory and status. After the first thread ends, only others show the memory."""
        if b"VmRSS" in (status := self.counters(f"{pid}/status")):
            return str(pid), status
        for thread in self.numbers(f"{pid}/task"):
            if b"VmRSS" in (other := self.counters(f"{pid}/task/{thread}/status")):
                return f"{pid}/task/{thread}", other
        return str(pid), status

    def descriptors(self, thread: str) -> list[str]:
        return [f"{self.path}/{thread}/fd/{fd}" for fd in self.numbers(f"{thread}/fd")]


def counters(text: bytes) -> dict[bytes, int]:
    """The `Name: number` lines of a file, with sizes in bytes."""
    return {name: int(n) * (1024 if unit else 1) for name, n, unit in _COUNTER.findall(text)}
