import json
import stat
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.admin.importing import importer, jsonc
from sandboxd.admin.importing.unsandboxed import unsandboxed
from sandboxd.base.errors import ConfigError, HostError, RequestError

TOKEN = "ghp_0123456789abcdefghij"
VS_CODE = f"""\
// keep: top
{{
  "inputs": [{{ "id": "key", "description": "The key", "password": true }}],
  "servers": {{
    /* keep: before */
    "my time": {{
      "type": "stdio", // keep: beside
      "command": "uvx",
      "args": [
        "mcp-server-time", // keep: within
      ],
      "env": {{ "TOKEN": "{TOKEN}", "KEY": "${{input:key}}", "PATH": "/opt/bin" }},
    }},
    "bare": {{ "command": "bare-server" }},
    "remote": {{ "url": "https://example.org//mcp/*" }},
  }},
}}
"""
CODEX = f"""\
model = "a-model"  # keep: top

[mcp_servers."my time"]
command = "uvx"  # keep: beside
args = [
  "mcp-server-time",  # keep: within
]
startup_timeout_sec = 20

[mcp_servers.remote]
url = "https://example.org/mcp"

[mcp_servers."my time".env]
# keep: before
TOKEN = "{TOKEN}"

[mcp_servers.bare]
command = "bare-server"
"""
SERVERS = {
    "my time": {"command": "uvx", "args": ["mcp-server-time"], "env": {"TOKEN": TOKEN}},
    "bare": {"command": "bare-server", "timeout": 5},
    "remote": {"httpUrl": "https://example.org/mcp"},
}
PLAIN = json.dumps({"theme": "dark", "mcpServers": SERVERS}, indent=2)
FILES = {
    ".config/Claude/claude_desktop_config.json": PLAIN,
    ".claude.json": json.dumps({"projects": {"/srv/app": {"mcpServers": SERVERS}}}),
    "app/.mcp.json": "\ufeff" + PLAIN,
    ".cursor/mcp.json": PLAIN.replace("\n", "\r\n"),
    "app/.vscode/mcp.json": VS_CODE,
    ".config/Code/User/settings.json": json.dumps({"mcp": {"servers": SERVERS}}),
    ".codex/config.toml": CODEX,
    "app/.codex/config.toml": "\ufeff" + CODEX.replace("\n", "\r\n"),
    ".gemini/settings.json": "// keep: top\n" + PLAIN,
}
OWN = '# mine\n[profiles.bare]  # taken\nread = ["/srv"]\n'


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("own_place", [False, True])
def test_an_import_keeps_the_rest_repeats_safely_and_undoes(machine, monkeypatch, name, own_place):
    if own_place:
        monkeypatch.setenv("SANDBOXD_HOME", str(machine.dirs.config_dir))
    path, config = machine.put(name, FILES[name]), machine.put(machine.dirs.config, OWN)
    original, before = path.read_bytes(), machine.entries(path)
    (found,) = unsandboxed(machine.home, machine.project)
    assert sorted(found.servers) == ["bare", "my time", "remote"]

    backup = machine.write(path)
    after, text = machine.entries(path), path.read_text()
    assert backup.read_bytes() == original
    assert list(after) == list(before)
    assert after["my time"]["args"][:3] == ["mcp", "--only", "my-time"]
    assert ("SANDBOXD_HOME" in after["bare"].get("env", {})) == own_place
    for server, entry in before.items():
        kept = entry.keys() - {"command", "args", "env", "url", "httpUrl"}
        assert {key: after[server][key] for key in kept} == {key: entry[key] for key in kept}
    assert text.count("keep: ") == FILES[name].count("keep: ")
    assert config.read_text().startswith(OWN)
    assert machine.config()["servers"]["bare"]["profile"] == "bare-2"
    secret = machine.dirs.config_dir / "secrets/my-time/TOKEN"
    assert (secret.read_text(), stat.S_IMODE(secret.stat().st_mode)) == (TOKEN, 0o600)
    assert TOKEN not in text + config.read_text()
    assert unsandboxed(machine.home, machine.project) == []

    written = config.read_text()
    assert machine.write(path) is None
    assert (path.read_text(), config.read_text()) == (text, written)

    machine.undo(path)
    assert (path.read_bytes(), config.read_text()) == (original, OWN)
    assert not secret.exists()
    with pytest.raises(RequestError, match="no import"):
        machine.undo(path)


def one_server(machine, name, command="server"):
    return machine.put(name, {"mcpServers": {"s": {"command": command}}})


def test_destructive_calls_ask_and_nameless_callers_lose_nothing(machine):
    path = one_server(machine, ".cursor/mcp.json")
    machine.write(path)
    assert machine.config()["clients"] == {
        "cursor": {"allow": ["server:s"], "ask": ["@destructive"]},
        "default": {"allow": ["*"], "deny": ["server:s"]},
    }
    assert machine.entries(path)["s"]["args"][-2:] == ["--client", "cursor"]
    machine.undo(path)
    machine.write(path, ask=False)
    assert machine.config()["clients"]["cursor"] == {"allow": ["server:s"]}


@pytest.mark.parametrize(
    "own",
    [
        '[clients.cursor]\nallow = ["*"]  # why\nrate = "5/s"\n\n[profiles.mine]\n',
        '[clients]\ncursor = { allow = ["@read_only"], rate = "5/s", deny = ["a"] }\n',
        'clients.cursor.allow = ["server:*"]\nclients.cursor.rate = "5/s"\n',
    ],
)
def test_the_users_own_client_gains_nothing_and_its_limits_hold(machine, own):
    config, path = machine.put(machine.dirs.config, own), one_server(machine, ".cursor/mcp.json")
    machine.write(path)
    clients = machine.config()["clients"]
    assert "server:s" in clients["cursor"]["deny"]
    assert (clients["cursor-2"]["allow"], clients["cursor-2"]["rate"]) == (["server:s"], "5/s")
    assert machine.entries(path)["s"]["args"][-2:] == ["--client", "cursor-2"]
    machine.undo(path)
    assert config.read_text() == own


def test_hosts_share_a_server_only_if_it_is_the_same(machine):
    paths = [one_server(machine, ".cursor/mcp.json"), one_server(machine, ".claude.json")]
    paths.append(one_server(machine, ".gemini/settings.json", "another"))
    for path in paths:
        machine.write(path)
    assert list(machine.config()["servers"]) == ["s", "s-gemini"]
    machine.undo(paths[0])
    assert list(machine.config()["servers"]) == ["s", "s-gemini"]
    assert "cursor" not in machine.config()["clients"]
    for path in paths[1:]:
        machine.undo(path)
    assert machine.config() == {}


def test_undoing_keeps_what_was_changed_since(machine):
    path = machine.put(".claude.json", PLAIN)
    machine.write(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"theme": "light"}))
    config = machine.dirs.config
    config.write_text(
        config.read_text().replace("[profiles.bare]", "[profiles.bare]\ncache = true")
    )
    said = machine.undo(path)
    assert json.loads(path.read_text())["theme"] == "light"
    assert machine.entries(path)["my time"] == SERVERS["my time"]
    assert machine.config() == {"profiles": {"bare": {"cache": True, "ask_network": True}}}
    assert any("[profiles.bare] stays" in line for line in said)


def test_a_linked_file_stays_a_link_and_keeps_its_mode(machine):
    real = one_server(machine, "dotfiles/claude.json")
    real.chmod(0o640)
    (link := machine.home / ".claude.json").symlink_to(real)
    machine.write(link)
    assert link.is_symlink()
    assert "--only" in real.read_text()
    assert stat.S_IMODE(real.stat().st_mode) == 0o640


@pytest.mark.parametrize("changed", ["host", "config"])
def test_a_file_that_changes_meanwhile_is_not_overwritten(machine, changed):
    path, editor = machine.put(".claude.json", PLAIN), machine.editor()
    plan = machine.make_plan(path, editor)
    if changed == "host":
        path.write_text(PLAIN.replace("bare-server", "other"))
    else:
        machine.put(machine.dirs.config, OWN)
    before = path.read_text(), machine.config()

    def write():
        with ExitStack() as undo:
            editor.write_secrets(undo, None)
            importer.apply(plan, editor, undo)

    with pytest.raises(HostError, match="changed meanwhile"):
        write()
    assert (path.read_text(), machine.config()) == before
    assert not (machine.dirs.config_dir / "secrets").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"mcpServers": {\n"a": {"command" "x"}}}', "not valid JSON: .* line 3"),
        ("[]", "must hold an object"),
        ("[" * 100_000, "nested too deeply"),
        (json.dumps({"mcpServers": dict.fromkeys(range(201))}), "limit of 200 servers"),
    ],
    ids=["syntax", "list", "deep", "many"],
)
def test_a_broken_file_is_named_with_its_cause(machine, text, cause):
    path = machine.put(".claude.json", text)
    with pytest.raises(ConfigError, match=cause):
        machine.make_plan(path)
    assert str(path) in unsandboxed(machine.home, None)[0].problem


TRICKY = st.text('/*,]}"\\\n a', max_size=6)


@given(TRICKY, TRICKY, st.sampled_from(["", ' // " , ]\n', "/* } */"]), st.sampled_from(["", ","]))
def test_only_the_named_members_change(name, word, comment, comma):
    name_, word_ = json.dumps(name), json.dumps(word)
    entry = f'{{{comment}"a": [{word_}{comma}{comment}], "b":{word_}{comma}}}'
    text = jsonc.update(f"{comment}{{{name_}:{entry}{comma}}}", [name], {"a": [1], "c": word})
    assert jsonc.loads(text) == {name: {"a": [1], "b": word, "c": word}}
    assert not comment or text.count(comment.strip()) == 3
