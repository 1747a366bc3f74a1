"""The Debian package: installed by root, used by a plain user, upgraded and removed."""

import json
import subprocess
from pathlib import Path

import pytest
from guest import pids_of, sh, wait_until

pytestmark = pytest.mark.root

AS_USER = ("runuser", "--login", "packaged", "--command")


def daemon_pid():
    return json.loads(sh(*AS_USER, "sandboxd status --json").stdout)["pid"]


def test_it_is_installed_used_upgraded_and_removed():
    (package,) = Path("/share").glob("*.deb")
    sh("useradd", "--create-home", "packaged")
    sh("loginctl", "enable-linger", "packaged")
    sh("dpkg", "--install", "--force-unsafe-io", package)
    result = json.loads(sh(*AS_USER, "sandboxd run --json -- true").stdout)
    assert "cgroup2" in result["report"]["enforced"]["layers"]
    before = daemon_pid()
    assert "sandboxd.service" in Path(f"/proc/{before}/cgroup").read_text()

    config = Path("/home/packaged/.config/sandboxd/sandboxd.toml")
    config.parent.mkdir(parents=True, exist_ok=True)
    config.write_text('[profiles.default.limits]\ntime = "20min"')
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*AS_USER, "sandboxd run -- cat -u"], **pipes) as call:
        wait_until(lambda: pids_of("cat -u"))
        sh("dpkg", "--install", "--force-unsafe-io", package)  # replaces every file, as an upgrade
        assert (call.communicate("still here")[0], call.returncode) == ("still here", 0)
    wait_until(lambda: not Path(f"/proc/{before}").exists())
    assert sh(*AS_USER, "sandboxd run -- echo new").stdout == "new\n"

    after = daemon_pid()
    sh("dpkg", "--remove", "sandboxd")
    wait_until(lambda: not Path(f"/proc/{after}").exists())
    assert not Path("/usr/lib/sandboxd").exists()
    assert list(Path("/home/packaged/.local/state/sandboxd").glob("*.db"))
