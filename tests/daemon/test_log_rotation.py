"""Rotating the log when there is no room for its copy."""

import subprocess
import sys

from sandboxd.daemon.logs import MAX_FILE_BYTES

# A limit on the size of files stands in for a full disk.
ROTATE = """
import os, resource, sys
from pathlib import Path
from sandboxd.daemon import logs

log, usual = Path(sys.argv[1]), resource.getrlimit(resource.RLIMIT_FSIZE)
rotation = logs.Rotation(log)
def rotate():
    rotation.check()
    old = Path(f"{log}.1").read_bytes()
    print(log.stat().st_size, len(old), old[:3].decode())

resource.setrlimit(resource.RLIMIT_FSIZE, (4096, usual[1]))
rotate()
resource.setrlimit(resource.RLIMIT_FSIZE, usual)
rotate()
os.write(2, bytes(2 << 20))
rotate()
"""


def test_a_failed_copy_loses_nothing_and_is_repeated_only_once_the_log_has_grown(tmp_path):
    (log := tmp_path / "log").write_bytes(b"new".ljust(size := MAX_FILE_BYTES + 1))
    (tmp_path / "log.1").write_bytes(b"old")
    with log.open("ab") as stream:
        command = [sys.executable, "-c", ROTATE, log]
        said = subprocess.run(command, stdout=subprocess.PIPE, stderr=stream, text=True).stdout
    untouched = f"{size} 3 old"
    assert said.splitlines() == [untouched, untouched, f"0 {size + (2 << 20)} new"]
