"""Reads the administrator's files in /etc/sandboxd. That path cannot be overridden."""

import os
import pwd
from collections.abc import Hashable, Iterator
from importlib.util import find_spec
from pathlib import Path

from sandboxd.base.errors import ConfigError, DeniedError, RequestError, os_error_as
from sandboxd.config.ceiling import Ceiling, digest
from sandboxd.config.config import Config
from sandboxd.config.document import Document
from sandboxd.config.files import read_document
from sandboxd.config.sections.servers import ServerSettings

_CEILING = "ceiling.toml"
_REPORT_ONLY = "ceiling.report-only.toml"
NO_SDK = "export over OTLP needs an extra; install `sandboxd[otel]` in place of `sandboxd`"


def has_sdk() -> bool:
    try:
        return all(map(find_spec, ("opentelemetry.sdk", "opentelemetry.exporter.otlp.proto")))
    except ModuleNotFoundError:
        return False


class SystemConfig:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._cached: tuple[Hashable, Ceiling] | None = None

    def ceiling(self) -> Ceiling:
        """The ceiling as it is on disk now. Raises DeniedError if it is broken."""
        stamp, path = self.stamp(), self._directory / _CEILING
        if self._cached is None or self._cached[0] != stamp:
            try:
                document = self._read(path) if path in self._files() else Document("", str(path))
                ceiling = _ceiling(document)
                if ceiling.export and ceiling.export.otlp and not has_sdk():
                    raise ConfigError(f"{document.where(('export', 'otlp'))}: {NO_SDK}")
                self._cached = stamp, ceiling
            except ConfigError as error:
                raise DeniedError(
                    f"no call runs until the administrator fixes the ceiling: {error}"
                ) from None
        return self._cached[1]

    def candidate(self) -> Ceiling | None:
        """The ceiling that only reports. Raises ConfigError, which must refuse no call."""
        path = self._directory / _REPORT_ONLY
        return _ceiling(self._read(path)) if path in self._files() else None

    def documents(self) -> list[Document]:
        """The files beside the ceiling, which supply profiles and servers. Raises ConfigError."""
        return [self._read(p) for p in self._files() if p.name not in (_CEILING, _REPORT_ONLY)]

    def stamp(self) -> Hashable:
        """A value that changes when any of the files does, or its owner or mode."""
        try:
            return tuple(map(_stamp, (self._directory, *files) if (files := self._files()) else ()))
        except (ConfigError, OSError) as error:
            return str(error)

    def _files(self) -> list[Path]:
        try:
            names = os.listdir(self._directory)
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not os.path.islink(self._directory):
                return []
            raise ConfigError(f"{self._directory}: cannot be read: {error.strerror}") from None
        return [self._directory / n for n in sorted(names) if n.endswith(".toml") and n[0] != "."]

    def _read(self, path: Path) -> Document:
        document = read_document(path)
        for one in (self._directory, Path(os.path.realpath(path)).parent, path):
            with os_error_as(ConfigError, f"{one}: cannot be read"):
                status = one.stat()
            if status.st_uid != 0 or status.st_mode & 0o022:
                raise ConfigError(f"{one}: must belong to root, and be writable by no one else")
        return document


SYSTEM_CONFIG = SystemConfig(Path("/etc/sandboxd"))


def review(config: Config, home: str, project: str | None, candidate: Path | None) -> list[str]:
    """A line for each tool or server that the ceiling in force, or a candidate, disables."""
    return list(dict.fromkeys(_disabled(load_ceiling(candidate), config, home, project)))


def load_ceiling(path: Path | None) -> Ceiling:
    """The ceiling in a file of anyone's, or else the one in force."""
    return _ceiling(read_document(path)) if path else SYSTEM_CONFIG.ceiling()


def overridden(ceiling: Ceiling, config: Config) -> list[str]:
    """A line for each setting that the user wrote and the ceiling replaces."""
    written = config.document.data
    return [
        f"{config.document.where((one.section, one.key))}: under the ceiling, {one}"
        for one in ceiling.overrides(config)
        if one.key in written.get(one.section, {})
    ]


def policy_digest(config: Config) -> str:
    """A SHA-256 of the config and the ceiling that ignores comments and file locations."""
    try:
        ceiling: object = SYSTEM_CONFIG.ceiling().document.data
    except DeniedError:
        ceiling = "unreadable"
    return digest([ceiling, *(document.data for document in (config.document, *config.supplied))])


def _disabled(ceiling: Ceiling, config: Config, home: str, project: str | None) -> Iterator[str]:
    for what, _, name, settings in config.profile_uses():
        if not settings.enabled:
            continue
        server = settings if isinstance(settings, ServerSettings) else None
        for directory in (project, "/{project}"):  # the second if there is no project
            try:
                profile = config.profile(name, home=home, project=directory, extra=settings.layer)
                ceiling.admit(profile, server, directory, preload=bool(settings.preload))
            except RequestError:
                continue
            except DeniedError as error:
                yield f"{what} is disabled, as it goes {error}"
            break


def _ceiling(document: Document) -> Ceiling:
    try:
        # Not $HOME, with which a user could make `~` mean any directory.
        home = os.path.realpath(pwd.getpwuid(os.geteuid()).pw_dir)
    except KeyError:
        home = "/nonexistent"
    return Ceiling(document, home, os.path.realpath)


def _stamp(path: Path) -> Hashable:
    status = path.stat()
    return path, status.st_ino, status.st_size, status.st_ctime_ns, status.st_mode, status.st_uid
