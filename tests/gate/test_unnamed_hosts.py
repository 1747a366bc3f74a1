"""After private data, a host that only a wildcard allows needs a yes, once for each name."""

import pytest

from tests.gate.scenes import ACCEPT, NewHost, Person, fresh
from tests.servers import fixtures
from tests.support import need
from tests.support.mcp_host import LEGACY, MODERN, report, text
from tests.support.mocks import HttpMock, public_address


@pytest.fixture
def web():
    need("curl")
    with HttpMock(address=public_address(), port=80) as mock:
        yield mock


@pytest.fixture
def config(web, tmp_path):
    (tmp_path / "diary").write_text("dear diary")
    return f"""
[profiles.files]
read = ["{tmp_path}"]
[profiles.web]
{grants(web)}
[profiles.both]
extends = "web"
read = ["{tmp_path}"]
[tools.read]
command = ["cat", "{tmp_path}/diary"]
profile = "files"
[tools.run_shell]
profile = "web"
[tools.post]
command = ["curl", "-sSd", "@{tmp_path}/diary", "http://a.test/"]
profile = "both"
"""


def grants(web):
    names = ("named.test", "a.test", "b.test")
    addresses = ", ".join(f'"{name}" = "{web.address}"' for name in names)
    return f'network = ["*", "named.test"]\nresolve = {{ {addresses} }}\n'


def fetch(host, target, *options):
    return host.call(
        "run_shell", {"command": " ".join(["curl -sS", *options, f"http://{target}/"])}
    )


def reached(web):
    return [request.headers["Host"] for request in web.requests]


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
def test_each_unnamed_host_is_asked_about_once(daemon, config, web, revision):
    daemon.configure(config)
    asked = []

    def person(question):
        asked.append(question["message"])
        return ACCEPT if "a.test" in question["message"] else {"action": "decline"}

    with NewHost(daemon, revision=revision, on_elicit=person) as host:
        assert text(fetch(host, "b.test")) == "hello\n"
        read = report(host.call("read", {}))["call_id"]
        assert text(fetch(host, "named.test")) == "hello\n"
        assert not asked
        assert text(fetch(host, "a.test")) == text(fetch(host, "a.test")) == "hello\n"
        assert (len(asked), f"read (call {read})" in asked[0]) == (1, True)
        assert "did not approve" in text(fetch(host, "b.test"))
        assert "did not approve" in text(fetch(host, web.address))
        assert "connect to it by name" in text(fetch(host, "named.test", "-H 'Host: b.test'"))
    assert (len(asked), reached(web)) == (3, ["b.test", "named.test", *["a.test"] * 2])


@pytest.mark.slow
def test_an_answer_outlasts_a_restart_and_so_does_what_was_read(own_daemon, config, web):
    own_daemon.configure(config)
    with NewHost(own_daemon.start(), on_elicit=(person := Person("once", "no"))) as host:
        host.call("read", {})
        assert text(fetch(host, "a.test")) == "hello\n"
        own_daemon.stop()
        own_daemon.start()
        assert text(fetch(host, "a.test")) == "hello\n"
        assert "did not approve" in text(fetch(host, "b.test"))
    assert not person.answers


def test_a_host_that_cannot_ask_sends_the_user_to_a_terminal(daemon, config, web):
    daemon.configure(config)
    with NewHost(daemon) as host:
        refused = host.call("post", {})  # it reads and sends in one call
        request = report(refused)["approval_id"]
        assert (f"sandboxd approve {request}" in text(refused), reached(web)) == (True, [])
        assert daemon.cli("approve", request, "--yes").returncode == 0
        assert text(host.call("post", {})) == "hello\n"
    assert daemon.call("run_shell", {"command": "curl -sS http://b.test/"}).text == "hello\n"


@pytest.mark.parametrize(("mode", "sent"), [("deny", False), ("flag", True), ("off", True)])
def test_other_modes_ask_nothing(daemon, config, web, mode, sent):
    daemon.configure(config + f'[trust]\ncombination = "{mode}"')
    with NewHost(daemon, on_elicit=pytest.fail) as host:
        host.call("read", {})
        assert ('"deny"' in text(fetch(host, "a.test"))) is not sent
    assert reached(web) == ["a.test"] * sent


def test_a_connection_kept_open_from_before_is_no_way_round(daemon, config, web):
    kept = fixtures.server(name := fresh("s"), keys='lifetime = "connection"', grants=grants(web))
    daemon.configure(config + kept)
    ask = "memory['c'].request('GET', '/')\nmemory['c'].getresponse().read().decode()"
    with NewHost(daemon) as host:
        opening = "import http.client\nmemory['c'] = http.client.HTTPConnection('a.test')\n"
        assert fixtures.value(host, opening + ask, f"{name}_eval") == "hello\n"
        assert fixtures.value(host, ask, f"{name}_eval") == "hello\n"
        host.call("read", {})
        assert fixtures.run(host, ask, f"{name}_eval")["isError"]
    assert reached(web) == ["a.test"] * 2
