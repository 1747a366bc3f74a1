"""The container back end on cgroup v2: root's Docker, and a user's rootless Podman."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from guest import MIB, configure, sh

PROFILE = """
[daemon]
parked = 0

[profiles.box]
extends = "small"
backend = "container"
image = "localhost/busybox"
write = ["{project}"]
"""


@pytest.fixture(scope="module")
def engine():
    """At its usual place, where the daemon must find it by itself."""
    if os.geteuid():
        program, systemctl = "podman", ("systemctl", "--user")
    else:
        program, systemctl = "docker", ("systemctl",)
        Path("/etc/docker/daemon.json").write_text('{"bridge": "none", "iptables": false}')
    sh(*systemctl, "start", f"{program}.socket")
    with tempfile.TemporaryDirectory() as root:
        Path(root, "bin").mkdir()
        shutil.copy("/bin/busybox", f"{root}/bin")
        for applet in ("dd", "seq", "sh", "sleep", "touch", "wget"):
            Path(root, "bin", applet).symlink_to("busybox")
        sh("sh", "-c", f"tar -C {root} -c bin | {program} import - localhost/busybox")
    yield
    sh(*systemctl, "stop", f"{program}.socket", f"{program}.service")


@pytest.mark.parametrize("_kind", ["podman", pytest.param("docker", marks=pytest.mark.root)])
@pytest.mark.usefixtures("engine", "on_demand")
def test_usage_and_limits_come_from_cgroup_v2(client, project, mock_port, _kind):
    network = f'network = ["web.test:{mock_port}"]\nresolve = {{ "web.test" = "127.0.0.1" }}'
    configure(PROFILE + network)

    def run(script):
        return client.run(["sh", "-c", script], profile="box").report

    fits = run(f"""
        wget -q -O {project}/page http://web.test:{mock_port}
        sleep 60 & dd if=/dev/zero of=/dev/null bs=30M count=1; :
    """)
    assert fits.outcome == "ok", fits
    assert "cgroup2" in fits.enforced.layers
    assert 29 * MIB < fits.usage.peak_memory_bytes < 40 * MIB
    assert fits.usage.peak_processes == 3
    assert fits.usage.cpu_ms > 0
    assert (project / "page").read_text() == "hello"
    assert (project / "page").stat().st_uid == os.geteuid()
    assert run("dd if=/dev/zero of=/dev/null bs=300M count=1").outcome == "out_of_memory"
    crowd = run("for i in $(seq 50); do sleep 60 & done")
    assert [denial.target for denial in crowd.denials] == ["processes"]
    assert crowd.usage.peak_processes <= 9
