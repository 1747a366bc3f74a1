"""Plain HTTP and opened TLS: the Host check, request rules, framing and streaming."""

import asyncio
import http.client
import queue
import random
import socket
import ssl
import threading

import pytest
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from tests.egress.bed import PATIENCE, fetch, read_all
from tests.support import wait_until
from tests.support.mocks import HttpMock, authority, public_address

RULES = 'requests."api.test" = ["GET,HEAD /repos/acme/**", "POST /repos/acme/*/issues"]\n'
ANYTHING = 'requests."api.test" = ["* /**"]\n'


@pytest.fixture(params=["plain", "inspected"])
def site(request, gateway, start, trusting):
    """A mock and a connection to it."""
    tls = request.param == "inspected"
    mock = start(HttpMock(tls=["api.test"] * tls))
    mock.bed = gateway(mock.allow("api.test") + (trusting + ANYTHING) * tls)
    return mock, mock.bed.web("api.test", mock.port, tls)


@pytest.fixture
def limited(gateway, start, trusting):
    mock = start(HttpMock(tls=["api.test"]))
    bed = gateway(mock.allow("api.test") + trusting + RULES)
    return mock, bed, lambda: bed.web("api.test", mock.port, tls=True)


def test_every_request_of_a_connection_has_its_host_checked(site):
    mock, client = site
    assert [fetch(client).text for _ in range(3)] == ["hello\n"] * 3
    refused = fetch(client, headers={"Host": "other.test"})
    assert (refused.status, len(mock.requests), mock.connections) == (403, 3, 1)
    assert mock.bed.denials()[f"other.test:{mock.port}"] in refused.text


def test_a_large_body_is_whole_and_counted_and_the_next_request_is_checked(site):
    mock, client = site
    text = random.Random(0).randbytes(3 << 20).hex()
    mock.routes["/big"] = lambda exchange: exchange.reply(text.encode())
    assert [fetch(client, "/big").text == text for _ in range(2)] == [True, True]
    assert fetch(client, headers={"Host": "other.test"}).status == 403
    assert (len(mock.requests), mock.connections) == (2, 1)
    assert 0 < mock.bed.traffic().received_bytes - 2 * len(text) < len(text) // 10


def test_a_large_body_that_is_cut_short_is_an_error(site):
    mock, client = site

    def cut_short(exchange):
        exchange.reply(headers={"Content-Length": 8 << 20})
        exchange.wfile.write(bytes(4 << 20))
        exchange.close_connection = True

    mock.routes["/"] = cut_short
    with pytest.raises((OSError, http.client.IncompleteRead)):
        fetch(client)


def test_a_host_in_the_request_line_is_checked(site):
    mock, client = site
    assert fetch(client, "http://api.test/a?b", headers={"Host": "other.test"}).status == 200
    assert fetch(client, "http://other.test/", headers={"Host": "api.test"}).status == 403
    assert [(one.path, one.headers["Host"]) for one in mock.requests] == [("/a?b", "api.test")]


def test_bodies_pass_whole_with_a_length_or_in_chunks(site):
    mock, client = site
    mock.routes["/"] = lambda exchange: exchange.stream([exchange.body[:5], exchange.body[5:]])
    text = "0123456789" * 300_000
    assert fetch(client, "/", "POST", text).text == text
    assert fetch(client, "/", "POST", iter([b"abc", text.encode()])).text == "abc" + text
    assert fetch(client, "/other", "HEAD").headers["Content-Length"] == "6"
    assert mock.connections == 1


def test_events_arrive_as_they_happen(site):
    mock, client = site
    events = queue.Queue()
    mock.routes["/"] = lambda exchange: exchange.stream(iter(events.get, None))
    client.request("GET", "/")
    response = client.getresponse()
    for event in (b"data: 1\n", b"data: 2\n"):
        events.put(event)
        assert response.readline() == event
    events.put(None)
    assert response.read() == b""


def test_a_client_may_wait_for_100_continue(site):
    mock, client = site
    head = b"PUT / HTTP/1.1\r\nHost: api.test\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n"
    client.sock.sendall(head)
    assert client.sock.recv(100).startswith(b"HTTP/1.1 100")
    client.sock.sendall(b"hi")
    assert client.sock.recv(100).startswith(b"HTTP/1.1 200")
    assert mock.requests[0].body == b"hi"


def test_an_http_1_0_client_gets_a_body_that_ends_with_the_connection(site):
    mock, client = site
    mock.routes["/"] = lambda exchange: exchange.stream([b"a", b"b"])
    client.sock.sendall(b"GET / HTTP/1.0\r\n\r\n")
    assert read_all(client.sock).endswith(b"\r\n\r\nab")


def test_a_host_that_hangs_up_between_requests_is_dialled_again(site):
    mock, client = site
    closed = threading.Event()

    def hang_up(exchange):
        exchange.reply(b"bye")
        exchange.connection.shutdown(2)
        closed.set()

    mock.routes["/last"] = hang_up
    assert fetch(client, "/last").text == "bye"
    assert closed.wait(PATIENCE)
    assert (fetch(client).text, mock.connections) == ("hello\n", 2)


def test_the_host_learns_that_the_client_stopped_waiting(site):
    mock, client = site
    heard = queue.Queue()
    mock.routes["/"] = lambda exchange: heard.put(exchange.rfile.read())
    client.request("GET", "/")
    wait_until(lambda: mock.requests)
    client.close()
    assert heard.get(timeout=PATIENCE) == b""


def test_a_body_that_is_cut_short_does_not_look_whole(site):
    mock, client = site
    mock.routes["/"] = lambda exchange: exchange.stream(
        chunk or exchange.connection.shutdown(2) or b"" for chunk in (b"part", b"")
    )
    with pytest.raises((OSError, http.client.IncompleteRead)):
        fetch(client)


def test_an_upgrade_to_http_2_is_not_offered_to_the_host(site):
    mock, client = site
    assert fetch(client, headers={"Connection": "Upgrade", "Upgrade": "h2c"}).status == 200
    assert fetch(client).status == 200
    assert "Upgrade" not in mock.requests[0].headers


AMBIGUOUS = [
    b"POST / HTTP/1.1\r\nHost: api.test\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n",
    b"POST / HTTP/1.1\r\nHost: api.test\r\nContent-Length: 5\r\nContent-Length: 0\r\n",
    b"POST / HTTP/1.1\r\nHost: api.test\r\nContent-Length: +5\r\n",
    b"POST / HTTP/1.1\r\nHost: api.test\r\nTransfer-Encoding: gzip, chunked\r\n",
    b"POST / HTTP/1.1\r\nHost: api.test\r\nTransfer-Encoding : chunked\r\n",
    b"POST / HTTP/1.0\r\nHost: api.test\r\nTransfer-Encoding: chunked\r\n",
    b"GET / HTTP/1.1\r\nHost: api.test\r\nHost: other.test\r\n",
    b"GET / HTTP/1.1\r\nHost: api.test\r\nX: a\rHost: other.test\r\n",
    b"GET / HTTP/1.1\r\nHost: api.test:80@other.test\r\n",
    b"GET / HTTP/1.1\r\n",
    b"\r\nGET / HTTP/1.1\r\nHost: other.test\r\n",
    b"get\t/  http/1.1\r\nHost: other.test\r\n",
    b"GET ftp://other.test/ HTTP/1.1\r\nHost: api.test\r\n",
    b"CONNECT other.test:443 HTTP/1.1\r\nHost: api.test\r\n",
    b"PRI * HTTP/2.0\r\n\r\nSM\r\n",
    b"GET / HTTP/1.1\r\nHost: api.test\r\nX: " + b"x" * 400_000 + b"\r\n",
]


def test_ambiguous_framing_is_refused(gateway, start):
    mock = start(HttpMock(address=public_address(), port=80))
    bed = gateway(mock.allow("api.test"))
    for head in AMBIGUOUS:
        assert bed.say("api.test", 80, head + b"\r\n0\r\n\r\n").startswith(b"HTTP/1.1 400"), head
        assert list(bed.denials()) == ["api.test:80"]
    assert bed.traffic().sent_bytes == 0
    two = bed.say("api.test", 80, b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n" * 2)
    assert two.count(b"HTTP/1.1 200") == 2


def test_damaged_requests_break_nothing_and_pass_no_rule(gateway, start):
    mock = start(HttpMock())
    bed = gateway(mock.allow("api.test") + RULES)
    whole = (
        b"POST /repos/acme/a/issues HTTP/1.1\r\nHost: api.test\r\nUpgrade: websocket\r\n"
        b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n"
        b"DELETE /admin HTTP/1.1\r\nHost: api.test\r\n\r\n"
    )
    seeded = random.Random(0)
    for _ in range(200):
        at = seeded.randrange(len(whole))
        damage = bytes(seeded.choices(b"\0\r\n \t:;%/[0\xff", k=seeded.randrange(3)))
        bed.say("api.test", mock.port, whole[:at] + damage + whole[at + seeded.randrange(3) :])
    assert {request.method for request in mock.requests} == {"POST"}


def test_a_refusal_is_a_403_that_names_the_rule(limited):
    mock, bed, web = limited
    client = web()
    assert fetch(client, "/repos/acme/app?page=2").status == 200
    assert fetch(client, "/repos/acme/app/issues", "POST", "{}").status == 200
    refused = fetch(client, "/repos/acme/app", "DELETE", bytes(3_000_000))
    assert refused.status == 403
    assert RULES.strip() in refused.text
    assert RULES.strip() in bed.denials()[f"DELETE api.test:{mock.port}/repos/acme/app"]
    assert len(mock.requests) == 2
    assert bed.traffic().hosts[0]["requests"] == [
        {"method": "GET", "path": "/repos/acme/app"},
        {"method": "POST", "path": "/repos/acme/app/issues"},
    ]


def test_a_path_is_sent_as_it_was_matched(limited):
    mock, _, web = limited
    assert fetch(web(), "/x/..//repos/./%61cme/app?a=/../b").status == 200
    for path in ["/repos/acme/../x", "/repos/acme/%2e%2e/x", "/repos/acme/..%2fx", "/repos/acmex"]:
        assert fetch(web(), path).status in (400, 403)
    assert [request.path for request in mock.requests] == ["/repos/acme/app?a=/../b"]


def test_headers_cannot_stand_in_for_the_method_or_the_path(limited):
    mock, _, web = limited
    path = "/repos/acme/app/issues"
    for name in ("X-HTTP-Method-Override", "x_http_method_override"):
        assert fetch(web(), path, "POST", headers={name: "DELETE"}).status == 403
    assert fetch(web(), path, body="x", headers={"X-Original-URL": "/admin"}).status == 200
    (request,) = mock.requests
    assert (request.headers["X-Original-URL"], request.headers["Connection"]) == (None, "close")


def test_what_is_not_http_does_not_reach_a_limited_host(limited):
    mock, bed, web = limited
    assert bed.say("api.test", mock.port, b"\0\1\2") == b""
    assert "this is not HTTP" in bed.denials()[f"api.test:{mock.port}"]
    inside = web().sock
    inside.sendall(b"\0\1\2\r\n\r\n")
    assert inside.recv(100).startswith(b"HTTP/1.1 400")
    assert not mock.connections


def test_another_name_for_the_address_is_no_way_round_the_rules(gateway, start, trusting):
    mock = start(HttpMock(address=public_address()))
    allow = mock.allow("api.test", "www.test").replace("[", f'["*:{mock.port}", ')
    bed = gateway(allow + RULES)
    assert fetch(bed.web("www.test", mock.port), "/admin").status == 200
    assert fetch(bed.web("www.test", mock.port), headers={"Host": "api.test"}).status == 403
    assert fetch(bed.web("api.test", mock.port), headers={"Host": mock.address}).status == 403
    assert bed.say("www.test", mock.port, b"GET / HTTP/1.0\r\n\r\n").startswith(b"HTTP/1.1 403")
    assert len(mock.requests) == 1


@pytest.mark.parametrize(("name", "trusted"), [("api.test", False), ("other.test", True)])
def test_the_hosts_certificate_is_verified(gateway, start, trusting, name, trusted):
    mock = start(HttpMock(tls=[name]))
    bed = gateway(mock.allow("api.test") + trusting * trusted + ANYTHING)
    response = fetch(bed.web("api.test", mock.port, tls=True))
    assert (response.status, mock.requests) == (502, [])
    assert "bad certificate" in bed.denials()[f"api.test:{mock.port}"]


def test_a_program_that_refuses_the_gateways_certificate_is_told_why(limited):
    mock, bed, _ = limited
    with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
        ssl.create_default_context().wrap_socket(
            bed.connect("api.test", mock.port), server_hostname="api.test"
        )
    assert "SSL_CERT_FILE" in wait_until(bed.denials)[f"api.test:{mock.port}"]


@pytest.mark.anyio
@pytest.mark.parametrize("tls", [False, True])
async def test_a_websocket_works_and_echoes_no_secret(gateway, start, trusting, monkeypatch, tls):
    monkeypatch.setenv("TOKEN", "sesame-0123")
    listener = start(socket.create_server(("127.0.0.1", 0)))
    port = listener.getsockname()[1]
    bed = gateway(
        f'network = ["api.test:{port}"]\nresolve."api.test" = "127.0.0.1"\n{trusting}'
        'secrets.TOKEN = { env = "TOKEN", hosts = ["api.test"] }'
    )

    async def talk(peer):
        token = peer.request.headers["X-Token"]
        await peer.send(["you are ", token[:4], token[4:]])
        async for message in peer:
            await peer.send(message)

    # Not the threaded API: it uses one TLS connection from two threads, and now and then hangs.
    context = authority().server_context("api.test") if tls else None
    async with (
        asyncio.timeout(PATIENCE),
        serve(talk, sock=listener, ssl=context, max_size=None),
        connect(
            f"{'wss' if tls else 'ws'}://api.test:{port}",
            sock=bed.connect("api.test", port),
            ssl=bed.context() if tls else None,
            additional_headers={"X-Token": bed.environment()["TOKEN"]},
        ) as client,
    ):
        assert await client.recv() == "you are ***********"
        for message in ("s", "", "x" * 200, bytes(300_000)):
            await client.send(message)
            assert await client.recv() == message
        pong = await client.ping()
        await pong
