"""How much to prepare for a server's next calls, going by its last ones."""

import time
from dataclasses import dataclass

_SLOW_CPU_MS = 200
_FIRST_BURST = 5  # a model often makes this many calls in a row
_DEEPEST = 4  # times `daemon.parked`


@dataclass
class Demand:
    is_slow: bool = False  # to start
    _start_seconds: float = 0
    _last_call: float = 0
    _burst: int = 0
    _longest_burst: int = _FIRST_BURST

    def note_call(self, start_cpu_ms: float) -> None:
        """Calls that come faster than instances start are a burst."""
        self.is_slow |= start_cpu_ms > _SLOW_CPU_MS
        now, self._start_seconds = time.monotonic(), max(self._start_seconds, start_cpu_ms / 1000)
        self._burst = self._burst + 1 if now - self._last_call < 2 * self._start_seconds else 1
        self._last_call, self._longest_burst = now, max(self._longest_burst, self._burst)

    def spares(self, parked: int, is_preloaded: bool) -> int:
        if not self.is_slow or parked < 2 or (is_preloaded and self._burst < parked):
            return parked
        return max(parked, min(self._longest_burst, _DEEPEST * parked))
