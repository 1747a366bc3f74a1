"""What a tool's process is, holds and can signal."""

import os
import signal
import subprocess
import threading

import psutil
import pytest

from tests.sandbox.conftest import with_namespaces
from tests.support import wait_until
from tests.support.daemon import BIN

pytestmark = pytest.mark.also_root


def marked(mark):
    found = psutil.process_iter(["cmdline", "status"])
    return [p for p in found if p.info["cmdline"] == ["sleep", mark] and p.status() != "zombie"]


@pytest.fixture
def mark():
    return f"600.{os.getpid()}{int.from_bytes(os.urandom(3))}"


def test_streams_and_exit_code_pass_through(box):
    result = box.sh("cat; echo out >/dev/stdout; echo err >/dev/stderr; exit 7", stdin=b"\xff\n")
    assert (result.stdout, result.stderr, result.exit_code) == (b"\xff\nout\n", b"err\n", 7)
    assert result.report.outcome == "failed"
    assert result.report.enforced.backend == box.backend
    assert {"namespaces" if box.has_namespaces else "landlock", "seccomp"} <= set(
        result.report.enforced.layers
    )


def test_stdout_and_stderr_that_go_to_one_place_keep_their_order(box):
    script = "cat; for n in $(seq 500); do echo out $n; echo err $n >/dev/stderr; done; exit 7"

    def through(*prefix):
        command = [*prefix, "sh", "-c", script]
        streams = {"input": b"in\n", "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(command, env=box.daemon.env, cwd=box.daemon.project, **streams)
        return done.stdout, done.returncode

    assert through(BIN / "sandboxd", "run") == through()


def test_nothing_is_left_for_the_next_call(box):
    dirs = "/scratch/a /tmp/a /dev/shm/a"
    assert box.sh(f"touch {dirs} && ls {dirs}").exit_code == 0
    assert box.sh(f"ls {dirs}").stdout == b""


def test_the_tool_has_no_privilege(box):
    lines = box.sh("cat /proc/self/status").stdout.decode().splitlines()
    status = dict(line.split(":\t") for line in lines if ":\t" in line)
    bounding = ["CapBnd"] * box.has_namespaces  # only privilege can drop it
    for field in ("CapInh", "CapPrm", "CapEff", "CapAmb", "SigBlk", "SigIgn", *bounding):
        assert int(status[field], 16) == 0, field
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    assert "0" not in status["Uid"].split() or not (box.has_namespaces or os.geteuid())


def test_the_tool_has_its_own_session_and_only_three_descriptors(box):
    leader, terminal, fds = box.probe("""
        held = [fd for fd in range(1024) if attempt(os.fstat, fd) == "ok"]
        say([os.getsid(0) == os.getpgrp() == os.getpid(), attempt(read, "/dev/tty"), held])
    """)
    assert (leader, terminal, fds) == (True, "ENXIO", [0, 1, 2])


def test_a_terminal_of_its_own_works_but_cannot_be_typed_into(box):
    assert box.probe("""
        import termios
        main, side = os.openpty()
        def ioctl(request):
            result = libc.ioctl(side, ctypes.c_ulong(request), ctypes.create_string_buffer(64))
            return "ok" if result == 0 else errno.errorcode[ctypes.get_errno()]
        say([ioctl(r) for r in (termios.TIOCGWINSZ, 0x5412, 0x541C, 1 << 32 | 0x5412)])
    """) == ["ok", "EPERM", "EPERM", "EPERM"]
    assert [(d.target, d.count) for d in box.last.report.denials] == [("ioctl", 3)]


@with_namespaces
def test_pid_1_is_out_of_reach(box):
    box.configure('syscalls.allow = ["ptrace"]')
    of_init, of_child = box.probe("""
        import resource, signal, subprocess
        def reach(pid):
            return [
                attempt(read, f"/proc/{pid}/environ"),
                attempt(os.readlink, f"/proc/{pid}/fd/1"),
                "ok" if libc.ptrace(0x4206, pid, 0, 0) == 0 else "refused",
            ]
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGSTOP, signal.SIGKILL):
            attempt(os.kill, 1, number)
        starve = [attempt(resource.prlimit, p, resource.RLIMIT_NOFILE, (64, 64)) for p in (1, 0)]
        say([reach(1) + starve[:1], starve[1:] + reach(subprocess.Popen(["sleep", "9"]).pid)])
    """)
    assert "ok" not in of_init
    assert of_child == ["ok"] * 4


def test_no_host_process_is_visible(box):
    assert len(box.probe('say([n for n in os.listdir("/proc") if n.isdigit()])')) == 2


def test_only_the_profiles_variables_reach_the_tool(own_daemon):
    own_daemon.env["OF_THE_DAEMON"] = "secret"
    own_daemon.configure('[profiles.default]\nenv = { GIVEN = "yes" }')
    own_daemon.start()
    seen = own_daemon.cli("run", "--", "env", env={"OF_THE_CALLER": "secret"}).stdout
    assert "GIVEN=yes" in seen
    assert "secret" not in seen
    (launcher,) = psutil.Process(own_daemon.pid).children()
    assert launcher.environ() == {}
    assert "secret" not in " ".join(launcher.cmdline())


def test_a_call_ends_with_its_main_process(box, mark):
    result = box.sh(f"setsid sleep {mark} & until grep -q ^sleep /proc/$!/cmdline; do :; done")
    assert result.report.outcome == "ok"
    assert not marked(mark)


def test_the_sandbox_dies_with_the_daemon(own_daemon, mark):
    own_daemon.start()
    caller = threading.Thread(target=own_daemon.cli, args=("run", "--", "sleep", mark))
    caller.start()
    wait_until(lambda: marked(mark))
    own_daemon.kill()
    wait_until(lambda: not marked(mark))
    caller.join()


def test_a_dead_launcher_is_replaced(own_daemon):
    own_daemon.configure("daemon.parked = 0")
    own_daemon.start().run(["true"]).check()
    (launcher,) = psutil.Process(own_daemon.pid).children()
    launcher.kill()
    assert own_daemon.run(["echo", "again"]).stdout == b"again\n"


def test_a_signal_that_ends_the_tool_is_in_the_exit_code(box):
    assert box.sh("kill -TERM $$").exit_code == 128 + signal.SIGTERM


def test_a_missing_program_is_the_tools_failure(box):
    result = box.daemon.run(["no-such-program"])
    assert (result.exit_code, result.report.outcome) == (127, "failed")
    assert b"no-such-program" in result.stderr


def test_a_failed_set_up_is_not_an_exit_code(process):
    (process.host / "closed").mkdir(0o600)
    process.configure(f'workdir = "{process.host}/closed"', read=[process.host])
    report = process.sh("exit 125").report
    assert (report.outcome, report.exit_code) == ("sandbox_error", None)
    assert "closed" in report.reason
    (process.host / "closed").chmod(0o700)
    assert process.sh("exit 125").report.outcome == "failed"


@pytest.mark.root
def test_a_root_daemons_tool_gets_nothing_of_roots(box):
    box.files({"mine": "granted"})
    box.configure(write=[box.host])
    outcomes = box.probe(f"""
        os.chdir("{box.host}")
        say({{
            "sysctl": attempt(open, "/proc/sys/kernel/core_pattern", "r+") == "ok",
            "root-only": attempt(open, "/proc/slabinfo") == "ok",
            "chmod": attempt(os.chmod, "mine", 0o755),
            "set-uid": attempt(os.chmod, "mine", 0o4755),
            "set-gid": attempt(os.open, "new", os.O_CREAT, 0o2755),
            "openat2": call(437, -100, b".", bytes(24), 24),
            "create": attempt(write, "made"),
        }})
    """)
    assert outcomes == {
        "sysctl": False,
        "root-only": False,
        "chmod": "ok",
        "set-uid": "EPERM",
        "set-gid": "EPERM",
        "openat2": "ENOSYS",
        "create": "ok",
    }
    assert not any(path.stat().st_mode & 0o6000 for path in box.host.iterdir())


@pytest.mark.root
@with_namespaces
def test_a_root_daemon_writes_as_the_grants_owner(box):
    os.chown(box.host, 4321, 4321)
    box.configure(write=[box.host])
    box.sh(f"touch {box.host}/made").check()
    assert (box.host / "made").stat().st_uid == 4321


@pytest.mark.root
def test_a_root_daemon_names_the_fix_for_a_grant_without_idmapped_mounts(process):
    (ram := process.host / "ram").mkdir()
    subprocess.run(["mount", "-t", "ramfs", "none", ram], check=True)
    try:
        process.configure(write=[ram])
        assert "ext4, XFS or btrfs" in process.sh(f"touch {ram}/a").report.reason
        assert not (ram / "a").exists()
    finally:
        subprocess.run(["umount", "-l", ram], check=True)
    process.sh(f"touch {ram}/a").check()
