"""sandboxd itself in a container with Docker's default seccomp profile, as in CI jobs and pods."""

import json
import shlex
import sys

import pytest

from tests.support import ROOT, toolbox
from tests.support.daemon import BIN

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("user", ["1234:1234", "0:0"])
def test_the_demo_and_a_real_server_work_with_no_config(engine, user):
    server = toolbox.tool("mcp-server-time")
    call = f"sandboxd call time_get_current_time {shlex.quote(json.dumps({'timezone': 'UTC'}))}"
    script = f"""
        ! unshare --user true
        python {ROOT}/examples/demo.py
        sandboxd add time -- {server}
        {call}
    """
    shown = {"/usr", "/etc/ld.so.cache", str(ROOT), sys.prefix, str(toolbox.installed("pypi"))}
    settings = engine.api.create_host_config(
        binds=[f"{path}:{path}:ro" for path in shown | {sys.base_prefix}],
        network_mode="none",
        tmpfs={"/home/dev": "exec,mode=700,uid={},gid={}".format(*user.split(":"))},
    )
    environment = {"HOME": "/home/dev", "PATH": f"{BIN}:/usr/bin:/bin", "LANG": "C.UTF-8"}
    container = engine.api.create_container(
        engine.image,
        ["sh", "-ec", script],
        user=user,
        environment=environment,
        working_dir="/home/dev",
        host_config=settings,
    )
    try:
        engine.api.start(container)
        status, said = engine.api.wait(container), engine.api.logs(container).decode()
    finally:
        engine.api.remove_container(container, force=True)
    assert status["StatusCode"] == 0, said
    for expected in ("Water the plants", "Hello from api.example.com", "cpu_limit", '"datetime"'):
        assert expected in said
    assert "under landlock, seccomp, tracer" in said
    assert "a private key" not in said
