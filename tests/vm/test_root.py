"""What an administrator does: a daemon of root's own, and the service for every user."""

import json

import pytest
import work
from guest import SANDBOXD, sh

pytestmark = pytest.mark.root


@pytest.mark.usefixtures("on_demand")
class TestUnderARootDaemon(work.Limits, work.WorkInNamespaces):
    pass


def test_a_global_install_serves_a_new_user():
    sh(SANDBOXD, "service", "install", "--global")
    sh("useradd", "--create-home", "newcomer")
    login = ("runuser", "--login", "newcomer", "--command")
    result = json.loads(sh(*login, f"{SANDBOXD} run --json -- true").stdout)
    assert "cgroup2" in result["report"]["enforced"]["layers"]

    sh(SANDBOXD, "service", "uninstall", "--global")
    assert sh("find", "/etc/systemd/user", "-name", "sandboxd*").stdout == ""


def test_a_global_install_refuses_a_program_that_a_user_could_change():
    sh("chown", "dev", SANDBOXD.parent)
    try:
        refused = sh(SANDBOXD, "service", "install", "--global", check=False)
    finally:
        sh("chown", "root", SANDBOXD.parent)
    assert refused.returncode == 1
    assert f"{SANDBOXD.parent} can be changed by someone other than root" in refused.stderr
