"""`make demo`."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_the_demo_shows_what_it_promises_and_leaves_nothing(tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "examples/demo.py"],
        env={"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    scenes = dict(scene.split("\n", 1) for scene in re.split(r"\n\n(?=\S)", done.stdout.strip()))

    assert re.search(r"Water the plants.*ok: \d+ ms", scenes["A tool call, with its usage"], re.S)
    assert "No such file" in scenes["A secret file is out of reach"]
    assert "a private key" not in done.stdout
    assert "Hello from api.example.com" in scenes["An allowed host"]
    assert "refused network evil.example.net" in scenes["Any other host is refused"]
    assert "Hello from evil" not in done.stdout
    assert "cpu_limit: " in scenes["A runaway is stopped"]
    assert scenes["Every call is on record: sandboxd audit"].count("run_") == 5
    assert not list(tmp_path.iterdir())
