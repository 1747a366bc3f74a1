import json
import os
from contextlib import closing
from dataclasses import replace

import pytest

from sandboxd.admin.tuning.candidate import Candidate
from sandboxd.admin.tuning.replay import Replay
from sandboxd.audit.reader import Filter
from sandboxd.audit.writer import AuditWriter
from sandboxd.base.report import Denial, DenialKind, Enforced, Flag, Outcome, Report, Usage
from sandboxd.config.ceiling import Ceiling
from sandboxd.config.config import parse
from sandboxd.config.document import Document
from sandboxd.policy import advice
from tests.audit.records import intent
from tests.cli.in_process import cli

HOME = "/home/user"
CONFIG = """
[servers.s]
command = ["s"]
profile = "p"
ask_paths = true
[profiles.p]
network = ["a.test"]
read = ["/data"]
"""
ALL = '[clients.default]\nallow = ["*"]\n'


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    path = tmp_path_factory.mktemp("replay") / "sandboxd.db"
    own = {"policy": "x", "kind": "tool", "server": "s", "read_only": True, "destructive": False}
    refused = Denial(DenialKind.NETWORK, "b.test:443", 1, advice.add_hostname("network", "b.test"))
    with closing(AuditWriter(path)) as audit:

        def add(name, facts=own, arguments=None, hosts=(), **report):
            call = intent(name, "", f"s_{name}", arguments)
            audit.begun(replace(call, profile="p", facts=facts))
            audit.ended(Report(name, Outcome.OK, **report), hosts)

        add("fetch", hosts=[{"host": "a.test", "port": 443}])
        add("blocked", denials=(refused,))
        add("big", usage=Usage(peak_memory_bytes=300 << 20))
        add("pay", own | {"read_only": False, "destructive": True}, {"n": 50, "pin": "[sensitive]"})
        add("flagged", flags=(Flag("dangerous_combination", "m", ()),))
        add("named", own | {"added": {"read": ["/srv/x"]}})
        add("weak", enforced=Enforced("landlock", "p", ()))
        add("old", {})
    return path


def rule(key, argument):
    return f'{ALL}{key} = [{{ tool = "s_pay", argument = "{argument}", above = 10 }}]'


@pytest.mark.parametrize(
    ("config", "ceiling", "expected"),
    [
        (CONFIG, "", {}),
        (CONFIG.replace('"a.test"', '"b.test"'), "", {"fetch": "deny", "blocked": "allow"}),
        (
            CONFIG.replace('network = ["a.test"]', "ask_network = true"),
            "",
            {"fetch": "ask", "blocked": "ask"},
        ),
        (CONFIG.replace('"a.test"', '"@registries"'), "", {"fetch": "unknown"}),
        (CONFIG + 'limits.memory = "100MiB"', "", {"big": "deny"}),
        (CONFIG.replace("ask_paths = true", ""), "", {"named": "deny"}),
        (CONFIG + rule("deny", "n"), "", {"pay": "deny"}),
        (CONFIG + rule("ask", "pin"), "", {"pay": "unknown"}),
        (CONFIG + ALL + 'rate = "7/1d"', "", {"old": "deny"}),
        (CONFIG, 'ask = ["@destructive"]', {"pay": "ask", "old": "unknown"}),
        (CONFIG, 'trust.combination = "deny"', {"flagged": "deny"}),
        (CONFIG, 'backends = ["process"]', {"weak": "deny"}),
        (CONFIG, 'grants.read = ["/data"]', {"named": "deny"}),
        (CONFIG, "servers = []", "deny"),
        ("", "", "deny"),
        (CONFIG.replace('read = ["/data"]', ""), "", "unknown"),
    ],
)
def test_replay_names_the_calls_that_would_be_decided_differently(
    record, config, ceiling, expected
):
    bound = Ceiling(Document(ceiling, "ceiling.toml"), HOME, os.path.realpath)
    candidate = Candidate(parse(config, "new.toml"), bound, parse(CONFIG, "old.toml"), HOME)
    replay = Replay(candidate, [record], Filter(), HOME)
    found = {call_id: one.after for call_id, one in replay}
    assert replay.calls == 8
    assert found == expected if isinstance(expected, dict) else [*found.values()] == [expected] * 8


@pytest.mark.parametrize(
    ("grant", "after"),
    [('read = ["/data"]', []), ('read = ["/data", "/data/.env"]', ["allow"])],
)
def test_a_hidden_secret_stays_refused_until_it_is_named(tmp_path, grant, after):
    hint = f"it is hidden; to allow it, {advice.set_list('read', '/data/.env')}"
    refused = Denial(DenialKind.FILE, "/data/.env", 1, hint)
    with closing(AuditWriter(path := tmp_path / "sandboxd.db")) as audit:
        audit.begun(replace(intent("1", "", "s_cat", None), profile="p"))
        audit.ended(Report("1", Outcome.FAILED, denials=(refused,)), ())
    config = parse(CONFIG.replace('read = ["/data"]', grant), "new.toml")
    bound = Ceiling(Document("", "ceiling.toml"), HOME, os.path.realpath)
    replay = Replay(Candidate(config, bound, None, HOME), [path], Filter(), HOME)
    assert [one.after for _, one in replay] == after


def test_replay_runs_nothing_and_real_calls_take_a_flag(own_daemon, tmp_path):
    config = f"""
        [profiles.p]
        write = ["{own_daemon.project}"]
        [tools.mark]
        command = ["touch", "{own_daemon.project}/mark"]
        profile = "p"
        [tools.off]
        command = ["true"]
        [clients.default]
        allow = ["mark"]
    """
    own_daemon.configure(config)
    own_daemon.start()
    own_daemon.call("mark")
    own_daemon.run(["true"], network=["a.test"])
    assert cli(own_daemon, "call", "off").returncode == 1
    own_daemon.stop()
    (own_daemon.project / "mark").unlink()
    same = cli(own_daemon, "profile", "replay")
    assert (
        same.returncode,
        "Of 3 calls, 0 would be decided differently, and for 0" in same.stdout,
    ) == (0, True)

    (new := tmp_path / "new.toml").write_text(config.replace('["mark"]', '["off"]'))
    (ceiling := tmp_path / "ceiling.toml").write_text("\ufeffgrants.network = []\r\n")
    (copy := tmp_path / "calls.jsonl").write_text(cli(own_daemon, "audit", "--json").stdout)
    done = cli(
        own_daemon, "profile", "replay", copy, "--config", new, "--ceiling", ceiling, "--json"
    )
    found = {one["tool"]: one["after"] for one in json.loads(done.stdout)["groups"]}
    assert (done.returncode, found) == (1, {"mark": "deny", "(run)": "deny", "off": "allow"})

    (cases := tmp_path / "cases.toml").write_text('[[cases]]\ntool = "mark"')
    assert "add --run" in cli(own_daemon, "profile", "test", cases).stderr
    assert (own_daemon.pid, list(own_daemon.project.iterdir())) == (None, [])
