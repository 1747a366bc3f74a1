"""Targets for what a tool sends to the gateway, and what hosts send back."""

import base64
import gzip
import ipaddress
import re
import socket
import ssl
from contextlib import suppress
from functools import cache
from os import fsdecode
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import dns.message
import h11
from websockets.exceptions import WebSocketException
from websockets.frames import Frame, Opcode
from websockets.streams import StreamReader

from sandboxd.egress import registry_links
from sandboxd.egress.dns_server import DnsQuery
from sandboxd.egress.outgoing_request import OutgoingRequest
from sandboxd.egress.redact import EchoRedactor, Redactor
from sandboxd.egress.refusal import Refusal
from sandboxd.egress.resets import refused_endpoint
from sandboxd.egress.resolver import Route
from sandboxd.egress.sniffing import sniff_protocol
from sandboxd.egress.websocket import FrameRedactor
from sandboxd.parsing.addresses import is_internal, parse_address
from sandboxd.parsing.hostnames import HostnameRule, canonical_hostname
from sandboxd.parsing.request_rules import RequestLimit, RequestRule, normalise_path
from sandboxd.parsing.urls import Url
from sandboxd.policy.network import NetworkPolicy
from sandboxd.policy.proxy import Proxy
from tests.fuzz.target import chunks, target

_HOST = HostnameRule.parse("api.test:80")
_POLICY = NetworkPolicy(
    allow=(_HOST,), requests=(RequestLimit(_HOST, (RequestRule.parse("GET,POST /open/**"),)),)
)
_SECRETS = (b"abab", b"bac", b"sesame")
_REQUESTS = (
    "GET /open/a%2e/../b?q=1 HTTP/1.1\r\nHost: api.test:80\r\nUpgrade: websocket\r\n\r\n",
    "POST http://api.test/open/ HTTP/1.0\r\nContent-Length: 2\r\nX-HTTP-Method: get\r\n\r\nhi",
)


@target(
    dns.message.make_query("api.test", "A", id=1).to_wire(),
    dns.message.make_query("a.example", "TXT", use_edns=0, id=2).to_wire(),
    errors=(ValueError,),
)
def dns_query(data):
    sent = []
    query = DnsQuery(SimpleNamespace(sendmsg=lambda parts, *_: sent.extend(parts)), data, None)
    yield
    with suppress(Refusal):
        if query.admit(_POLICY):
            assert canonical_hostname(query.name) == "api.test"
            query.reply(0, [ipaddress.ip_address("::1" if query.is_for_ipv6 else "192.0.2.1")])
    query.reply()
    for answer in sent:
        assert answer[:2] == data[:2]
        assert answer[2] & 0x80


@target(b"\x45" + bytes(11) + b"\x7f\0\0\1" * 2 + b"\0\x50" + bytes(11) + b"\x14")
def tcp_resets(data):
    endpoint = refused_endpoint(data)
    yield
    if endpoint:
        segment = data[(data[0] & 0xF) * 4 :]
        assert (endpoint[0].packed, endpoint[1].to_bytes(2)) == (data[12:16], segment[:2])


def _client_hello():
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="api.test").do_handshake()
    return sent.read()


@cache
def _tls_server():
    context, names = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    context.sni_callback = lambda _, name, __: names.append(name)
    return context, names


def _name_for_openssl(data):
    (context, names), received = _tls_server(), ssl.MemoryBIO()
    names.clear()
    received.write(data)
    with suppress(ssl.SSLError):
        context.wrap_bio(received, ssl.MemoryBIO(), server_side=True).do_handshake()
    return names[0] if names else None


def _request(data):
    connection = h11.Connection(h11.SERVER)
    connection.receive_data(data)
    with suppress(h11.RemoteProtocolError):
        if isinstance(event := connection.next_event(), h11.Request):
            return event
    return None


@target(
    _client_hello(), *_REQUESTS, "PRI * HTTP/2.0\r\n\r\n", "SSH-2.0-x\r\n", errors=(ValueError,)
)
def sniffing(data):
    sniffed = sniff_protocol(data)
    yield
    if sniffed and (sniffed.server_name or "").isascii() and (name := _name_for_openssl(data)):
        assert sniffed.server_name.lower() == name.lower()
    if _request(data):
        assert sniffed.protocol in ("http", "http2")
    # The gateway acts on the first answer, so where the packets end must not matter.
    for end in (1, 2, 5, len(data) // 2, len(data) - 1):
        assert sniff_protocol(data[:end]) in (None, sniffed)


@target(*_REQUESTS, errors=(Refusal,))
def http_request(data):
    route = Route("api.test", 80, (), None)
    if request := _request(data):
        outgoing = OutgoingRequest(request, route)
        outgoing.inspect(_POLICY, route)
        request = outgoing.finish(route, absolute=False)
    yield
    if request:
        arrived = _request(h11.Connection(h11.CLIENT).send(request))
        steps = unquote(arrived.target.decode().partition("?")[0]).split("/")
        assert arrived.method in (b"GET", b"POST")
        assert steps[:2] == ["", "open"]
        assert ".." not in steps


def _masked(data):
    masked = bytearray(data)
    for secret in _SECRETS:
        for found in re.finditer(b"(?=%b)" % secret, data):
            masked[found.start() : found.start() + len(secret)] = b"*" * len(secret)
    return bytes(masked)


@target("x ababac sesame\nsesam")
def redaction(data):
    redactors = Redactor(_SECRETS), EchoRedactor(_SECRETS)
    outputs = [b"".join(map(one.feed, chunks(data))) + one.flush() for one in redactors]
    yield
    assert outputs == [_masked(data)] * 2


def _messages(data):
    """The whole ones, as the websockets library reads them, up to the first error."""
    reader, kind, parts = StreamReader(), None, b""
    reader.feed_data(data)
    reader.feed_eof()
    with suppress(EOFError, WebSocketException):
        while True:
            try:
                next(Frame.parse(reader.read_exact, mask=False))
            except StopIteration as stop:
                frame = stop.value
            if frame.opcode >= Opcode.CLOSE:
                yield frame.opcode, bytes(frame.data)
            elif (kind is None) == (frame.opcode is Opcode.CONT):
                return
            elif frame.fin:
                yield kind or frame.opcode, parts + frame.data
                kind, parts = None, b""
            else:
                kind, parts = kind or frame.opcode, parts + frame.data


@target(
    b"\x01\x03ses\x89\x04abab\x80\x03ame",
    b"\x82\x7e\x00\x80" + b"ba" * 64,
    errors=(ConnectionError,),
)
def websocket_frames(data):
    output = b"".join(map(FrameRedactor(Redactor(_SECRETS)).feed, chunks(data)))
    yield
    expected = [(kind, _masked(payload)) for kind, payload in _messages(data)]
    assert list(_messages(output))[: len(expected)] == expected


@target(
    '<html><a class="x" href="https://files.test/a.whl#sha256=0">a</a>',
    '{"files": [{"url": "//files.test:8/a"}], "dl": "https://[::1]/"}',
    '{"versions": {"1": {"dist": {"tarball": "http://10.0.0.1/a.tgz"}}}}',
    gzip.compress(b'{"dist": {"tarball": "https://a.test/"}}', mtime=0),
)
def registry_index(data):
    urls = [
        url for kind in ("python", "npm", "cargo") for url in registry_links.file_urls(kind, data)
    ]
    yield
    with suppress(ValueError):
        for url in registry_links.origins("https://index.test", urls):
            if link := registry_links.link_to(url, internal=False, is_redirect=False):
                address = parse_address(link.hostname)
                assert not (address and is_internal(address))


@target("API.Test.", "b\xfccher.example", "::ffff:1.2.3.4", "0x7f.1", errors=(ValueError,))
def hostnames(data):
    name = canonical_hostname(fsdecode(data))
    yield
    assert canonical_hostname(name) == name
    if not parse_address(name):
        with suppress(OSError):
            raise AssertionError(f"the C library reads it as {socket.inet_aton(name)}")


@target("*.a.test:443", "[2001:db8::/32]:22", "10.0.0.0/8", "localhost", errors=(ValueError,))
def hostname_rules(data):
    rule = HostnameRule.parse(fsdecode(data))
    yield
    assert HostnameRule.parse(str(rule)) == rule
    assert rule.covers(rule)
    assert rule.precision
    assert rule.matches("a.test", 443) == rule.covers(HostnameRule("a.test", (443,)))


@target("GET, head /a/*.txt/**", "* /%7e/../b/", errors=(ValueError,))
def request_rules(data):
    rule = RequestRule.parse(fsdecode(data))
    yield
    assert RequestRule.parse(str(rule)) == rule
    rule.matches("GET", "/a/b.txt")


@target("/a/./b/../%2e%2E/c%2f;x/", "/%252e/\xe9", errors=(ValueError,))
def request_paths(data):
    path = normalise_path(fsdecode(data))
    yield
    assert normalise_path(path) == path
    assert not {".", ".."} & set(unquote(unquote(path)).split("/"))


@target("https://A.test:8443/a b?c=%20#d", "http://[::1]/", "../x?y", errors=(ValueError,))
def urls(data):
    url = Url.parse("https://base.test/a/b").join(fsdecode(data))
    yield
    assert urlsplit(str(url)).hostname == url.hostname
    assert re.fullmatch(r"/[!-~]*", url.target)
    if len(str(url)) < 8192:
        assert Url.parse(str(url)) == url


@target("https://me:p%40ss@proxy.test:8443/", " proxy.test ", "[::1]:3128", errors=(ValueError,))
def proxy_urls(data):
    proxy = Proxy.parse(fsdecode(data))
    yield
    assert proxy.hostname
    assert 0 < proxy.port < 65536
    assert "@" not in proxy.hostname
    base64.b64decode(proxy.credentials, validate=True)  # so it cannot end its header
