"""`sandboxd service`."""

import os
import re
import stat
import sys
from importlib.metadata import files
from pathlib import Path
from typing import Annotated

import typer

from sandboxd.base.errors import HostError, RequestError, UnavailableError, os_error_as
from sandboxd.base.paths import Dirs, shipped
from sandboxd.base.systemctl import UNIT, serves, start_installed, systemctl

app = typer.Typer(no_args_is_help=True, help="Run the daemon as a systemd user service.")

Everyone = Annotated[
    bool, typer.Option("--global", help="For every user of this machine. Needs root.")
]

_GLOBAL_UNIT = Path("/etc/systemd/user", UNIT)


@app.command()
def install(everyone: Everyone = False) -> None:
    """Install the service and start it.

    Run this again after upgrading or moving sandboxd.
    """
    if everyone:
        _check_root()
        for path in (_program(), Path(sys.executable), Path(__file__)):
            _check_fit_for_everyone(path)
        _write(_GLOBAL_UNIT, _unit_text())
        systemctl("--global", "enable", UNIT)
        print(f"Installed {_GLOBAL_UNIT}. It starts for each user at their next login.")
        return

    from sandboxd.client.control import stop

    dirs = _own_dirs()
    _write(unit := _own_unit(dirs), _unit_text(dirs))
    # By its path, in case systemd has another XDG_CONFIG_HOME than this shell.
    systemctl("--user", "enable", "--force", str(unit))
    systemctl("--user", "stop", UNIT)
    stop(dirs)  # one that a client started would keep the service out
    if not start_installed(dirs):
        raise UnavailableError(f"systemd will not start it; see `systemctl --user status {UNIT}`")
    print(f"Installed and started {unit}. `sandboxd doctor` shows what it enforces.")


@app.command()
def uninstall(everyone: Everyone = False) -> None:
    """Stop the service and remove it. The config and the audit record stay."""
    if everyone:
        _check_root()
    unit = _GLOBAL_UNIT if everyone else _own_unit(_own_dirs())
    if not unit.exists():
        other = not everyone and _GLOBAL_UNIT.exists()
        print(f"{unit} is not installed." + other * " To remove the global one, add --global.")
        return
    systemctl(*(["--global", "disable"] if everyone else ["--user", "disable", "--now"]), UNIT)
    with os_error_as(HostError, f"cannot change {unit}"):
        unit.unlink(missing_ok=True)
    if not everyone:
        systemctl("--user", "daemon-reload")
    print(f"Removed {unit}." + everyone * " Running daemons end when their users log out.")


@app.command()
def unit() -> None:
    """Print the systemd unit for this installation."""
    print(_unit_text(), end="")


@app.command()
def apparmor() -> None:
    """Print an AppArmor profile that lets this installation make user namespaces."""
    pattern = re.sub(r'[][*?{}^"\\@,]', r"\\\g<0>", str(_program()))
    print(_template("sandboxd.apparmor", f'"{pattern}"'), end="")


def _unit_text(dirs: Dirs | None = None) -> str:
    if set(str(_program())) & set("\"'\\"):
        raise HostError(f"systemd cannot run {_program()}: its path has a quote or a backslash")
    text = _template(UNIT, _quoted(str(_program())))
    if not dirs:
        return text
    # systemd has not read the shell's start-up files, which may have moved these.
    moved = {"XDG_CONFIG_HOME": dirs.config_dir.parent, "XDG_STATE_HOME": dirs.state.parent}
    settings = "".join(f"Environment={_quoted(f'{name}={path}')}\n" for name, path in moved.items())
    return text.replace("UnsetEnvironment=", f"{settings}UnsetEnvironment=")


def _template(name: str, program: str) -> str:
    return (shipped("systemd") / name).read_text().replace("@PROGRAM@", program)


def _quoted(word: str) -> str:
    escaped = re.sub(r'[\x00-\x1f"\\]', lambda match: f"\\x{ord(match[0]):02x}", word)
    return f'"{escaped.replace("%", "%%")}"'


def _program() -> Path:
    """This installation's `sandboxd` command, which is what AppArmor knows it by."""
    for file in files("sandboxd") or ():
        if file.parts[-2:] == ("bin", "sandboxd"):
            return Path(str(file.locate())).resolve()
    raise HostError("this installation has no `sandboxd` command; install it with pip or uv")


def _own_dirs() -> Dirs:
    if os.environ.get("SANDBOXD_HOME"):
        raise RequestError("the service uses the standard directories; unset SANDBOXD_HOME")
    if not serves(dirs := Dirs.standard()):
        raise HostError(
            "systemd is not running for this user. Log in directly rather than with su or sudo, or "
            "run `loginctl enable-linger`. Clients can also start the daemon without it."
        )
    return dirs


def _own_unit(dirs: Dirs) -> Path:
    return dirs.config_dir.parent / "systemd/user" / UNIT


def _check_root() -> None:
    if os.geteuid():
        raise RequestError("--global needs root")


def _check_fit_for_everyone(file: Path) -> None:
    """Checks that all can read the file and only root can change it, since all will run it."""
    for path in (file, *file.parents, *file.resolve().parents):
        status = path.stat()
        needed = stat.S_IXOTH if path.is_dir() else stat.S_IROTH
        shared = status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and status.st_gid)
        if status.st_uid or shared:
            problem = "can be changed by someone other than root"
        elif not status.st_mode & needed:
            problem = "is closed to other users"
        else:
            continue
        raise HostError(f"{path} {problem}; install sandboxd as root, in /opt for example")


def _write(path: Path, text: str) -> None:
    os.umask(0o022)
    with os_error_as(HostError, f"cannot change {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Replaced, not written through: a masked unit is a link to /dev/null.
        temporary = path.with_suffix(".new")
        temporary.write_text(text)
        temporary.replace(path)
