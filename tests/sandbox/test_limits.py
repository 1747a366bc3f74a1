"""Limits and usage: under whatever cgroup this host gives, under the watchdog, in a container."""

import os
import signal
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.sandbox.conftest import Box
from tests.support import wait_until

pytestmark = pytest.mark.also_root

MIB = 1 << 20
HOG = "import time; held = bytearray(b'x') * ({} << 20); time.sleep({})"


@pytest.fixture(params=["process", "watchdog", "container"])
def limited(request, daemon, host):
    """Gives a box with the given limits."""
    engine = request.getfixturevalue("engine") if request.param == "container" else None
    box = Box(daemon, host, engine)

    def with_limits(limits=""):
        box.configure(f"limits = {{ {limits} }}", 'cgroups = "off"' * (request.param == "watchdog"))
        return box

    return with_limits


def reached(report):
    return {denial.target: denial.hint for denial in report.denials if denial.kind == "limit"}


def test_wall_time(limited):
    result = limited('time = "1s"').sh("echo early; trap '' TERM; sleep 600")
    assert (result.report.outcome, result.stdout) == ("timeout", b"early\n")
    assert "limits.time" in result.report.reason
    assert result.report.usage.wall_ms >= 990


def test_a_tool_that_slows_pid_1_is_still_stopped(process):
    process.configure('limits.time = "0.3s"')
    script = (
        "renice 19 -p 1; chrt -i -p 0 1; for n in 1 2 3 4; do (while :; do :; done) & done; wait"
    )
    assert process.sh(script).report.outcome == "timeout"


def test_cpu_time_is_summed_over_the_tree_and_reported_after_the_kill(limited):
    spin = "(while :; do :; done) & "
    report = limited('cpu_time = "0.4s", time = "100s"').sh(f"{spin * 3} wait").report
    assert report.outcome == "cpu_limit"
    assert "limits.cpu_time" in report.reason
    assert report.usage.cpu_ms >= 380


def test_memory_is_summed_over_the_tree(limited):
    box = limited('memory = "96MiB"')
    one = f'python3 -c "{HOG.format(40, 20)}" & '
    report = box.sh(f"{one * 3} wait").report
    assert report.outcome == "out_of_memory"
    assert "limits.memory" in report.reason
    report = box.python(HOG.format(40, 0)).check().report
    assert 40 * MIB < report.usage.peak_memory_bytes < 96 * MIB


def test_address_space_is_not_memory(limited):
    code = "import mmap; say(len(mmap.mmap(-1, 8 << 30, mmap.MAP_PRIVATE, 0)))"
    assert limited('memory = "64MiB"').probe(code) == 8 << 30


def test_processes(limited):
    box = limited("processes = 8")
    code = """
        import time
        def start():
            os.fork() or time.sleep(600)
        say([attempt(start) for _ in range({})].count("ok"))
    """
    assert box.probe(code.format(20)) in (6, 7)  # a container's PID 1 counts
    assert "limits.processes" in reached(box.last.report)["processes"]
    assert box.probe(code.format(3)) == 3
    assert not reached(box.last.report)
    assert box.last.report.usage.peak_processes in (4, 5)


def test_scratch(limited):
    box = limited('scratch = "1MiB"')
    report = box.sh("head -c 1048576 /dev/zero >a && echo more >b").report
    assert report.outcome == "failed"
    assert "limits.scratch" in reached(report)["scratch"]
    report = box.sh("head -c 524288 /dev/zero >a").check().report
    assert (report.usage.scratch_bytes, report.denials) == (MIB // 2, ())


def test_usage_holds_nothing_of_sandboxd_or_an_earlier_call(limited):
    box = limited()
    heavy = box.python(f"{HOG.format(64, 0)}; sum(range(10**7))").report.usage
    light = box.daemon.run(["true"]).report.usage
    assert (light.peak_memory_bytes or 0) < 4 * MIB < 64 * MIB < heavy.peak_memory_bytes
    assert light.cpu_ms < heavy.cpu_ms / 2
    assert light.scratch_bytes == light.net_sent_bytes == 0


def test_the_report_names_what_held_the_limits(process):
    process.configure(daemon='cgroups = "off"')
    assert process.sh("true").report.enforced.layers[-2:] == ("rlimits", "watchdog")
    process.configure()
    has_cgroup = process.sh("true").report.enforced.layers[-1].startswith("cgroup")
    process.configure(daemon='cgroups = "required"')
    report = process.sh("true").report
    assert report.outcome == ("ok" if has_cgroup else "sandbox_error")
    assert has_cgroup or "none can be made" in report.reason


HOLDERS = {
    "memfd": """
        fd = os.memfd_create("held")
        for _ in range(size): os.write(fd, bytes(1 << 20))
    """,
    "closed memfds": """
        libc.mmap.argtypes = [ctypes.c_long] * 6
        for _ in range(size):
            os.write(fd := os.memfd_create("held"), bytes(1 << 20))
            libc.mmap(0, 1 << 20, 1, 1, fd, 0), os.close(fd)
    """,
    "mapped memfd": """
        import mmap
        os.ftruncate(fd := os.memfd_create("held"), size << 20)
        held = mmap.mmap(fd, 0)
        for _ in range(size): held.write(bytes(1 << 20))
    """,
    "segments": """
        libc.shmat.restype = ctypes.c_void_p
        for _ in range(size):
            address = ctypes.c_void_p(libc.shmat(libc.shmget(0, 1 << 20, 0o600), None, 0))
            ctypes.memset(address, 1, 1 << 20), libc.shmdt(address)
    """,
    "queues": """
        for _ in range(size * 64):
            queue = libc.msgget(0, 0o600)
            for _ in range(2): libc.msgsnd(queue, b"\\1" + bytes(8200), 8192, 0)
    """,
    "no first thread": """
        import threading, time
        def hold():
            time.sleep(0.05)
            held = b"x" * (size << 20)
            time.sleep(seconds), os._exit(0)
        threading.Thread(target=hold).start()
        libc.pthread_exit(None)
    """,
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_without_a_cgroup_memory_counts_wherever_it_is_held(process, kind):
    process.configure('limits.memory = "96MiB"', 'cgroups = "off"')

    def hold(size, seconds):
        code = textwrap.dedent(HOLDERS[kind])
        start = f"import time; size, seconds = {size}, {seconds}"
        return process.python(f"{start}{code}time.sleep(seconds)").report

    assert hold(200, 20).outcome == "out_of_memory"
    report = hold(60, 0.5)
    assert report.outcome == "ok"
    assert 60 * MIB <= report.usage.peak_memory_bytes < 96 * MIB


def test_cpu_time_of_children_that_nobody_waits_for_counts(limited):
    code = """
        import signal, time
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        for _ in range(30):
            if os.fork() == 0:
                while time.process_time() < 0.15: pass
                os._exit(0)
            attempt(os.wait)
    """
    assert limited('cpu_time = "0.6s"').python(code).report.outcome == "cpu_limit"


@pytest.mark.parametrize("kind", ["command", "server"])
def test_a_tool_that_ended_while_the_daemon_was_paused_is_no_timeout(own_daemon, host, kind):
    work = f"touch {host}/began; until [ -e {host}/go ]; do sleep 0.01; done"
    (host / "server.py").write_text(f"""
import json, os, sys
results = {{
    "initialize": {{"protocolVersion": "2025-11-25", "capabilities": {{"tools": {{}}}}}},
    "tools/list": {{"tools": [{{"name": "work", "inputSchema": {{"type": "object"}}}}]}},
    "tools/call": {{"content": [{{"type": "text", "text": "x" * 300_000}}]}},
}}
for request in map(json.loads, sys.stdin):
    if request["method"] == "tools/call":
        os.system("{work}")
    if "id" in request:
        result = results.get(request["method"], {{}})
        print(json.dumps({{"jsonrpc": "2.0", "id": request["id"], "result": result}}), flush=True)
""")
    own_daemon.configure(f"""
        profiles.default = {{ write = ["{host}"], limits.time = "2s" }}
        tools.command_work.command = ["sh", "-c", "{work}"]
        servers.server.command = ["/usr/bin/python3", "{host}/server.py"]
    """)
    pid = own_daemon.start().pid
    with ThreadPoolExecutor() as threads:
        call = threads.submit(own_daemon.call, f"{kind}_work")
        wait_until((host / "began").exists)
        os.kill(pid, signal.SIGSTOP)
        (host / "go").touch()
        time.sleep(2.2)  # past the limit
        os.kill(pid, signal.SIGCONT)
        assert call.result().report.outcome == "ok"
