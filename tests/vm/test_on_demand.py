"""A daemon that a client started: in a scope of its own, or without one if systemd refuses."""

import json
import os
from pathlib import Path

import pytest
import work
from guest import SANDBOXD, cgroup_of, sandboxd_json, sh, unit

pytestmark = pytest.mark.usefixtures("on_demand")


@pytest.fixture(scope="class")
def scopes_refused():
    drop_in = Path.home() / ".config/systemd/user/sandboxd-.scope.d/refuse.conf"
    drop_in.parent.mkdir(parents=True, exist_ok=True)
    drop_in.write_text("[Unit]\nRequires=absent.service\n")
    sh("systemctl", "--user", "daemon-reload")
    sh(SANDBOXD, "stop")
    yield
    drop_in.unlink()
    sh("systemctl", "--user", "daemon-reload")
    sh(SANDBOXD, "stop")


class TestInAScope(work.Limits):
    def test_the_report_claims_a_cgroup(self, client):
        assert "cgroup2" in client.run(["true"]).check().report.enforced.layers

    def test_a_tool_out_of_memory_does_not_take_the_daemon_with_it(self, client):
        client.run(["true"]).check()
        before = sandboxd_json("status")["pid"]
        assert client.run(["tail", "/dev/zero"], profile="small").report.outcome == "out_of_memory"
        assert sandboxd_json("status")["pid"] == before

    @pytest.mark.parametrize("odd", [False, True])
    def test_the_scope_depends_on_no_variable(self, project, odd):
        sh(SANDBOXD, "stop")
        other = {"XDG_RUNTIME_DIR": str(project), "DBUS_SESSION_BUS_ADDRESS": "disabled:"}
        env = other if odd else {}
        result = json.loads(sh(SANDBOXD, "run", "--json", "--", "/bin/true", env=env).stdout)
        assert "cgroup2" in result["report"]["enforced"]["layers"]
        assert (project / "sandboxd/sandboxd.sock").exists() == odd
        assert sh(SANDBOXD, "stop").stdout == "Stopped.\n"


@pytest.mark.usefixtures("scopes_refused")
class TestWithoutACgroup(work.Limits, work.WorkInNamespaces):
    def test_the_report_claims_no_cgroup(self, client):
        assert "cgroup2" not in client.run(["true"]).check().report.enforced.layers
        assert cgroup_of(sandboxd_json("status")["pid"]) == cgroup_of(os.getpid())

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
    assert cgroup_of(sandboxd_json("status")["pid"]).parent.match("sandboxd-*.scope")
