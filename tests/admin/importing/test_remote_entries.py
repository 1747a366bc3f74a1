"""`import` and `add` take over remote servers."""

import json

import pytest

from tests.servers.remote.beds import McpMock
from tests.support.mcp_host import Host, text

URL = "https://mcp.acme.test/mcp"
TOKEN = "s3cret-t0ken-value"
BEARER = {"Authorization": "Bearer {AUTHORIZATION}"}


def bridge(*args, **more):
    return {"command": "npx", "args": ["-y", "mcp-remote@latest", URL, *args], **more}


@pytest.mark.parametrize(
    ("file", "entry", "expected", "secrets"),
    [
        (
            ".claude.json",
            {
                "type": "sse",
                "url": URL,
                "headers": {"Authorization": f"Bearer {TOKEN}", "X-Team": "{a}", "Accept": "*/*"},
            },
            {"transport": "sse", "headers": BEARER | {"X-Team": "{{a}}"}},
            {"AUTHORIZATION": TOKEN},
        ),
        (
            ".claude.json",
            {"type": "http", "url": URL, "headers": {"Authorization": "Bearer ${ACME}"}},
            {"headers": {"Authorization": "Bearer {ACME}"}},
            {"ACME": {"env": "ACME"}},
        ),
        (
            "app/.vscode/mcp.json",
            {"type": "http", "url": URL, "headers": {"X-Key": "${input:key}"}},
            {"headers": {"X-Key": "{X_KEY}"}},
            {"X_KEY": "typed for X-Key"},
        ),
        (
            ".cursor/mcp.json",
            {
                "url": f"{URL}?team=1&api_key={TOKEN}",
                "auth": {"CLIENT_ID": "c", "CLIENT_SECRET": "s"},
            },
            {
                "url": f"{URL}?team=1&api_key={{API_KEY}}",
                "oauth": {"client_id": "c", "client_secret": "CLIENT_SECRET"},
            },
            {"API_KEY": TOKEN, "CLIENT_SECRET": "s"},
        ),
        (
            ".gemini/settings.json",
            {"httpUrl": "https://u:p@mcp.acme.test/mcp", "oauth": {"scopes": ["a"]}},
            {"headers": {"Authorization": "Basic {AUTHORIZATION}"}, "oauth": {"scopes": ["a"]}},
            {"AUTHORIZATION": "dTpw"},
        ),
        (
            ".config/Claude/claude_desktop_config.json",
            bridge("--header", "Authorization:${H}", "--debug", env={"H": f"Bearer {TOKEN}"}),
            {"headers": BEARER},
            {"AUTHORIZATION": TOKEN},
        ),
        (
            ".claude.json",
            bridge(
                "9696", "--transport", "sse-only", "--static-oauth-client-info", '{"client_id":"c"}'
            ),
            {
                "transport": "sse",
                "oauth": {"client_id": "c", "redirect_uri": "http://localhost:9696/oauth/callback"},
            },
            {},
        ),
    ],
)
def test_an_entry_becomes_a_table_and_comes_back(machine, file, entry, expected, secrets):
    path = machine.put(file, {"mcpServers": {"acme": entry}})
    machine.write(path)
    table = machine.config()["servers"]["acme"]
    kept = {
        name: (machine.dirs.config_dir / "secrets/acme" / name).read_text()
        if "file" in one
        else one
        for name, one in table.pop("secrets", {}).items()
    }
    table.pop("projects", None)
    assert (table, kept) == ({"url": URL, "profile": "acme"} | expected, secrets)
    rewritten = machine.entries(path)["acme"]
    assert rewritten.keys() - {"type", "env"} == {"command", "args"}
    assert rewritten.get("type", "stdio") == "stdio"
    assert TOKEN not in path.read_text() + machine.dirs.config.read_text()
    path.write_text(path.read_text() + "\n")  # so that the undo cannot just restore the backup
    machine.undo(path)
    assert machine.entries(path)["acme"] == entry


def test_codex_names_its_variables(machine):
    entry = f'url = "{URL}"\nbearer_token_env_var = "T"\n[mcp_servers.acme.http_headers]\nA = "b"\n'
    path = machine.put(".codex/config.toml", f"[mcp_servers.acme]\n{entry}")
    before = machine.entries(path)
    machine.write(path)
    table = machine.config()["servers"]["acme"]
    assert table["headers"] == {"A": "b", "Authorization": "Bearer {T}"}
    assert table["secrets"] == {"T": {"env": "T"}}
    assert machine.entries(path)["acme"].keys() == {"command", "args", "env", "env_vars"}
    path.write_text(path.read_text() + "\n")
    machine.undo(path)
    assert machine.entries(path) == before


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"type": "ws", "url": "wss://a.test"}, "only HTTP and SSE"),
        ({"url": "a.test/mcp"}, "starts with https://"),
        ({"url": URL, "headersHelper": "get-token"}, "`headersHelper`"),
        (bridge("--ignore-tool", "delete*"), "--ignore-tool"),
    ],
)
def test_what_cannot_be_taken_over_is_named(machine, entry, cause):
    plan = machine.make_plan(machine.put(".claude.json", {"mcpServers": {"acme": entry}}))
    assert cause in plan.failed["mcpServers", "acme"]


def test_a_url_that_the_host_denies_stays_out(machine):
    servers = {"acme": {"url": URL}, "other": {"url": "https://other.test/mcp"}}
    denied = [{"serverUrl": "https://*.acme.test/*"}]
    path = machine.put(".claude.json", {"mcpServers": servers, "deniedMcpServers": denied})
    assert [one.name for one in machine.make_plan(path).additions.values()] == ["other"]


@pytest.mark.slow
def test_added_and_imported_servers_work_or_say_how_to_log_in(own_daemon):
    daemon = own_daemon
    with McpMock() as mock, McpMock() as locked:
        mock.refuse = lambda one: one.headers["X-Api-Key"] != TOKEN and not one.reply(status=403)
        locked.refuse = lambda one: not one.reply(status=401)
        assert "HTTP 403" in daemon.cli("add", mock.mcp()).stderr
        added = daemon.cli("add", mock.mcp(), "--header", f"X-Api-Key: {TOKEN}")
        assert "remote: answers, with 1 tool" in added.stderr
        assert TOKEN not in added.stdout + daemon.dirs.config.read_text()

        servers = {
            "open": {"url": mock.mcp(), "headers": {"X-Api-Key": TOKEN}},
            "locked": {"url": locked.mcp()},
        }
        (path := daemon.home / ".claude.json").write_text(json.dumps({"mcpServers": servers}))
        imported = daemon.cli("import", "--write", "--no-ask")
        assert "run `sandboxd login locked --client claude-code`" in imported.stderr
        entry = json.loads(path.read_text())["mcpServers"]["open"]
        with Host(daemon, command=[entry["command"], *entry["args"]]) as host:
            assert text(host.call("act")) == "done"
