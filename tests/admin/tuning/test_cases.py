import json
import tomllib
from contextlib import closing

import pytest

from sandboxd.admin.tuning.cases import draft, read_cases
from sandboxd.audit.format import SERVER_ACTIVITY
from sandboxd.audit.writer import AuditWriter
from sandboxd.base.errors import ConfigError
from sandboxd.base.paths import Dirs
from tests.audit.records import record
from tests.cli.in_process import cli
from tests.support.daemon import Daemon

CONFIG = """
[profiles.p]
read = ["{project}/open"]
[tools.show]
command = ["cat", "--", "{path}"]
arguments = { path = { type = "string" }, unused = { default = 1 } }
profile = "p"
"""
CASES = """
[[cases]]
name = "reads"
tool = "show"
arguments = { path = "{project}/open" }
output = "hello"

[[cases]]
name = "is kept out"
tool = "show"
arguments = { path = "{project}/shut" }
outcome = "failed"
denials = ["file {project}/sh*"]

[[cases]]
name = "is offline"
command = ["curl", "-s", "http://a.test/"]
profile = "p"
outcome = "failed"
denials = ["network a.test"]

[[cases]]
name = "is unknown"
tool = "no_such_tool"
outcome = "denied"
"""


@pytest.fixture
def team(daemon, tmp_path):
    for name in ("open", "shut"):
        (tmp_path / name).write_text("hello")
    (tmp_path / "cases.toml").write_text(CASES)
    daemon.configure(CONFIG)

    def test(*words, **options):
        run = Daemon.cli if "--config" in words else cli  # that sets signal handlers
        return run(daemon, "profile", "test", "--run", *words, cwd=tmp_path, **options)

    return test


@pytest.mark.slow
def test_cases_pass_under_their_profile_and_fail_under_a_wider_one(team, daemon, tmp_path):
    passed = team("cases.toml")
    assert (passed.returncode, passed.stdout.splitlines()[-1]) == (0, "4 passed, 0 failed")

    (tmp_path / "wider.toml").write_text(CONFIG.replace("{project}/open", "{project}"))
    failed = team("cases.toml", "--config", "wider.toml", "--json")
    failures = {
        one["name"]: one["faults"] for one in json.loads(failed.stdout)["cases"] if one["faults"]
    }
    assert failed.returncode == 1
    assert list(failures) == ["is kept out"]
    assert failures["is kept out"][0] == "the outcome is ok, not failed"
    assert not list(daemon.dirs.state.glob("trial-*"))


def test_a_denial_that_is_not_expected_fails_a_case(team, tmp_path):
    (tmp_path / "cases.toml").write_text('[[cases]]\ncommand = ["sh", "-c", "curl a.test; true"]')
    result = team("cases.toml")
    assert (result.returncode, "there was a denial of network a.test" in result.stdout) == (1, True)


def test_cases_run_on_this_machine_whatever_the_address_says(team, tmp_path):
    (tmp_path / "cases.toml").write_text('[[cases]]\ncommand = ["true"]')
    done = team("cases.toml", env={"SANDBOXD_ADDRESS": "not an address"})
    assert done.stdout.endswith("1 passed, 0 failed\n"), done.stderr


@pytest.mark.parametrize("kind", ["prompt", "resource", "follow_up", "command"])
def test_only_what_a_case_can_repeat_is_drafted(kind):
    call = {"call_id": "1", "client": "", "tool": "t", "arguments": {}, "outcome": "ok"}
    calls = [call | {"denials": [], "kind": one} for one in (kind, "tool")]
    left_out, drafted = draft(calls, "/project")
    assert (left_out[0], drafted.split()[0]) == ("#", "[[cases]]")


def test_cases_drafted_from_the_audit_record_pass(team, daemon, tmp_path):
    with daemon.client(project=tmp_path) as client:
        for name in ("open", "open", "shut"):
            client.call("show", {"path": str(tmp_path / name), "unused": None})
        client.run(["curl", "-s", "a.test"], profile="p")
        client.run(["true"], env={"A": "secret"})
    assert team("drafted.toml", "--draft", "--limit", "5").returncode == 0
    text = (tmp_path / "drafted.toml").read_text()
    assert [one["outcome"] for one in tomllib.loads(text)["cases"]] == ["ok", "failed", "failed"]
    assert str(tmp_path) not in text
    assert "is left out: it had grants, variables or files" in text
    assert team("drafted.toml").stdout.endswith("3 passed, 0 failed\n")
    assert "exists" in team("drafted.toml", "--draft").stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cases: this key is required"),
        ("[[cases]]\n", "needs either `tool` or `command`"),
        (
            '[[cases]]\ntool = "a"\n[[cases]]\ntool = "b"\noutcom = "ok"',
            r":5: cases\[1\].outcom: .*'outcome'",
        ),
        ('[[cases]]\ntool = "a"\noutcome = "timout"', "did you mean 'timeout'"),
        ('[[cases]]\ntool = "a"\ndenials = ["a.test"]', "a kind and a target"),
        ('[[cases]]\ntool = "a"\nprofile = "p"', "goes with `command` only"),
        ('[[cases]]\ntool = "a"\narguments = "{"', "arguments: Expecting"),
    ],
)
def test_a_wrong_case_is_named(tmp_path, text, message):
    (tmp_path / "cases.toml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_cases(tmp_path / "cases.toml")


def test_what_a_server_does_outside_calls_is_not_drafted(own_daemon, tmp_path):
    (dirs := Dirs.under(own_daemon.sandboxd_home)).create()
    with closing(AuditWriter(dirs.database)) as audit:
        record(audit, "call", tool="git_status")
        for number, prefix in enumerate(SERVER_ACTIVITY):
            record(audit, f"activity-{number}", tool=f"{prefix} git")
    done = cli(own_daemon, "profile", "test", str(tmp_path / "cases.toml"), "--draft", "--limit=1")
    assert done.returncode == 0, done.stderr
    assert [case.tool for case in read_cases(tmp_path / "cases.toml")] == ["git_status"]
