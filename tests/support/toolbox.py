"""Other people's programs that the tests and benchmarks drive, as listed in tests/toolbox/.

`python -m tests.support.toolbox [KIT...]` installs them. They live outside the checkout, under the
hash of their list, so that all checkouts share one copy and every user can run the one root made.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import ROOT

SYSTEM_CACHE = Path("/var/cache/sandboxd-tests")
USER_CACHE = Path.home() / ".cache/sandboxd-tests"
# Root's own Python may lie in its home directory, where no other user could run it.
PYTHON = "/usr/bin/python3" if os.geteuid() == 0 else sys.executable

# For each kit: where its programs end up, and the commands that install it from its list.
_CONDA = ("env/bin", ["micromamba create -qy -p ./env -c conda-forge --file packages.txt"])
_NPM = ("node_modules/.bin", ["npm ci --ignore-scripts --no-audit --no-fund --loglevel=error"])
_PIP = ("venv/bin", [f"{PYTHON} -m venv venv", "venv/bin/pip install -qr requirements.txt"])
KITS = {
    "conda": _CONDA,
    "compilers": _CONDA,
    "telemetry": _CONDA,
    "kubernetes": _CONDA,
    "npm": _NPM,
    "hosts": _NPM,
    "oauth": _NPM,
    "tool-lists": _NPM,
    "pypi": _PIP,
    "recipes-npm": _NPM,
    "recipes-pypi": _PIP,
    "git-hooks": (_PIP[0], _NPM[1] + _PIP[1]),
    "pythons": ("bin", ["micromamba --version", "bash install"]),
}
# These share micromamba's package cache, so they are installed one after the other.
FROM_CONDA = ("pythons", "conda", "compilers", "telemetry", "kubernetes")
# Large, and of no use to the slow tests.
ONLY_BY_NAME = {"kubernetes"}

# False during a test of `make test`, which installs no kit.
allowed = True


def tool(name):
    """The path of one of the programs. Skips the test if it is not installed."""
    return find(name) or pytest.skip(f"{name} is not installed; `make tools` installs it")


def node_tool(name):
    """The command line of a program from npm under Node 22, which some of them need."""
    return [tool("node"), tool(name)]


def find(name):
    for kit, (programs, _) in KITS.items():
        if (directory := installed(kit)) and (directory / programs / name).exists():
            return str(directory / programs / name)
    return None


def installed(kit):
    """The directory of a kit, or None."""
    assert allowed, "a test that needs the toolbox must be marked slow"
    candidates = (cache / _versioned(kit) for cache in (SYSTEM_CACHE, USER_CACHE))
    return next((path for path in candidates if os.path.exists(path / "complete")), None)


def _versioned(kit):
    files = sorted(path for path in (ROOT / "tests/toolbox" / kit).iterdir() if path.is_file())
    return f"{kit}-{hashlib.sha256(b''.join(map(Path.read_bytes, files))).hexdigest()[:12]}"


def _install(kit, cache):
    _, commands = KITS[kit]
    if not shutil.which(installer := commands[0].split()[0]):
        print(f"No {installer} here: tests that need tests/toolbox/{kit} will be skipped.")
        return
    directory = cache / _versioned(kit)
    print(f"Installing tests/toolbox/{kit} in {directory}", flush=True)
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(ROOT / "tests/toolbox" / kit, directory)
    for command in commands:
        subprocess.run(command.split(), cwd=directory, check=True)
    subprocess.run(["chmod", "-R", "a+rX", directory], check=True)
    (directory / "complete").touch()


def main(kits):
    if all(map(installed, kits)):
        return
    os.umask(0o022)
    cache = USER_CACHE if os.geteuid() else SYSTEM_CACHE
    cache.mkdir(parents=True, exist_ok=True)

    def install(queue):
        for kit in queue:
            if kit in kits and not installed(kit):
                _install(kit, cache)

    queues = [FROM_CONDA, *([kit] for kit in KITS if kit not in FROM_CONDA)]
    with (cache / "lock").open("w") as lock, ThreadPoolExecutor(len(queues)) as threads:
        fcntl.flock(lock, fcntl.LOCK_EX)
        list(threads.map(install, queues))


if __name__ == "__main__":
    main(sys.argv[1:] or KITS.keys() - ONLY_BY_NAME)
