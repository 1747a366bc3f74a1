"""The interface for reading a sandbox's CPU, memory and process counts."""

from typing import NamedTuple, Protocol


class Reading(NamedTuple):
    """Totals since the sandbox was built. None is what this meter cannot know."""

    cpu_seconds: float
    peak_memory: int | None = None
    peak_processes: int | None = None
    oom_kills: int = 0
    forks_refused: int = 0
    written_bytes: int | None = 0


class Level(NamedTuple):
    """What is held at this moment."""

    memory: int
    processes: int


class Meter(Protocol):
    layers: tuple[str, ...]
    enforces: bool  # whether the kernel holds the memory limit, or whoever reads this must

    def read(self) -> Reading: ...

    def level(self) -> Level: ...
