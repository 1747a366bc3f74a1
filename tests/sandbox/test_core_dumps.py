"""Only a core limit of 1 keeps a tool's crash from a program that core_pattern names."""

import re
import subprocess

import pytest

from sandboxd.base.paths import shipped


def test_the_service_leaves_room_for_a_core_limit_of_1(own_daemon):
    limit = re.search(
        r"^LimitCORE=(.*)", (shipped("systemd") / "sandboxd.service").read_text(), re.M
    )
    command = ["prlimit", f"--core={limit[1]}", "sandboxd", "run", "cat", "/proc/self/limits"]
    limits = subprocess.check_output(command, env=own_daemon.env, text=True)
    assert re.search(r"core file size +1 +1 ", limits)


@pytest.mark.root
@pytest.mark.parametrize(("pattern", "runs"), [("core", True), ("|/bin/false", False)])
def test_under_a_hard_limit_of_0_no_tool_runs_where_cores_are_piped(own_daemon, pattern, runs):
    """The daemon sees another core_pattern, in a mount namespace of its own."""
    (fake := own_daemon.project / "pattern").write_text(pattern)
    script = f"""
        mount -t proc proc {own_daemon.home}  # a sandbox's /proc needs one with nothing covered
        mount --bind {fake} /proc/sys/kernel/core_pattern; ulimit -c 0
        setpriv --bounding-set -sys_resource sandboxd run echo ran
    """
    done = subprocess.run(
        ["unshare", "-m", "sh", "-ec", script], env=own_daemon.env, capture_output=True, text=True
    )
    assert (done.stdout == "ran\n", "ulimit -Sc 0" in done.stderr) == (runs, not runs), done.stderr
