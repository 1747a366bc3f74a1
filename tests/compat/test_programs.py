"""Real programs do the same work under the default profile as they do outside."""

import subprocess
from pathlib import Path

import pytest

from tests.support import need

WORK = Path(__file__).with_name("work")


@pytest.mark.parametrize(
    ("name", "programs"),
    [
        ("shell", ["bash", "tar", "awk", "ps"]),
        ("python", ["python3"]),
        ("node", ["node"]),
        ("git", ["git"]),
        ("c", ["gcc", "make"]),
        ("sqlite", ["sqlite3"]),
        pytest.param("java", ["javac", "jar"], marks=pytest.mark.slow),
    ],
)
def test_work_gives_the_same_output_as_outside(daemon, tmp_path, name, programs):
    for program in programs:
        need(program)
    argv = ["bash", "-euo", "pipefail", "-c", (WORK / f"{name}.sh").read_text()]
    env = {"HOME": str(tmp_path), "PATH": daemon.env["PATH"], "LANG": "C.UTF-8"}
    outside = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, input=b"")
    assert outside.returncode == 0, outside.stderr.decode()
    assert outside.stdout

    daemon.configure('[profiles.default.limits]\ntime = "150s"')  # for a busy machine
    inside = daemon.run(argv).check()
    assert inside.stderr.decode() == outside.stderr.decode()
    assert inside.stdout.decode() == outside.stdout.decode()
    assert inside.report.denials == ()
