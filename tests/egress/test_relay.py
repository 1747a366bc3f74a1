import hashlib
import queue
import random
import threading
from contextlib import suppress

import pytest

from sandboxd.egress import connection
from sandboxd.egress import gateway as limits
from tests.egress.bed import PATIENCE, client_hello, read_all
from tests.support import wait_until
from tests.support.mocks import TcpMock, echo, public_address


def greet(peer):
    peer.sendall(b"220 ready\r\n")
    echo(peer)


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "93.184.216.250"])
@pytest.mark.parametrize("message", [b"\x00\x01binary", b"PING\r\n", b"ping", b"\x16"])
def test_any_protocol_reaches_an_allowed_host(gateway, start, address, message):
    mock = start(TcpMock(address=address))
    bed = gateway(mock.allow("db.test"))
    assert bed.say("db.test", mock.port, message) == message
    size = len(message)
    entry = {"host": "db.test", "port": mock.port, "sent_bytes": size, "received_bytes": size}
    assert bed.traffic() == limits.Traffic(size, size, (entry,))
    assert bed.traffic() == limits.Traffic()


@pytest.mark.parametrize("port", [0, 443])
def test_a_host_may_speak_first(gateway, start, port):
    mock = start(TcpMock(greet, address=public_address(), port=port))
    client = gateway(mock.allow("mail.test")).connect("mail.test", mock.port)
    assert client.recv(100) == b"220 ready\r\n"
    client.sendall(b"EHLO x\r\n")
    assert client.recv(100) == b"EHLO x\r\n"
    assert mock.connections == 1


def test_a_word_with_no_line_end_is_passed_on(gateway, start):
    mock = start(TcpMock())
    client = gateway(mock.allow("db.test")).connect("db.test", mock.port)
    client.sendall(b"ping")
    assert client.recv(100) == b"ping"


def test_bytes_arrive_whole_after_one_direction_closes(gateway, start):
    data = random.Random(0).randbytes(8_000_000)
    mock = start(TcpMock(lambda peer: peer.sendall(hashlib.sha256(read_all(peer)).digest() + data)))
    answer = gateway(mock.allow("db.test")).say("db.test", mock.port, data)
    assert answer == hashlib.sha256(data).digest() + data


def test_only_the_listed_port_of_a_host_connects(gateway, start):
    listed = start(TcpMock(address=public_address()))
    others = [start(TcpMock(address=listed.address, port=port)) for port in (0, 443)]
    bed = gateway(listed.allow("db.test"))
    assert bed.say("db.test", listed.port, b"hi\n") == b"hi\n"
    for other in others:
        assert bed.say("db.test", other.port, b"hi\n") == b""
        assert list(bed.denials()) == [f"db.test:{other.port}"]
        assert not other.connections


@pytest.mark.parametrize("profile", ["", 'network = ["api.test"]'])
@pytest.mark.parametrize("port", [443, 8443])
def test_an_unlisted_address_fails_at_once_and_is_named(gateway, start, profile, port):
    mock = start(TcpMock(address=public_address(), port=port))
    bed = gateway(profile)
    assert bed.say(mock.address, port, b"hi\n") == b""
    assert list(bed.denials()) == [f"{mock.address}:{port}"]
    assert not mock.connections
    for rule in (mock.address, "93.184.216.0/24", "*"):
        assert gateway(f'network = ["{rule}:{port}"]').say(mock.address, port, b"hi\n") == b"hi\n"


def test_an_address_counts_only_for_the_sandbox_that_resolved_it(gateway, start):
    mock = start(TcpMock(address=public_address()))
    first, second = gateway(mock.allow("db.test")), gateway(mock.allow("db.test"))
    assert first.say("db.test", mock.port, b"hi\n") == b"hi\n"
    assert second.say(mock.address, mock.port, b"hi\n") == b""


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_localhost_reaches_the_hosts_service_on_that_port_alone(gateway, start, address):
    listed, other = start(TcpMock(address=address)), start(TcpMock())
    bed = gateway(f'network = ["localhost:{listed.port}", "*:{other.port}"]')
    for inside in ("127.0.0.1", "::1"):
        assert bed.say(inside, listed.port, b"hi\n") == b"hi\n"
    for inside in ("127.0.0.1", "127.0.0.2", "::1"):
        assert bed.say(inside, other.port, b"hi\n") == b""
    assert f"localhost:{other.port}" in bed.denials()
    assert not other.connections


def test_a_refusal_on_the_sandboxs_own_loopback_is_named_only_if_the_host_listens(gateway, start):
    mock = start(TcpMock())
    bed = gateway("")
    own = bed.socket()
    own.bind(("127.0.0.1", 80))
    own.listen()
    bed.connect("127.0.0.1", 80).sendall(b"unread")
    own.accept()[0].close()
    assert bed.say("127.0.0.1", 9, b"") == b""
    assert not bed.denials()
    wait_until(lambda: limits.resets.machine_listens_on(mock.port))
    assert bed.say("127.0.0.1", mock.port, b"") == b""
    assert list(bed.denials()) == [f"localhost:{mock.port}"]


def test_a_dead_address_falls_back_to_the_next(gateway, world, start):
    mock = start(TcpMock(address=public_address()))
    world["api.test"] = ["2606:2800::1", public_address(), mock.address]
    bed = gateway(f'network = ["api.test:{mock.port}"]')
    assert bed.say(bed.ask("api.test", "AAAA")[0], mock.port, b"hi\n") == b"hi\n"


def test_the_report_says_when_an_allowed_host_is_down(gateway):
    bed = gateway('network = ["localhost:9"]')
    assert bed.say("127.0.0.1", 9, b"hi\n") == b""
    assert "allowed, but it cannot be reached: Connection refused" in bed.denials()["localhost:9"]


def test_a_host_with_no_secret_or_rule_shows_its_own_certificate(gateway, start, trusting):
    mock = start(TcpMock(tls=["a.test", "b.test"], address=public_address()))
    bed = gateway(mock.allow("a.test", "b.test") + trusting + 'requests."b.test" = ["GET /"]')
    issuers = [bed.tls(name, mock.port).getpeercert()["issuer"] for name in ("a.test", "b.test")]
    assert [issuer[0][0][1] for issuer in issuers] == [
        "mock authority",
        "sandboxd gateway authority",
    ]


def test_a_tls_server_name_must_be_allowed_too(gateway, start):
    mock = start(TcpMock(address=public_address(), port=443))
    bed = gateway(mock.allow("a.test"))
    assert bed.say("a.test", 443, client_hello("other.test")) == b""
    assert "TLS server name" in bed.denials()["other.test:443"]
    assert bed.traffic().sent_bytes == 0
    for hello in (client_hello("A.test"), client_hello(None)):
        assert bed.say("a.test", 443, hello) == hello


@pytest.mark.parametrize(
    "message", [client_hello("other.test"), b"GET / HTTP/1.1\r\nHost: other.test\r\n\r\n"]
)
def test_stalling_gets_no_name_past_the_check(gateway, start, message):
    mock = start(TcpMock())
    bed = gateway(mock.allow("a.test"))
    client = bed.connect("a.test", mock.port)
    client.sendall(message[:3])
    assert client.recv(3) == message[:3]
    client.sendall(message[3:])
    assert read_all(client) == b""
    assert "too slowly" in bed.denials()[f"a.test:{mock.port}"]


def test_a_slow_daemon_does_not_take_a_client_for_stalling(gateway, start, monkeypatch):
    monkeypatch.setattr(connection, "PAUSE_SECONDS", 0)
    mock, hello = start(TcpMock()), client_hello("a.test")
    assert gateway(mock.allow("a.test")).say("a.test", mock.port, hello) == hello


def test_what_a_tool_sends_just_before_it_exits_arrives(gateway, start):
    heard = queue.Queue()
    mock = start(TcpMock(lambda peer: heard.put(read_all(peer))))
    bed = gateway(mock.allow("log.test"))
    with bed.connect("log.test", mock.port) as client:
        client.sendall(b"bye")
    bed.portal.call(bed.gateway.finish)
    assert bed.traffic().sent_bytes == 3
    assert heard.get(timeout=PATIENCE) == b"bye"


def test_bytes_sent_are_capped_for_each_call(gateway, start):
    mock = start(TcpMock())
    bed = gateway(mock.allow("db.test") + 'limits.net_sent = "1KiB"')
    assert bed.say("db.test", mock.port, bytes(1000)) == bytes(1000)
    assert bed.say("db.test", mock.port, bytes(1000)) == b""
    assert "limits.net_sent" in bed.denials()["net_sent"]
    assert bed.traffic().sent_bytes == 1000
    assert bed.say("db.test", mock.port, bytes(1000)) == bytes(1000)


def test_connections_are_capped(gateway, start, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 3)
    mock = start(TcpMock(greet))
    bed = gateway(mock.allow("db.test"))
    held = [bed.connect("db.test", mock.port) for _ in range(3)]
    assert all(client.recv(100) for client in held)
    assert bed.say("db.test", mock.port, b"") == b""
    assert list(bed.denials()) == ["connections"]
    held[0].close()
    assert wait_until(lambda: bed.say("db.test", mock.port, b"\0"))


def test_an_idle_connection_is_ended(gateway, start, monkeypatch):
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.1)
    mock = start(TcpMock())
    bed = gateway(mock.allow("db.test"))
    with pytest.raises(ConnectionResetError):
        bed.connect("db.test", mock.port).recv(1)
    assert list(bed.denials()) == ["idle connection"]


def test_a_tool_that_does_not_read_stalls_the_host_and_fills_no_buffer(gateway, start):
    stalled = threading.Event()

    def flood(peer):
        peer.settimeout(0.5)
        with suppress(TimeoutError):
            for _ in range(1024):
                peer.sendall(bytes(2**20))
        stalled.set()

    mock = start(TcpMock(flood))
    bed = gateway(mock.allow("big.test"))
    bed.connect("big.test", mock.port)
    assert stalled.wait(PATIENCE)
    received = wait_until(lambda: bed.traffic().received_bytes)
    assert received < 64 * 2**20  # what the kernel's buffers take
