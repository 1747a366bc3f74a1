"""Counts what a sandbox writes to the machine's file systems, and sees when it would fill one.

Free space is cheap to read, so that is what is watched. The processes are asked what they wrote
only when it shrinks, so that another program's writes never stop a call.
"""

import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from sandboxd.base.text import printable
from sandboxd.parsing.units import format_size
from sandboxd.sandbox.mounts.host_snapshot import machine_devices, unescape
from sandboxd.sandbox.usage.procfs import Procfs

_MIB = 1 << 20
_RESERVE, _FASTEST = 512 * _MIB, 4096 * _MIB  # bytes left free; bytes written in a second
_WRITABLE_MOUNT = re.compile(rb"^\d+ \d+ (\S+) \S+ (\S+) rw\b.*? - (\S+)", re.MULTILINE)
# FUSE may go to the network to say how much is free.
_NOT_WATCHED = re.compile(rb"proc|sysfs|devpts|devtmpfs|mqueue|cgroup2?|autofs|fuse(\..*)?")
_FREES_SPACE = 0x02 | 0x08  # FALLOC_FL_PUNCH_HOLE, FALLOC_FL_COLLAPSE_RANGE


@dataclass
class Disk:
    path: str  # in the sandbox
    fd: int
    is_tmpfs: bool  # the kernel counts no write to one as a write to storage
    reserve: int = 0
    free: int = 0  # at the last look
    free_at_mark: int = 0

    def look(self) -> None:
        with suppress(OSError):
            space = os.fstatvfs(self.fd)
            self.free = space.f_bavail * space.f_frsize
            self.reserve = min(_RESERVE, space.f_blocks * space.f_frsize // 5)

    def is_filled_by(self, written: int, more: int = 0) -> bool:
        """Where little was free to begin with, a call may still take half of that."""
        left, taken = self.free - more, min(written, self.free_at_mark - self.free) + more
        return left < self.reserve and taken >= max(left, _MIB)

    def complaint(self) -> str:
        return (
            f"stopped before its writes filled the disk that holds {printable(self.path)}, which "
            f"has {format_size(self.free // _MIB * _MIB)} free; what it wrote is still there. "
            "Free some space on that disk, or write less"
        )


def open_disks(proc: int, open_path: Callable[[str], int], stack: ExitStack) -> list[Disk]:
    """One for each of the machine's file systems that a parked sandbox has mounted for writing."""
    disks: dict[bytes, Disk] = {}
    for device, place, kind in _WRITABLE_MOUNT.findall(Procfs(proc).read("1/mountinfo")):
        is_scratch = kind == b"tmpfs" and device not in machine_devices()
        if not (device in disks or is_scratch or _NOT_WATCHED.fullmatch(kind)):
            with suppress(OSError):  # a mask covers it
                fd = open_path(unescape(place))
                stack.callback(os.close, fd)
                disks[device] = Disk(unescape(place), fd, kind == b"tmpfs")
    return list(disks.values())


class DiskWatch:
    def __init__(self, proc: int, disks: list[Disk]) -> None:
        self._proc, self._disks = Procfs(proc), disks
        self._io: dict[int, dict[bytes, int]] = {}
        # Since the last mark. A reaped child's count twice, so these are upper bounds.
        self._stored = self._sent = self._allocated = 0
        self._earlier = self._total_stored = self._total_other = 0
        self.is_writing = False

    def start(self) -> None:
        self._sample()  # a container's PID 1 began as the engine's runtime, which wrote too
        self._earlier, self._stored, self._sent = self._stored, 0, 0
        for disk in self._disks:
            disk.look()
            disk.free_at_mark = disk.free

    def mark(self, has_ended: bool, reaped_bytes: int | None) -> int | None:
        """Returns the bytes written since the start. `reaped_bytes` is PID 1's final count."""
        self._sample()
        stored = sum(io[b"write_bytes"] for io in self._io.values()) - self._earlier
        self._total_stored = max(self._total_stored, stored, reaped_bytes or 0)
        is_blind = has_ended and 1 not in self._io  # only root can read PID 1's counters
        grown = 0
        for disk in self._disks:
            disk.look()
            grown += max(0, disk.free_at_mark - disk.free) * disk.is_tmpfs
            disk.free_at_mark = disk.free
        grown = grown if is_blind else min(grown, self._sent)
        self._total_other += max(grown, self._allocated - self._stored)
        self._stored = self._sent = self._allocated = 0
        return None if is_blind and reaped_bytes is None else self._total_stored + self._total_other

    def seconds_to_spare(self) -> float:
        """How long the fastest writer would need to be stopped."""
        return min(d.free - min(d.reserve, d.free_at_mark // 2) for d in self._disks) / _FASTEST

    def check(self) -> str | None:
        """Why the sandbox must stop, if it must."""
        shrunk = []
        for disk in self._disks:
            before = disk.free
            disk.look()
            shrunk += [disk] if disk.free < before else []
        stored, sent, self.is_writing = self._stored, self._sent, False
        hides = bool(shrunk) and self._sample()
        for disk in shrunk:
            if hides:
                written = disk.free_at_mark
            elif disk.is_tmpfs and self._sent > sent and self._has_open(disk):
                written = self._sent
            elif not disk.is_tmpfs and self._stored > stored:
                written = self._stored
            else:
                continue
            self.is_writing = True
            if disk.is_filled_by(written + self._allocated):
                return disk.complaint()
        return None

    def check_fallocate(self, pid: int, fd: int, mode: int, offset: int, length: int) -> str | None:
        """It takes any amount at once, so it is judged before it runs. `pid` is the machine's."""
        if mode & _FREES_SPACE or length >> 63:
            return None
        disks = self._disks
        try:
            info = os.stat(path := f"/proc/{pid}/fd/{fd & 0xFFFFFFFF}")
            disks = [d for d in disks if _same_space(os.statvfs(path), os.fstatvfs(d.fd))]
            length -= min(length, max(0, info.st_blocks * 512 - offset))  # what it has already
        except PermissionError:
            pass  # the process hides its descriptors, so assume any disk
        except OSError:
            return None
        for disk in disks:
            disk.look()
            if length and disk.is_filled_by(self._allocated + self._stored, length):
                return disk.complaint()
        self._allocated += length if disks else 0
        return None

    def _sample(self) -> bool:
        """Returns whether some process hides its counters, as one that is not dumpable does."""
        before, self._io, hides = self._io, {}, False
        for pid in self._proc.numbers():
            if io := self._proc.counters(f"{pid}/io"):
                self._io[pid], last = io, before.get(pid, {})
                self._stored += max(0, io[b"write_bytes"] - last.get(b"write_bytes", 0))
                self._sent += max(0, io[b"wchar"] - last.get(b"wchar", 0))
            elif pid != 1:
                hides |= b"VmRSS" in self._proc.live_thread(pid)[1]
        return hides

    def _has_open(self, disk: Disk) -> bool:
        return os.fstat(disk.fd).st_dev in self._devices_open_for_writing()

    def _devices_open_for_writing(self) -> Iterator[int]:
        for pid in self._io:
            for path in self._proc.descriptors(str(pid)):
                with suppress(OSError):
                    if os.lstat(path).st_mode & stat.S_IWUSR:
                        yield os.stat(path).st_dev


def _same_space(one: os.statvfs_result, other: os.statvfs_result) -> bool:
    """By size, since each btrfs subvolume has a device number of its own."""
    return one.f_blocks == other.f_blocks
