"""The installed service: cgroup v2, the unit's hardening, and what systemd does for it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
import work
from guest import (
    CGROUPS,
    MIB,
    SANDBOXD,
    cgroup_of,
    journal,
    pids_of,
    sandboxd_json,
    sh,
    unit,
    wait_until,
)

import sandboxd

pytestmark = pytest.mark.usefixtures("service")


class TestUnderTheService(work.Limits, work.WorkInNamespaces):
    pass


@contextmanager
def sleeper(client, profile="default"):
    """The pid of a running tool."""
    with ThreadPoolExecutor() as threads:
        threads.submit(client.run, ["sleep", "299"], profile=profile)
        (pid,) = wait_until(lambda: pids_of("sleep 299"))
        try:
            yield pid
        finally:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def test_doctor_finds_cgroup_v2_and_landlock_abi_2():
    found = sandboxd_json("doctor")
    assert os.geteuid() != 0
    assert found["landlock_abi"] == 2
    assert found["layers"]["process"] == ["namespaces", "seccomp", "landlock", "cgroup2"]
    statuses = {check["name"]: check["status"] for check in found["checks"]}
    assert statuses["limits"] == statuses["service"] == "ok"


def test_each_call_has_a_cgroup_with_its_limits_beneath_the_services(client):
    with sleeper(client, "small") as pid:
        cgroup = cgroup_of(pid)
        assert cgroup.is_relative_to(CGROUPS / unit("ControlGroup").lstrip("/"))
        assert cgroup != cgroup_of(unit("MainPID"))
        assert int((cgroup / "memory.max").read_text()) == 64 * MIB
        assert int((cgroup / "memory.swap.max").read_text()) == 0
        assert int((cgroup / "pids.max").read_text()) in (8, 9)  # the sandbox's PID 1 is extra
    wait_until(lambda: not cgroup.exists())


def test_usage_counts_what_only_a_cgroup_sees(client):
    # No process holds a file in /scratch, and none lives long enough for a watchdog to count it.
    script = "head -c 40M /dev/zero >big; rm big"
    usage = client.run(["sh", "-c", script], profile="small").check().report.usage
    assert 40 * MIB < usage.peak_memory_bytes < 64 * MIB
    assert client.run(["true"]).report.usage.peak_memory_bytes < 8 * MIB


def test_a_tool_out_of_memory_does_not_take_the_service_with_it(client):
    before = unit("MainPID")
    assert client.run(["tail", "/dev/zero"], profile="small").report.outcome == "out_of_memory"
    client.run(["true"]).check()
    assert unit("MainPID") == before


def test_the_unit_is_hardened():
    with open(f"/proc/{unit('MainPID')}/status") as file:
        status = file.read()
    assert "NoNewPrivs:\t1" in status
    assert "Seccomp:\t2" in status


def test_reload_keeps_the_daemon_and_its_calls(client):
    before, loads = unit("MainPID"), journal().count("config_loaded")
    with sleeper(client) as pid:
        sh("systemctl", "--user", "reload", "sandboxd")
        wait_until(lambda: journal().count("config_loaded") > loads)
        assert pids_of("sleep 299") == [pid]
    assert unit("MainPID") == before


def test_systemd_brings_the_daemon_back_after_a_kill(client):
    before = unit("MainPID")
    with sleeper(client) as pid:
        cgroup = cgroup_of(pid)
        os.kill(int(before), signal.SIGKILL)
        wait_until(lambda: not pids_of("sleep 299"))
    wait_until(lambda: unit("MainPID") not in ("0", before) and unit("ActiveState") == "active")
    assert not cgroup.exists()
    with sandboxd.Client(start=False) as passive:
        assert "cgroup2" in passive.run(["true"]).check().report.enforced.layers


def test_the_daemon_feeds_the_watchdog():
    fed = unit("WatchdogTimestampMonotonic")
    wait_until(lambda: unit("WatchdogTimestampMonotonic") != fed)
    assert unit("ActiveState") == "active"


def test_a_client_with_no_environment_starts_the_stopped_service():
    sh(SANDBOXD, "stop")
    wait_until(lambda: unit("ActiveState") == "inactive")
    assert sh(SANDBOXD, "run", "--", "/bin/echo", "hello", env={}).stdout == "hello\n"
    assert unit("ActiveState") == "active"
