"""A host's stdio shims share one process, and behave as if each had its own."""

import sys

import psutil
import pytest

from sandboxd.cli import _mcp, mcp
from sandboxd.client import control
from tests.support import wait_until
from tests.support.daemon import BIN
from tests.support.mcp_host import Host, shared_shims, text


def shell(host, command):
    return text(host.call("run_shell", {"command": command})).strip()


def only_shared_shim(daemon):
    """An earlier test's may still be leaving."""
    return wait_until(lambda: len(found := shared_shims(daemon)) == 1 and found[0])


def running(daemon):
    return control.status(daemon.dirs)["running_calls"]


def test_each_shim_keeps_its_own_caller_and_outlives_the_others(daemon, tmp_path):
    options = ("--profile", "project-read", "--env", "WHO")
    with (
        Host(daemon, *options, env={"WHO": "first", "TZ": "Asia/Tokyo"}) as first,
        Host(daemon, *options, env={"WHO": "second"}, cwd=tmp_path) as second,
    ):
        only_shared_shim(daemon)
        assert shell(first, "echo $WHO $TZ $PWD") == f"first Asia/Tokyo {daemon.project}"
        first.start("tools/call", {"name": "run_shell", "arguments": {"command": "sleep 100"}})
        wait_until(lambda: running(daemon) == 1)
        first.kill()
        wait_until(lambda: running(daemon) == 0)
        assert shell(second, "echo $WHO $TZ $PWD") == f"second {tmp_path}"
    assert second.process.returncode == 0
    wait_until(lambda: not shared_shims(daemon))
    assert not list(daemon.dirs.runtime.glob("shim-*"))


@pytest.mark.slow
def test_another_host_has_another_process_and_a_killed_one_is_replaced(daemon):
    other_host = ["flock", "--shared", daemon.project, BIN / "sandboxd", "mcp"]
    with Host(daemon) as host:
        shared = only_shared_shim(daemon)
        with Host(daemon, command=other_host) as other:
            shared.kill()
            assert host.process.wait(60) == 1
            assert "reconnect this server" in host.stderr()
            assert other.tools()
    with Host(daemon) as again:
        assert again.tools()


@pytest.mark.slow
def test_a_later_shim_starts_the_daemon_with_its_own_environment(own_daemon):
    with Host(own_daemon, env={"WHO": "first"}) as first:
        assert first.tools()
        own_daemon.stop()
        with Host(own_daemon, env={"WHO": "second"}) as second:
            assert second.tools()
            assert psutil.Process(own_daemon.pid).environ()["WHO"] == "second"


def test_a_runtime_directory_that_cannot_be_used_is_named_to_the_host(own_daemon):
    own_daemon.dirs.runtime.touch()
    with Host(own_daemon) as host:
        assert f"cannot use {own_daemon.dirs.runtime}" in shell(host, "true")


@pytest.mark.parametrize(
    "line",
    [
        "",
        "--only a --client b --on-demand --project c",
        "--profile p --read a --read b --write c --network d --publish 1 --env e=f --keep",
    ],
)
def test_the_quick_reading_of_options_agrees_with_the_declared_one(line, monkeypatch):
    declared = []
    monkeypatch.setattr(_mcp, "serve", lambda options: sys.exit(declared.append(options)))
    with pytest.raises(SystemExit):
        mcp.app(line.split(), standalone_mode=False)
    assert declared == [_mcp.parse(line.split())]


def test_a_shim_that_is_killed_in_a_call_leaves_no_connection_open(daemon):
    with Host(daemon) as staying:
        assert staying.tools()
        shared = only_shared_shim(daemon)
        before = shared.num_fds()
        with Host(daemon) as host:
            host.start("tools/call", {"name": "run_shell", "arguments": {"command": "sleep 100"}})
            wait_until(lambda: running(daemon) == 1)
            host.kill()
        wait_until(lambda: shared.num_fds() <= before)
