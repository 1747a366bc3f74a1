"""What the ceilings override and how far the exports have got, for `status` and `doctor`."""

from dataclasses import dataclass, field

from sandboxd.base.errors import ConfigError, DeniedError
from sandboxd.base.paths import Dirs
from sandboxd.config import loading
from sandboxd.config.config import parse
from sandboxd.config.system_config import SYSTEM_CONFIG, overridden
from sandboxd.export import cursor, events


@dataclass(frozen=True)
class Export:
    signal: str
    target: str
    waiting: int  # events on record that it has not had
    error: str | None

    def __str__(self) -> str:
        state = f"{self.waiting} waiting" if self.waiting else "up to date"
        return f"{self.signal} to {self.target}: {state}" + (
            f"; {self.error}" if self.error else ""
        )


@dataclass
class CeilingStatus:
    ceiling_sha256: str | None = None
    ceiling_error: str | None = None
    overridden: list[str] = field(default_factory=list)
    report_only_sha256: str | None = None
    report_only_error: str | None = None
    would_override: list[str] = field(default_factory=list)
    exports: list[Export] = field(default_factory=list)


def examine(dirs: Dirs) -> CeilingStatus:
    found = CeilingStatus()
    try:
        config = loading.load(dirs.config)
    except ConfigError:  # which both commands report by themselves
        config = parse("", str(dirs.config))
    destinations = [config.settings.export]
    try:
        ceiling = SYSTEM_CONFIG.ceiling()
        found.ceiling_sha256, found.overridden = ceiling.digest, overridden(ceiling, config)
        destinations[:0] = filter(None, [ceiling.export])
    except DeniedError as error:
        found.ceiling_error = str(error)
    try:
        if candidate := SYSTEM_CONFIG.candidate():
            found.report_only_sha256 = candidate.digest
            found.would_override = overridden(candidate, config)
    except ConfigError as error:
        found.report_only_error = str(error)
    for stream in cursor.streams(dirs.state, destinations):
        at = stream.load()
        waiting = max(events.newest(dirs.database) - at.sequence, 0)
        found.exports.append(Export(stream.signal, stream.target, waiting, at.error))
    return found
