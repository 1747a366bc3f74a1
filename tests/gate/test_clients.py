"""A client sees and calls only what its lists say."""

import pytest

from sandboxd.base.errors import DeniedError, UnknownToolError
from tests.gate.scenes import fresh, last_on_record, listing, server, tool
from tests.support.mcp_host import Host, RpcError, text


def names(client):
    return [one["name"] for one in client.tools()]


def test_with_no_config_nothing_gets_in_the_way(own_daemon):
    own_daemon.start()
    with Host(own_daemon, on_elicit=pytest.fail) as host:
        assert text(host.call("run_python", {"code": "print(6 * 7)"})).strip() == "42"
    assert [path.name for path in own_daemon.dirs.state.glob("*.db")] == ["sandboxd.db"]


def test_lists_cover_tools_prompts_resources_and_instructions(daemon):
    notes, vault = fresh("notes"), fresh("vault")
    daemon.configure(
        server(
            notes,
            [tool("find", readOnlyHint=True), tool("erase")],
            prompts=[{"name": "open"}, {"name": "shut"}],
            resources=[{"name": name, "uri": f"note:///{name}/1"} for name in ("open", "shut")],
            instructions="Use the notes.",
        )
        + server(vault, [tool("unlock")], instructions="Use the vault.")
        + '[clients.a]\nallow = ["@read_only", "prompt:*_open", "resource:note:///open/*"]\n'
        + 'deny = ["run_*"]'
    )
    with Host(daemon, "--client", "a") as host:
        assert names(host) == [f"{notes}_find"]
        assert [p["name"] for p in host.request("prompts/list", {})["prompts"]] == [f"{notes}_open"]
        assert [r["name"] for r in host.request("resources/list", {})["resources"]] == ["open"]
        for method, key, allowed, other in [
            ("tools/call", "name", f"{notes}_find", f"{notes}_erase"),
            ("prompts/get", "name", f"{notes}_open", f"{notes}_shut"),
            ("resources/read", "uri", "note:///open/1", "note:///shut/1"),
        ]:
            assert not host.request(method, {key: allowed}).get("isError")
            with pytest.raises(RpcError):
                host.request(method, {key: other})
            refusal = last_on_record(daemon)
            assert (refusal["tool"], refusal["rule"]) == (other, "clients.a.allow")
    assert listing(daemon, client="a").instructions == "Use the notes."


def test_a_forbidden_tool_looks_like_a_missing_one(daemon):
    daemon.configure('[clients.a]\nallow = ["run_python"]')
    messages = set()
    for name in ("run_shell", "run_perl"):
        with pytest.raises(UnknownToolError) as refusal:
            daemon.client(name="a").call(name, {"command": "true"})
        messages.add(str(refusal.value).replace(name, ""))
    assert len(messages) == 1


@pytest.mark.parametrize("config", ["", '[clients.a]\nallow = ["*"]'])
def test_an_unknown_client_is_refused_and_recorded(daemon, config):
    daemon.configure(config)
    with pytest.raises(DeniedError, match="unknown client 'b'"):
        daemon.client(name="b").tools()
    with pytest.raises(DeniedError):
        daemon.client(name="b").call("run_shell", {"command": "true"})
    refusal = last_on_record(daemon)
    assert (refusal["client"], refusal["tool"], refusal["outcome"]) == ("b", "run_shell", "denied")
    daemon.configure('[clients.b]\nallow = ["*"]')
    daemon.client(name="b").call("run_shell", {"command": "true"}).check()


def test_once_a_client_is_defined_a_nameless_caller_gets_only_the_default(daemon):
    daemon.configure('[clients.a]\nallow = ["*"]')
    assert names(daemon.client()) == []
    daemon.configure('[clients.default]\nallow = ["run_shell"]')
    assert names(daemon.client()) == names(daemon.client(name="default")) == ["run_shell"]


def test_a_named_client_runs_commands_only_if_given_the_right(daemon):
    daemon.configure('[clients.a]\nallow = ["*"]\n[clients.b]\nrun = true')
    outcomes = [daemon.client(name=name).run(["true"]).report.outcome for name in ("a", "b", None)]
    assert outcomes == ["denied", "ok", "ok"]


def test_a_rate_binds_one_client_alone(daemon):
    name = fresh("hasty")
    daemon.configure(f'[clients.{name}]\nallow = ["*"]\nrate = "2/h"\n[clients.b]\nallow = ["*"]')
    calls = [daemon.client(name=n).call("run_shell", {"command": ":"}) for n in [name] * 3 + ["b"]]
    assert [call.report.outcome for call in calls] == ["ok", "ok", "denied", "ok"]
    assert "try again in" in calls[2].text


def test_a_rule_can_deny_by_argument(daemon, till):
    rule = '{ tool = "pay", argument = "amount", above = 100 }'
    daemon.configure(till.config + f'[clients.default]\nallow = ["pay"]\ndeny = [{rule}]')
    assert rule in daemon.call("pay", {"amount": 101}).text
    daemon.call("pay", {"amount": 100}).check()
    assert till.paid == ["100"]
