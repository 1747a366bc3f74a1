"""The paths that sandboxd itself trusts, runs or keeps private."""

import os
import re
import shlex
import site
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandboxd.base.paths import Dirs
from sandboxd.config.config import Config, SystemSettings
from sandboxd.config.paths import PathVariables
from sandboxd.launcher import PACKAGE
from sandboxd.parsing.placeholders import Template

# Whoever connects to one of these can run programs outside the sandbox.
_SYSTEM_SOCKETS = (
    *("/run/docker.sock", "/run/docker", "/run/containerd", "/run/podman", "/run/libvirt"),
    *("/run/dbus", "/run/systemd", "/run/snapd.socket", "/run/screen"),
    *("/tmp/.X11-unix", "/tmp/.ICE-unix", "/tmp/tmux-{uid}"),
)
_SOCKET_VARIABLES = ("DOCKER_HOST", "CONTAINER_HOST", "SSH_AUTH_SOCK")


@dataclass(frozen=True)
class Protected:
    home: str
    state: Path
    hidden: tuple[str, ...]  # whatever is granted
    hidden_unless_named: tuple[str, ...]
    read_only: tuple[str, ...]  # with all that is beneath them
    config_directories: tuple[str, ...]  # read-only, except for grants beneath them
    programs: tuple[str, ...]  # files that a secret's command may run: read-only
    # No tool may create these. A missing directory is made first; a missing file refuses the call.
    trusted_directories: tuple[str, ...]
    trusted_files: tuple[str, ...]
    writable: tuple[str, ...]  # by some profile, so a link there may be a tool's

    @classmethod
    def of(cls, dirs: Dirs, config: Config) -> "Protected":
        home = str(Path.home().resolve())
        # The user's main daemon may be another one, and may be started without the XDG variables.
        state = Path(home, ".local/state/sandboxd")
        daemons = (dirs, Dirs.standard(), Dirs(Path(home, ".config/sandboxd"), state, state))
        config_directories = _absolute(str(one.config_dir) for one in daemons)
        configs = [str(one.config) for one in daemons]
        own = [str(path) for one in daemons for path in (one.state, one.runtime)]

        sessions = _absolute([f"/run/user/{os.geteuid()}", os.environ.get("XDG_RUNTIME_DIR", "")])
        engine = (config.daemon.engine or "").removeprefix("unix://")
        sockets = [
            *(path.format(uid=os.geteuid()) for path in _SYSTEM_SOCKETS),
            *(os.environ.get(name, "").removeprefix("unix://") for name in _SOCKET_VARIABLES),
            *(f"{one}/{name}" for one in sessions for name in ("docker.sock", "podman")),
            engine,
        ]

        settings = config.settings
        profiles = list(settings.profiles.values())
        for document in config.supplied:
            profiles += document.validate(SystemSettings).profiles.values()
        tables = [one.secrets for one in profiles]
        tables += [one.secrets for one in settings.tools.values()]
        tables += [one.secrets for one in settings.servers.values()]
        secrets = [secret for table in tables for secret in table.values()]
        credentials = [client.token_file for client in settings.clients.values()]
        if listen := settings.listen:
            credentials += [listen.key, listen.client_ca]
        secret_files = _absolute(filter(None, [*(one.file for one in secrets), *credentials]))
        authorities = _absolute(path for profile in profiles for path in profile.authorities)
        words = [word for secret in secrets for word in _words(secret.command or ())]
        # All of PATH, since a script looks for its own commands there too.
        path = [os.path.abspath(directory) for directory in os.get_exec_path()] if words else []
        named = _absolute(words)
        on_path = [f"{d}/{word}" for d in path for word in words if re.fullmatch(r"[\w.+-]+", word)]

        code = _absolute([*_python_directories(), *_systemd_directories(home, sessions), *path])
        writes = (path for profile in profiles for path in profile.write)
        return cls(
            home,
            dirs.state,
            hidden=_absolute(
                [*configs, *own, *sockets, *secret_files, os.getenv("CREDENTIALS_DIRECTORY", "")]
            ),
            hidden_unless_named=(*config_directories, *sessions),
            read_only=_absolute([*code, sys.executable, sys.argv[0], *authorities]),
            config_directories=config_directories,
            programs=(*named, *filter(os.path.lexists, on_path)),
            trusted_directories=_absolute([*config_directories, *own, *code]),
            trusted_files=_absolute([*configs, *secret_files, *authorities, *named, engine]),
            writable=tuple(
                PathVariables(home, None).path(p) for p in writes if not Template(p).names
            ),
        )


def _python_directories() -> list[str]:
    added = "" if sys.flags.ignore_environment else os.environ.get("PYTHONPATH", "")
    packages = [site.getusersitepackages(), *site.getsitepackages(), *added.split(":")]
    return [sys.prefix, sys.base_prefix, PACKAGE, *packages, "/etc/sandboxd"]


def _systemd_directories(home: str, sessions: Iterable[str]) -> list[str]:
    """Where the user's systemd finds the unit, its drop-ins and its environment."""
    config = _absolute([os.environ.get("XDG_CONFIG_HOME", ""), f"{home}/.config"])
    data = _absolute([os.environ.get("XDG_DATA_HOME", ""), f"{home}/.local/share"])
    units = [f"{one}/systemd" for one in (*config, *data, *sessions, "/etc")]
    return [*units, *(f"{one}/environment.d" for one in config)]


def _words(command: Iterable[str]) -> Iterator[str]:
    """A command's words, the values of its options, and the words of any script among them."""
    for word in command:
        inner = shlex.shlex(word, posix=True, punctuation_chars=True)
        inner.whitespace_split = True
        parts = [word]
        with suppress(ValueError):  # unbalanced quotes: not a shell's script
            parts += inner
        if parts[1:] and " " in word and not os.path.lexists(os.path.expanduser(word)):
            del parts[0]
        for part in parts:
            yield re.sub(r"^\$(HOME|\{HOME\})(?=/)", "~", re.sub(r"^[\w-]+=", "", part))


def _absolute(paths: Iterable[str]) -> tuple[str, ...]:
    expanded = map(os.path.expanduser, paths)
    return tuple(dict.fromkeys(path for path in expanded if path.startswith("/")))
