"""`box` runs a test on every back end, and `process` on the process back end alone."""

import json
import shutil
import tempfile
import textwrap
from pathlib import Path

import pytest

from sandboxd.client import control
from tests.support import wait_until

# Gives each probe `attempt(f)`, which is "ok" or the errno's name, and `call(number, ...)`.
_PRELUDE = """
import ctypes, errno, json, os, socket, sys
libc = ctypes.CDLL(None, use_errno=True)
def attempt(act, *arguments):
    try:
        act(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"
def call(*arguments):
    wide = [ctypes.c_long(a) if isinstance(a, int) else a for a in arguments]
    return "ok" if libc.syscall(*wide) >= 0 else errno.errorcode[ctypes.get_errno()]
def read(path):
    return open(path).read()
def write(path):
    open(path, "a").write("changed")
def say(value):
    print(json.dumps(value))
"""


with_namespaces = pytest.mark.parametrize("box", ["process", "container"], indirect=True)


class Box:
    """A daemon whose default profile is on one back end, and a host directory to grant."""

    def __init__(self, daemon, host, engine=None, backend="process"):
        self.daemon, self.host, self.engine = daemon, host, engine
        self.backend = "container" if engine else backend
        self.has_namespaces = self.backend != "landlock"
        self.configure()

    def configure(self, profile="", daemon="", **keys):
        """`keys` are lists of paths for the profile."""
        lists = "".join(f"{key} = {json.dumps(list(map(str, v)))}\n" for key, v in keys.items())
        parked = "" if "parked" in daemon or not self.engine else "parked = 0\n"
        head = self.engine.config if self.engine else "[daemon]\n"
        table = self.engine.profile() if self.engine else "[profiles.default]\n"
        table += 'backend = "landlock"\n' * (self.backend == "landlock")
        self.daemon.configure(f"{head}{parked}{daemon}\n{table}{lists}{textwrap.dedent(profile)}")

    def files(self, contents, root=None):
        root = root or self.host
        for name, text in contents.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        return root

    def sh(self, script, **options):
        return self.daemon.sh(script, **options)

    def python(self, code, **options):
        python = "python3" if self.engine else "/usr/bin/python3"
        return self.daemon.run([python, "-c", _PRELUDE + textwrap.dedent(code)], **options)

    def probe(self, code, **options):
        """What the code passed to `say`."""
        self.last = self.python(code, **options)
        assert self.last.exit_code == 0, f"{self.last.stderr.decode()}{self.last.report}"
        return json.loads(self.last.stdout)

    def wait_until_parked(self):
        wait_until(lambda: control.status(self.daemon.dirs)["parked_sandboxes"])


@pytest.fixture
def host():
    """Not under /tmp, where a sandbox's own /tmp would hide a missing guard."""
    directory = Path(tempfile.mkdtemp(prefix="sandboxd-", dir="/var/tmp"))
    yield directory
    shutil.rmtree(directory, ignore_errors=True)


@pytest.fixture(params=["process", "landlock", "container"])
def box(request, daemon, host):
    engine = request.getfixturevalue("engine") if request.param == "container" else None
    return Box(daemon, host, engine, request.param)


@pytest.fixture
def process(daemon, host):
    return Box(daemon, host)
