"""Each host's files are found, read in its own form, rewritten in that form, and given back."""

import json

import pytest

from sandboxd.admin.importing import hosts
from sandboxd.admin.setup import hosts as installed
from sandboxd.admin.setup.plan import make_plan
from sandboxd.admin.setup.record import Setup
from tests.servers.fixtures import SCRIPT
from tests.support.daemon import Daemon
from tests.support.mcp_host import Host, text

USUAL = {"command": "notes", "args": ["-v"], "env": {"MODE": "x"}}
OPENCODE = {"type": "local", "command": ["notes", "-v"], "environment": {"MODE": "x"}}
CLINE = "globalStorage/saoudrizwan.claude-dev/settings/cline_mcp_settings.json"
FILES = [
    ("windsurf", ".codeium/windsurf/mcp_config.json", "mcpServers", USUAL),
    ("zed", ".config/zed/settings.json", "context_servers", USUAL | {"source": "custom"}),
    (
        "zed",
        "app/.zed/settings.json",
        "context_servers",
        {"command": {"path": "notes", "args": ["-v"], "env": {"MODE": "x"}}, "settings": {}},
    ),
    ("cline", f".config/Code/User/{CLINE}", "mcpServers", USUAL | {"autoApprove": ["a"]}),
    (
        "cline",
        ".cline/data/settings/cline_mcp_settings.json",
        "mcpServers",
        {"transport": {"type": "stdio", **USUAL}},
    ),
    ("opencode", ".config/opencode/opencode.jsonc", "mcp", OPENCODE),
    ("opencode", "app/opencode.json", "mcp", OPENCODE),
    ("copilot", ".copilot/mcp-config.json", "mcpServers", USUAL | {"tools": ["*"]}),
    ("vscode", ".config/Code - OSS/User/profiles/-1a2b/mcp.json", "servers", USUAL),
    ("vscode", ".vscode-server/data/User/mcp.json", "servers", USUAL),
    ("gemini", ".gemini/extensions/notes/gemini-extension.json", "mcpServers", USUAL),
]


@pytest.mark.parametrize(("client", "name", "section", "entry"), FILES)
def test_a_host_keeps_the_form_of_its_entry(machine, client, name, section, entry):
    path = machine.put(name, {section: {"n": entry}})
    assert hosts.find(machine.home, machine.project) == [path]
    machine.write(path)
    server = machine.config()["servers"]["n"]
    assert (server["command"], server["env"]) == (["notes", "-v"], {"MODE": "x"})
    assert ("projects" in server) == name.startswith("app/")
    assert machine.entries(path)["n"]["args"][:5] == ["mcp", "--only", "n", "--client", client]
    rewritten = json.loads(path.read_text())[section]["n"]
    assert {k: type(v) for k, v in rewritten.items()} == {k: type(v) for k, v in entry.items()}
    assert not machine.make_plan(path).changes
    path.write_text(path.read_text() + "\n")  # so that the backup cannot simply be copied back
    machine.undo(path)
    assert json.loads(path.read_text()) == {section: {"n": entry}}


def test_a_remote_entry_of_opencode_becomes_a_local_one_and_back(machine):
    entry = {"type": "remote", "url": "https://127.0.0.1:1/mcp"}
    machine.write(path := machine.put("app/opencode.json", {"mcp": {"n": entry}}))
    rewritten = json.loads(path.read_text())["mcp"]["n"]
    assert (rewritten["type"], rewritten["command"][1]) == ("local", "mcp")
    path.write_text(path.read_text() + "\n")
    machine.undo(path)
    assert json.loads(path.read_text())["mcp"]["n"] == entry


def test_setup_gives_each_host_a_shell_in_its_own_form_once(machine, monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")
    paths = [machine.put(name, {}) for _, name, *_ in FILES[:-1] if not name.startswith("app/")]

    def plan():
        return make_plan(installed.find(machine.home), machine.dirs, machine.home, None, ())

    Setup(machine.dirs, machine.home).apply(plan().edits)
    assert all("--keep" in machine.entries(path)["sandboxd"]["args"] for path in paths)
    opencode = json.loads((machine.home / ".config/opencode/opencode.jsonc").read_text())
    assert opencode["mcp"]["sandboxd"].keys() == {"type", "command", "timeout"}
    assert not plan().edits


@pytest.mark.parametrize(
    ("variable", "name", "host"),
    [
        ("CLAUDE_CONFIG_DIR", ".claude.json", hosts.CLAUDE_CODE),
        ("CODEX_HOME", "config.toml", hosts.CODEX),
        ("GEMINI_CLI_HOME", ".gemini/settings.json", hosts.GEMINI),
        ("COPILOT_HOME", "mcp-config.json", hosts.COPILOT),
        ("XDG_CONFIG_HOME", "zed/settings.json", hosts.ZED),
    ],
)
def test_a_variable_moves_a_hosts_files(machine, monkeypatch, variable, name, host):
    path = machine.put(f"moved/{name}", "")
    assert not hosts.find(machine.home, None)
    monkeypatch.setenv(variable, str(machine.home / "moved"))
    assert hosts.find(machine.home, None) == [path]
    assert hosts.identify(path, machine.home) == (host, None)


def test_a_gemini_extension_has_its_own_variables_and_can_be_disabled(machine):
    script = machine.put(".gemini/extensions/e/server.js", "")
    machine.put(".gemini/extensions/e/.env", "REGION=north")
    entry = {"command": "node", "args": ["${extensionPath}${/}server.js", "${REGION}"]}
    manifest = {"name": "e", "mcpServers": {"n": entry}}
    path = machine.put(".gemini/extensions/e/gemini-extension.json", manifest)
    (addition,) = machine.make_plan(path).additions.values()
    assert addition.tables["servers"]["n"]["command"] == ["node", str(script), "north"]
    machine.put(".gemini/extensions/extension-enablement.json", {"e": {"overrides": ["!/*"]}})
    assert not machine.make_plan(path).additions


def test_a_server_that_hosts_share_is_one_entry_whatever_they_call_it(machine, monkeypatch):
    monkeypatch.setenv("CRM_TOKEN", "crm_0123456789abcdefghij")
    codex = '[mcp_servers.sales]\ncommand = "crm"\nenv_vars = [{ name = "CRM_TOKEN" }]'
    entry = {"command": "crm", "env": {"CRM_TOKEN": "$CRM_TOKEN"}}
    other = {"command": "crm", "args": ["--test"]}
    machine.write(first := machine.put(".codex/config.toml", codex))
    gemini = machine.put(".gemini/settings.json", {"mcpServers": {"crm": entry, "test": other}})
    machine.write(gemini)
    assert list(machine.config()["servers"]) == ["sales", "test"]
    machine.undo(first)
    assert "server:sales" in machine.config()["clients"]["gemini"]["allow"]
    assert "sales" in machine.config()["servers"]


@pytest.mark.slow
def test_an_inherited_token_reaches_a_daemon_without_it_and_check_has_no_warning():
    many = "tools=eval," + ",".join(f"tool_{letter}" for letter in "abcdefghjkmnpqrs")
    entry = {"command": "python3", "args": [str(SCRIPT), many], "env": {"DB_PASSWORD": "$SECRET"}}
    with Daemon() as daemon:
        daemon.start()
        (path := daemon.home / ".gemini/settings.json").parent.mkdir()
        path.write_text(json.dumps({"mcpServers": {"a": entry, "b": entry}}))
        done = daemon.cli("import", "--write", "--no-ask", env={"SECRET": "hunter2hunter2"})
        assert done.returncode == 0, done.stderr
        new = json.loads(path.read_text())["mcpServers"]["a"]
        assert new["env"]["SECRET"] == "${SECRET}"
        with Host(daemon, *new["args"][1:], env=new["env"]) as host:
            assert "without that variable" in json.dumps(host.call("eval"))
        with Host(daemon, *new["args"][1:], env=new["env"] | {"SECRET": "hunter2hunter2"}) as host:
            assert text(host.call("eval", {"code": "len(os.environ['DB_PASSWORD'])"})) == "14"
        assert not any(
            b"hunter2" in f.read_bytes() for f in daemon.sandboxd_home.rglob("*") if f.is_file()
        )
        checked = daemon.cli("check", "--strict")
        assert checked.returncode == 0, checked.stdout
        assert "0 errors, 0 warnings" in checked.stdout
