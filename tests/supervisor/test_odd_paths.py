"""A syscall that the supervisor or the tracer handles ends as it does in the kernel."""

import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

COMMAND = ["/usr/bin/python3", "-c", Path(__file__).with_name("odd_paths.py").read_text()]


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    return subprocess.check_output(COMMAND, cwd=tmp_path_factory.mktemp("odd")).splitlines()


@pytest.mark.parametrize(
    ("backend", "base"), [("process", "project"), ("landlock", "project"), ("landlock", "default")]
)
def test_each_error_and_change_is_the_kernels(daemon, outside, backend, base):
    daemon.configure(f'[profiles.p]\nextends = "{base}"\nbackend = "{backend}"\nlimits.time = "2m"')
    inside = daemon.run(COMMAND, profile="p").check().stdout.splitlines()
    assert len(outside) > 1000
    differ = [
        f"{one} is {other}" for one, other in zip(outside, inside, strict=True) if one != other
    ]
    assert not differ, "\n".join(differ)
