"""`add` and `import` as a user runs them, with real servers."""

import json
import tomllib

import pytest

from sandboxd.admin.importing.trials import Trials
from tests.cli.in_process import cli
from tests.gate.scenes import fresh
from tests.servers.fixtures import SCRIPT
from tests.support.daemon import BIN
from tests.support.mcp_host import Host, report, text
from tests.support.toolbox import node_tool, tool

TOKEN = "ghp_0123456789abcdefghij"


def as_entry(command, **keys):
    return {"command": command[0], "args": command[1:], **keys}


@pytest.mark.slow
def test_a_hosts_servers_work_under_their_old_names_after_an_import(own_daemon):
    daemon, notes = own_daemon, own_daemon.home / "notes"
    notes.mkdir()
    (notes / "today").write_text("a note")
    servers = {
        "my files": as_entry(
            [*node_tool("mcp-server-filesystem"), str(notes)], env={"TOKEN": TOKEN}
        ),
        "broken": as_entry(["sh", "-c", "echo no luck >&2"]),
        "remote": {"url": "https://example.org/mcp", "disabled": True},
    }
    (path := daemon.home / ".claude.json").write_text(
        original := json.dumps({"mcpServers": servers})
    )

    preview = daemon.cli("import")
    assert 'write = ["~/notes"]' in preview.stdout
    assert "remote: left alone, as it is disabled" in preview.stdout
    assert TOKEN not in preview.stdout

    refused = daemon.cli("import", path, "--write")
    assert refused.returncode == 1
    assert "no luck" in refused.stderr
    assert "--skip broken" in refused.stderr
    assert json.loads(path.read_text())["mcpServers"]["broken"] == servers["broken"]
    assert daemon.cli("import", path, "--write", "--skip", "broken").returncode == 0
    entry = json.loads(path.read_text())["mcpServers"]["my files"]
    with Host(daemon, command=[entry["command"], *entry["args"]]) as host:
        read = host.call("read_text_file", {"path": str(notes / "today")})
        assert (text(read), report(read)["enforced"]["profile"]) == ("a note", "my-files")
        overwritten = host.call("write_file", {"path": str(notes / "today"), "content": ""})
        assert report(overwritten)["outcome"] == "approval_required"

    assert cli(daemon, "import", path, "--undo").returncode == 0
    assert path.read_text() == original


@pytest.mark.slow
def test_add_writes_a_server_only_once_it_has_started(own_daemon):
    daemon, server = own_daemon, tool("mcp-server-time")
    daemon.configure("# mine\n")
    assert "[servers.time]" in daemon.cli("add", "time", "--dry-run", "--", server).stdout
    assert daemon.cli("add", "time", "--", "false").returncode == 1
    assert daemon.dirs.config.read_text() == "# mine\n"

    added = daemon.cli("add", "time", "--read", ".", "--env", "TZ=UTC", "--", server)
    assert "with 2 tools" in added.stderr
    config = tomllib.loads(daemon.dirs.config.read_text())
    assert config["profiles"]["time"] == {"read": [str(daemon.project)]}
    assert "UTC" in daemon.call("time_get_current_time", {"timezone": "UTC"}).check().text
    assert "choose another name" in daemon.cli("add", "time", "--", "other").stderr


@pytest.mark.slow
def test_a_docker_run_entry_runs_in_a_container_with_its_mounts_and_token(own_daemon, engine):
    daemon = own_daemon
    daemon.configure(engine.config)
    (daemon.project / "server.py").write_text(SCRIPT.read_text())
    line = f"docker run -i --rm -e TOKEN -v .:/app:ro {engine.image} python3 /app/server.py name=s"
    entry = as_entry(line.split(), env={"TOKEN": TOKEN})
    (path := daemon.project / ".mcp.json").write_text(json.dumps({"mcpServers": {"s": entry}}))
    written = daemon.cli("import", path, "--write", "--no-ask")
    assert written.returncode == 0, written.stderr
    entry = json.loads(path.read_text())["mcpServers"]["s"]
    with Host(daemon, command=[entry["command"], *entry["args"]]) as host:
        result = host.call("eval", {"code": "os.environ['TOKEN'][:13]"})
    assert (text(result), report(result)["enforced"]["backend"]) == ('"ghp_sandboxd_"', "container")


@pytest.mark.slow
def test_a_server_without_a_recipe_keeps_its_home_and_working_directory(own_daemon):
    daemon = own_daemon
    (script := daemon.home / "server.py").write_text(SCRIPT.read_text())
    added = daemon.cli("add", "s", "--", "python3", script)
    assert added.returncode == 0, added.stderr
    files = "[__import__('os').path.expanduser('~/a'), 'b']"
    with Host(daemon) as host:
        host.call("s_eval", {"code": f"[write(name, 'kept') for name in {files}]"})
    with Host(daemon) as host:
        result = host.call("s_eval", {"code": f"[open(name).read() for name in {files}]"})
    assert text(result) == '["kept", "kept"]'
    assert cli(daemon, "check").returncode == 0


@pytest.mark.parametrize(
    ("config", "client", "options"),
    [
        ("", [], []),
        ("", [], ["--no-ask"]),
        ('[clients.cursor]\nallow = ["*"]\n', ["--client", "cursor"], []),
    ],
)
def test_an_import_adds_nothing_to_the_plain_entry(daemon, monkeypatch, config, client, options):
    monkeypatch.setattr(Trials, "run", lambda _, names, project: dict.fromkeys(names, 1))
    daemon.configure(config)
    (script := daemon.project / "server.py").write_text(SCRIPT.read_text())
    name, plain = fresh("s"), [str(BIN / "sandboxd"), "mcp", *client]
    servers = {"sandboxd": as_entry(plain), name: as_entry(["/usr/bin/python3", str(script)])}
    (daemon.home / ".cursor").mkdir()
    (path := daemon.home / ".cursor/mcp.json").write_text(json.dumps({"mcpServers": servers}))

    def offered(host):
        names = {one["name"] for one in host.tools()}
        return names, host.request("prompts/list"), host.request("resources/list")

    with Host(daemon, command=plain) as host:
        before = offered(host)
        assert cli(daemon, "import", path, "--write", *options).returncode == 0
        entries = json.loads(path.read_text())["mcpServers"]
        with Host(daemon, command=[entries[name]["command"], *entries[name]["args"]]) as own:
            assert "eval" in offered(own)[0]
        assert (entries["sandboxd"], offered(host)) == (servers["sandboxd"], before)
        assert cli(daemon, "import", path, "--undo").returncode == 0
        assert (daemon.dirs.config.read_text(), offered(host)) == (config, before)
