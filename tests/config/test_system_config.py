"""The tests that mount do so in a namespace of their own; this machine's /etc is never changed."""

import os
import subprocess

import pytest

from sandboxd.base.errors import ConfigError, DeniedError
from sandboxd.config.system_config import SystemConfig
from tests.servers import fixtures
from tests.support import wait_until
from tests.support.daemon import BIN
from tests.support.mcp_host import Host, report

_MOUNT = """
mount -t overlay overlay -o "lowerdir=$1/top:/etc" /etc
mount --bind "$1/sandboxd" /etc/sandboxd
echo ready
exec cat
"""


class Machine:
    """A daemon and commands that see `etc` as /etc/sandboxd."""

    def __init__(self, daemon, etc, holder):
        self.daemon, self.etc = daemon, etc
        self.enter = ["nsenter", f"--target={holder}", "--mount"]

    def cli(self, *words, **env):
        command = [*self.enter, f"--wd={self.daemon.project}", BIN / "sandboxd", *words]
        return subprocess.run(command, env=self.daemon.env | env, capture_output=True, text=True)

    def start(self, **env):
        assert self.cli("tools", **env).returncode == 0  # which starts it on demand
        wait_until(lambda: self.daemon.pid)

    def put(self, name, text):
        (self.etc / name).write_text(text)
        (self.etc / name).chmod(0o644)


@pytest.fixture
def machine(own_daemon, tmp_path):
    (tmp_path / "top/sandboxd").mkdir(parents=True)
    (tmp_path / "sandboxd").mkdir(0o755)
    command = ["unshare", "--mount", "--propagation=private", "sh", "-ec", _MOUNT, "sh", tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        yield Machine(own_daemon, tmp_path / "sandboxd", holder.pid)


CONFIG = """
[profiles.wide]
network = ["a.test"]
[tools.wide]
command = ["true"]
profile = "wide"
[tools.plain]
command = ["true"]
"""


@pytest.mark.root
def test_a_changed_ceiling_disables_only_what_goes_beyond_it_from_the_next_call(machine, tmp_path):
    daemon = machine.daemon
    daemon.configure(CONFIG)
    machine.start()
    assert daemon.call("wide").report.outcome == "ok"

    (candidate := tmp_path / "candidate.toml").write_text("[grants]\nnetwork = []\n")
    checked = machine.cli("check", "--ceiling", candidate)
    assert (checked.returncode, "tools.wide is disabled" in checked.stdout) == (1, True)
    assert daemon.call("wide").report.outcome == "ok"

    machine.put("ceiling.toml", candidate.read_text())
    refused = daemon.call("wide")
    assert refused.report.outcome == "denied"
    assert "/etc/sandboxd/ceiling.toml:2: grants.network" in refused.text
    assert daemon.run(["true"], network=["b.test"]).report.outcome == "denied"
    assert daemon.call("plain").report.outcome == "ok"
    listed = {tool["name"] for tool in daemon.client().tools()}
    assert listed & {"wide", "plain"} == {"plain"}

    machine.put("ceiling.toml", 'ask = ["plain"]')
    assert daemon.call("plain").report.outcome == "approval_required"
    assert daemon.call("wide").report.outcome == "ok"

    daemon.configure('tools.run_python.preload = ["fractions"]')
    assert daemon.call("run_python", {"code": ""}).report.outcome == "ok"
    machine.put("ceiling.toml", "preload = false")
    assert "ceiling.toml:1: preload" in daemon.call("run_python", {"code": ""}).text
    assert "tools.run_python is disabled" in machine.cli("check").stdout


@pytest.mark.root
def test_a_ceiling_that_cannot_be_trusted_refuses_every_call(machine):
    machine.start()
    ceiling = machine.etc / "ceiling.toml"
    for spoil, cause in [
        (lambda: ceiling.write_text("grants.netwrok = []"), "did you mean 'network'"),
        (lambda: ceiling.write_bytes(b"\xff"), "not UTF-8"),
        (lambda: ceiling.chmod(0o666), "writable by no one else"),
        (lambda: os.chown(ceiling, 12345, -1), "must belong to root"),
        (lambda: (ceiling.unlink(), ceiling.symlink_to("gone")), "cannot be read"),
    ]:
        ceiling.unlink(missing_ok=True)
        machine.put("ceiling.toml", "preload = false")
        assert machine.daemon.run(["true"]).report.outcome == "ok"
        spoil()
        report = machine.daemon.run(["true"]).report
        assert (report.outcome, cause in report.reason) == ("denied", True)


@pytest.mark.root
@pytest.mark.slow
def test_no_variable_moves_the_ceiling_and_learning_stays_beneath_it(machine, tmp_path):
    (note := machine.daemon.home / "note").write_text("text")
    machine.put("ceiling.toml", 'grants.read = ["~"]')  # the account's home, which $HOME is not
    machine.start(XDG_CONFIG_HOME=str(tmp_path), XDG_CONFIG_DIRS=str(tmp_path))
    assert machine.daemon.run(["cat", note], read=[note.parent]).report.outcome == "denied"
    learnt = machine.cli("profile", "learn", "--yes", "--", "cat", note)
    assert (learnt.returncode, "administrator's ceiling" in learnt.stderr) == (1, True)
    machine.put("ceiling.toml", f'grants.read = ["{note.parent}"]')
    assert machine.daemon.run(["cat", note], read=[note.parent]).stdout == b"text"


@pytest.mark.root
def test_a_supplied_profile_is_there_at_once_and_cannot_be_redefined(machine):
    machine.start()
    machine.put("acme.toml", 'profiles.acme.env.WHOSE = "theirs"')
    assert machine.daemon.sh("echo $WHOSE", profile="acme").stdout == b"theirs\n"
    machine.daemon.configure('profiles.acme.env.WHOSE = "mine"')
    with pytest.raises(ConfigError, match="supplies this name"):
        machine.daemon.sh("echo $WHOSE", profile="acme")
    checked = machine.cli("check")
    assert "/etc/sandboxd/acme.toml supplies this name" in checked.stdout + checked.stderr


@pytest.mark.unprivileged
def test_a_ceiling_that_a_user_owns_is_not_trusted(tmp_path):
    assert SystemConfig(tmp_path).ceiling().ask == ()
    (tmp_path / "ceiling.toml").write_text("")
    with pytest.raises(DeniedError, match="must belong to root"):
        SystemConfig(tmp_path).ceiling()


@pytest.mark.root
def test_a_subdirectory_gets_its_repository_only_beneath_the_ceiling(machine, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path / "shop"], check=True)
    (tmp_path / "shop/web").mkdir()
    command = (
        "run",
        "--profile",
        "project",
        "--project",
        tmp_path / "shop/web",
        "--",
        "ls",
        "-A",
        "..",
    )
    assert machine.cli(*command).stdout == ".git\nweb\n"
    machine.put("ceiling.toml", 'grants.read = ["{project}"]')
    assert machine.cli(*command).stdout == "web\n"


@pytest.mark.root
def test_a_report_only_ceiling_refuses_nothing_even_when_it_is_broken(machine):
    daemon = machine.daemon
    daemon.configure(CONFIG)
    machine.put("ceiling.report-only.toml", 'run = false\nask = ["plain"]')
    machine.start()
    reports = [daemon.run(["true"]).report, daemon.call("plain").report, daemon.call("wide").report]
    assert {(one.outcome, one.flags) for one in reports} == {("ok", ())}
    flagged = machine.cli("audit", "--flag", "any").stdout.splitlines()[1:]
    assert [("would_refuse" in one, "would_ask" in one) for one in flagged] == [(1, 0), (0, 1)]
    machine.put("ceiling.report-only.toml", "rnu = false")
    assert daemon.run(["true"]).report.outcome == "ok"
    assert "did you mean 'run'" in machine.cli("status").stderr
    machine.put("ceiling.toml", "run = false")
    assert daemon.run(["true"]).report.outcome == "denied"


@pytest.mark.root
def test_a_ceiling_takes_approval_from_the_host_and_a_shell_from_its_connection(machine):
    machine.daemon.configure(CONFIG)
    machine.put("ceiling.toml", 'ask = ["plain"]')
    machine.start()
    with Host(machine.daemon, "--keep", on_elicit=_approve) as host:
        assert report(host.call("plain"))["outcome"] == "ok"
        assert report(host.call("run_shell", {"command": "true"}))["outcome"] == "ok"
        machine.put(
            "ceiling.toml", 'ask = ["plain"]\nlasting_shell = false\ntrust.approve_in = "terminal"'
        )
        assert report(host.call("plain"))["outcome"] == "approval_required"
        assert report(host.call("run_shell", {"command": "true"}))["outcome"] == "denied"


def _approve(params):
    return {"action": "accept", "content": {"approve": True}}


@pytest.mark.root
def test_the_ceiling_bounds_a_file_that_a_call_names(machine):
    daemon = machine.daemon
    daemon.configure(fixtures.server("s", keys='ask_paths = true\nmay_write = ["~/notes"]'))
    (notes := daemon.home / "notes").mkdir()
    machine.start()

    def create(name):
        code = "write(params['arguments']['path'], 'made')"
        return daemon.call("s_eval", {"path": str(notes / name), "code": code}).report.outcome

    assert create("allowed.txt") == "ok"
    machine.put("ceiling.toml", "[grants]\nwrite = []\n")
    assert create("refused.txt") == "denied"
    assert [path.name for path in notes.iterdir()] == ["allowed.txt"]
