"""How far each destination has got in the record. The daemon and `status` only read these."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from sandboxd.audit.format import GENESIS
from sandboxd.config.files import write_text
from sandboxd.config.sections.export import ExportSettings

FORMAT = 1


@dataclass
class Cursor:
    """The last event that the far side acknowledged."""

    sequence: int = 0
    hash: str = GENESIS
    error: str | None = None  # why the last attempt failed


@dataclass(frozen=True)
class Stream:
    """One signal to one destination. Each has a cursor, so that none holds another up."""

    settings: ExportSettings
    signal: str  # "events", "traces", "metrics" or "ocsf"
    target: str
    path: Path

    def load(self) -> Cursor:
        """A cursor that is lost or damaged starts over, which only repeats events."""
        with suppress(OSError, ValueError):
            match json.loads(self.path.read_bytes()):
                case {"format": 1, "sequence": int(sequence), "hash": str(digest), "error": error}:
                    return Cursor(sequence, digest, error)
        return Cursor()

    def save(self, cursor: Cursor) -> None:
        write_text(self.path, json.dumps({"format": FORMAT} | asdict(cursor)))


def streams(state: Path, destinations: list[ExportSettings]) -> list[Stream]:
    """Where two destinations name the same target, the first one's settings hold."""
    found: dict[str, Stream] = {}
    for settings in destinations:
        targets: dict[str, str | None] = dict.fromkeys(settings.signals, settings.otlp)
        for signal, target in (targets | {"ocsf": settings.ocsf}).items():
            if target:
                name = f"{signal}-{hashlib.sha256(target.encode()).hexdigest()[:16]}.json"
                found.setdefault(name, Stream(settings, signal, target, state / "export" / name))
    return list(found.values())


def delivered(all_streams: list[Stream]) -> int | None:
    """The last event that retention may remove, or None if nothing is exported."""
    holding = (one for one in all_streams if one.signal in ("events", "ocsf"))
    return min((one.load().sequence for one in holding), default=None)
