"""Writes to the host's disks are counted, and stopped before one is full."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import need, wait_until

pytestmark = pytest.mark.also_root

MIB = 1 << 20


@pytest.fixture(params=["tmpfs", "ext4"])
def small_disk(request, own_daemon, host):
    """Gives a path through which the test sees 256 MiB that only the daemon has at host/disk."""
    (disk := host / "disk").mkdir()
    mount = f"mount -t tmpfs -o size=256m none {disk}"
    if request.param == "ext4":
        subprocess.run([need("mkfs.ext4"), "-q", host / "image", "256m"], check=True)
        mount = f"mount -o loop {host}/image {disk}"
    start = f"{mount}; {sys.executable} -m sandboxd run true"
    subprocess.run(["unshare", "-m", "sh", "-ec", start], env=own_daemon.env, check=True)
    return f"/proc/{own_daemon.pid}/root{disk}"


def test_bytes_written_to_a_grant_are_reported(box):
    box.configure(write=[box.host])
    script = f"cd {box.host}; head -c 3M /dev/zero >a; (head -c 2M /dev/zero >b); cat a >/tmp/a"
    in_tmp = 0 if box.has_namespaces else 3 * MIB  # where that is on the disk too
    assert 5 * MIB <= box.sh(script).check().report.usage.written_bytes - in_tmp < 8 * MIB
    written = box.sh("head -c 3M /dev/zero | tee /tmp/a").report.usage.written_bytes
    assert in_tmp <= written <= 1.1 * in_tmp


@pytest.mark.root
@pytest.mark.parametrize(
    "script",
    [
        "while head -c 1M /dev/zero; do :; done >a",
        "n=0; while head -c 1M /dev/zero >$n; do n=$((n + 1)); done",
        "fallocate -l 1G a",
        "n=0; while fallocate -l 8M $n; do n=$((n + 1)); done",
    ],
)
def test_a_call_is_stopped_before_it_fills_the_disk(own_daemon, host, small_disk, script):
    fits = f"cd {host}/disk; head -c 20M /dev/zero >fits; fallocate -l 20M too"
    assert own_daemon.sh(fits, write=[host / "disk"]).check().report.usage.written_bytes >= 20 * MIB
    report = own_daemon.sh(f"cd {host}/disk; {script}", write=[host / "disk"]).report
    assert report.outcome == "failed"
    assert f"filled the disk that holds {host}/disk" in report.reason
    assert shutil.disk_usage(small_disk).free > 0


@pytest.mark.root
def test_another_program_that_fills_the_disk_stops_no_call(own_daemon, host, small_disk):
    script = f"""
        echo small >{host}/disk/began
        until [ -e {host}/disk/end ]; do head -c 1M /dev/zero >/dev/null; done; sleep 0.05
    """
    with ThreadPoolExecutor() as threads:
        call = threads.submit(own_daemon.sh, script, write=[host / "disk"])
        wait_until(lambda: os.path.exists(f"{small_disk}/began"))
        with open(f"{small_disk}/other", "wb", 0) as other:
            while shutil.disk_usage(small_disk).free > 2 * MIB:
                other.write(bytes(MIB))
        os.mkdir(f"{small_disk}/end")
        assert call.result().report.outcome == "ok"
    own_daemon.sh(f"echo more >{host}/disk/a; sleep 0.05", write=[host / "disk"]).check()
