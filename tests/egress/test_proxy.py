import base64

import pytest

from sandboxd.base.errors import ConfigError
from sandboxd.config.config import parse
from sandboxd.config.sections.proxy import ProxySettings
from sandboxd.egress import ca_bundle
from sandboxd.egress.proxies import Proxies
from tests.egress.bed import fetch
from tests.support.mocks import HttpMock, ProxyMock, TcpMock, public_address, write_authority

LOGIN = "Basic " + base64.b64encode(b"me:p@ss").decode()


@pytest.fixture
def company(gateway, start, world, trusting):
    """Makes a proxy that alone knows where api.test is, and a Bed behind it."""

    def behind_proxy(mock, lines="", password="p%40ss", bypass="[]"):
        proxy = start(ProxyMock({"api.test": mock.address}, LOGIN))
        section = f'[proxy]\nurl = "http://me:{password}@127.0.0.1:{proxy.port}"\nbypass = {bypass}'
        return proxy, gateway(f'network = ["api.test:{mock.port}"]\n{trusting}{lines}\n{section}')

    return behind_proxy


@pytest.mark.parametrize("lines", ["", 'requests."api.test" = ["GET /"]'])
def test_tls_goes_through_the_proxy_where_the_name_does_not_resolve(company, start, lines):
    mock = start(HttpMock(tls=["api.test"]))
    proxy, bed = company(mock, lines)
    assert fetch(bed.web("api.test", mock.port, tls=True)).text == "hello\n"
    assert [head.split()[:2] for head in proxy.heads] == [["CONNECT", f"api.test:{mock.port}"]]
    assert "Proxy-Authorization" not in mock.requests[0].headers
    assert bed.ask("other.test") == "NXDOMAIN"


def test_plain_http_goes_through_the_proxy_and_its_password_stays_outside(company, start):
    mock = start(HttpMock(address=public_address(), port=80))
    mock.routes["/"] = lambda exchange: exchange.reply(str(exchange.headers).encode())
    proxy, bed = company(mock)
    assert "Proxy-Authorization: Basic ****" in fetch(bed.web("api.test", 80), "/?q").text
    assert proxy.heads[-1].startswith("GET http://api.test/?q HTTP/1.1")
    assert not any("proxy" in name.lower() for name in bed.environment())


def test_a_host_may_speak_first_through_the_proxy(company, start):
    mock = start(TcpMock(lambda peer: peer.sendall(b"220 ready\r\n")))
    _, bed = company(mock)
    assert bed.connect("api.test", mock.port).recv(100) == b"220 ready\r\n"


@pytest.mark.parametrize("message", [b"\0", b"GET / HTTP/1.0\r\n\r\n"])
def test_a_wrong_password_is_named_and_not_shown(company, start, message):
    mock = start(HttpMock())
    _, bed = company(mock, password="s3same")
    assert b"407 " not in bed.say("api.test", mock.port, message)
    hint = bed.denials()[f"api.test:{mock.port}"]
    assert "the proxy said 407; check the user and password" in hint
    assert "s3same" not in hint


def test_an_exception_is_reached_directly(company, start, world):
    mock = start(HttpMock(address=public_address()))
    world["api.test"] = [mock.address]
    proxy, bed = company(mock, bypass='["93.184.216.0/24"]')
    assert fetch(bed.web("api.test", mock.port)).status == 200
    assert not proxy.connections


def test_the_proxy_is_no_way_to_a_name_known_to_be_internal(company, start, world):
    world["api.test"] = ["127.0.0.1"]
    _, bed = company(start(HttpMock()))
    assert bed.ask("api.test") == "NXDOMAIN"


def test_the_daemons_variables_name_a_proxy_that_may_itself_speak_tls(
    gateway, start, world, monkeypatch, tmp_path, request
):
    mock = start(TcpMock())
    proxy = start(ProxyMock({"api.test": mock.address}, tls=["127.0.0.1"]))
    monkeypatch.setenv("HTTPS_PROXY", f"https://127.0.0.1:{proxy.port}")
    monkeypatch.setenv("SSL_CERT_FILE", str(write_authority(tmp_path)))
    ca_bundle.client_context.cache_clear()
    request.addfinalizer(ca_bundle.client_context.cache_clear)
    client = gateway(f'network = ["api.test:{mock.port}"]').connect("api.test", mock.port)
    client.sendall(b"hi\n")
    assert client.recv(100) == b"hi\n"


def test_a_proxy_variable_that_cannot_be_used_is_not_ignored(gateway, world, monkeypatch):
    monkeypatch.setenv("all_proxy", "socks5://me:s3same@127.0.0.1:1080")
    bed = gateway('network = ["api.test"]')
    assert bed.ask("api.test") == "NXDOMAIN"
    hint = bed.denials()["api.test"]
    assert "proxy variable" in hint
    assert "s3same" not in hint


@pytest.mark.parametrize(
    ("host", "port", "chosen"),
    [
        ("example.org", 80, "plain"),
        ("example.org", 22, "secure"),
        ("corp.test", 443, None),
        ("a.b.corp.test", 443, None),
        ("notcorp.test", 443, "secure"),
        ("git.test", 8443, None),
        ("git.test", 443, "secure"),
        ("10.1.2.3", 443, None),
    ],
)
def test_the_variables_are_read_as_other_programs_read_them(host, port, chosen):
    variables = {
        "http_proxy": "plain:3128",
        "HTTPS_PROXY": "http://secure:3128/",
        "no_proxy": ".corp.test, git.test:8443,10.0.0.0/8,<local>,,",
    }
    proxy = Proxies(ProxySettings(), variables).choose([host], port)
    assert (proxy and proxy.hostname) == chosen
    assert Proxies(ProxySettings(url=""), variables).choose([host], port) is None


@pytest.mark.parametrize("url", ["socks5://me:s3same@proxy", "http://me:s3same/x@proxy:1"])
def test_a_wrong_url_is_refused_without_showing_its_password(url):
    with pytest.raises(ConfigError, match="http://HOST:PORT") as raised:
        parse(f'[proxy]\nurl = "{url}"', "sandboxd.toml")
    assert "s3same" not in str(raised.value)
