"""A cluster may give its API, nodes and pods addresses that look public."""

import pytest

from sandboxd.egress.own_addresses import own_addresses
from tests.support.mocks import TcpMock, public_address
from tests.support.sealed import PUBLIC_NETWORK


@pytest.fixture
def setenv(monkeypatch):
    def now(name, value):
        monkeypatch.setenv(name, value)
        own_addresses.cache_clear()

    yield now
    own_addresses.cache_clear()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("KUBERNETES_SERVICE_HOST", "{}"),
        ("SANDBOXD_INTERNAL_NETWORKS", "2001:db8::1,{},"),
        ("SANDBOXD_INTERNAL_NETWORKS", f"192.0.2.1/24, {PUBLIC_NETWORK}"),
    ],
)
def test_a_wildcard_does_not_reach_the_cluster(gateway, world, start, setenv, name, value):
    mock = start(TcpMock(address=public_address()))
    world["api.test"] = [mock.address]
    allow = f'network = ["*:{mock.port}"]\n'
    assert gateway(allow).say("api.test", mock.port, b"hi\n") == b"hi\n"
    setenv(name, value.format(mock.address))
    bed = gateway(allow)
    assert bed.ask("api.test") == "NXDOMAIN"
    assert "internal_hosts" in bed.denials()["api.test"]
    marked = gateway(allow + 'internal_hosts = ["api.test"]')
    assert marked.say("api.test", mock.port, b"hi\n") == b"hi\n"


def test_a_mistyped_range_refuses_every_name(gateway, world, setenv):
    world["api.test"] = [public_address()]
    setenv("SANDBOXD_INTERNAL_NETWORKS", "10.0.0/8")
    bed = gateway('network = ["*"]')
    assert bed.ask("api.test") == "NXDOMAIN"
    assert "'10.0.0/8', which is no address" in bed.denials()["SANDBOXD_INTERNAL_NETWORKS"]
