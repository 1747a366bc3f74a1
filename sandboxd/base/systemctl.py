"""Talks to the user's systemd about the installed service."""

import os
import shutil
import subprocess
import uuid
from pathlib import Path

from sandboxd.base.errors import HostError, UnavailableError
from sandboxd.base.paths import Dirs

UNIT = "sandboxd.service"


def start_installed(dirs: Dirs) -> bool:
    """Starts the service that serves `dirs` and waits until it listens. False if none does."""
    if not serves(dirs) or describe().get("LoadState") != "loaded":
        return False
    _run("systemctl", "--user", "reset-failed", UNIT)  # or the limit on starts could refuse this
    try:
        systemctl("--user", "start", UNIT)
    except HostError:
        raise UnavailableError(_failure()) from None
    # `start` also succeeds when the unit's Condition= settings skip it.
    return describe().get("ActiveState") == "active"


def scope_command() -> list[str]:
    """A command prefix that runs it in a delegated cgroup. Empty without a user systemd."""
    program = _find("systemd-run")
    if not program or not (_session() / "systemd/private").exists():
        return []
    # The caller's values may not lead to systemd, so override them for systemd-run only.
    bus = {
        "XDG_RUNTIME_DIR": str(_session()),
        "DBUS_SESSION_BUS_ADDRESS": f"unix:path={_session()}/bus",
    }
    return [
        *("/usr/bin/env", *(f"{name}={value}" for name, value in bus.items())),
        *(program, "--user", "--scope", "--quiet", "--collect", "--no-ask-password"),
        *(f"--setenv={name}={os.environ[name]}" for name in bus if name in os.environ),
        f"--unit=sandboxd-{uuid.uuid4().hex}",
        "--description=sandboxd, started on demand",
        "--property=Delegate=cpu memory pids",
        "--property=TasksMax=infinity",
    ]


def serves(dirs: Dirs) -> bool:
    """Whether this user has a systemd, whose service would listen where `dirs` says."""
    return (
        dirs.runtime == _session() / "sandboxd"
        and (_session() / "systemd/private").exists()
        and _find("systemctl") is not None
    )


def describe() -> dict[str, str]:
    """The unit's properties. Empty if systemd does not answer."""
    wanted = "LoadState,ActiveState,FragmentPath"
    shown = _run("systemctl", "--user", "show", f"--property={wanted}", UNIT).stdout
    return dict(line.split("=", 1) for line in shown.splitlines())


def _failure() -> str:
    """Why the service did not start, as far as the journal knows."""
    log = _run("journalctl", "--user", "--quiet", "--output=cat", "--lines=9", "--unit", UNIT)
    return (
        f"the sandboxd service did not start.\n{log.stdout}"
        "See `journalctl --user -u sandboxd`. If sandboxd moved, run `sandboxd service install`."
    )


def systemctl(*arguments: str) -> None:
    done = _run("systemctl", "--no-ask-password", *arguments)
    if done.returncode:
        raise HostError(f"`systemctl {' '.join(arguments)}` failed: {done.stderr.strip()}")


def _run(program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    if not (path := _find(program)):
        raise HostError(f"there is no {program}: this machine does not run systemd")
    return subprocess.run(
        [path, *arguments],
        env=os.environ | {"XDG_RUNTIME_DIR": str(_session())},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )


def _find(program: str) -> str | None:
    return shutil.which(program, path=f"{os.defpath}:{os.environ.get('PATH', '')}")


def _session() -> Path:
    """The user's runtime directory. Not read from the environment, which MCP hosts may strip."""
    return Path(f"/run/user/{os.geteuid()}")
