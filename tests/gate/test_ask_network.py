"""With `ask_network`, a connection waits while the user answers."""

import json
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandboxd.config import saving
from sandboxd.config.ceiling import Ceiling
from sandboxd.config.document import Document
from sandboxd.policy.network import NetworkPolicy
from sandboxd.rpc.v1.trust_pb2 import AnswerApprovalRequest
from tests.gate.scenes import Person, fresh, server, service, tool
from tests.servers import fixtures
from tests.support import need, wait_until
from tests.support.mcp_host import LEGACY, MODERN, Host, report, text
from tests.support.mocks import HttpMock, public_address, write_authority


@pytest.fixture
def web():
    need("curl")
    with HttpMock(address=public_address(), port=80) as mock:
        yield mock


def asking(web, more=""):
    fixed = ", ".join(f'"{name}.test" = "{web.address}"' for name in "ab")
    return f"ask_network = true\nresolve = {{ {fixed} }}\n{more}\n"


def configure(daemon, web, more=""):
    daemon.configure(f'[tools.run_shell]\nprofile = "p"\n[profiles.p]  # mine\n{asking(web, more)}')


def fetch(host, name, options=""):
    return host.call("run_shell", {"command": f"curl -sS {options} http://{name}/"})


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
def test_each_answer_lasts_as_long_as_it_says(daemon, web, revision):
    configure(daemon, web)
    with Host(
        daemon, revision=revision, on_elicit=(person := Person("no", "once", "remember"))
    ) as host:
        assert ("did not allow" in text(fetch(host, "a.test")), web.requests) == (True, [])
        assert all("hello" in text(fetch(host, "a.test")) for _ in range(3))
        assert "connect to it by name" in text(fetch(host, "a.test", "-H 'Host: b.test'"))
    assert person.asked == ["sandboxd: allow this host to connect to a.test?"] * 3
    with Host(daemon, revision=revision, on_elicit=(person := Person("always"))) as host:
        assert all("hello" in text(fetch(host, "a.test")) for _ in range(2))
    assert not person.answers
    assert "# mine" in (saved := daemon.dirs.config.read_text())
    assert tomllib.loads(saved)["profiles"]["p"]["network"] == ["a.test"]


def test_a_name_that_waits_for_a_yes_looks_public_to_a_program_that_checks(daemon, web):
    configure(daemon, web)
    code = "import ipaddress, socket\n"
    code += "print(ipaddress.ip_address(socket.gethostbyname('a.test')).is_global)"
    assert daemon.run(["python3", "-c", code], profile="p").stdout == b"True\n"


def test_what_is_denied_raises_no_question(daemon, web):
    configure(daemon, web, 'deny_network = ["b.test"]')
    with Host(daemon, on_elicit=Person("once")) as host:
        assert "deny_network" in text(fetch(host, "b.test"))
        assert "hello" in text(fetch(host, "a.test"))


def test_a_connection_waits_for_the_terminal(daemon, web):
    configure(daemon, web, '[trust]\napproval_wait = "2m"')
    with ThreadPoolExecutor() as threads:
        running = threads.submit(daemon.cli, "run", "--profile", "p", "curl", "-sS", "a.test")
        (request,) = wait_until(
            lambda: [
                one
                for one in json.loads(daemon.cli("approvals", "--json").stdout)
                if one["action"] == "connect to a.test" and not one["can_remember"]
            ]
        )
        assert request["saves_to"] == "profiles.p.network"
        assert daemon.cli("approve", request["id"], "--always", "--yes").returncode == 0
    assert running.result().stdout == "hello\n"
    assert f"sandboxd approve {request['id']}" in running.result().stderr
    assert '"a.test"' in daemon.dirs.config.read_text()


def test_a_host_that_cannot_ask_repeats_the_call_and_keeps_earlier_answers(own_daemon, web):
    configure(own_daemon, web, '[trust]\napproval_wait = "10ms"')
    both = {"command": "curl -sS a.test && curl -sS b.test"}
    with Host(own_daemon.start()) as host:
        for _ in range(2):
            request = report(refused := host.call("run_shell", both))["approval_id"]
            assert f"sandboxd approve {request}" in text(refused)
            with service(own_daemon) as stub:
                stub.AnswerApproval(AnswerApprovalRequest(id=request, approve=True))
        assert text(host.call("run_shell", both)).count("hello") == 2


def test_a_token_goes_only_where_the_user_confirms_and_its_server_lives_on(daemon, tmp_path):
    (tmp_path / "token").write_text("the-real-token")
    name = fresh("s")
    with HttpMock(address=public_address(), port=443, tls=["a.test", "b.test"]) as web:
        secret = f'secrets.TOKEN = {{ file = "{tmp_path}/token", ask = true }}'
        grants = asking(web, f'authorities = ["{write_authority(tmp_path)}"]')
        daemon.configure(
            fixtures.server(name, keys=f'lifetime = "connection"\n{secret}', grants=grants)
        )
        person = Person("always", "always", "once", "no")

        def get(hostname):
            code = (
                "import os, urllib.request as u\nmemory['n'] = memory.get('n', 0) + 1\n"
                f"request = u.Request('https://{hostname}',None, {{'X-Key': os.environ['TOKEN']}})"
                "\ntry: u.urlopen(request)\nexcept u.HTTPError: pass"
                "\n[memory['n'], os.environ['TOKEN'][:9]]"
            )
            return fixtures.run(host, code, f"{name}_eval")

        with Host(daemon, on_elicit=person) as host:
            assert [json.loads(text(get("a.test"))) for _ in range(2)] == [
                [1, "sandboxd_"],
                [2, "sandboxd_"],
            ]
            assert "did not allow" in text(get("b.test"))
    assert [one.headers["X-Key"] for one in web.requests] == ["the-real-token"] * 2
    assert "send the secret TOKEN to b.test" in person.asked[-1]
    saved = tomllib.loads(daemon.dirs.config.read_text())
    assert saved["servers"][name]["secrets"]["TOKEN"]["hosts"] == ["a.test"]


def test_an_answer_stands_for_a_tool_until_its_definition_changes(daemon):
    name = fresh("db")
    rules = f'[trust]\nunpinned = ["{name}"]\n'
    rules += '[clients.default]\nallow = ["*"]\nask = ["@destructive", "*_drop"]\n'
    daemon.configure(rules + server(name, [tool("query"), tool("drop")]))
    for answer in ("remember", "always"):
        with Host(daemon, on_elicit=(person := Person(answer, answer, answer))) as host:
            for called in ("query", "query", "drop", "drop"):  # a rule that names it always asks
                assert not host.call(f"{name}_{called}").get("isError")
        assert not person.answers
    with Host(daemon, on_elicit=(person := Person("no"))) as host:
        assert not host.call(f"{name}_query").get("isError")
        daemon.configure(daemon.dirs.config.read_text().replace("Does a thing", "Does more"))
        assert "did not approve" in text(host.call(f"{name}_query"))


@pytest.mark.parametrize(
    ("grants", "internal", "refused"),
    [
        ('network = ["*.test"]', False, False),
        ('network = ["b.test"]', False, True),
        ('network = ["*"]', True, True),
        ('deny_network = ["a.test"]', False, True),
        ('requests."a.test" = ["GET /**"]', False, True),
        ("read = []", True, False),
    ],
)
def test_the_ceiling_bounds_each_host(grants, internal, refused):
    ceiling = Ceiling(Document(f"[grants]\n{grants}", "ceiling.toml"), "/home/me", str)
    policy = NetworkPolicy(asks=True).allowing("a.test", 443, internal=internal)
    assert bool(ceiling.network_refusal(policy)) is refused


@pytest.mark.parametrize(
    "before",
    [
        "",
        "\ufeff# mine\r\n[profiles.project]\r\nnetwork = [\r\n  'b.test', # why\r\n]\r\n",
        "[profiles.project.limits]\ntime = '1m'\n[daemon]\n[profiles.other]",
        "profiles.project.cache = false\n",
        "profiles = { other = { cache = true } }\n",
    ],
)
def test_saving_keeps_the_file_as_the_user_wrote_it(tmp_path, before):
    (path := tmp_path / "sandboxd.toml").write_bytes(before.encode())
    saving.save(path, [saving.Edit(("profiles", "project", "network"), "a.test")] * 2)
    after = path.read_bytes().decode()
    expected = tomllib.loads(before.removeprefix("\ufeff"))
    expected.setdefault("profiles", {}).setdefault("project", {}).setdefault("network", []).append(
        "a.test"
    )
    assert tomllib.loads(after.removeprefix("\ufeff")) == expected
    assert [after.count(mark) for mark in "#\ufeff"] == [before.count(mark) for mark in "#\ufeff"]


def test_another_port_is_asked_about_afterwards_and_open_for_the_repeat(daemon, web):
    configure(daemon, web)
    with Host(daemon, on_elicit=(person := Person("once", "no"))) as host, HttpMock() as local:
        said = [text(fetch(host, f"localhost:{local.port}")) for _ in range(3)]
    assert ("repeat the call" in said[0], "hello" in said[1], "did not allow" in said[2]) == (
        True,
    ) * 3
    assert (len(local.requests), f"connect to localhost:{local.port}" in person.asked[0]) == (
        1,
        True,
    )


def test_a_failed_connection_to_port_zero_raises_no_question(daemon, web):
    configure(daemon, web)
    result = daemon.call("run_shell", {"command": f"echo ran; : </dev/tcp/{web.address}/0"})
    assert (result.report.outcome, result.report.approval_id) == ("failed", None)
    assert "ran" in result.text
