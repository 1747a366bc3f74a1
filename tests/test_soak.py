"""The soak passes on a sound daemon, and each of its checks can fail."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SABOTAGE = """
import os, sqlite3, subprocess, sys, tempfile
from benchmarks.soak import __main__, calls, checks, rounds

__main__.seal = lambda: None  # pytest has
calls.Web.fallback = lambda self, exchange: (self.paths.update(["w0x0"] * 2), exchange.reply(b"?"))
rounds.WARM_CALLS = 0
sizes, held, unrecorded = iter(range(1, 100)), checks.held, checks.unrecorded
checks.memory = lambda: {"daemon": 2 ** next(sizes)}

def leak(daemon):
    subprocess.Popen(["sleep", "600"])
    tempfile.mkdtemp()
    return held(daemon)

def lose_a_call(daemon, replies, ran):
    with sqlite3.connect(daemon.dirs.database) as record:
        record.execute("DELETE FROM events WHERE call_id = ?", [next(iter(replies))])
    return unrecorded(daemon, replies, ran)

checks.held, checks.unrecorded = leak, lose_a_call
sys.exit(__main__.main())
"""


def soak(*arguments):
    command = [sys.executable, *arguments, "--callers=4"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert not done.stderr
    return done


def test_a_short_soak_passes():
    done = soak("-m", "benchmarks.soak", "--calls=300", "--pause=0.5")
    assert done.returncode == 0, done.stdout
    assert re.search(r"(?m)^faults: \d", done.stdout)


def test_each_check_can_fail():
    done = soak("-c", SABOTAGE, "--calls=10", "--pause=1000")
    assert done.returncode == 1
    assert re.findall(r"(?m)^passed (.*):", done.stdout) == ["tracebacks in the log"], done.stdout
    assert re.search(r"(?m)^wrong: fetch by client: ok '\?.*; no kill$", done.stdout), done.stdout
    for words in ("of process: other", "of file ../tmp", "recorded None"):
        assert words in done.stdout
