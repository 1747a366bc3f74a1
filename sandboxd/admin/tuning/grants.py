"""Turns a run's denials into grants that might let it pass."""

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
from sandboxd.config.paths import PathVariables
from sandboxd.config.toml_writer import config_path
from sandboxd.parsing.addresses import is_link_local, parse_address
from sandboxd.parsing.hostnames import HostnameRule
from sandboxd.policy import advice
from sandboxd.policy.auto_run import is_auto_run
from sandboxd.policy.profile import Limits, format_limit
from sandboxd.policy.sensitive_paths import credential_store, private_entry
from sandboxd.policy.syscalls import SYSCALL_NAMES

PATH_KEYS = ("read", "write", "overlay")
_STOPS = {Outcome.TIMEOUT: "time", Outcome.CPU_LIMIT: "cpu_time", Outcome.OUT_OF_MEMORY: "memory"}
# A program that needs one file in such a directory soon needs the next.
_GRANTED_WHOLE = re.compile(r"(.*?/(?:\.git|node_modules|site-packages))/")
_SIBLINGS = 3
_MIB = 1024**2


@dataclass(frozen=True, order=True)
class Grant:
    key: str  # dotted
    value: Any  # a path is absolute

    def __str__(self) -> str:
        name = self.key.removeprefix("limits.")
        return f"{self.key} {format_limit(name, self.value) if self.is_limit else self.value}"

    @property
    def is_limit(self) -> bool:
        return self.key.startswith("limits.")

    def table(self, home: str, project: str | None) -> dict[str, Any]:
        outer, _, inner = self.key.partition(".")
        if self.is_limit:
            value = self.value if inner == "processes" else format_limit(inner, self.value)
            return {outer: {inner: value}}
        entry = config_path(self.value, home, project) if outer in PATH_KEYS else self.value
        return {outer: {inner: [entry]} if inner else [entry]}

    def covers(self, other: "Grant") -> bool:
        if self.key in PATH_KEYS and other.key in ("read", self.key):
            return is_within(other.value, self.value)
        return self == other

    def risk(self, home: str) -> str | None:
        """Why the grant is dangerous, if it is. `--yes` never accepts such a grant."""
        if self.key in PATH_KEYS:
            path = os.path.realpath(self.value)
            if credential_store(path, home):
                return "it holds credentials"
            if is_within(home, path):
                return "it covers the whole home directory"
            if self.key == "write" and is_auto_run(path):
                return "programs outside the sandbox run it"
            entries = (private_entry(str(entry), home) for entry in Path(home).glob("*"))
            targets = map(os.path.realpath, filter(None, entries))
            private = any(is_within(path, t) and not is_within(home, t) for t in targets)
            if private or private_entry(path, home):
                return "such files in the home directory often hold credentials"
        if self.key == "network":
            address = parse_address(HostnameRule.parse(self.value).pattern)
            if address and is_link_local(address):
                return "clouds serve credentials at such addresses"
        return None


def as_table(grants: Iterable[Grant], home: str, project: str | None) -> dict[str, Any]:
    return merge(one.table(home, project) for one in sorted(grants))


def suggested_by(report: Report, limits: Limits) -> Iterator[Grant]:
    reached = [one.target for one in report.denials if one.kind is DenialKind.LIMIT]
    for name in (*reached, _STOPS.get(report.outcome, "")):
        if current := asdict(limits).get(name):
            yield Grant(f"limits.{name}", current * 4)
    for denial in report.denials:
        with suppress(ValueError):  # a name that was cut short
            yield from _from_denial(denial)


def _from_denial(denial: Denial) -> Iterator[Grant]:
    match denial.kind, advice.parse(denial.hint):
        case DenialKind.FILE, ("read" | "write" as key, path):
            yield Grant(key, PathVariables("/", None).path(path))
        case DenialKind.NETWORK, ("network" | "internal_hosts" as key, hostname):
            if not set(hostname) & set("*/"):  # the tool chose it, and must not get a range
                yield Grant(key, str(HostnameRule.parse(hostname)))
        case DenialKind.SYSCALL, ("syscalls.allow", _) if denial.target in SYSCALL_NAMES:
            yield Grant("syscalls.allow", denial.target)


def common_directories(
    new: Collection[Grant], accepted: Collection[Grant], home: str
) -> list[Grant]:
    """Grants of directories that could each replace several of these paths."""
    directories = set()
    for one in new:
        if one.key not in PATH_KEYS:
            continue
        parent = os.path.dirname(one.value)
        siblings = {
            o for o in (*new, *accepted) if o.key == one.key and os.path.dirname(o.value) == parent
        }
        if whole := _GRANTED_WHOLE.match(one.value):
            directories.add(Grant(one.key, whole[1]))
        elif len(siblings) >= _SIBLINGS and parent.count("/") > 1:
            directories.add(Grant(one.key, parent))
    return sorted(directory for directory in directories if not directory.risk(home))


def with_headroom(reports: Sequence[Report], limits: Limits) -> list[Grant]:
    """Limits well above the measured use, but never above the current ones."""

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
        Grant(f"limits.{name}", min(value, getattr(limits, name)))
        for name, value in proposed.items()
        if value
    ]
