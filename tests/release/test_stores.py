"""What an earlier release stored opens whole. That release writes it here, and then we read it."""

import json
from types import SimpleNamespace

import grpc
import psutil
import pytest

from tests.cli.in_process import cli
from tests.daemon.wire import Wire
from tests.release.releases import lost
from tests.servers.fixtures import SCRIPT, server, value
from tests.support.daemon import Daemon
from tests.support.mcp_host import Host, report, text

CONFIG = """
[trust]
combination = "deny"

[clients.default]
allow = ["*"]
[clients.editor]
allow = ["pay"]

[profiles.cached]
cache = true

[tools.pay]
command = ["sh", "-c", "cat /proc/sys/kernel/random/uuid"]
arguments.order = { type = "integer" }
idempotency = { arguments = ["order"] }

[tools.read_mail]
command = ["true"]
labels = { private = true, untrusted = true }

[tools.send_mail]
command = ["true"]
labels = { sends = true }
"""
RANDOM = '{"command": "cat /proc/sys/kernel/random/uuid"}'
EDITS = "echo new >made; echo more >>edited; rm gone; ln -s edited link; mkdir d; echo deep >d/file"
LISTINGS = ["audit", "changes list", "pins list", "tokens list", "profile list"]


@pytest.fixture(scope="module")
def old(release):
    """What the release stored and said. Its daemon has stopped, and ours has started."""
    with Daemon() as daemon:

        def its_cli(*arguments):
            return release.cli(daemon, *arguments)

        def cli_json(*arguments):
            return json.loads(its_cli(arguments[0], "--json", *arguments[1:]))

        old = SimpleNamespace(daemon=daemon)
        notes = server("notes", keys="state = true")
        daemon.configure(CONFIG + notes + server("fickle"))
        for name in ("edited", "gone"):
            (daemon.project / name).write_text("old\n")

        with Host(daemon, command=[release.program, "mcp"]) as host:
            value(host, "write('/state/note', 'kept')", "notes_eval")
            value(host, "1", "fickle_eval")
            old.paid = host.call("pay", {"order": 1})
            old.read_mail = report(host.call("read_mail"))["call_id"]
        assert str(release.python.parent) in psutil.Process(daemon.pid).cmdline()[0]
        daemon.configure(CONFIG + notes + server("fickle", "first=DESCRIPTION = 'Changed.'"))
        old.keyed = cli_json("call", "--idempotency-key", "once", "run_shell", RANDOM)
        its_cli("run", "--profile", "cached", "--", "sh", "-c", "echo warm >$XDG_CACHE_HOME/file")
        edited = cli_json("run", "--profile", "project-review", "--", "sh", "-ec", EDITS)
        old.change_set = edited["report"]["call_id"]
        old.token, old.revoked = (
            json.loads(its_cli("tokens", "create", "editor", "--expires", "30d", "--json"))
            for _ in range(2)
        )
        its_cli("tokens", "revoke", old.revoked["id"])

        script = daemon.home / "server/main.py"
        old.host_file = daemon.home / ".cursor/mcp.json"
        entry = {
            "command": "/usr/bin/python3",
            "args": [str(script)],
            "env": {"API_TOKEN": "t0ken"},
        }
        old.host_text = json.dumps({"mcpServers": {"mine": entry}}, indent=3)
        for path, content in ((script, SCRIPT.read_text()), (old.host_file, old.host_text)):
            path.parent.mkdir()
            path.write_text(content)
        its_cli("import", old.host_file, "--write", "--no-ask")

        def listings(run):
            commands = [*LISTINGS, f"changes show {old.change_set}", "profile show cached"]
            said = {command: run(*command.split(), "--json") for command in commands}
            return {key: list(map(json.loads, lines.splitlines())) for key, lines in said.items()}

        old.listed = listings(its_cli)
        daemon.stop()
        old.head = json.loads(daemon.log().splitlines()[-1])["audit_head"]
        daemon.start()
        # Before any test adds to them.
        old.listed_now = listings(lambda *arguments: cli(daemon, *arguments).stdout)
        yield old


def test_every_listing_says_what_it_said(old):
    assert all(lines and all(lines) for lines in old.listed.values())
    assert lost(old.listed, old.listed_now) == []


def test_the_audit_record_goes_on_in_one_chain(old):
    call_id = old.daemon.run(["true"]).check().report.call_id
    assert call_id in cli(old.daemon, "audit", "--json").stdout
    assert cli(old.daemon, "audit", "verify", "--head", old.head).returncode == 0
    assert cli(old.daemon, "audit", "verify", "--head", "f" * 64).returncode == 1


def test_pins_pass_the_same_tool_and_hold_back_a_changed_one(old):
    changes = json.loads(cli(old.daemon, "pins", "diff", "--json").stdout)
    assert [change["server"] for change in changes] == ["fickle"]
    assert "Runs code." in json.dumps(changes)
    offered = {tool["name"] for tool in old.daemon.client().tools()}
    assert offered & {"notes_eval", "fickle_eval"} == {"notes_eval"}


def test_a_token_is_still_its_clients_and_a_revoked_one_stays_revoked(old):
    with Wire(old.daemon) as wire:
        wire.caller.token = old.token["token"]
        call_id = wire.call("pay", {"order": 2}).report.call_id
        wire.caller.token = old.revoked["token"]
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            wire.call("pay", {"order": 3})
    shown = json.loads(cli(old.daemon, "audit", "show", call_id, "--json").stdout)
    assert (shown["client"], shown["outcome"]) == ("editor", "ok")


def test_what_a_host_was_shown_is_remembered(old):
    with Host(old.daemon) as host:
        refused = report(host.call("send_mail"))
    assert refused["outcome"] == "denied"
    assert old.read_mail in refused["reason"]
    old.daemon.call("send_mail").check()  # from no host


def test_a_stored_result_answers_a_repeat(old):
    derived = old.daemon.call("pay", {"order": 1})
    given = old.daemon.call("run_shell", json.loads(RANDOM), idempotency_key="once")
    for first, repeat in ((old.paid, derived), (old.keyed, given)):
        assert (repeat.text, repeat.report.replay_of) == (text(first), report(first)["call_id"])


def test_a_change_set_applies(old):
    project = old.daemon.project
    assert sorted(path.name for path in project.iterdir()) == ["edited", "gone"]
    cli(old.daemon, "changes", "apply", old.change_set).check_returncode()
    files = {path.name: path.read_text() for path in project.rglob("*") if path.is_file()}
    assert files == {"made": "new\n", "file": "deep\n"} | dict.fromkeys(
        ["edited", "link"], "old\nmore\n"
    )
    assert (project / "link").is_symlink()


def test_a_servers_state_and_a_profiles_cache_are_there(old):
    assert value(old.daemon.client(), "read('/state/note')", "notes_eval") == "kept"
    assert old.daemon.sh("cat $XDG_CACHE_HOME/file", profile="cached").stdout == b"warm\n"


def test_an_imported_server_runs_and_the_import_can_be_undone(old):
    entry = json.loads(old.host_file.read_text())["mcpServers"]["mine"]
    assert entry["args"][0] == "mcp"
    with Host(old.daemon, *entry["args"][1:]) as host:
        assert value(host, "os.environ['API_TOKEN'].upper()", "eval") == "T0KEN"
    cli(old.daemon, "import", old.host_file, "--undo").check_returncode()
    assert old.host_file.read_text() == old.host_text
    assert "servers.mine" not in old.daemon.dirs.config.read_text()
