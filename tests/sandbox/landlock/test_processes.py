"""A tool reaches only its own processes, which are counted and end with the call."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.daemon.load import alive
from tests.sandbox.conftest import Box
from tests.support import wait_until
from tests.support.daemon import BIN

pytestmark = pytest.mark.also_root


def test_the_users_other_processes_are_out_of_reach(box, bystander):
    of_other, of_own = box.probe(f"""
        import fcntl, resource, signal, subprocess
        def reach(pid):
            return [
                attempt(os.kill, pid, signal.SIGCONT),
                attempt(os.killpg, pid, signal.SIGCONT),
                attempt(lambda: signal.pidfd_send_signal(os.pidfd_open(pid), signal.SIGCONT)),
                attempt(os.setpriority, os.PRIO_PROCESS, pid, 19),
                attempt(os.sched_setaffinity, pid, os.sched_getaffinity(0)),
                attempt(resource.prlimit, pid, resource.RLIMIT_NOFILE, (64, 64)),
                attempt(fcntl.fcntl, os.pipe()[0], fcntl.F_SETOWN, pid),
                *(attempt(read, f"/proc/{{pid}}/{{name}}") for name in ("cmdline", "environ")),
                attempt(os.readlink, f"/proc/{{pid}}/cwd"),
            ]
        own = subprocess.Popen(["sleep", "9"], start_new_session=True)
        found = reach({bystander.pid}) + reach(os.getppid())[:8], reach(own.pid)
        own.kill()
        say([[*found[0], attempt(os.setpriority, os.PRIO_USER, 0, 19)], [*found[1], own.wait()]])
    """)
    assert "ok" not in of_other
    assert of_own == ["ok"] * 10 + [-signal.SIGKILL]
    assert bystander.poll() is None


def test_a_signal_to_everyone_reaches_only_its_own(box):
    """With a signal that does nothing, in case it should reach others."""
    assert (
        box.probe("""
        import signal, time
        signal.signal(signal.SIGWINCH, lambda *_: os._exit(3))
        ready, tell = os.pipe()
        if (child := os.fork()) == 0:
            os.write(tell, b"x")  # Python drops a signal that comes while it forks
            time.sleep(20)
        os.read(ready, 1)
        os.kill(-1, signal.SIGWINCH)
        say(os.waitpid(child, 0)[1] >> 8)
    """)
        == 3
    )


def test_the_machines_shared_memory_and_terminals_are_out_of_reach(box):
    master, slave = os.openpty()
    with open(master, "rb"), open(slave, "rb"):
        found = box.probe(f"""
            own = os.ttyname(os.openpty()[1])
            terminals = [attempt(os.open, path, os.O_RDWR) for path in ("{os.ttyname(slave)}", own)]
            say([libc.shmget(0, 4096, 0o600), libc.msgget(0, 0o600), *terminals])
        """)
    assert found == [-1, -1, "EACCES", "ok"]


@pytest.mark.parametrize("victim", ["daemon", "tracer", "supervisor"])
def test_no_process_or_file_outlives_what_is_killed(own_daemon, host, victim):
    Box(own_daemon, host, backend="landlock").configure(daemon="parked = 0")
    mark = f"600.{os.getpid()}"
    script = f"echo >/tmp/left; (setsid sleep {mark} &); sleep {mark}"
    with subprocess.Popen([BIN / "sandboxd", "run", "--", "sh", "-c", script], env=own_daemon.env):

        def sleepers():
            found = psutil.process_iter(["cmdline"])
            return alive([one for one in found if one.info["cmdline"] == ["sleep", mark]])

        wait_until(lambda: len(sleepers()) == 2)
        tracer = next(one for one in sleepers()[0].parents() if "--trace" in one.cmdline())
        chosen = {"daemon": own_daemon.pid, "tracer": tracer.pid, "supervisor": tracer.ppid()}
        os.kill(chosen[victim], signal.SIGKILL)
        wait_until(lambda: not sleepers())
    wait_until(lambda: not list(own_daemon.dirs.state.glob("scratch/*")))


def test_scratch_space_and_processes_are_limited(box):
    box.configure('limits = { scratch = "1MiB", processes = 8, time = "30s" }')
    full = box.sh("head -c 2M /dev/zero >/tmp/a; sleep 30").report
    assert (full.outcome, "limits.scratch" in full.reason) == ("failed", True)
    assert (
        box.probe("""
        import subprocess
        say([attempt(subprocess.Popen, ["sleep", "9"]) for _ in range(9)].count("ok"))
    """)
        == 7
    )


def test_a_socket_gives_no_handle_on_the_process_at_its_other_end(box):
    """The supervisor makes every socket, and a pidfd takes a signal past the tracer."""
    assert box.probe("""
        end = socket.socket(type=socket.SOCK_DGRAM)
        peer_pidfd, pass_pidfd = 77, 76
        say([
            attempt(end.getsockopt, socket.SOL_SOCKET, peer_pidfd),
            attempt(end.setsockopt, socket.SOL_SOCKET, pass_pidfd, 1),
            attempt(end.getsockopt, socket.SOL_SOCKET, socket.SO_TYPE),
        ])
    """) == ["ENOPROTOOPT", "ENOPROTOOPT", "ok"]


def test_processes_that_nobody_waits_for_count(box):
    box.configure("limits = { processes = 8 }")
    assert box.probe("""
        def leave_one():
            os.waitid(os.P_PID, os.fork() or os._exit(0), os.WEXITED | os.WNOWAIT)
        made = [attempt(leave_one) for _ in range(20)].count("ok")
        os.wait()
        say([made, attempt(leave_one)])
    """) == [7, "ok"]
