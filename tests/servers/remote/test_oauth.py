"""Logins at a real authorisation server, oidc-provider, and in a real keyring."""

import json
import re
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit
from urllib.request import urlopen

import pytest

from tests.servers.remote.beds import HERE, McpMock, configure, reply_to, said, serving
from tests.servers.remote.browser import log_in
from tests.support import need, toolbox, wait_until
from tests.support.mcp_host import Host, text

pytestmark = pytest.mark.slow


class Protected(McpMock):
    """Takes only live tokens that were issued for it. A call needs the scope that it names."""

    def __init__(self, issuer):
        super().__init__()
        self.issuer = issuer
        metadata = {"resource": self.mcp(), "authorization_servers": [issuer]}
        metadata["scopes_supported"] = ["read", "write", "admin"]
        self.routes["/where"] = lambda one: one.reply(json.dumps(metadata).encode(), 200, self.JSON)
        self.refuse = self._refuse
        self.profile = f'[profiles.p]\nnetwork = ["{urlsplit(issuer).netloc}"]\n'

    def ask(self, what):
        with urlopen(f"{self.issuer}/test/{what}") as response:
            return json.load(response)

    @property
    def token(self):
        return self.requests[-1].headers["Authorization"].split()[1]

    def _refuse(self, exchange):
        token = self.ask(f"token/{(exchange.headers['Authorization'] or ' none').split(' ')[1]}")
        arguments = json.loads(exchange.body or "{}").get("params", {}).get("arguments", {})
        scope = arguments.get("scope", "read")
        challenge = f'Bearer resource_metadata="{self.url(None, "/where")}", scope="{scope}"'
        if not token or token["aud"] != self.mcp():
            exchange.reply(status=401, headers={"WWW-Authenticate": challenge})
        elif scope not in token["scope"].split():
            challenge += ', error="insufficient_scope"'
            exchange.reply(status=403, headers={"WWW-Authenticate": challenge})
        else:
            return False
        return True


@pytest.fixture
def server():
    kit = toolbox.installed("oauth") or pytest.skip("`make tools` installs oidc-provider")
    with (
        serving(toolbox.tool("node"), HERE / "authorization_server.mjs", kit) as issuer,
        Protected(issuer) as protected,
    ):
        yield protected


def logged_in(daemon, server, keys="", **options):
    name = configure(daemon, server.mcp(), f'profile = "p"\n{keys}', server.profile)
    done = log_in(daemon, name, **options)
    assert done.returncode == 0, done.stderr
    return name, done


def scopes(done):
    return set(parse_qs(urlsplit(done.page).query)["scope"][0].split()) - {"offline_access"}


def files_with(daemon, server):
    tokens = [token.encode() for token in server.ask("state")["issued"]]
    files = (path for path in daemon.sandboxd_home.rglob("*") if path.is_file())
    return [path for path in files if any(token in path.read_bytes() for token in tokens)]


def test_a_login_from_another_machine_reaches_a_waiting_host_and_steps_up(daemon, server):
    name = configure(daemon, server.mcp(), 'profile = "p"', server.profile)
    with Host(daemon, "--only", name) as host:
        assert f"run `sandboxd login {name}` in a terminal" in text(host.call("act"))
        done = log_in(daemon, name, paste=True)
        assert "It offers 1 tool" in done.stdout, done.stderr
        assert "That is not this login's address" in done.stderr
        assert scopes(done) == {"read"}
        host.wait_for("notifications/tools/list_changed")
        assert text(host.call("act")) == "done"

        assert "more scopes (write)" in text(host.call("act", {"scope": "write"}))
        assert scopes(log_in(daemon, name)) == {"read", "write"}
        assert text(host.call("act", {"scope": "write"})) == "done"
        assert len(server.calls) == 2

        server.on_call = lambda one, call: one.reply(reply_to(call, server.token), 200, server.JSON)
        assert set(text(host.call("act"))) == {"*"}
        (kept,) = files_with(daemon, server)
        assert (kept.parent.name, stat.S_IMODE(kept.stat().st_mode)) == (name, 0o600)

        token = server.token
        assert daemon.cli("logout", name).stdout == f"Logged out of {name}.\n"
        assert (server.ask(f"token/{token}"), files_with(daemon, server)) == (None, [])
        assert "sandboxd login" in text(host.call("act"))


def test_a_login_serves_one_client_and_one_server(daemon, server):
    rest = f'{server.profile}[clients.a]\nallow = ["*"]\n[clients.b]\nallow = ["*"]\n'
    rest += f'[servers.twin]\nurl = "{server.mcp()}"\nprofile = "p"'
    name = configure(daemon, server.mcp(), 'profile = "p"', rest)
    assert log_in(daemon, name, "--client", "a").returncode == 0
    assert said(daemon.client(name="a").call("act", {})) == "done"
    assert f"login {name} --client b" in said(daemon.client(name="b").call("act", {}))
    assert "login twin --client a" in said(daemon.client(name="a").call("twin_act", {}))


def test_one_refresh_serves_ten_calls_after_a_restart_and_the_client_is_reused(own_daemon, server):
    server.ask("lifetime/4")
    name, _ = logged_in(own_daemon, server)
    server.ask("lifetime/3600")
    token = server.token
    wait_until(lambda: not server.ask(f"token/{token}"))
    before = server.ask("state")["refreshes"]
    clients = [own_daemon.start().client(), *(own_daemon.client() for _ in range(9))]
    with ThreadPoolExecutor(10) as threads:
        assert set(threads.map(lambda one: said(one.call("act", {})), clients)) == {"done"}
        assert server.ask("state")["refreshes"] == before + 1
        server.ask(f"expire/{server.token}")  # sooner than it said
        assert set(threads.map(lambda one: said(one.call("act", {})), clients)) == {"done"}
    assert (server.ask("state")["refreshes"], len(server.calls)) == (before + 2, 20)
    assert log_in(own_daemon, name).returncode == 0
    assert len(server.ask("state")["registered"]) == 1


@pytest.mark.parametrize("loss", ["forget", "revoke"])
def test_a_forgotten_client_or_grant_takes_one_login(daemon, server, loss):
    name, _ = logged_in(daemon, server)
    server.ask(f"expire/{server.token}")
    server.ask(loss)
    for _ in range(2):
        assert f"sandboxd login {name}" in said(daemon.call("act"))
    assert log_in(daemon, name).returncode == 0
    assert said(daemon.call("act")) == "done"
    assert len(server.ask("state")["registered"]) == 2


def test_a_configured_client_is_not_registered_again(daemon, server):
    (daemon.home / "secret").write_text("the client's secret\n")
    keys = 'secrets.S.file = "~/secret"\noauth = { client_id = "own", client_secret = "S" }'
    logged_in(daemon, server, keys)
    server.ask(f"expire/{server.token}")
    assert said(daemon.call("act")) == "done"
    assert server.ask("state")["registered"] == []


def test_a_discovered_url_at_an_internal_address_needs_a_grant(daemon, server):
    name = configure(daemon, server.mcp(), 'profile = "p"', '[profiles.p]\nnetwork = ["*"]')
    refused = log_in(daemon, name)
    advice = re.search(r"add (\S+) to the profile's `network`", refused.stderr)
    assert (refused.returncode, server.ask("state")["registered"]) == (1, [])
    name = configure(
        daemon, server.mcp(), 'profile = "p"', f"[profiles.p]\nnetwork = [{advice[1]}]"
    )
    assert log_in(daemon, name).returncode == 0


@contextmanager
def keyring(directory):
    """GNOME's keyring on a bus of its own, whose address it gives."""
    (config := directory / "bus.conf").write_text(f"""
        <busconfig><listen>unix:path={directory}/bus</listen><policy context="default">
        <allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>
        </policy></busconfig>""")
    bus = [need("dbus-daemon"), "--config-file", config, "--print-address", "--nofork"]
    with serving(*bus) as address:
        env = {"DBUS_SESSION_BUS_ADDRESS": address}
        places = dict.fromkeys(("HOME", "XDG_RUNTIME_DIR"), str(directory))
        command = [need("gnome-keyring-daemon"), "--foreground", "--unlock", "-c", "secrets"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=env | places) as process:
            try:
                process.stdin.write(b"password")
                process.stdin.close()
                yield env
            finally:
                process.kill()


def test_tokens_go_to_the_keyring_if_there_is_one(daemon, server, tmp_path_factory):
    from sandboxd.servers.remote.keyring import KeyringError, KeyringItem

    def is_ready():
        try:
            return KeyringItem(env["DBUS_SESSION_BUS_ADDRESS"], "none", "").read() is None
        except KeyringError:
            return False

    with keyring(tmp_path_factory.mktemp("k")) as env:
        wait_until(is_ready)
        name, done = logged_in(daemon, server, env=env)
        assert "The tokens are in the keyring" in done.stdout
        server.ask(f"expire/{server.token}")
        assert said(daemon.call("act")) == "done", "this daemon was not told of the bus"
        assert files_with(daemon, server) == []
        assert daemon.cli("logout", name).stdout == f"Logged out of {name}.\n"
        assert log_in(daemon, name, env=env).returncode == 0
    assert "the keyring cannot be reached" in said(daemon.call("act"))
    assert "The tokens are in /" in log_in(daemon, name).stdout
    assert said(daemon.call("act")) == "done"
