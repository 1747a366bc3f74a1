"""Finds the config, state and runtime directories, as text.

`paths.Dirs` is built on this. `sandboxd run` uses it directly, as pathlib is slow to import.
"""

import os
import sys
from typing import NamedTuple

from sandboxd.base.errors import ConfigError, HostError, os_error_as

CONFIG, SOCKET = "sandboxd.toml", "sandboxd.sock"

_MAX_SOCKET_PATH = 107


class Locations(NamedTuple):
    config_dir: str
    state: str
    runtime: str


def require_linux() -> None:
    if sys.platform != "linux":
        raise HostError(
            "this needs a daemon on this machine, and that runs only on Linux. `run`, `call`, "
            "`tools`, `mcp` and the Python API can use one elsewhere: set SANDBOXD_ADDRESS to its "
            "HOST:PORT, and SANDBOXD_TOKEN"
        )


def find(home: str | os.PathLike[str] | None = None) -> Locations:
    """Uses `home`, SANDBOXD_HOME or XDG. Raises ConfigError for a home that looks mistyped."""
    require_linux()
    setting = "home" if home else "SANDBOXD_HOME"
    if not (home := home or os.environ.get("SANDBOXD_HOME")):
        return standard()
    found = under(home)
    root = found.config_dir
    if not os.path.exists(root):
        import shlex

        raise ConfigError(
            f"{setting} is {root}, which does not exist. Correct it, or run "
            f"`mkdir -p {shlex.quote(root)}` to start there with the built-in config"
        )
    if not os.path.lexists(f"{root}/{CONFIG}"):
        for name in ("sandboxd", ".sandboxd", ".config/sandboxd"):
            if os.path.exists(f"{root}/{name}/{CONFIG}"):
                raise ConfigError(f"{setting} is {root}, which has no config; use {root}/{name}")
    return found


def under(home: str | os.PathLike[str]) -> Locations:
    path = os.path.expanduser(home)
    parts = (path if os.path.isabs(path) else f"{os.getcwd()}/{path}").split("/")
    root = "/" + "/".join(part for part in parts if part not in ("", "."))  # ".." may follow a link
    return Locations(root, os.path.join(root, "state"), os.path.join(root, "run"))


def standard() -> Locations:
    """The XDG directories."""
    config = _xdg("XDG_CONFIG_HOME", os.path.expanduser("~/.config")) + "/sandboxd"
    state = _xdg("XDG_STATE_HOME", os.path.expanduser("~/.local/state")) + "/sandboxd"
    if config.startswith("~") or state.startswith("~"):
        raise HostError("this user has no home directory; set HOME or SANDBOXD_HOME")
    # Some MCP hosts drop XDG_RUNTIME_DIR, so look where it would have pointed.
    session = _xdg("XDG_RUNTIME_DIR", f"/run/user/{os.geteuid()}")
    usable = os.access(session, os.W_OK) and os.stat(session).st_uid == os.geteuid()
    return Locations(config, state, f"{session}/sandboxd" if usable else f"{state}/run")


def make_private(*directories: str | os.PathLike[str]) -> None:
    """Makes them with mode 0700, since grpcio can't identify a socket's peer."""
    for directory in directories:
        with os_error_as(HostError, f"cannot use {directory}"):
            os.makedirs(directory, 0o700, exist_ok=True)
            if os.stat(directory).st_uid != os.geteuid():
                raise HostError(f"{directory} belongs to another user; set SANDBOXD_HOME")
            os.chmod(directory, 0o700)


def socket_address(runtime: str | os.PathLike[str]) -> str:
    """A path of the socket that fits in a socket address and in a URL."""
    path = f"{runtime}/{SOCKET}"
    if len(path) > _MAX_SOCKET_PATH or not path.isascii() or set(path) & set("%?# "):
        # A descriptor gives any directory a short, plain name. It stays open for reconnects.
        return f"/proc/self/fd/{os.open(runtime, os.O_PATH)}/{SOCKET}"
    return path


def _xdg(variable: str, default: str) -> str:
    value = os.environ.get(variable, "")
    return value.rstrip("/") if value.startswith("/") else default
