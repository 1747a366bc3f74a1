"""What the tests share."""

import shutil
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def need(program):
    """The path of a program on PATH. Skips the test if the host lacks it."""
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


def wait_until(condition, timeout=60):
    """Polls `condition()` and returns its first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} was still false after {timeout} s")
        time.sleep(0.02)
    return value
