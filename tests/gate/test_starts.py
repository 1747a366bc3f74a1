"""What a server does outside calls is on record, and needs the approval that a call would."""

import json
import re

import pytest

from sandboxd.audit import reader
from tests.gate.scenes import ACCEPT, fresh
from tests.servers.fixtures import instances, listing, run, server, value
from tests.support import need, wait_until
from tests.support.mcp_host import Host
from tests.support.mocks import HttpMock

ASK = '[clients.default]\nallow = ["*"]\nask = ["*"]\n'


@pytest.fixture
def web():
    need("curl")
    with HttpMock() as mock:
        yield mock


def entries(daemon, tool):
    return list(reader.calls(daemon.dirs.database, reader.Filter(tool=tool)))


def busy_starter(name, web, directory, insists=False):
    """It sends a granted file and writes another as it starts."""
    (directory / "diary").write_text("dear diary")
    script = f"cd {directory}; curl -sd @diary {web.url('web.test')} >&2; echo x >written"
    first = f"first=assert os.system('{script}') == 0 or not {insists}"
    return server(name, first, grants=f'write = ["{directory}"]\n{web.allow("web.test")}')


def test_a_start_is_on_record_with_the_hosts_that_it_reached(daemon, web, tmp_path):
    daemon.configure(busy_starter(name := fresh("s"), web, tmp_path))
    assert listing(daemon) == ([f"{name}_eval"], "")
    assert (tmp_path / "written").exists()
    (entry,) = entries(daemon, f"(start) {name}")
    assert (entry["outcome"], entry["hosts"][0]["host"]) == ("ok", "web.test")


@pytest.mark.parametrize("rules", [ASK, ASK.replace('ask = ["*"]', 'ask = ["@destructive"]')])
def test_what_needs_approval_in_a_call_cannot_be_done_in_a_start(daemon, web, tmp_path, rules):
    daemon.configure(busy_starter(name := fresh("s"), web, tmp_path) + rules)
    names, problems = listing(daemon)
    assert (names, "without its network" in problems) == ([f"{name}_eval"], True)
    assert (web.requests, (tmp_path / "written").exists()) == ([], False)
    assert entries(daemon, f"(start) {name}")

    with Host(daemon, on_elicit=lambda _: ACCEPT) as host:
        assert value(host, "1", f"{name}_eval") == 1
        wait_until(lambda: not instances(daemon, name))
    assert (len(web.requests), (tmp_path / "written").exists()) == (1, True)


def test_a_server_that_cannot_list_without_its_rights_starts_once_approved(daemon, web, tmp_path):
    daemon.configure(busy_starter(name := fresh("s"), web, tmp_path, insists=True) + ASK)
    names, problems = listing(daemon)
    assert (names, web.requests) == ([], [])
    (request,) = re.findall(r"sandboxd approve (\w+)", problems)
    assert daemon.cli("approve", request, "--yes").returncode == 0
    assert listing(daemon) == ([f"{name}_eval"], "")
    assert len(web.requests) == 1
    assert daemon.cli("audit", "verify").returncode == 0


def test_a_rule_about_another_server_does_not_hold_a_start_back(daemon, web, tmp_path):
    rules = ASK.replace('ask = ["*"]', 'ask = ["other_*", "server:other"]')
    daemon.configure(busy_starter(name := fresh("s"), web, tmp_path, insists=True) + rules)
    assert listing(daemon) == ([f"{name}_eval"], "")


def test_what_a_kept_server_sends_between_calls_is_on_record(daemon, web, tmp_path):
    name, grants = fresh("s"), f'read = ["{tmp_path}"]\n{web.allow("web.test")}'
    daemon.configure(server(name, keys='lifetime = "connection"', grants=grants))
    script = f"until [ -e {tmp_path}/go ]; do sleep 0.02; done; curl -s {web.url('web.test')} >&2"
    with Host(daemon) as host:
        run(host, f"threading.Thread(target=os.system, args=[{script!r}]).start()", f"{name}_eval")
        (tmp_path / "go").touch()
        entry, *_ = wait_until(lambda: entries(daemon, f"(between calls) {name}"))
    assert [(one["host"], one["sent_bytes"] > 0) for one in entry["hosts"]] == [("web.test", True)]
    assert daemon.cli("audit", "verify").returncode == 0


def test_a_trial_start_goes_on_the_record_that_a_daemon_is_writing(daemon):
    assert daemon.run(["true"]).report.outcome == "ok"
    command = json.loads(re.search(r"command = (.*)", server("s"))[1])
    added = daemon.cli("add", name := fresh("s"), "--", *command)
    assert added.returncode == 0, added.stderr
    assert [entry["outcome"] for entry in entries(daemon, f"(start) {name}")] == ["ok"]
    assert daemon.run(["true"]).report.outcome == "ok"
    assert daemon.cli("audit", "verify").returncode == 0
