"""From what a run was refused to the grants that might let it pass."""

import json
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sandboxd.base.pathnames import is_within
from sandboxd.base.report import Denial, DenialKind, Outcome, Report
from sandboxd.config.layers import merge
from sandboxd.config.paths import Anchors
from sandboxd.config.toml_writer import config_path
from sandboxd.parsing.addresses import is_link_local, parse_address
from sandboxd.parsing.host_patterns import HostRule
from sandboxd.policy.profile import Limits, spell_limit
from sandboxd.policy.sensitive_paths import credential_store, host_executes, private_entry
from sandboxd.policy.syscalls import SYSCALL_NAMES

PATH_KEYS = ("read", "write", "overlay")
_FILE_HINT = re.compile(r'set (read|write) = (\["(?:[^"\\]|\\.)*"\]) in the profile\Z')
_HOST_HINT = re.compile(r"add \"([^\"*/]+)\" to the profile's `(network|internal_hosts)`")
_STOPS = {Outcome.TIMEOUT: "time", Outcome.CPU_LIMIT: "cpu_time", Outcome.OUT_OF_MEMORY: "memory"}
# A program that needs one file in such a directory soon needs the next.
_WHOLES = re.compile(r"(.*?/(?:\.git|node_modules|site-packages))/")
_SIBLINGS = 3
_MIB = 1024**2


@dataclass(frozen=True, order=True)
class Widening:
    key: str  # dotted
    value: Any  # a path is absolute

    def __str__(self) -> str:
        name = self.key.removeprefix("limits.")
        return f"{self.key} {spell_limit(name, self.value) if self.is_limit else self.value}"

    @property
    def is_limit(self) -> bool:
        return self.key.startswith("limits.")

    def table(self, home: str, project: str | None) -> dict[str, Any]:
        outer, _, inner = self.key.partition(".")
        if self.is_limit:
            value = self.value if inner == "processes" else spell_limit(inner, self.value)
            return {outer: {inner: value}}
        entry = config_path(self.value, home, project) if outer in PATH_KEYS else self.value
        return {outer: {inner: [entry]} if inner else [entry]}

    def covers(self, other: "Widening") -> bool:
        if self.key in PATH_KEYS and other.key in ("read", self.key):
            return is_within(other.value, self.value)
        return self == other

    def hazard(self, home: str) -> str | None:
        """Why only a person may accept it."""
        if self.key in PATH_KEYS:
            path = os.path.realpath(self.value)
            if credential_store(path, home):
                return "it holds credentials"
            if is_within(home, path):
                return "it covers the whole home directory"
            if self.key == "write" and host_executes(path):
                return "the host runs what it says"
            entries = (private_entry(str(entry), home) for entry in Path(home).glob("*"))
            targets = map(os.path.realpath, filter(None, entries))
            private = any(is_within(path, t) and not is_within(home, t) for t in targets)
            if private or private_entry(path, home):
                return "such files in the home directory often hold credentials"
        if self.key == "network":
            address = parse_address(HostRule.parse(self.value).pattern)
            if address and is_link_local(address):
                return "clouds serve credentials at such addresses"
        return None


def as_table(widenings: Iterable[Widening], home: str, project: str | None) -> dict[str, Any]:
    return merge(one.table(home, project) for one in sorted(widenings))


def wanted(report: Report, limits: Limits) -> Iterator[Widening]:
    reached = [one.target for one in report.denials if one.kind is DenialKind.LIMIT]
    for name in (*reached, _STOPS.get(report.outcome, "")):
        if current := asdict(limits).get(name):
            yield Widening(f"limits.{name}", current * 4)
    for denial in report.denials:
        with suppress(ValueError):  # a name that was cut short
            yield from _from_denial(denial)


def _from_denial(denial: Denial) -> Iterator[Widening]:
    if denial.kind is DenialKind.FILE and (found := _FILE_HINT.search(denial.hint)):
        yield Widening(found[1], Anchors("/", None).path(json.loads(found[2])[0]))
    elif denial.kind is DenialKind.NETWORK and (found := _HOST_HINT.search(denial.hint)):
        yield Widening(found[2], str(HostRule.parse(found[1])))
    elif denial.target in SYSCALL_NAMES and "syscalls.allow" in denial.hint:
        yield Widening("syscalls.allow", denial.target)


def folded(new: Collection[Widening], held: Collection[Widening], home: str) -> list[Widening]:
    """The directories that could stand for several of these paths."""
    folds = set()
    for one in new:
        if one.key not in PATH_KEYS:
            continue
        parent = os.path.dirname(one.value)
        siblings = {
            o for o in (*new, *held) if o.key == one.key and os.path.dirname(o.value) == parent
        }
        if whole := _WHOLES.match(one.value):
            folds.add(Widening(one.key, whole[1]))
        elif len(siblings) >= _SIBLINGS and parent.count("/") > 1:
            folds.add(Widening(one.key, parent))
    return sorted(fold for fold in folds if not fold.hazard(home))


def with_headroom(reports: Sequence[Report], limits: Limits) -> list[Widening]:
    """Limits well above what was used, for a slower day or a larger input, and never higher."""

    def peak(figure: str) -> float | None:
        values = [getattr(report.usage, figure) for report in reports]
        return None if None in values else max(values)

    def seconds(milliseconds: float | None) -> float | None:
        startup = max(report.usage.startup_ms or 0 for report in reports)
        return milliseconds and 10.0 * math.ceil((milliseconds + startup) * 4 / 10_000)

    def doubled(used: float | None, floor: int) -> int | None:
        return None if used is None else max(floor, 1 << math.ceil(math.log2(2 * used + 1)))

    proposed = {
        "time": seconds(peak("wall_ms")),
        "cpu_time": seconds(peak("cpu_ms")),
        "memory": doubled(peak("peak_memory_bytes"), 128 * _MIB),
        "processes": doubled(peak("peak_processes"), 64),
        "scratch": doubled(peak("scratch_bytes"), 16 * _MIB),
    }
    return [
        Widening(f"limits.{name}", min(value, getattr(limits, name)))
        for name, value in proposed.items()
        if value
    ]
