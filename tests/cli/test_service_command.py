"""`sandboxd service`, as far as it goes without a running systemd. tests/vm has the rest."""

import subprocess
from pathlib import Path

import pytest

from sandboxd.base import systemctl
from sandboxd.base.paths import Dirs
from sandboxd.cli import service as command
from tests.cli.in_process import cli
from tests.support import need
from tests.support.daemon import BIN


def verify(directory, text):
    (unit := directory / systemctl.UNIT).write_text(text)
    return subprocess.run(
        [need("systemd-analyze"), "--user", "--recursive-errors=no", "verify", unit],
        env={"XDG_RUNTIME_DIR": str(directory), "HOME": str(directory)},
        capture_output=True,
        text=True,
    )


def test_systemd_accepts_the_unit(own_daemon, tmp_path):
    text = own_daemon.cli("service", "unit").stdout
    assert f'ExecStart="{(BIN / "sandboxd").resolve()}" serve\n' in text
    verified = verify(tmp_path, text)
    assert verified.returncode == 0, verified.stderr
    assert verify(tmp_path, text.replace("WatchdogSec", "WatchdogSecs")).returncode


def test_odd_paths_reach_systemd_as_they_are(tmp_path, monkeypatch):
    (program := tmp_path / "100% ünï $HOME %h" / "sandboxd").parent.mkdir()
    program.touch(0o755)
    monkeypatch.setattr(command, "_program", lambda: program)
    dirs = Dirs(Path('/a "b\nExecStartPre=/absent/sandboxd'), tmp_path / "sandboxd", tmp_path)
    verified = verify(tmp_path, command._unit_text(dirs))  # also checks that the program exists
    assert verified.returncode == 0, verified.stderr


def test_the_apparmor_profile_is_for_the_command_and_not_for_python(own_daemon):
    profile = cli(own_daemon, "service", "apparmor").stdout
    assert f'profile sandboxd "{(BIN / "sandboxd").resolve()}" flags=(unconfined)' in profile


@pytest.mark.parametrize("verb", ["install", "uninstall"])
def test_the_service_is_not_for_a_home_of_its_own(own_daemon, verb):
    refused = cli(own_daemon, "service", verb)
    assert refused.returncode == 1
    assert "unset SANDBOXD_HOME" in refused.stderr
    assert not systemctl.start_installed(own_daemon.dirs)


def test_without_systemd_nothing_is_written(own_daemon, tmp_path):
    env = {"SANDBOXD_HOME": "", "XDG_RUNTIME_DIR": str(tmp_path)}
    refused = cli(own_daemon, "service", "install", env=env)
    assert refused.returncode == 1
    assert "systemd is not running for this user" in refused.stderr
    assert not list(own_daemon.home.iterdir())
