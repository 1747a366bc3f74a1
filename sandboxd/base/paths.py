"""Where the config, the state and the socket are."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from sandboxd.base.errors import ConfigError, HostError

_MAX_SOCKET_PATH = 107


@dataclass(frozen=True)
class Dirs:
    config_dir: Path
    state: Path
    runtime: Path

    @classmethod
    def find(cls, home: str | os.PathLike[str] | None = None) -> "Dirs":
        """Raises ConfigError for a mistyped home, which would mean the built-in config."""
        setting = "home" if home else "SANDBOXD_HOME"
        if not (home := home or os.environ.get("SANDBOXD_HOME")):
            return cls.standard()
        dirs = cls.under(home)
        root = dirs.config_dir
        if not os.path.exists(root):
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
        """It holds this one too, since two state directories can share a runtime directory."""
        return self.runtime / "daemon.lock"

    @property
    def config_marker(self) -> Path:
        """Exists while the last config that a daemon read had any content, and names that file."""
        return self.state / "last-config.log"

    def create(self) -> None:
        """Makes the private directories. Their mode is the guard: grpcio can't identify peers."""
        for directory in (self.state, self.runtime):
            try:
                directory.mkdir(0o700, parents=True, exist_ok=True)
                if directory.stat().st_uid != os.geteuid():
                    raise HostError(f"{directory} belongs to another user; set SANDBOXD_HOME")
                directory.chmod(0o700)
            except OSError as error:
                raise HostError(f"cannot use {directory}: {error.strerror}") from error

    def address(self) -> str:
        """The socket as a gRPC target. Call `create` first."""
        path = str(self.socket)
        if len(path) > _MAX_SOCKET_PATH or not path.isascii() or set(path) & set("%?# "):
            # A descriptor gives any directory a short, plain name. It stays open for reconnects.
            path = f"/proc/self/fd/{os.open(self.runtime, os.O_PATH)}/{self.socket.name}"
        return f"unix:{path}"


def shipped(name: str) -> Path:
    """A directory that a wheel holds inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def _xdg(variable: str, default: Path) -> Path:
    value = os.environ.get(variable, "")
    return Path(value) if value.startswith("/") else default
