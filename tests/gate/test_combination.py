"""A file is read, a page is fetched, and a post is attempted."""

import pytest

from tests.gate.scenes import NewHost, fresh, on_record
from tests.servers import fixtures
from tests.support import need
from tests.support.mcp_host import LEGACY, Host, report, text
from tests.support.mocks import HttpMock


@pytest.fixture
def web():
    with HttpMock() as mock:
        yield mock


@pytest.fixture
def config(web, tmp_path):
    need("curl")
    (tmp_path / "diary").write_text("dear diary")
    return f"""
[profiles.files]
read = ["{tmp_path}"]
[profiles.web]
{web.allow("web.test")}
[tools.read]
command = ["cat", "{tmp_path}/diary"]
profile = "files"
[tools.fetch]
command = ["curl", "-sS", "{web.url("web.test")}"]
profile = "web"
[tools.post]
command = ["curl", "-sS", "-d", "data", "{web.url("web.test")}"]
profile = "web"
[tools.idle]
command = ["true"]
profile = "web"
[tools.inbox]
command = ["true"]
labels = {{ private = true, untrusted = true }}
"""


def posts(web):
    return sum(request.method == "POST" for request in web.requests)


@pytest.mark.slow
def test_a_post_after_a_read_and_a_fetch_is_flagged_or_denied(own_daemon, web, config):
    """Both shims are children of this process, which is therefore their host."""
    own_daemon.configure(config)
    own_daemon.start()
    with Host(own_daemon) as one, Host(own_daemon) as two:
        read = report(one.call("read", {}))["call_id"]
        one.call("idle", {})  # it could have fetched, and did not
        fetch = report(two.call("fetch", {}))
        assert "flags" not in fetch

        posted = report(one.call("post", {}))
        (flag,) = posted["flags"]
        assert (posted["outcome"], flag["calls"]) == ("ok", [read, fetch["call_id"]])
        assert on_record(own_daemon, posted["call_id"])["flags"] == [flag]

        own_daemon.kill()
        own_daemon.configure(config + '[trust]\ncombination = "deny"')
        own_daemon.start()
        refused = two.call("post", {})
        assert (report(refused)["outcome"], posts(web)) == ("denied", 1)
        assert f"read (call {read})" in text(refused)
        assert text(two.call("run_python", {"code": "print(6 * 7)"})).strip() == "42"

        own_daemon.call("post").check()  # from outside that host
        own_daemon.configure(config + '[trust]\ncombination = "off"')
        assert "flags" not in report(two.call("post", {}))
        assert posts(web) == 3


def test_what_a_server_fetched_while_it_started_is_untrusted_too(daemon, web, config):
    fetches = f"first=assert not os.system('curl -sSo /dev/null {web.url('web.test')}')"
    grants = web.allow("web.test")
    quiet, feed = fresh("quiet"), fresh("feed")
    servers = fixtures.server(quiet, grants=grants) + fixtures.server(feed, fetches, grants=grants)
    daemon.configure(config + servers)
    with NewHost(daemon) as host:
        read = report(host.call("read", {}))["call_id"]
        assert fixtures.value(host, "1", f"{quiet}_eval") == 1
        fed = report(fixtures.run(host, "1", f"{feed}_eval"))
        assert (fed["outcome"], "flags" in fed) == ("ok", False)
        (flag,) = report(host.call("post", {}))["flags"]
        assert flag["calls"] == [read, fed["call_id"]]


@pytest.mark.slow
def test_one_approval_can_cover_a_tool_for_the_connection(own_daemon, web, config):
    own_daemon.configure(config + '[trust]\ncombination = "ask"')
    own_daemon.start()
    asked, remember = [], [False, True, False, False]

    def person(question):
        asked.append(question["message"])
        return {"action": "accept", "content": {"approve": True, "remember": remember.pop(0)}}

    with Host(own_daemon, revision=LEGACY, on_elicit=person) as host:
        host.call("post", {})
        assert not asked
        inbox = report(host.call("inbox", {}))["call_id"]
        for _ in range(4):
            assert report(host.call("post", {}))["flags"]
        assert (len(asked), posts(web)) == (2, 5)
        assert f"inbox (call {inbox})" in asked[0]
        host.call("fetch", {})
        assert len(asked) == 3
    with Host(own_daemon, revision=LEGACY, on_elicit=person) as host:
        host.call("post", {})
        assert len(asked) == 4
