"""Debian's Python with its test suite, unpacked in the tests' cache.

Installing the suite would upgrade the machine's Python to the same version. Unpacked, one copy also
serves outside and on every back end.
"""

import os
import shutil
import subprocess

from tests.support.toolbox import SYSTEM_CACHE, USER_CACHE

NAME = "python3.11"
PACKAGES = [
    *(f"{NAME}-minimal", f"{NAME}-venv", "python3-distutils", "python3-lib2to3"),
    *(f"lib{NAME}-{part}" for part in ("minimal", "stdlib", "testsuite")),
]


def install():
    """Returns its prefix."""
    for cache in (SYSTEM_CACHE, USER_CACHE):
        if os.path.exists(cache / "cpython/complete"):
            return cache / "cpython/usr"
    directory = (USER_CACHE if os.geteuid() else SYSTEM_CACHE) / "cpython"
    print(f"Unpacking {NAME} and its tests in {directory}", flush=True)
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    download = ["apt-get", "-qq", "-o", "APT::Sandbox::User=root", "download", *PACKAGES]
    subprocess.run(download, cwd=directory, check=True)
    for package in directory.glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, directory], check=True)
        package.unlink()
    library = directory / "usr/lib" / NAME
    (library / "sitecustomize.py").unlink()  # a link into /etc
    # The tests themselves are compiled when they run, and some do not compile on purpose.
    compile_all = ["-m", "compileall", "-qq", "-x", "/(test|tests)/(?!support|libregrtest)"]
    subprocess.run([directory / "usr/bin" / NAME, "-I", *compile_all, library], check=True)
    subprocess.run(["chmod", "-R", "a+rX", directory], check=True)
    (directory / "complete").touch()
    return directory / "usr"


def modules(prefix):
    """Each file of test_asyncio by itself, since together they take minutes."""
    tests = prefix / "lib" / NAME / "test"
    found = {path.stem for path in tests.glob("test_*") if path.suffix in ("", ".py")}
    found |= {f"test_asyncio.{path.stem}" for path in tests.glob("test_asyncio/test_*.py")}
    return sorted(found - {"test_asyncio"})
