"""A server that its host has switched off is left alone, and the one beside it is imported."""

import json
import re
import sqlite3
from contextlib import closing

import pytest

SERVERS = {"off": {"command": "a"}, "on": {"command": "b"}}
CODEX = '[mcp_servers.off]\ncommand = "a"\n[mcp_servers.on]\ncommand = "b"\n'
GEMINI = ".gemini/settings.json"


def imported(machine, path):
    plan = machine.make_plan(path)
    assert not plan.failed
    return [location[-1] for location in plan.additions]


@pytest.mark.parametrize(
    ("file", "settings", "content"),
    [
        (".claude.json", ".claude.json", {"projects": {"APP": {"disabledMcpServers": ["off"]}}}),
        (
            "app/.mcp.json",
            ".claude.json",
            {"projects": {"APP": {"disabledMcpjsonServers": ["off"]}}},
        ),
        ("app/.mcp.json", "app/.claude/settings.local.json", {"disabledMcpjsonServers": ["off"]}),
        ("app/.mcp.json", ".claude/settings.json", {"deniedMcpServers": [{"serverName": "off"}]}),
        (
            ".claude.json",
            ".claude/settings.json",
            {"allowedMcpServers": [{"serverCommand": ["b"]}]},
        ),
        (GEMINI, GEMINI, {"mcp": {"excluded": ["off"]}}),
        (GEMINI, f"app/{GEMINI}", {"mcp": {"allowed": ["on"]}}),
        (f"app/{GEMINI}", GEMINI, {"excludeMCPServers": ["off"]}),
        (GEMINI, ".gemini/mcp-server-enablement.json", {"off": {"enabled": False}}),
        ("app/.cursor/mcp.json", ".cursor/projects/FOLDER/mcp-disabled.json", ["off"]),
        ("copy.json", "copy.json", {"mcp": {"excluded": ["off"]}}),
    ],
)
def test_a_hosts_settings_disable_a_server(machine, monkeypatch, file, settings, content):
    monkeypatch.chdir(machine.project)
    path = machine.put(file, {"mcpServers": SERVERS})
    assert imported(machine, path) == ["off", "on"]
    content = content | {"mcpServers": SERVERS} if file == settings else content
    folder = re.sub(r"[\W_]+", "-", str(machine.project)).strip("-")
    text = json.dumps(content).replace('"APP"', f'"{machine.project}"')
    machine.put(settings.replace("FOLDER", folder), text)
    assert imported(machine, path) == ["on"]


def test_codex_merges_its_files(machine):
    machine.put(".codex/config.toml", "[mcp_servers.off]\nenabled = false\n")
    assert imported(machine, machine.put("app/.codex/config.toml", CODEX)) == ["on"]


@pytest.mark.parametrize(
    ("file", "folder", "key", "value"),
    [
        (".cursor/mcp.json", "Cursor", "cursor/disabledGlobalMcpServers", ["user-off"]),
        ("app/.cursor/mcp.json", "Cursor", "cursor/disabledMcpServers", ["project-0-app-off"]),
        (
            ".config/Code/User/mcp.json",
            "Code",
            "mcp.enablement",
            [["mcp.config.usrlocal.off", False]],
        ),
        ("app/.vscode/mcp.json", "Code", "mcp.enablement", [["mcp.config.ws0.off", False]]),
    ],
)
def test_an_editors_toggle_disables_a_server(machine, file, folder, key, value):
    storage = "workspaceStorage/1" if file.startswith("app") else "globalStorage"
    about = {"folder": machine.project.as_uri()}
    beside = machine.put(f".config/{folder}/User/{storage}/workspace.json", about)
    with closing(sqlite3.connect(beside.with_name("state.vscdb"))) as database, database:
        database.execute("CREATE TABLE ItemTable (key, value)")
        database.execute("INSERT INTO ItemTable VALUES (?, ?)", [key, json.dumps(value)])
    assert imported(machine, machine.put(file, {"mcpServers": SERVERS})) == ["on"]


def test_settings_that_cannot_be_read_stop_the_import(machine):
    machine.put(".claude/settings.json", "{")
    plan = machine.make_plan(machine.put("app/.mcp.json", {"mcpServers": SERVERS}))
    assert not plan.additions
    assert "settings.json: is not valid JSON" in plan.failed["mcpServers", "on"]
