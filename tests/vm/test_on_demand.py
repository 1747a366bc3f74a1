"""A daemon that a client started, in a cgroup that was not delegated to it."""

import os

import pytest
import work
from guest import SANDBOXD, cgroup_of, sandboxd_json, sh, unit

pytestmark = pytest.mark.usefixtures("on_demand")


class TestWithoutACgroup(work.Limits, work.Work):
    def test_the_report_claims_no_cgroup(self, client):
        assert "cgroup2" not in client.run(["true"]).check().report.enforced.layers

    def test_doctor_suggests_the_service(self):
        limits = next(c for c in sandboxd_json("doctor")["checks"] if c["name"] == "limits")
        assert limits["status"] == "warning"
        assert "sandboxd service install" in limits["fix"]


def test_a_terminals_cgroup_is_left_alone():
    """A desktop terminal's scope is the user's to write, but the shell lives in it too."""
    sh(SANDBOXD, "stop")
    script = f"""
        own=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)
        {SANDBOXD} run -- true
        cat $own/cgroup.subtree_control; find $own -mindepth 1 -type d
    """
    assert sh("systemd-run", "--user", "--scope", "--quiet", "sh", "-ec", script).stdout == ""


def test_installing_the_service_replaces_the_daemon_and_uninstalling_undoes_it(client):
    client.run(["true"]).check()
    sh(SANDBOXD, "service", "install")
    assert sandboxd_json("status")["pid"] == int(unit("MainPID"))
    assert unit("UnitFileState") == "enabled"

    sh(SANDBOXD, "service", "uninstall")
    assert unit("LoadState") == "not-found"
    client.run(["true"]).check()
    assert cgroup_of(sandboxd_json("status")["pid"]) == cgroup_of(os.getpid())
