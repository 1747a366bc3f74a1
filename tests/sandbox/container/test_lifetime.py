"""Nothing outlives its daemon, and an engine that fails takes only its own calls with it."""

import os
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.cli.in_process import cli
from tests.support import wait_until
from tests.support.daemon import Daemon
from tests.support.engine import start

pytestmark = pytest.mark.also_root

WAIT = 'touch "$0/started"; until [ -e "$0/go" ]; do sleep 0.1; done; echo done'


def configure(daemon, engine, parked=1):
    profile = engine.profile("box", engine.bare_image) + f'write = ["{daemon.project}"]'
    daemon.configure(f"{engine.config}parked = {parked}\n{profile}")


def begin_a_call(daemon, threads):
    """It runs until the project has a file named go."""
    client = daemon.client()
    call = threads.submit(client.run, ["sh", "-c", WAIT, str(daemon.project)], profile="box")
    wait_until(lambda: (daemon.project / "started").exists() or call.done())
    assert not call.done(), call.result()
    return call


def leftovers(daemon):
    return list(daemon.dirs.state.glob("containers/*"))


@pytest.fixture
def run_directory():
    with tempfile.TemporaryDirectory(prefix="engine-") as directory:
        yield Path(directory)


@pytest.mark.slow
def test_calls_leave_nothing_behind(own_daemon, engine):
    configure(own_daemon, engine, parked=0)
    client = own_daemon.start().client()
    assert client.run(["true"], profile="box").report.outcome == "ok"

    def held():
        links = (os.path.realpath(fd) for fd in Path(f"/proc/{own_daemon.pid}/fd").iterdir())
        # Connections to the engine are pooled, so only other sockets count.
        inet = psutil.Process(own_daemon.pid).net_connections("inet")
        return inet + [link for link in links if "pipe:" in link or "seccomp" in link]

    def is_idle():
        return not engine.containers_of(own_daemon) and len(os.listdir(*leftovers(own_daemon))) == 1

    wait_until(is_idle)
    before = len(held())
    with ThreadPoolExecutor() as threads:
        calls = [(["true"], None), (["sleep", "60"], 0.1), (["missing"], None)]
        results = threads.map(lambda c: client.run(c[0], profile="box", timeout=c[1]), calls)
        assert [result.report.outcome for result in results] == ["ok", "timeout", "failed"]
    wait_until(is_idle)
    assert len(held()) == before
    own_daemon.stop()
    assert not leftovers(own_daemon)


@pytest.mark.slow
def test_containers_die_with_the_daemon_and_the_next_one_removes_only_its_own(own_daemon, engine):
    with Daemon() as other, ThreadPoolExecutor() as threads:
        for daemon in (own_daemon, other):
            configure(daemon, engine)
        others_call = begin_a_call(other.start(), threads)
        begin_a_call(own_daemon.start(), threads)
        own_daemon.kill()
        wait_until(lambda: not engine.containers_of(own_daemon))
        # What a daemon leaves if it is killed between creating a container and starting it.
        (owner,) = leftovers(own_daemon)
        engine.api.create_container(engine.bare_image, labels={"sandboxd.owner": str(owner)})
        own_daemon.start()
        wait_until(lambda: not leftovers(own_daemon))
        assert not engine.containers_of(own_daemon)
        (other.project / "go").touch()
        assert others_call.result().stdout == b"done\n"


@pytest.mark.parametrize(
    ("state", "advice"),
    [
        ("absent", "no container engine is running at"),
        ("stopped", "no container engine is running at"),
        pytest.param("closed", "this user may not use", marks=pytest.mark.unprivileged),
    ],
)
def test_without_an_engine_process_tools_still_work(daemon, run_directory, state, advice):
    path = run_directory / "engine.sock"
    daemon.configure(
        f'[daemon]\nengine = "{path}"\n[profiles.box]\nbackend = "container"\nimage = "any"'
    )
    if state != "absent":
        with socket.socket(socket.AF_UNIX) as left:
            left.bind(str(path))
        path.chmod(0 if state == "closed" else 0o600)
    report = daemon.run(["true"], profile="box").report
    assert report.outcome == "sandbox_error"
    assert advice in report.reason
    assert advice in cli(daemon, "image", "pull").stderr
    assert daemon.run(["true"]).report.outcome == "ok"


@pytest.mark.root
@pytest.mark.slow
def test_an_engine_that_stops_ends_its_calls_and_can_come_back(own_daemon, engine, run_directory):
    with start("docker", run_directory, bare=True) as mortal, ThreadPoolExecutor() as threads:
        configure(own_daemon, mortal)
        call = begin_a_call(own_daemon.start(), threads)
        mortal.process.terminate()
        assert call.result().report.outcome == "sandbox_error"
        assert "the container was lost; Docker" in call.result().report.reason
    assert "no container engine is running" in own_daemon.run(["true"], profile="box").report.reason
    assert own_daemon.run(["true"]).report.outcome == "ok"
    with start("docker", run_directory, bare=True) as again:
        assert own_daemon.run(["true"], profile="box").report.outcome == "ok"
        own_daemon.stop()
        wait_until(lambda: not again.api.containers(all=True))


@pytest.mark.root
@pytest.mark.slow
def test_a_call_outlives_an_engine_that_is_killed(own_daemon, engine, run_directory):
    with start("docker", run_directory, bare=True) as mortal, ThreadPoolExecutor() as threads:
        configure(own_daemon, mortal, parked=0)
        call = begin_a_call(own_daemon.start(), threads)
        (container,) = mortal.api.containers(filters={"name": "sandboxd-tool"})
        init = psutil.Process(mortal.api.inspect_container(container)["State"]["Pid"])
        mortal.process.kill()
        (own_daemon.project / "go").touch()
        assert call.result().stdout == b"done\n"
        wait_until(lambda: not init.is_running())
        own_daemon.stop()
    with start("docker", run_directory, bare=True) as again:
        own_daemon.start()
        wait_until(lambda: not leftovers(own_daemon))
        assert not again.api.containers(all=True)


@pytest.mark.root
@pytest.mark.slow
def test_what_an_engine_silently_drops_is_refused_by_name(own_daemon, engine, run_directory):
    """The runtime is runc, behind a script that edits its instructions when told to."""
    runtime, order = run_directory / "careless", run_directory / "careless.sed"
    runtime.write_text(f"""#!/bin/sh
        for word; do
            [ "$last" = --bundle ] && sed -Ei -f {order} $word/config.json
            last=$word
        done
        exec runc "$@"
    """)
    runtime.chmod(0o755)
    order.touch()
    settings = {"default-runtime": "careless", "runtimes": {"careless": {"path": str(runtime)}}}
    with start("docker", run_directory, bare=True, settings=settings) as careless:
        configure(own_daemon, careless, parked=0)
        (git := own_daemon.project / ".git").mkdir()
        (git / "config").touch()
        assert own_daemon.run(["true"], profile="box", read=[git]).report.outcome == "ok"
        order.write_text(f's|"destination":"{git}"|"destination":"/elsewhere"|')
        reason = own_daemon.run(["true"], profile="box", read=[git]).report.reason
        assert f"read-only; a mount of its own at {git} " in reason
        keys = "memory|pids|seccomp|noNewPrivileges|readonly"
        order.write_text(f's/"({keys})":/"no\\1":/g; s/"ro"/"rw"/g')
        reason = own_daemon.run(["true"], profile="box", read=[git]).report.reason
    for name in ("limits.memory", "limits.processes", "seccomp", "no-new-privileges", "root"):
        assert name in reason
    assert "keeping /etc/passwd read-only" in reason


@pytest.mark.root
def test_a_mount_beneath_a_read_grant_is_read_only(own_daemon, engine, run_directory):
    (inner := own_daemon.project / "inner").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "inner", inner], check=True)
    try:
        # An engine of its own, since the shared one has a copy of the mounts as they were.
        with start("docker", run_directory, bare=True) as late:
            script = f"cat {inner}/note; touch {inner}/new"
            (inner / "note").write_text("read")
            for access, files in (("read", ["note"]), ("write", ["new", "note"])):
                profile = late.profile(image=late.bare_image) + f'{access} = ["{{project}}"]'
                own_daemon.configure(f"{late.config}parked = 0\n{profile}")
                assert own_daemon.sh(script).stdout == b"read"
                assert sorted(os.listdir(inner)) == files
    finally:
        subprocess.run(["umount", "--lazy", inner], check=True)
