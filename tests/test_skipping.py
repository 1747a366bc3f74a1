"""A missing component skips a test on a developer's machine, and fails it in CI."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize(("ci", "summary"), [("", "1 skipped"), ("true", "1 failed")])
@pytest.mark.slow
def test_a_skip_fails_only_in_ci(tmp_path, ci, summary):
    (tmp_path / "test_it.py").write_text(
        "from tests.support import need\ndef test_it(): need('no-such-program')\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-ra", "-p", "tests.conftest", tmp_path],
        cwd=tmp_path,
        env={"PATH": os.defpath, "PYTHONPATH": ROOT, "CI": ci},
        capture_output=True,
        text=True,
    )
    assert summary in done.stdout
    assert "no-such-program is not installed" in done.stdout
