"""Keeps a daemon's shared shim running, so that each `Host` need not import the SDK anew."""

import subprocess

import pytest

from tests.support.daemon import BIN


def idle_shim(daemon):
    """A context manager. It sends nothing, so the daemon has no connection for it."""
    command = [BIN / "sandboxd", "mcp"]
    return subprocess.Popen(command, env=daemon.env, cwd="/", stdin=subprocess.PIPE)


@pytest.fixture(scope="module")
def warm_shim(_shared_daemon):
    """For a module with several hosts of the `daemon` fixture."""
    _shared_daemon.configure("")
    with idle_shim(_shared_daemon if _shared_daemon.pid else _shared_daemon.start()):
        yield
