"""The tool's share of a container's cgroup, which also held the runtime and holds PID 1."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from sandboxd.sandbox.container.container import Container
from sandboxd.sandbox.container.settings import INIT_THREADS
from sandboxd.sandbox.native.cgroups import UNIFIED, CgroupMeter
from sandboxd.sandbox.scratch import Scratch
from sandboxd.sandbox.usage.meter import Level, Reading


def open_cgroup(container: Container, stack: ExitStack) -> dict[str, str]:
    """Through the container's own mounts, wherever the engine keeps it on the machine."""

    def directory(name: str) -> str:
        return f"/proc/self/fd/{container.open(f'/sys/fs/cgroup/{name}', stack)}"

    with suppress(FileNotFoundError):
        return {name: directory(name) for name in ("memory", "pids", "cpuacct")}
    return {UNIFIED: directory("")}


class ContainerMeter:
    """Made once the container is parked."""

    enforces = True

    def __init__(self, cgroup: Mapping[str, str]) -> None:
        self._cgroup = CgroupMeter(cgroup)
        self.layers = self._cgroup.layers
        self._before = self._cgroup.read()
        self._init_memory = self._cgroup.level().memory

    def read(self) -> Reading:
        now, before = self._cgroup.read(), self._before
        # Only the engine could reset the peak. Up to the runtime's own, the cgroup can't tell.
        risen = now.peak_memory and now.peak_memory > (before.peak_memory or 0)
        return now._replace(
            peak_memory=now.peak_memory - self._init_memory if now.peak_memory and risen else None,
            peak_processes=now.peak_processes and now.peak_processes - INIT_THREADS,
        )

    def level(self) -> Level:
        memory, processes = self._cgroup.level()
        return Level(max(memory - self._init_memory, 0), max(processes - INIT_THREADS, 0))


class ContainerScratch(Scratch):
    """An engine can't make the scratch spaces parts of one tmpfs, so their use is added up."""

    def __init__(self, fd: int, owner: tuple[int, int], others: Sequence[int]) -> None:
        super().__init__(fd, owner)
        self._others = [Scratch(other, owner) for other in others]

    def used_bytes(self) -> int:
        return super().used_bytes() + sum(other.used_bytes() for other in self._others)

    def is_full(self) -> bool:
        return super().is_full() or any(other.is_full() for other in self._others)
