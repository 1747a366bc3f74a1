"""The landlock back end shares the machine's processes, network and files, and must hide them."""

import subprocess

import pytest

from sandboxd.sandbox.syscalls.seccomp import numbers
from tests.sandbox.conftest import Box


@pytest.fixture(params=["newest", "ABI 2"])
def box(request, daemon, host):
    made = Box(daemon, host, backend="landlock")
    configure, settings = made.configure, "max_landlock_abi = 2" * (request.param == "ABI 2")
    made.configure = lambda profile="", **keys: configure(profile, settings, **keys)
    made.configure()
    return made


@pytest.fixture
def bystander():
    with subprocess.Popen(
        ["sleep", "600"], env={"SECRET": "canary"}, start_new_session=True
    ) as one:
        yield one
        one.kill()


def raw_probe(box, code):
    """With the mark that `raw` adds, a syscall goes past the tracer, to the machine's paths."""
    names = [
        "openat",
        "fchmodat",
        "fchownat",
        "utimensat",
        "truncate",
        "setxattr",
        "linkat",
        "renameat2",
        "unlinkat",
    ]
    known = {name: number for number, name in numbers(names).items()}
    return box.probe(f"""
        def raw(name, *arguments, mark=0x73627831):
            return call({known}[name], *arguments, *[0] * (5 - len(arguments)), mark)
{code}
    """)
