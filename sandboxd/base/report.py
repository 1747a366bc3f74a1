"""The report that comes with every result."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from sandboxd.base.text import printable

META_KEY = "sandboxd/report"


class Outcome(StrEnum):
    OK = "ok"
    FAILED = "failed"
    TIMEOUT = "timeout"
    CPU_LIMIT = "cpu_limit"
    OUT_OF_MEMORY = "out_of_memory"
    CANCELLED = "cancelled"
    DENIED = "denied"
    APPROVAL_REQUIRED = "approval_required"
    SANDBOX_ERROR = "sandbox_error"
    UNKNOWN = "unknown"


class DenialKind(StrEnum):
    NETWORK = "network"
    SYSCALL = "syscall"
    FILE = "file"
    LIMIT = "limit"


@dataclass(frozen=True)
class Usage:
    """The resources that a call used. A figure that could not be measured is None."""

    wall_ms: float | None = None
    cpu_ms: float | None = None
    queue_ms: float | None = None
    setup_ms: float | None = None
    startup_ms: float | None = None
    peak_memory_bytes: int | None = None
    peak_processes: int | None = None
    scratch_bytes: int | None = None
    net_sent_bytes: int | None = None
    net_received_bytes: int | None = None
    written_bytes: int | None = None


@dataclass(frozen=True)
class Denial:
    kind: DenialKind
    target: str
    count: int
    hint: str

    def note(self) -> str:
        what = "limit reached:" if self.kind is DenialKind.LIMIT else f"refused {self.kind}"
        return f"{what} {printable(self.target)}; {printable(self.hint)}"


@dataclass(frozen=True)
class Enforced:
    backend: str
    profile: str
    layers: tuple[str, ...]


@dataclass(frozen=True)
class Flag:
    kind: str
    message: str
    calls: tuple[str, ...]


@dataclass(frozen=True)
class Changes:
    """What was written under `overlay` grants and held back. Each list has at most 100 paths."""

    created: tuple[str, ...]
    changed: tuple[str, ...]
    deleted: tuple[str, ...]
    count: int  # the total, with the paths that the lists leave out

    def summary(self) -> str:
        lists = {"created": self.created, "changed": self.changed, "deleted": self.deleted}
        named = {verb: paths[:10] for verb, paths in lists.items() if paths}
        parts = [f"{verb} {', '.join(map(printable, paths))}" for verb, paths in named.items()]
        more = self.count - sum(map(len, named.values()))
        return "; ".join([*parts, f"and {more} more"] if more else parts)


@dataclass(frozen=True)
class Report:
    call_id: str
    outcome: Outcome
    exit_code: int | None = None
    usage: Usage = field(default_factory=Usage)
    denials: tuple[Denial, ...] = ()
    enforced: Enforced | None = None
    reason: str | None = None
    flags: tuple[Flag, ...] = ()
    approval_id: str | None = None
    replay_of: str | None = None
    changes: Changes | None = None

    def to_json(self) -> dict[str, Any]:
        # By hand, since `asdict` copies deeply and this is on the path of every call.
        parts = {
            "usage": _present(vars(self.usage)),
            "denials": [_listed(denial) for denial in self.denials],
            "enforced": self.enforced and _listed(self.enforced),
            "flags": [_listed(flag) for flag in self.flags] or None,
            "changes": self.changes and _listed(self.changes),
        }
        return _present(vars(self) | parts)

    def notes(self) -> list[str]:
        """The reason, denials and pending changes, as lines for the model or the user."""
        lines = [self.reason] if self.reason else []
        lines += [denial.note() for denial in self.denials]
        if self.changes:
            lines.append(
                f"writes were held back for review: {self.changes.summary()}. The user can run "
                f"`sandboxd changes show {self.call_id}`, then `apply` or `discard`"
            )
        return lines


def _listed(part: object) -> dict[str, Any]:
    return {name: list(v) if isinstance(v, tuple) else v for name, v in vars(part).items()}


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


class Denials:
    """Counts refusals as they happen. A tool chooses the targets, so they are bounded."""

    MAX_TARGETS = 64
    MAX_TARGET_LENGTH = 512

    def __init__(self) -> None:
        self._counts: Counter[tuple[DenialKind, str, str]] = Counter()

    def add(self, kind: DenialKind, target: str, hint: str) -> None:
        key = (kind, printable(target[: self.MAX_TARGET_LENGTH]), printable(hint))
        crowded = len(self._counts) >= self.MAX_TARGETS and kind is not DenialKind.LIMIT
        if crowded and key not in self._counts:
            key = (kind, "(others)", f"only the first {self.MAX_TARGETS} targets are named")
        self._counts[key] += 1

    def so_far(self) -> tuple[Denial, ...]:
        counts = self._counts.items()
        return tuple(Denial(kind, target, n, hint) for (kind, target, hint), n in counts)

    def drain(self) -> tuple[Denial, ...]:
        denials, self._counts = self.so_far(), Counter()
        return denials
