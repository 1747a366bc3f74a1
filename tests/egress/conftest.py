import socket
from contextlib import ExitStack

import pytest

from tests.egress.bed import open_bed
from tests.support.mocks import write_authority


@pytest.fixture
def start():
    """Enters a context manager, such as a mock, until the test ends."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def gateway(start, caplog):
    """Makes a Bed from the lines of a profile."""
    yield lambda profile: start(open_bed(profile))
    assert not caplog.get_records("call")


@pytest.fixture
def trusting(tmp_path):
    """The line of a profile that trusts the TLS mocks."""
    return f'authorities = ["{write_authority(tmp_path)}"]\n'


class World(dict):
    """Stands in for the DNS beyond this machine: {name: addresses}."""

    def __init__(self):
        self.asked = []
        self._real = socket.getaddrinfo

    def getaddrinfo(self, host, port, *args, **options):
        if not host.endswith(".test"):
            return self._real(host, port, *args, **options)
        self.asked.append(host)
        if host not in self:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [one for ip in self[host] for one in self._real(ip, port, *args, **options)]


@pytest.fixture
def world(monkeypatch):
    world = World()
    monkeypatch.setattr(socket, "getaddrinfo", world.getaddrinfo)
    return world
