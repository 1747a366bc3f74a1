"""What the guest's tests share. The guest is thrown away, so they use the real directories."""

import json
import subprocess
import sys
import time
from pathlib import Path

from sandboxd.base.paths import Dirs

SANDBOXD = Path(sys.executable).with_name("sandboxd")
CGROUPS = Path("/sys/fs/cgroup")
MIB = 1024**2

CONFIG = """
# Emulation is slow.
[profiles.default.limits]
time = "5m"
cpu_time = "5m"

[profiles.small.limits]
memory = "64MiB"
processes = 8

[profiles.brief.limits]
cpu_time = "2s"
"""


def configure(more=""):
    path = Dirs.find().config
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(CONFIG + more)


def sh(*argv, check=True, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def sandboxd_json(*arguments, **options):
    return json.loads(sh(SANDBOXD, *arguments, "--json", **options).stdout)


def unit(name):
    """A property of the service."""
    return sh("systemctl", "--user", "show", "--value", "-p", name, "sandboxd").stdout.strip()


def journal():
    return sh("journalctl", "--user", "--output=cat", "--unit=sandboxd").stdout


def cgroup_of(pid):
    return CGROUPS / Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::/")


def pids_of(command_line):
    return [int(pid) for pid in sh("pgrep", "-fx", command_line, check=False).stdout.split()]


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} is still false"
        time.sleep(0.5)
    return value
