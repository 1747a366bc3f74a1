"""The container back end on cgroup v2, with Docker as systemd runs it."""

import shutil
import tempfile
from pathlib import Path

import pytest
from guest import MIB, configure, sh

pytestmark = [pytest.mark.root, pytest.mark.usefixtures("on_demand", "docker")]

PROFILE = """
[profiles.box]
extends = "small"
backend = "container"
image = "busybox"
write = ["{project}"]
"""


@pytest.fixture(scope="module")
def docker():
    Path("/etc/docker/daemon.json").write_text('{"bridge": "none", "iptables": false}')
    sh("systemctl", "start", "docker")
    with tempfile.TemporaryDirectory() as root:
        Path(root, "bin").mkdir()
        shutil.copy("/bin/busybox", f"{root}/bin")
        sh("chroot", root, "/bin/busybox", "--install", "-s", "/bin")
        sh("sh", "-c", f"tar -C {root} -c bin | docker import - busybox")
    yield
    sh("systemctl", "stop", "docker.socket", "docker")


def test_usage_and_limits_come_from_cgroup_v2(client, project):
    configure("[daemon]\nparked = 0\n" + PROFILE)

    def run(script):
        return client.run(["sh", "-c", script], profile="box").report

    fits = run(f"touch {project}/made; sleep 60 & dd if=/dev/zero of=/dev/null bs=30M count=1; :")
    assert fits.outcome == "ok", fits
    assert "cgroup2" in fits.enforced.layers
    assert 29 * MIB < fits.usage.peak_memory_bytes < 40 * MIB
    assert fits.usage.peak_processes == 3
    assert fits.usage.cpu_ms > 0
    assert (project / "made").stat().st_uid == 0
    assert run("dd if=/dev/zero of=/dev/null bs=300M count=1").outcome == "out_of_memory"
    crowd = run("for i in $(seq 50); do sleep 60 & done")
    assert [denial.target for denial in crowd.denials] == ["processes"]
    assert crowd.usage.peak_processes <= 9
