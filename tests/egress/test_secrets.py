import base64
import queue
from urllib.parse import quote

import pytest

from sandboxd.base.errors import HostError
from tests.egress.bed import fetch
from tests.support.mocks import HttpMock, TcpMock, public_address

VALUE = "s3same/+=&0123456789"
MASK = "*" * len(VALUE)


def basic(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


@pytest.fixture
def secret(tmp_path):
    """The line of a profile that binds TOKEN to api.test, with any more keys."""
    (tmp_path / "token").write_text(VALUE + "\n")
    source = f'file = "{tmp_path}/token", hosts = ["api.test"]'
    return lambda more="": f"secrets.TOKEN = {{ {source} {more} }}\n"


@pytest.fixture
def api(gateway, start, trusting, secret):
    """A mock for api.test and other.test, a Bed, and the placeholder."""
    mock = start(HttpMock(tls=["api.test", "other.test"]))
    inspected = 'requests."other.test" = ["* /**"]\n'
    bed = gateway(mock.allow("api.test", "other.test") + trusting + secret() + inspected)
    return mock, bed, bed.environment()["TOKEN"]


def test_only_the_bound_host_gets_the_value_in_a_header_basic_auth_or_the_query(api):
    mock, bed, placeholder = api
    assert VALUE not in str(bed.environment())
    for host, sent in (("api.test", VALUE), ("other.test", placeholder)):
        client = bed.web(host, mock.port, tls=True)
        fetch(client, f"/?key={placeholder}", headers={"Authorization": f"Bearer {placeholder}"})
        fetch(client, headers={"Authorization": basic(f"me:{placeholder}")})
        first, second = mock.requests[-2:]
        assert first.path == f"/?key={quote(sent, safe='')}"
        assert first.headers["Authorization"] == f"Bearer {sent}"
        assert second.headers["Authorization"] == basic(f"me:{sent}")
    assert "s3same" not in str(bed.traffic())


def test_a_placeholder_can_start_as_a_program_expects(gateway, start, secret):
    mock = start(HttpMock())
    bed = gateway(mock.allow("api.test") + secret(', prefix = "xoxb-"'))
    placeholder = bed.environment()["TOKEN"]
    fetch(bed.web("api.test", mock.port), headers={"X-Key": placeholder})
    assert (placeholder[:5], mock.requests[0].headers["X-Key"]) == ("xoxb-", VALUE)


def test_the_value_goes_in_no_path_or_body(api):
    mock, bed, placeholder = api
    fetch(bed.web("api.test", mock.port, tls=True), f"/{placeholder}", "POST", placeholder)
    assert (mock.requests[0].path, mock.requests[0].body.decode()) == (
        f"/{placeholder}",
        placeholder,
    )


def test_a_host_header_cannot_send_the_value_elsewhere(api):
    mock, bed, placeholder = api
    for tls_name, host in (("api.test", "other.test"), ("other.test", "api.test")):
        client = bed.web(tls_name, mock.port, tls=True)
        assert fetch(client, headers={"Host": host, "X-Key": placeholder}).status == 403
    assert not mock.requests


def test_an_echo_is_masked_wherever_it_comes_back(api):
    mock, bed, placeholder = api

    def echo(exchange):
        heard = f"{exchange.path} {exchange.headers['X-Key']} {exchange.headers['Authorization']}"
        exchange.send_response(200, heard)
        exchange.send_header("Location", heard)
        exchange.send_header("Transfer-Encoding", "chunked")
        exchange.end_headers()
        for byte in heard.encode():
            exchange.wfile.write(b"1\r\n%c\r\n" % byte)
        exchange.wfile.write(b"0\r\n\r\n")

    mock.routes["/"] = echo
    mock.routes["/stored"] = lambda exchange: exchange.reply(f"it was {VALUE}".encode())
    client = bed.web("api.test", mock.port, tls=True)
    headers = {"X-Key": placeholder, "Authorization": basic(f"me:{placeholder}")}
    response = fetch(client, f"/?k={placeholder}", headers=headers)
    assert response.text == response.reason == response.headers["Location"]
    assert response.text.replace("*", "") == "/?k=  Basic "
    assert fetch(client, "/stored").text == f"it was {MASK}"


def test_a_request_to_the_host_asks_for_no_compression_and_no_range(api):
    mock, bed, _ = api
    for host in ("api.test", "other.test"):
        headers = {"Accept-Encoding": "gzip", "Range": "bytes=0-3"}
        fetch(bed.web(host, mock.port, tls=True), headers=headers)
    seen = [(one.headers["Accept-Encoding"], one.headers["Range"]) for one in mock.requests]
    assert seen == [("identity", None), ("gzip", "bytes=0-3")]


def test_events_are_not_held_back_by_the_mask(api):
    mock, bed, _ = api
    events = queue.Queue()
    mock.routes["/"] = lambda exchange: exchange.stream(iter(events.get, None))
    client = bed.web("api.test", mock.port, tls=True)
    client.request("GET", "/")
    events.put(f"data: {VALUE} s3\n".encode())
    assert client.getresponse().readline().decode() == f"data: {MASK} s3\n"
    events.put(None)


def test_a_malformed_answer_that_holds_the_value_is_shown_nowhere(gateway, start, secret):
    mock = start(TcpMock(lambda peer: peer.sendall(b"HTTP/1.1 200 OK\r\n" + peer.recv(999))))
    bed = gateway(mock.allow("api.test") + secret())
    request = f"GET /?{bed.environment()['TOKEN']} HTTP/1.1\r\nHost: api.test\r\n\r\n"
    answer = bed.say("api.test", mock.port, request.encode())
    assert answer.startswith(b"HTTP/1.1 502")
    assert "s3same" not in f"{answer} {bed.denials()}"


@pytest.mark.parametrize(
    ("public", "more", "status"),
    [(True, "", 403), (True, ", plain_http = true", 200), (0, "", 200)],
)
def test_plain_http_carries_it_only_to_loopback_or_if_marked(
    gateway, start, secret, public, more, status
):
    mock = start(HttpMock(address=public_address() if public else "127.0.0.1"))
    bed = gateway(mock.allow("api.test") + secret(more))
    client = bed.web("api.test", mock.port)
    assert fetch(client).status == 200
    assert fetch(client, headers={"X-Key": bed.environment()["TOKEN"]}).status == status
    assert [one.headers["X-Key"] for one in mock.requests[1:]] == [VALUE] * (status == 200)
    assert ("plain_http" in str(bed.denials())) == (status == 403)


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_a_service_on_this_machine_gets_it_by_name_or_address(
    gateway, start, trusting, secret, host
):
    mock = start(HttpMock(tls=[host]))
    bound = secret().replace("api.test", "localhost")
    bed = gateway(f'network = ["localhost:{mock.port}"]\n{trusting}{bound}')
    fetch(bed.web(host, mock.port, tls=True), headers={"X-Key": bed.environment()["TOKEN"]})
    assert mock.requests[0].headers["X-Key"] == VALUE


def test_another_protocol_to_the_host_passes_untouched(gateway, start, secret):
    mock = start(TcpMock())
    bed = gateway(mock.allow("api.test") + secret())
    line = f"SSH-2.0-{bed.environment()['TOKEN']}\r\n".encode()
    assert bed.say("api.test", mock.port, line) == line


def test_a_changed_file_counts_from_the_next_request(api, tmp_path):
    mock, bed, placeholder = api
    client = bed.web("api.test", mock.port, tls=True)
    (tmp_path / "token").write_text("rotated")
    fetch(client, headers={"X-Key": placeholder})
    assert mock.requests[0].headers["X-Key"] == "rotated"
    (tmp_path / "token").unlink()
    assert fetch(client).status == 502
    assert "secret TOKEN" in bed.denials()[f"api.test:{mock.port}"]


def test_each_source_gives_a_secret_with_no_hosts_its_value(gateway, tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(b"\xef\xbb\xbffrom-file\r\n")
    (tmp_path / "d").write_text("from-systemd\nin two lines\n")
    monkeypatch.setenv("SOURCE", "from-env")
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    bed = gateway(f"""
        secrets.A.file = "{tmp_path}/a"
        secrets.B.env = "SOURCE"
        secrets.C.command = ["sh", "-c", "echo from-command; echo >>{tmp_path}/runs"]
        secrets.D.credential = "d"
    """)
    values = ["from-file", "from-env", "from-command", "from-systemd\nin two lines"]
    assert bed.environment() == bed.environment() == dict(zip("ABCD", values, strict=True))
    assert (tmp_path / "runs").read_text() == "\n"
    assert bed.gateway.redactor().feed(b"[from-env]") == b"[********]"
    assert bed.egress.scrub('"from-systemd\\nin two lines"').replace("*", "") == '""'
    assert not bed.egress.trust_files(bed.policy)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ('file = "/absent"', "No such file"),
        ('file = "/dev/zero"', "not a regular file"),
        ('env = "SANDBOXD_ABSENT"', "without that variable"),
        ('credential = "absent"', "LoadCredential"),
        ('command = ["absent-program"]', "No such file"),
        ('command = ["sh", "-c", "echo s3same; exit 3"]', "status 3"),
        ('command = ["true"]', "empty"),
        ('command = ["echo", "s3same\\nX-Other: 1"]', "line break"),
        ("command = ['printf', 's3same\\377']", "not UTF-8"),
        ('command = ["seq", "100000"]', "longer than"),
    ],
)
def test_a_secret_that_cannot_be_had_is_named_without_its_value(gateway, source, cause):
    bed = gateway(f'secrets.TOKEN = {{ {source}, hosts = ["api.test"] }}')
    with pytest.raises(HostError, match=f"secret TOKEN .*{cause}") as raised:
        bed.environment()
    assert "s3same" not in str(raised.value)


def test_an_authority_file_gives_the_sandbox_only_its_certificates(gateway, trusting, tmp_path):
    path = tmp_path / "mock-authority.pem"
    certificate, key = path.read_text(), "-----BEGIN PRIVATE KEY-----\nAA==\n"
    path.write_text("\ufeff" + (key + certificate).replace("\n", "\r\n"))
    bed = gateway(trusting)
    files = b"".join(bed.egress.trust_files(bed.policy).values())
    assert certificate.encode() in files
    assert b"PRIVATE KEY" not in files
    path.write_text(key)
    with pytest.raises(HostError, match="not a file of PEM certificates"):
        bed.egress.trust_files(bed.policy)
