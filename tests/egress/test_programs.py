"""Real programs in real sandboxes, through the daemon."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import need, wait_until
from tests.support.mocks import GitMock, HttpMock, ProxyMock, TcpMock, public_address

VALUE = "s3same-0123456789abcdef"

STRICT_PYTHON = """
import os, ssl, sys, urllib.request
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
request = urllib.request.Request(sys.argv[1], headers={"X-Key": os.getenv("TOKEN", "")})
print(urllib.request.urlopen(request, context=context).read().decode())
"""
LIBRARY = (
    "import os, sys, {0}; print({0}.get(sys.argv[1], headers={{'X-Key': os.getenv('TOKEN')}}).text)"
)
NODE = """
const headers = {"X-Key": process.env.TOKEN};
fetch(process.argv[1], {headers}).then(response => response.text()).then(console.log)
"""
JAVA = """
import java.net.URI;
import java.net.http.*;
class Get {
    public static void main(String[] args) throws Exception {
        var request = HttpRequest.newBuilder(URI.create(args[0]))
            .header("X-Key", System.getenv("TOKEN")).build();
        var text = HttpResponse.BodyHandlers.ofString();
        System.out.println(HttpClient.newHttpClient().send(request, text).body());
    }
}
"""
CLIENTS = {
    "curl": ["sh", "-c", 'curl -sSL -H "X-Key: $TOKEN" "$0"'],
    "python": [sys.executable, "-c", STRICT_PYTHON],
    "node": ["node", "-e", NODE],
    "requests": [sys.executable, "-c", LIBRARY.format("requests")],
    "httpx": [sys.executable, "-c", LIBRARY.format("httpx")],
    "java": ["sh", "-c", 'echo "$0" >Get.java; java Get.java "$1"', JAVA],
}


@pytest.fixture
def profile(daemon, trusting):
    """Sets the default profile. With `secret`, TOKEN is bound to those hosts."""

    def configure(lines, secret=None):
        (daemon.home / "token").write_text(VALUE + "\n")
        if secret is not None:
            lines += f'secrets.TOKEN = {{ file = "~/token", hosts = {json.dumps(secret)} }}\n'
        limits = 'limits.time = "150s"\nlimits.cpu_time = "150s"\n'
        daemon.configure(f"[profiles.default]\n{limits}{trusting}{lines}")

    return configure


def client(name):
    if name in ("curl", "node", "java"):
        need(name)
    return CLIENTS[name]


def succeeded(result):
    assert result.report.outcome == "ok", (result.stderr, result.report)
    return result.stdout.decode().strip()


@pytest.mark.parametrize("name", ["curl", "python", "node"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_program_reaches_an_allowed_host_and_no_other(daemon, profile, start, name, scheme):
    tls, port = (["api.test", "other.test"], 443) if scheme == "https" else ((), 80)
    mock = start(HttpMock(address=public_address(), port=port, tls=tls))
    profile(mock.allow("api.test", "other.test") + 'deny_network = ["other.test"]')
    allowed = daemon.run([*client(name), f"{scheme}://api.test/"])
    assert succeeded(allowed) == "hello"
    assert not allowed.report.denials
    assert allowed.report.usage.net_sent_bytes > 0 < allowed.report.usage.net_received_bytes
    refused = daemon.run([*client(name), f"{scheme}://other.test/"]).report
    assert [(one.kind, one.target, one.count) for one in refused.denials] == [
        ("network", "other.test", 1)
    ]
    assert (refused.outcome, mock.connections) == ("failed", 1)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "java")) for name in CLIENTS]
)
def test_a_program_authenticates_with_a_secret_that_it_never_saw(daemon, profile, start, name):
    routes = {"/": lambda exchange: exchange.reply(exchange.headers["X-Key"].encode())}
    mock = start(HttpMock(routes, tls=["api.test"]))
    profile(mock.allow("api.test"), secret=["api.test"])
    assert succeeded(daemon.run([*client(name), mock.url("api.test")])) == "*" * len(VALUE)
    assert [request.headers["X-Key"] for request in mock.requests] == [VALUE]


@pytest.mark.parametrize(("tls", "secret"), [(False, False), (True, False), (True, True)])
@pytest.mark.also_root
def test_git_clones_and_pushes(daemon, profile, start, tmp_path, tls, secret):
    need("git")
    login = "Basic " + base64.b64encode(f"me:{VALUE}".encode()).decode()
    mock = start(GitMock(tmp_path, login if secret else None, tls=["git.test"] * tls))
    profile(mock.allow("git.test"), ["git.test"] if secret else None)
    script = f"""
        set -e
        git clone -q {mock.url("me@git.test").replace("@", ":$TOKEN@")}repo.git && cd repo
        head -c 1200000 /dev/urandom >big && git add big
        git -c user.name=me -c user.email=me@example.org commit -qm big && git push -q
        cat README
    """
    assert succeeded(daemon.sh(script)) == "hello"


@pytest.mark.also_root
def test_a_search_of_the_sandbox_finds_no_secret_and_no_key(daemon, profile, start):
    mock = start(HttpMock(tls=["api.test"]))
    search = f"""
        curl -sS -o /dev/null -H "X-Key: $TOKEN" {mock.url("api.test")}
        grep -rlsa -D skip -e 's3sam[e]-0' -e 'PRIVATE[ ]KEY' /etc /tmp /scratch /run \
            {daemon.home} /proc/[0-9]*/environ /proc/[0-9]*/cmdline || true
    """
    grant = f'read = ["{daemon.home}"]\n'
    profile(mock.allow("api.test") + grant, secret=["api.test"])
    result = daemon.sh(search)
    assert succeeded(result) == ""
    assert mock.requests[0].headers["X-Key"] == VALUE
    stored = b"".join(path.read_bytes() for path in daemon.dirs.state.glob("*.*"))
    assert VALUE not in stored.decode("latin-1") + str(result.report)
    profile(mock.allow("api.test") + grant, secret=[])
    assert "/environ" in succeeded(daemon.sh(search))


def test_a_redirect_to_a_second_allowed_host_does_not_carry_the_secret(daemon, profile, start):
    mock = start(HttpMock(tls=["api.test", "other.test"]))
    mock.routes["/"] = lambda exchange: exchange.reply(
        status=302, headers={"Location": mock.url("other.test", f"/{exchange.headers['X-Key']}")}
    )
    profile(mock.allow("api.test", "other.test"), secret=["api.test"])
    assert succeeded(daemon.run([*client("curl"), mock.url("api.test")])) == "hello"
    first, second = mock.requests
    assert first.headers["X-Key"] == VALUE
    assert second.headers["X-Key"].startswith("sandboxd_TOKEN_")
    assert VALUE not in f"{second.path} {second.headers}"


def test_a_secret_with_no_hosts_is_passed_and_redacted_from_output(daemon, profile):
    profile("", secret=[])
    result = daemon.sh('echo "$TOKEN" >&2; echo "$TOKEN" | rev; echo "$TOKEN"')
    assert succeeded(result).split() == [VALUE[::-1], "*" * len(VALUE)]
    assert result.stderr.decode().strip() == "*" * len(VALUE)
    split = 'printf %s "${TOKEN%???}"; printf %s "${TOKEN: -3}" >&2'
    merged = ["sh", "-c", 'sandboxd run bash -c "$0" 2>&1', split]
    assert subprocess.check_output(merged, env=daemon.env, input=b"") == b"*" * len(VALUE)
    checked = daemon.cli("check")
    assert "TOKEN" in checked.stdout + checked.stderr


def test_a_call_whose_secret_cannot_be_read_does_not_run(daemon, profile):
    profile('network = ["api.test"]\n', secret=["api.test"])
    assert succeeded(daemon.sh("echo ran")) == "ran"
    (daemon.home / "token").unlink()
    result = daemon.sh("echo ran")
    assert (result.stdout, result.report.outcome) == (b"", "sandbox_error")
    assert "secret TOKEN" in result.report.reason


def test_the_audit_record_has_hosts_bytes_and_inspected_requests(daemon, profile, start):
    mock = start(HttpMock(tls=["api.test", "other.test"]))
    profile(mock.allow("api.test", "other.test") + 'requests."api.test" = ["GET /a/**"]')
    urls = [mock.url("api.test", "/a/1?q"), mock.url("other.test"), mock.url("api.test", "/b")]
    report = daemon.run([need("curl"), "-sS", *urls]).report
    assert [denial.target for denial in report.denials] == [f"GET api.test:{mock.port}/b"]
    records = map(json.loads, daemon.cli("audit", "--json").stdout.splitlines())
    (record,) = (record for record in records if record["call_id"] == report.call_id)
    api, other = record["hosts"]
    assert (api["host"], api["requests"]) == ("api.test", [{"method": "GET", "path": "/a/1"}])
    assert (other["host"], "requests" in other) == ("other.test", False)
    assert api["sent_bytes"] + other["sent_bytes"] == report.usage.net_sent_bytes


@pytest.mark.parametrize("secret", [None, ["api.test"]], ids=["relayed", "inspected"])
def test_large_bodies_stream_both_ways_in_bounded_memory(daemon, profile, start, secret):
    def mirror(exchange):
        exchange.stream(exchange.body[at : at + 2**20] for at in range(0, size, 2**20))

    size = 64 * 2**20
    mock = start(HttpMock({"/big": mirror}, tls=["api.test"]))
    profile(mock.allow("api.test"), secret)
    succeeded(daemon.run([need("curl"), "-sS", mock.url("api.test")]))
    Path(f"/proc/{daemon.pid}/clear_refs").write_text("5")  # resets the peak
    before = peak_memory(daemon.pid)
    script = f"head -c {size} /dev/zero | curl -sS -T - {mock.url('api.test', '/big')} | wc -c"
    assert succeeded(daemon.sh(script)) == str(size)
    assert peak_memory(daemon.pid) - before < 20 * 2**20


def peak_memory(pid):
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def test_a_tool_that_exits_at_once_has_its_bytes_sent_and_its_refusals_named(daemon, start):
    heard = []
    listed = start(TcpMock(lambda peer: heard.append(peer.recv(100))))
    other = start(TcpMock(address=public_address()))
    script = f"""
        echo bye >/dev/tcp/127.0.0.1/{listed.port}
        echo bye >/dev/tcp/{other.address}/{other.port}
    """
    report = daemon.run(["bash", "-c", script], network=[f"localhost:{listed.port}"]).report
    assert [denial.target for denial in report.denials] == [f"{other.address}:{other.port}"]
    assert wait_until(lambda: heard) == [b"bye\n"]
    report = daemon.run(["bash", "-c", script]).report
    assert f"{other.address}:{other.port}" in [denial.target for denial in report.denials]
    assert (listed.connections, other.connections) == (1, 0)


def test_the_daemons_proxy_variables_carry_traffic_and_stay_outside(own_daemon, start, trusting):
    mock = start(HttpMock(tls=["api.test"]))
    proxy = start(ProxyMock({"api.test": mock.address}, "Basic bWU6czNzYW1l"))
    own_daemon.env["https_proxy"] = f"http://me:s3same@127.0.0.1:{proxy.port}"
    own_daemon.configure(f'[profiles.default]\nnetwork = ["api.test:{mock.port}"]\n{trusting}')
    output = succeeded(own_daemon.start().sh(f"env; curl -sS {mock.url('api.test')}"))
    assert output.endswith("hello")
    assert "s3same" not in output
    assert proxy.connections == 1
