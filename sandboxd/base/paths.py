"""Where the config, the state and the socket are."""

import os
from pathlib import Path
from typing import NamedTuple

from sandboxd.base import locations


class Dirs(NamedTuple):  # not a dataclass, which each stdio shim would have to import
    config_dir: Path
    state: Path
    runtime: Path

    @classmethod
    def find(cls, home: str | os.PathLike[str] | None = None) -> "Dirs":
        """Uses `home`, SANDBOXD_HOME or XDG. Raises ConfigError for a home that looks mistyped."""
        return cls(*map(Path, locations.find(home)))

    @classmethod
    def under(cls, home: str | os.PathLike[str]) -> "Dirs":
        return cls(*map(Path, locations.under(home)))

    @classmethod
    def standard(cls) -> "Dirs":
        """The XDG directories."""
        return cls(*map(Path, locations.standard()))

    @property
    def config(self) -> Path:
        return self.config_dir / locations.CONFIG

    @property
    def database(self) -> Path:
        return self.state / "sandboxd.db"

    @property
    def log(self) -> Path:
        """Where a daemon that was started on demand writes its log."""
        return self.state / "daemon.log"

    @property
    def socket(self) -> Path:
        return self.runtime / locations.SOCKET

    @property
    def lock(self) -> Path:
        """The running daemon holds an exclusive flock on this file, which names its socket."""
        return self.state / "daemon.lock"

    @property
    def socket_lock(self) -> Path:
        """A second flock of the daemon's, since two state directories can share a runtime one."""
        return self.runtime / "daemon.lock"

    @property
    def config_marker(self) -> Path:
        """Holds the path of the last non-empty config, so that its loss is noticed."""
        return self.state / "last-config.log"

    def create(self) -> None:
        locations.make_private(self.state, self.runtime)

    def address(self) -> str:
        """The socket as a gRPC target. Call `create` first."""
        return f"unix:{locations.socket_address(self.runtime)}"


def shipped(name: str) -> Path:
    """Finds a data directory: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
