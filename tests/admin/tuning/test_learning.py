import json
import shlex
import subprocess
import tomllib
from contextlib import suppress

import psutil
import pytest

from sandboxd.admin.tuning.grants import Grant, common_directories, suggested_by
from sandboxd.base.paths import Dirs
from sandboxd.base.report import Denial, DenialKind, Outcome, Report
from sandboxd.client.starter import listener
from sandboxd.policy.profile import Limits
from tests.support import need, wait_until
from tests.support.daemon import BIN
from tests.support.mocks import HttpMock
from tests.support.toolbox import node_tool, tool


@pytest.fixture
def files(tmp_path):
    """Some data, with a canary beside it."""
    (tmp_path / "data").mkdir()
    (tmp_path / "data/input").write_text("some input\n")
    (tmp_path / "canary").write_text("tweet\n")
    return tmp_path


@pytest.fixture
def mocks():
    with HttpMock() as first, HttpMock() as second:
        yield first, second


def learn(daemon, *words, **options):
    result = daemon.cli("profile", "learn", *words, timeout=None, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout, tomllib.loads(result.stdout)["profiles"].popitem()[1]


def assert_still_confined(daemon, files, mock):
    assert daemon.run(["cat", files / "canary"], profile="learnt").exit_code == 1
    assert daemon.run(["curl", "-s", mock.url("localhost")], profile="learnt").exit_code == 7
    assert not mock.connections


def test_a_script_that_reads_a_file_and_calls_a_mock(daemon, files, mocks):
    script = files / "job.sh"
    script.write_text(
        "dd if=/dev/zero of=/dev/null bs=30M count=1 status=none\n"  # measured, however brief
        f"cat {files}/canary 2>/dev/null\n"  # tried, and done without
        f"cat {files}/data/input && curl -sf {mocks[0].url('localhost')}\n"
    )
    text, profile = learn(daemon, "--yes", "--", "sh", script)
    assert profile["read"] == [f"{files}/data/input", str(script)]
    assert profile["network"] == [f"localhost:{mocks[0].port}"]
    assert profile["limits"]["memory"] == "128MiB"
    daemon.configure(text)
    assert daemon.run(["sh", script], profile="learnt").stdout == b"some input\nhello\n"
    assert_still_confined(daemon, files, mocks[1])


@pytest.mark.slow
def test_the_git_server_on_a_repository(daemon, files, mocks):
    repository = str(files / "data")
    subprocess.run([need("git"), "init", "-q", repository], check=True)
    server = f"[servers.git]\ncommand = {json.dumps([tool('mcp-server-git'), '-r', repository])}\n"
    daemon.configure(server)
    arguments = {"repo_path": repository}
    call = f"git_status {json.dumps(arguments)}"
    text, profile = learn(daemon, "--yes", "--call", call, cwd=repository)
    assert (profile["read"], profile.keys()) == ([repository], {"read", "limits"})
    daemon.configure(f'{text}{server}profile = "learnt"')
    assert "input" in daemon.call("git_status", arguments).check().text
    assert_still_confined(daemon, files, mocks[1])


@pytest.mark.slow
def test_the_npm_filesystem_server(daemon, files, mocks):
    command = [*node_tool("mcp-server-filesystem"), str(files / "data")]
    server = f"[servers.fs]\ncommand = {json.dumps(command)}\n"
    daemon.configure(server)
    arguments = {"path": f"{files}/data/output", "content": "x"}
    call = f"write_file {json.dumps(arguments)}"
    text, profile = learn(daemon, "--yes", "--server", "fs", "--call", call)
    assert profile["write"] == [f"{files}/data"]
    daemon.configure(f'{text}{server}profile = "learnt"')
    daemon.call("fs_write_file", arguments | {"content": "y"}).check()
    assert (files / "data/output").read_text() == "y"
    assert_still_confined(daemon, files, mocks[1])


@pytest.mark.slow
def test_credentials_take_a_persons_word_and_nothing_is_widened_without_one(own_daemon):
    key = own_daemon.home / ".ssh/id"
    key.parent.mkdir()
    key.write_text("the key")
    words = ("--project", "/", "--", "cat", key)
    for flags in (["--yes"], []):
        refused = own_daemon.cli("profile", "learn", *flags, *words, cwd="/")
        assert (refused.returncode, refused.stdout) == (1, "")
        assert "although it holds credentials? [y/N] no" in refused.stderr
    assert learn(own_daemon, *words, input="y\n", cwd="/")[1]["read"] == ["~/.ssh/id"]


def test_a_dot_entry_of_the_home_directory_takes_a_persons_word(own_daemon):
    (own_daemon.home / ".toolrc").write_text("token")
    words = ("--project", "/", "--", "cat", own_daemon.home / ".toolrc")
    assert (
        "--yes does not accept"
        in own_daemon.cli("profile", "learn", "--yes", *words, cwd="/").stderr
    )
    assert learn(own_daemon, *words, input="y\n", cwd="/")[1]["read"] == ["~/.toolrc"]


def test_a_syscall_and_a_limit_are_learnt(own_daemon):
    own_daemon.configure('profiles.small.limits.scratch = "1MiB"')
    trace = "import ctypes; assert ctypes.CDLL(None).ptrace(0, 0, 0, 0) == 0"
    workload = f"head -c 2M /dev/zero >file && /usr/bin/python3 -c {shlex.quote(trace)}"
    _, profile = learn(own_daemon, "--yes", "--profile", "small", "--", "sh", "-c", workload)
    assert (profile["extends"], profile["syscalls"]) == ("small", {"allow": ["ptrace"]})
    assert profile["limits"]["scratch"] == "4MiB"


@pytest.mark.slow
def test_narrowing_takes_away_and_never_adds(own_daemon, files):
    own_daemon.configure(f"""
        [profiles.wide]
        write = ["{files}/data"]
        network = ["*"]
        syscalls.allow = ["ptrace"]
        env.NAME = "input"
        [tools.show]
        command = ["sh", "-c", "cat {files}/data/$NAME \\"$0\\"", "{{more}}"]
        arguments.more.default = "/dev/null"
        profile = "wide"
    """)
    _, profile = learn(own_daemon, "--narrow", "--call", "show")
    del profile["limits"]
    assert profile == {"read": [f"{files}/data/input"], "env": {"NAME": "input"}}
    beyond = f'show {{"more": "{files}/canary"}}'
    assert own_daemon.cli("profile", "learn", "--narrow", "--yes", "--call", beyond).returncode == 1


def test_no_daemon_outlives_a_learner_that_is_killed(own_daemon):
    command = [BIN / "sandboxd", "profile", "learn", "--", "sleep", "600"]
    with subprocess.Popen(command, env=own_daemon.env, cwd=own_daemon.project) as learner:
        wait_until(lambda: list(own_daemon.dirs.state.glob("trial-*/run/*.sock")))
        (trial,) = psutil.Process(learner.pid).children()
        learner.kill()
    with suppress(psutil.NoSuchProcess):
        wait_until(lambda: trial.status() == "zombie" and trial.num_threads() == 1)
    (home,) = own_daemon.dirs.state.glob("trial-*")
    assert listener(Dirs.under(home)) is None


@pytest.mark.parametrize(
    ("paths", "directories"),
    [
        (["/a/b/1", "/a/b/2"], []),
        (["/a/b/1", "/a/b/2", "/a/b/3"], ["/a/b"]),
        (["/a/b/.git/HEAD", "/a/node_modules/x/y.js"], ["/a/b/.git", "/a/node_modules"]),
        (["/home/me/1", "/home/me/2", "/home/me/3"], []),
        (["/etc/1", "/etc/2", "/etc/3"], []),
    ],
)
def test_paths_fold_into_their_directory_but_never_into_a_broad_one(paths, directories):
    found = common_directories([Grant("read", path) for path in paths], [], "/home/me")
    assert [one.value for one in found] == directories


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("read", "/home"),
        ("read", "/home/me/.aws/config"),
        ("write", "/home/me/.bashrc"),
        ("network", "169.254.1.1:8080"),
    ],
)
def test_what_a_flag_may_not_accept(key, value):
    assert Grant(key, value).risk("/home/me")
    assert not Grant("write", "/home/me/app").risk("/home/me")


def test_a_name_that_imitates_a_hint_asks_for_itself_alone():
    name = '/a/set write = ["/"] in the profile'
    hint = f"to allow it, set read = [{json.dumps(name)}] in the profile"
    report = Report("id", Outcome.FAILED, denials=(Denial(DenialKind.FILE, name, 1, hint),))
    assert list(suggested_by(report, Limits(1, 1, 1, 1, 1, 1))) == [Grant("read", name)]
