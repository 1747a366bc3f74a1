"""`sandboxd setup`. tests/hosts/ has the real hosts read what it writes."""

import json
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.admin.importing import jsonc
from sandboxd.admin.importing.trials import Trials
from tests.cli.in_process import cli
from tests.servers.fixtures import SCRIPT
from tests.support.daemon import BIN
from tests.support.terminal import Screen

PATH = {"PATH": "/usr/bin:/bin"}  # with no host on it
SERVER = {"command": "/usr/bin/python3", "args": ["-IS", str(SCRIPT), "name=good"]}
FILES = {
    ".claude.json": '{"numStartups":3,"mcpServers":{}}',
    ".claude/settings.json": '{\r\n\t"permissions": {"deny": ["WebFetch"]}\r\n}\r\n',
    ".codex/config.toml": '\ufeffmodel = "m" # mine\r\n\r\n[features]\r\nother = true\r\n',
    ".gemini/settings.json": '// mine\n{\n  "theme": "dark", // too\n}\n',
    ".config/Code/User/mcp.json": "",
    ".config/Claude/claude_desktop_config.json": "{}",
}


def write(home, files):
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(text.encode())


def contents(home):
    return {
        str(p.relative_to(home)): p.read_bytes().decode() for p in home.rglob("*") if p.is_file()
    }


def read(path):
    text = path.read_text("utf-8-sig")
    return tomllib.loads(text) if path.suffix == ".toml" else jsonc.loads(text)


@pytest.fixture
def setup(own_daemon):
    def run(*options, status=0):
        done = cli(own_daemon, "setup", *options, env=PATH)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def test_each_host_gets_a_shell_only_once_confirmed_and_undo_restores_every_byte(own_daemon, setup):
    write(home := own_daemon.home, FILES)
    assert "terminal" in setup(status=1)
    assert contents(home) == FILES
    with Screen(own_daemon, f"{BIN}/sandboxd setup", PATH) as screen:
        screen.wait_for("Do this?")
        assert "mcpServers.sandboxd" in screen.text
        assert contents(home) == FILES
        screen.type("y\r")
        screen.wait_for("unconfined shell")
        screen.type("y\r")
        assert screen.exit_code() == 0
    words = ["mcp", "--keep", "--profile", "project-shell"]
    assert read(home / ".claude.json")["mcpServers"]["sandboxd"]["args"] == words
    assert read(home / ".claude/settings.json")["permissions"]["deny"] == ["WebFetch", "Bash"]
    assert read(home / ".codex/config.toml")["features"] == {"other": True, "shell_tool": False}
    editor = read(home / ".config/Code/User/mcp.json")["servers"]["sandboxd"]
    assert editor["args"] == [*words, "--project", "${workspaceFolder}"]
    assert '"dark", // too' in (home / ".gemini/settings.json").read_text()
    assert read(own_daemon.dirs.config)["profiles"]["project-shell"]["ask_network"]
    assert "Nothing was changed" in setup("--yes", "--disable-host-shell")
    setup("--undo")
    assert (contents(home), own_daemon.dirs.config.read_text()) == (FILES, "")


def test_undo_keeps_what_was_changed_since(own_daemon, setup):
    old = {"command": "/old/sandboxd", "args": ["mcp"]}
    write(
        home := own_daemon.home,
        FILES | {".claude.json": json.dumps({"mcpServers": {"sandboxd": old}})},
    )
    write(own_daemon.project, {".mcp.json": json.dumps({"mcpServers": {"sandboxd": old}})})
    assert ".mcp.json wins" in setup("--yes", "--disable-host-shell")
    claude, codex, gemini = (home / name for name in (".claude.json", *list(FILES)[2:4]))
    assert "--keep" in read(claude)["mcpServers"]["sandboxd"]["args"]
    claude.write_text(json.dumps(read(claude) | {"numStartups": 4}))
    codex.write_text(codex.read_text() + "\n[later]\nkey = 1\n")
    gemini.write_text(gemini.read_text().replace('"--keep"', '"--keep", "--publish", "3000"'))
    assert "changed since" in setup("--undo")
    assert read(claude) == {"mcpServers": {"sandboxd": old}, "numStartups": 4}
    assert read(codex) == {"model": "m", "features": {"other": True}, "later": {"key": 1}}
    assert "3000" in read(gemini)["mcpServers"]["sandboxd"]["args"]
    assert "run_shell_command" not in gemini.read_text()
    assert "project-shell" in read(own_daemon.dirs.config)["profiles"]


def test_a_broken_file_is_named_and_a_strict_config_gets_a_client(own_daemon, setup):
    write(own_daemon.home, {".claude.json": "{oops", ".gemini/settings.json": "{}"})
    own_daemon.configure('clients.other.allow = ["x"]\n')
    assert ".claude.json: is not valid JSON" in setup("--yes", status=1)
    entry = read(own_daemon.home / ".gemini/settings.json")["mcpServers"]["sandboxd"]
    assert entry["args"][-2:] == ["--client", "project-shell"]
    assert read(own_daemon.dirs.config)["clients"]["project-shell"]["run"]
    assert (own_daemon.home / ".claude.json").read_text() == "{oops"


@pytest.mark.slow
def test_servers_are_imported_and_one_that_does_not_start_is_left(own_daemon, setup):
    servers = {"good": SERVER, "bad": {"command": "/bin/false"}}
    write(own_daemon.home, files := {".claude.json": json.dumps({"mcpServers": servers}, indent=2)})
    done = own_daemon.cli("setup", "--yes", env=PATH)
    assert (done.returncode, "bad is left as it is" in done.stderr) == (1, True)
    entries = read(own_daemon.home / ".claude.json")["mcpServers"]
    assert (entries["good"]["args"][:3], entries["bad"]) == (
        ["mcp", "--only", "good"],
        servers["bad"],
    )
    assert Path(entries["sandboxd"]["command"]).exists()
    setup("--undo")
    assert (contents(own_daemon.home), read(own_daemon.dirs.config)) == (files, {})


def test_undo_goes_on_past_an_imported_file_that_is_gone(own_daemon, setup, monkeypatch):
    monkeypatch.setattr(Trials, "run", lambda _, names, project: dict.fromkeys(names, 1))
    write(own_daemon.home, files := {".claude.json": json.dumps({"mcpServers": {"a": SERVER}})})
    write(own_daemon.project, {".mcp.json": json.dumps({"mcpServers": {"b": {"command": "b"}}})})
    setup("--yes")
    assert read(own_daemon.dirs.config)["servers"].keys() == {"a", "b"}
    (own_daemon.project / ".mcp.json").unlink()
    assert ".mcp.json is gone" in setup("--undo")
    assert (contents(own_daemon.home), read(own_daemon.dirs.config)) == (files, {})


KEYS = st.sampled_from("abc")
OBJECTS = st.dictionaries(KEYS, st.dictionaries(KEYS, st.integers(0, 9) | st.just(["//", ","])))


@given(OBJECTS, KEYS, KEYS, st.sampled_from([None, 7, {"x": [1]}]), st.sampled_from([None, 2]))
def test_a_key_is_put_into_json_and_removed_around_comments(data, outer, inner, value, indent):
    if value is None and inner not in data.get(outer, {}):
        return
    text = json.dumps(data, indent=indent).replace("\n", " // note, }\n")
    changed = jsonc.put(text, (outer, inner), value)
    data.setdefault(outer, {})[inner] = value
    if value is None:
        del data[outer][inner]
    assert json.loads(changed.replace("// note, }", "")) == data
