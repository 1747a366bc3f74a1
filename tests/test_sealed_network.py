"""The suite itself runs where it can reach nothing, with no more rights than its user has."""

import socket
from pathlib import Path

import psutil
import pytest

from tests.support.sealed import PUBLIC_NETWORK


def test_only_loopback_is_up():
    assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]


def test_a_mock_can_listen_on_a_low_port_of_an_address_that_looks_public():
    address = PUBLIC_NETWORK[254]
    assert address.is_global
    assert str(address) not in [assigned.address for assigned in psutil.net_if_addrs()["lo"]]
    with socket.create_server((str(address), 81)), socket.create_connection((str(address), 81)):
        pass


@pytest.mark.unprivileged
def test_an_unprivileged_user_gains_no_capability():
    status = dict(
        line.split(":\t", 1) for line in Path("/proc/self/status").read_text().splitlines()
    )
    assert {int(status[name], 16) for name in ("CapInh", "CapPrm", "CapEff", "CapAmb")} == {0}
