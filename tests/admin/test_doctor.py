"""`sandboxd doctor`."""

import json
import subprocess

import pytest

from sandboxd.admin.doctor import Findings, _layers
from sandboxd.base.paths import Dirs
from tests.support import need
from tests.support.daemon import BIN

# Its own namespace has its own copy of the setting, so the host's stays as it is.
NO_NAMESPACES = 'echo 0 >/proc/sys/user/max_user_namespaces && exec "$@"'


def doctor(daemon, config=""):
    # Never the machine's own engine.
    absent = "" if "[daemon]" in config else f'[daemon]\nengine = "{daemon.home}/absent.sock"\n'
    daemon.configure(absent + config)
    done = daemon.cli("doctor", "--json")
    assert done.stderr == ""
    found = json.loads(done.stdout)
    found["checks"] = {check["name"]: check for check in found["checks"]}
    assert done.returncode == any(c["status"] == "failed" for c in found["checks"].values())
    return found


@pytest.mark.also_root
def test_it_shows_the_layers_that_a_call_gets(daemon):
    found = doctor(daemon)
    layers = daemon.run(["true"]).report.enforced.layers
    assert tuple(found["layers"]["process"]) == layers
    statuses = {name: check["status"] for name, check in found["checks"].items()}
    assert statuses["process"] == statuses["daemon"] == statuses["servers"] == "ok"
    assert statuses["container"] == "note"
    assert (statuses["limits"] == "ok") == any(layer.startswith("cgroup") for layer in layers)


def test_the_hash_follows_the_policy_and_a_strict_one_is_no_failure(daemon):
    lax = doctor(daemon)
    strict = doctor(daemon, '[clients.editor]\nallow = ["run_shell"]')
    assert len(lax["policy_sha256"]) == 64
    assert strict["policy_sha256"] != lax["policy_sha256"]
    assert strict["checks"]["daemon"]["status"] == "ok"
    assert strict["layers"] == lax["layers"]


@pytest.mark.slow
@pytest.mark.also_root
def test_it_builds_a_container_of_each_configured_image(own_daemon, engine):
    config = engine.config + engine.profile("boxed", engine.bare_image)
    found = doctor(own_daemon, config)
    assert found["checks"]["container"]["status"] == "ok", found["checks"]
    assert "seccomp" in found["layers"]["container"]

    missing = doctor(own_daemon, engine.config + engine.profile("boxed", "localhost/absent"))
    assert missing["checks"]["container"]["status"] == "failed"
    assert "sandboxd image" in missing["checks"]["container"]["detail"]


@pytest.mark.slow
def test_it_names_a_broken_config_and_the_unsandboxed_servers(own_daemon):
    servers = {
        "files\x1b[2J": {"command": "npx", "args": ["files"]},
        "safe": {"command": "sandboxd", "args": ["mcp"]},
    }
    (host_config := own_daemon.project / ".mcp.json").write_text(
        json.dumps({"mcpServers": servers})
    )
    found = doctor(own_daemon, "[profiles.a]\nreed = []")
    assert "reed" in found["checks"]["config"]["detail"]
    assert found["checks"]["process"]["status"] == "ok"
    assert found["policy_sha256"] is None
    assert [server["name"] for server in found["unsandboxed"]] == ["files\x1b[2J"]

    shown = own_daemon.cli("doctor").stdout
    assert f"fix: sandboxd import {host_config}" in shown
    assert "\x1b" not in shown


@pytest.mark.unprivileged
def test_a_host_without_user_namespaces_gets_the_fix(own_daemon):
    own_daemon.configure(f'[daemon]\nengine = "{own_daemon.home}/absent.sock"')
    enter = [need("unshare"), "--map-current-user", "--keep-caps", "sh", "-c", NO_NAMESPACES, "sh"]
    done = subprocess.run(
        [*enter, BIN / "sandboxd", "doctor"], env=own_daemon.env, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "warning  process" in done.stdout
    assert "the landlock back end" in done.stdout
    assert "fix: echo user.max_user_namespaces=16384" in done.stdout


def test_without_landlock_it_names_the_first_kernel_with_abi_2(tmp_path):
    found = Findings(layers={"process": ("namespaces", "seccomp", "cgroup2")})
    checks = {check.name: check for check in _layers(found, Dirs.under(tmp_path))}
    assert "Linux 5.19" in checks["landlock"].fix
