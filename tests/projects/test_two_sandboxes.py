"""What one sandbox does at the same time must not take another's guard away."""

import fcntl
import os
import subprocess
from pathlib import Path

import pytest

from tests.support import wait_until
from tests.support.daemon import BIN


def start(user, script):
    """Returns once it has said "ready". It goes on when it is given a line."""
    process = subprocess.Popen(
        [BIN / "sandboxd", "run", "--profile", "project", "sh", "-c", script],
        env=user.daemon.env | user.env,
        cwd=user.project,
        text=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    )
    assert process.stdout.readline() == "ready\n"
    return process


@pytest.mark.usefixtures("own_daemon")
def test_a_grant_that_is_moved_within_the_private_home_takes_no_writes(user):
    script = "echo ready; read _; echo x >~/moved/own; cat ~/moved/own; echo x >~/moved/shop/.envrc"
    with start(user, script) as process:
        (parent,) = (user.daemon.dirs.state / "homes").glob("**/src")
        parent.rename(parent.with_name("moved"))
        output, errors = process.communicate("\n", 60)
    assert output == "x\n"
    assert "Read-only file system" in errors
    assert not list(user.project.iterdir())


def test_a_directory_is_moved_only_while_no_other_supervisor_makes_a_change(user):
    user.inside("true")
    script = "mkdir a; echo ready; read _; touch plain; echo shared; mv a b"
    with (
        start(user, script) as process,
        (user.daemon.dirs.state / "supervisors.lock").open() as lock,
    ):
        fcntl.flock(lock, fcntl.LOCK_SH)
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "shared\n"

        def is_awaited():
            lines = Path("/proc/locks").read_text().splitlines()
            return any(
                "->" in one and f":{os.fstat(lock.fileno()).st_ino} " in one for one in lines
            )

        wait_until(is_awaited)
        assert sorted(os.listdir(user.project)) == ["a", "plain"]
        fcntl.flock(lock, fcntl.LOCK_UN)
        assert process.wait(60) == 0
    assert sorted(os.listdir(user.project)) == ["b", "plain"]
