"""The gate, secrets and the network rules hold for a remote server."""

import json
import re
import subprocess
import sys
from urllib.request import Request, urlopen

import pytest

from sandboxd.base.errors import ConfigError, DeniedError, UnknownToolError
from sandboxd.config.ceiling import Ceiling
from sandboxd.config.config import parse
from sandboxd.config.document import Document
from tests.servers.remote.beds import McpMock, configure, reply_to, said
from tests.support.mcp_host import MODERN, Host, http_shim, report
from tests.support.mocks import ProxyMock, public_address, write_authority

KEY = "k3y/+with-odd=characters"


@pytest.fixture
def with_key(daemon):
    (daemon.home / "key").write_text(f"\ufeff{KEY}\r\n")
    return 'headers.Authorization = "Bearer {KEY}"\nsecrets.KEY.file = "~/key"\n'


def test_a_header_takes_a_secret_that_nobody_else_sees(daemon, mock, with_key):
    def echo(exchange, message):
        body = reply_to(message, exchange.headers["Authorization"]).replace(b"/", b"\\/")
        exchange.reply(body, 200, mock.JSON)

    mock.on_call = echo
    configure(daemon, mock.mcp() + "?key={KEY}", with_key)
    result = daemon.call("act")
    assert mock.requests[-1].headers["Authorization"] == f"Bearer {KEY}"
    assert mock.requests[-1].path == "/mcp?key=k3y%2F%2Bwith-odd%3Dcharacters"
    assert said(result) == "Bearer " + "*" * len(KEY)
    shown = daemon.cli("audit", "show", result.report.call_id, "--json").stdout
    assert "/mcp" in shown
    assert "k3y" not in shown + daemon.log()


def test_a_secret_does_not_travel_without_tls(daemon, with_key):
    with McpMock(address=public_address()) as mock:
        configure(daemon, mock.mcp(), with_key)
        assert "without TLS" in said(daemon.call("act"))
        assert not mock.requests
        fix = f'secrets.KEY.hosts = ["{mock.address}"]\nsecrets.KEY.plain_http = true'
        configure(daemon, mock.mcp(), with_key + fix)
        assert said(daemon.call("act")) == "done"


def test_a_redirect_leaves_the_origin_only_if_allowed_and_without_credentials(
    daemon, mock, with_key
):
    mock.routes["/old"] = lambda exchange: exchange.reply(status=307, headers={"Location": "/mcp"})
    configure(daemon, mock.url(None, "/old"), with_key)
    assert said(daemon.call("act")) == "done"
    with McpMock() as other:
        mock.routes["/far"] = lambda one: one.reply(status=307, headers={"Location": other.mcp()})
        rest = "[profiles.p]\nnetwork = [{}]"
        configure(daemon, mock.url(None, "/far"), f'{with_key}profile = "p"', rest.format('"*"'))
        advice = re.search(r"add (\S+) to the profile's `network`", said(daemon.call("act")))
        assert not other.connections
        configure(
            daemon, mock.url(None, "/far"), f'{with_key}profile = "p"', rest.format(advice[1])
        )
        assert said(daemon.call("act")) == "done"
        assert not any(one.headers["Authorization"] for one in other.requests)


def test_the_profiles_network_rules_apply(daemon, mock):
    for keys, refusal in [
        ('deny_network = ["localhost"]', "deny_network"),
        ('requests."127.0.0.1" = ["GET /**"]', "the profile allows only"),
        ('limits.net_sent = "2KiB"', "limits.net_sent"),
    ]:
        configure(daemon, mock.mcp(), 'profile = "p"', f"[profiles.p]\n{keys}")
        assert refusal in said(daemon.call("act", {"text": "x" * 4000}))
    assert not mock.calls
    assert said(daemon.call("act")) == "done"


def test_tls_is_verified_and_goes_through_the_company_proxy(daemon, tmp_path):
    with (
        McpMock(tls=["mcp.corp.test"]) as mock,
        ProxyMock({"mcp.corp.test": "127.0.0.1"}, "Basic dTpw") as proxy,
    ):
        rest = f'[proxy]\nurl = "http://u:p@127.0.0.1:{proxy.port}"\n[profiles.p]\n'
        configure(daemon, mock.mcp("mcp.corp.test"), 'profile = "p"', rest)
        assert "bad certificate" in said(daemon.call("act"))
        rest += f'authorities = ["{write_authority(tmp_path)}"]'
        configure(daemon, mock.mcp("mcp.corp.test"), 'profile = "p"', rest)
        assert said(daemon.call("act")) == "done"
        assert proxy.heads[-1].startswith(f"CONNECT mcp.corp.test:{mock.port} ")


def test_plain_http_goes_through_the_proxy_too(daemon, mock):
    with ProxyMock({"mcp.corp.test": "127.0.0.1"}, "Basic dTpw") as proxy:
        for login, expected in (("u:wrong", "the proxy said 407"), ("u:p", "done")):
            rest = f'[proxy]\nurl = "http://{login}@127.0.0.1:{proxy.port}"'
            configure(daemon, mock.mcp("mcp.corp.test"), rest=rest)
            assert expected in said(daemon.call("act"))


def test_client_lists_and_approval_apply(daemon, mock):
    rest = '[clients.a]\nallow = ["*"]\nask = ["act"]\n[clients.b]\nallow = ["server:other"]'
    configure(daemon, mock.mcp(), rest=rest)
    with pytest.raises(UnknownToolError):
        daemon.client(name="b").call("act", {})
    assert not mock.connections
    waiting = daemon.client(name="a").call("act", {}).report
    assert (waiting.outcome, mock.calls) == ("approval_required", [])
    assert daemon.cli("approve", waiting.approval_id, "--yes").returncode == 0
    assert said(daemon.client(name="a").call("act", {})) == "done"


@pytest.mark.slow
def test_a_hosts_token_is_not_passed_on(own_daemon, mock):
    configure(own_daemon, mock.mcp())
    token = own_daemon.cli("tokens", "create").stdout.split()[0]
    with http_shim(own_daemon) as url:
        headers = dict(mock.JSON) | {"Accept": "application/json, text/event-stream"}
        headers |= {"Authorization": f"Bearer {token}", "Mcp-Name": "act"}
        headers |= {"MCP-Protocol-Version": MODERN, "Mcp-Method": "tools/call"}
        envelope = {"protocolVersion": MODERN, "clientCapabilities": {}}
        meta = {f"io.modelcontextprotocol/{key}": value for key, value in envelope.items()}
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
        call["params"] = {"name": "act", "_meta": meta}
        with urlopen(Request(url, json.dumps(call).encode(), headers)) as response:
            assert b"done" in response.read()
    assert not any(token in f"{one.headers}{one.body}" for one in mock.requests)


@pytest.mark.slow
def test_the_daemons_own_url_does_not_loop(daemon):
    with http_shim(daemon, "--no-auth") as url:
        name = configure(daemon, url)
        assert "run_shell" in daemon.cli("tools").stdout
        assert daemon.cli("audit", "--json").stdout.count(f"(start) {name}") == 1


def test_it_counts_as_untrusted_and_as_sending(own_daemon, mock):
    daemon = own_daemon  # the shared one remembers what this process's other shims were shown
    rest = '[trust]\ncombination = "deny"\n[tools.run_shell]\nlabels.private = true'
    configure(daemon, mock.mcp(), rest=rest)
    with Host(daemon) as host:
        assert [report(host.call("act"))["outcome"] for _ in range(2)] == ["ok", "ok"]
        host.call("run_shell", {"command": "true"})
        assert report(host.call("act"))["outcome"] == "denied"
    assert len(mock.calls) == 2


@pytest.mark.parametrize(
    ("ceiling", "refusal"),
    [
        ('servers = ["https://*.acme.test/mcp"]', "is not listed"),
        ('[grants]\nnetwork = ["*.acme.test"]', "grants.network"),
    ],
)
def test_the_ceiling_bounds_the_url(ceiling, refusal):
    def admit(url):
        config = parse(f'[servers.s]\nurl = "{url}"', "test")
        settings = config.settings.servers["s"]
        profile = config.profile("default", home="/h", project=None, extra=settings.layer)
        Ceiling(Document(ceiling, "ceiling"), "/h", str).admit(profile, settings)

    admit("https://MCP.acme.test:443/mcp?team=1")
    with pytest.raises(DeniedError, match=refusal):
        admit("https://other.test?.acme.test/mcp")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ('url = "mcp.test/mcp"', "starts with https://"),
        ('url = "https://u:p@mcp.test"', "put that in a header"),
        ('url = "https://mcp.test"\ncommand = ["x"]', "does not apply to a server with a `url`"),
        ('command = ["x"]\nheaders.A = "b"', "only to a server with a `url`"),
        ('url = "https://mcp.test"\nheaders.A = "{KEY}"', "an entry of `secrets`"),
        ('url = "https://mcp.test"\nheaders.A = "${KEY}"', "with no `$`"),
        ('url = "https://mcp.test"\nheaders.A = "a\\nb"', "one line"),
        ('url = "https://mcp.test"\noauth = { client_id = "c", client_secret = "s" }', "`secrets`"),
    ],
)
def test_a_wrong_table_names_its_cause(keys, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)):
        parse(f"[servers.s]\n{keys}", "test")


def test_the_daemon_imports_none_of_this_until_it_is_used():
    script = """if True:
        import json, sys, sandboxd.daemon.service
        before = list(sys.modules)
        import sandboxd.servers.remote.tool
        print(json.dumps([before, list(sys.modules)]))
    """
    before, after = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert "sandboxd.servers.discovery" in before
    assert "sandboxd.servers.remote" not in before
    assert not {"mcp", "httpx2", "secretstorage"} & set(after)
