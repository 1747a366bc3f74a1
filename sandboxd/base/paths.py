"""Where the config, the state and the socket are."""

import os
from pathlib import Path
from typing import NamedTuple

from sandboxd.base.errors import ConfigError, HostError, os_error_as

_MAX_SOCKET_PATH = 107


class Dirs(NamedTuple):  # not a dataclass, whose import is a third of `sandboxd run`'s time
    config_dir: Path
    state: Path
    runtime: Path

    @classmethod
    def find(cls, home: str | os.PathLike[str] | None = None) -> "Dirs":
        """Uses `home`, SANDBOXD_HOME or XDG. Raises ConfigError for a home that looks mistyped."""
        setting = "home" if home else "SANDBOXD_HOME"
        if not (home := home or os.environ.get("SANDBOXD_HOME")):
            return cls.standard()
        dirs = cls.under(home)
        root = dirs.config_dir
        if not os.path.exists(root):
            import shlex

            raise ConfigError(
                f"{setting} is {root}, which does not exist. Correct it, or run "
                f"`mkdir -p {shlex.quote(str(root))}` to start there with the built-in config"
            )
        if not os.path.lexists(dirs.config):
            for name in ("sandboxd", ".sandboxd", ".config/sandboxd"):
                if os.path.exists(root / name / dirs.config.name):
                    raise ConfigError(
                        f"{setting} is {root}, which has no config; use {root / name}"
                    )
        return dirs

    @classmethod
    def under(cls, home: str | os.PathLike[str]) -> "Dirs":
        root = Path(home).expanduser().absolute()
        return cls(root, root / "state", root / "run")

    @classmethod
    def standard(cls) -> "Dirs":
        """The XDG directories."""
        config = _xdg("XDG_CONFIG_HOME", Path.home() / ".config") / "sandboxd"
        state = _xdg("XDG_STATE_HOME", Path.home() / ".local/state") / "sandboxd"
        # Some MCP hosts drop XDG_RUNTIME_DIR, so look where it would have pointed.
        session = _xdg("XDG_RUNTIME_DIR", Path(f"/run/user/{os.geteuid()}"))
        usable = os.access(session, os.W_OK) and session.stat().st_uid == os.geteuid()
        return cls(config, state, session / "sandboxd" if usable else state / "run")

    @property
    def config(self) -> Path:
        return self.config_dir / "sandboxd.toml"

    @property
    def database(self) -> Path:
        return self.state / "sandboxd.db"

    @property
    def log(self) -> Path:
        """Where a daemon that was started on demand writes its log."""
        return self.state / "daemon.log"

    @property
    def socket(self) -> Path:
        return self.runtime / "sandboxd.sock"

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
        """Makes the directories with mode 0700, since grpcio can't identify a socket's peer."""
        for directory in (self.state, self.runtime):
            with os_error_as(HostError, f"cannot use {directory}"):
                directory.mkdir(0o700, parents=True, exist_ok=True)
                if directory.stat().st_uid != os.geteuid():
                    raise HostError(f"{directory} belongs to another user; set SANDBOXD_HOME")
                directory.chmod(0o700)

    def address(self) -> str:
        """The socket as a gRPC target. Call `create` first."""
        path = str(self.socket)
        if len(path) > _MAX_SOCKET_PATH or not path.isascii() or set(path) & set("%?# "):
            # A descriptor gives any directory a short, plain name. It stays open for reconnects.
            path = f"/proc/self/fd/{os.open(self.runtime, os.O_PATH)}/{self.socket.name}"
        return f"unix:{path}"


def shipped(name: str) -> Path:
    """Finds a data directory: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def _xdg(variable: str, default: Path) -> Path:
    value = os.environ.get(variable, "")
    return Path(value) if value.startswith("/") else default
