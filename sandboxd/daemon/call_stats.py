"""Counts and latency for each tool, since the daemon started."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field

from cachetools import LRUCache

from sandboxd.base.report import Outcome
from sandboxd.rpc.v1 import status_pb2

RECENT_CALLS = 256
MAX_TOOLS = 1024  # a function's caller chooses its name


@dataclass
class _Figures:
    outcomes: Counter[str] = field(default_factory=Counter)
    recent_ms: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT_CALLS))


class CallStats:
    def __init__(self) -> None:
        self._tools: LRUCache[str, _Figures] = LRUCache(MAX_TOOLS)

    def add(self, tool: str, outcome: Outcome, milliseconds: float) -> None:
        figures = self._tools.get(tool) or self._tools.setdefault(tool, _Figures())
        figures.outcomes[outcome.value] += 1
        figures.recent_ms.append(milliseconds)

    def to_wire(self) -> list[status_pb2.ToolFigures]:
        return [
            status_pb2.ToolFigures(
                name=name,
                calls=figures.outcomes.total(),
                outcomes=figures.outcomes,
                median_ms=_quantile(figures.recent_ms, 0.5),
                p99_ms=_quantile(figures.recent_ms, 0.99),
            )
            for name, figures in sorted(self._tools.items())
        ]


def _quantile(samples: deque[float], share: float) -> float:
    return sorted(samples)[math.ceil(share * len(samples)) - 1]
