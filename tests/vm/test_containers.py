"""The container back end on cgroup v2: root's Docker, and rootless Podman and Docker."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from guest import MIB, configure, sh, wait_until

PROFILE = """
[daemon]
parked = 0

[profiles.box]
extends = "small"
backend = "container"
write = ["{project}"]
"""
ENGINES = ["podman", "rootless-docker", pytest.param("docker", marks=pytest.mark.root)]


@pytest.fixture(params=ENGINES)
def image(request):
    """Only that engine has it. The engine is at its usual place, where the daemon must find it."""
    name, program = f"localhost/{request.param}", request.param
    systemctl = ("systemctl", "--user") if os.geteuid() else ("systemctl",)
    if program == "rootless-docker":
        units = ["docker.service"]
        start = ("systemd-run", "--user", "--unit=docker", "-pDelegate=yes", "-pKillMode=mixed")
        sh(
            *start,
            "/usr/share/docker.io/contrib/dockerd-rootless.sh",
            "--bridge=none",
            "--iptables=false",
        )
        program = f"docker --host unix://{os.environ['XDG_RUNTIME_DIR']}/docker.sock"
        wait_until(lambda: "rootless" in sh(*program.split(), "info", check=False).stdout)
    else:
        units = [f"{program}.socket", f"{program}.service"]
        if program == "docker":
            Path("/etc/docker/daemon.json").write_text('{"bridge": "none", "iptables": false}')
        sh(*systemctl, "start", units[0])
    with tempfile.TemporaryDirectory() as root:
        Path(root, "bin").mkdir()
        shutil.copy("/bin/busybox", f"{root}/bin")
        for applet in ("dd", "seq", "sh", "sleep", "touch", "wget"):
            Path(root, "bin", applet).symlink_to("busybox")
        sh("sh", "-c", f"tar -C {root} -c bin | {program} import - {name}")
    yield name
    sh(*systemctl, "stop", *units)


@pytest.mark.usefixtures("on_demand")
def test_usage_and_limits_come_from_cgroup_v2(image, client, project, mock_port):
    network = f'network = ["web.test:{mock_port}"]\nresolve = {{ "web.test" = "127.0.0.1" }}'
    configure(f'{PROFILE}image = "{image}"\n{network}')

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
