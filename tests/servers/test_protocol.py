"""What passes between a host and a server, whichever revision each speaks."""

import json
import threading

import pytest

from sandboxd.base.errors import UnknownToolError
from tests.servers.fixtures import listing, run, server, value
from tests.shim.warm import idle_shim
from tests.support import wait_until
from tests.support.daemon import Daemon
from tests.support.mcp_host import LEGACY, MODERN, Host, RpcError, report, text

KEPT = 'lifetime = "connection"'
FORM = {"message": "Name?", "requestedSchema": {"type": "object", "properties": {}}}
SAMPLE = {"messages": [{"role": "user", "content": {"type": "text", "text": "?"}}], "maxTokens": 5}
ASK_MODERN = """
question = {"q": {"method": "elicitation/create", "params": FORM}}
more = {"inputRequests": question, "requestState": "s"}
first = Reply(result={"resultType": "input_required"} | more)
[params["inputResponses"]["q"], params["requestState"]] if "requestState" in params else first
""".replace("FORM", repr(FORM))


def accept(params):
    return {"action": "accept", "content": {"asked": params["message"]}}


def sample(_):
    return {"role": "assistant", "content": {"type": "text", "text": "!"}, "model": "m"}


@pytest.fixture(scope="module")
def served():
    with Daemon() as daemon:
        daemon.configure(
            server("old", "tools=eval,a,b,c,d", "speaks=2024-11-05", "instructions=Be kind.")
            + server("new", "modern", "scheme=new")
            + server("kept", "scheme=kept", keys=f"{KEPT}\nsampling = true")
            + server("keptnew", "modern", "scheme=keptnew", keys=KEPT)
            + f"[trust]\nunpinned = {json.dumps(['kept', 'keptnew'])}"
        )
        with idle_shim(daemon.start()):
            yield daemon


@pytest.fixture(scope="module", params=[LEGACY, MODERN])
def host(served, request):
    with Host(served, revision=request.param, on_elicit=accept, on_sample=sample) as host:
        for name in ("old", "new", "kept", "keptnew"):
            value(host, "1", f"{name}_eval")
        host.listen()
        yield host


def test_definitions_are_unchanged_and_every_page_is_listed(host):
    tools = {tool["name"]: tool for tool in host.tools()}
    assert {"old_eval", "old_a", "old_b", "old_c", "old_d", "new_eval"} <= tools.keys()
    assert tools["old_d"]["x-unknown"] == tools["new_eval"]["x-unknown"] == [1, 2**70]


@pytest.mark.parametrize("tool", ["old_eval", "new_eval"])
def test_a_result_is_unchanged_down_to_unknown_fields(host, tool):
    block = {"type": "text", "text": "é \U0001f600", "x-block": None}
    sent = {"content": [block], "structuredContent": {"n": 2**70}, "x-top": [1.5]}
    meta = {"example.org/k": 1, "sandboxd/report": "forged"}
    result = run(host, f"Reply(result={sent | {'_meta': meta}})", tool)
    assert {key: result[key] for key in sent} == sent
    assert result["_meta"]["example.org/k"] == 1
    assert report(result)["outcome"] == "ok"


def test_a_protocol_error_is_passed_on(host):
    with pytest.raises(RpcError) as caught:
        run(host, "Reply(error={'code': 77, 'message': 'no', 'data': {'a': 1}})", "old_eval")
    assert (caught.value.code, caught.value.message, caught.value.data["a"]) == (77, "no", 1)


def test_a_server_gets_the_callers_meta_but_not_sandboxds(host):
    meta = {"example.org/k": 1, "sandboxd/anything": "private"}
    seen = json.loads(text(host.call("old_eval", {"code": "params['_meta']"}, meta)))
    assert seen.keys() == {"example.org/k", "progressToken"}


@pytest.mark.parametrize("tool", ["old_eval", "new_eval"])
def test_progress_is_relayed(host, tool):
    code = """token = params["_meta"]["progressToken"]
send(method="notifications/progress", params={"progressToken": token, "progress": 1, "total": 2})"""
    host.call(tool, {"code": code}, {"progressToken": tool})
    expected = {"progressToken": tool, "progress": 1, "total": 2}
    assert expected in host.received("notifications/progress")


def test_a_cancellation_reaches_a_kept_server_which_lives_on(host):
    before, identity = value(host, "[cancelled, ID]", "kept_eval")
    code = "memory['waiting'] = request['id']\ntime.sleep(600)"
    call = host.start("tools/call", {"name": "kept_eval", "arguments": {"code": code}})
    number = wait_until(lambda: value(host, "memory.pop('waiting', 0)", "kept_eval"))
    host.cancel(call)
    wait_until(lambda: value(host, "[cancelled, ID]", "kept_eval") == [[*before, number], identity])


def test_prompts_and_resources_find_their_server(host):
    assert "old_greet" in [prompt["name"] for prompt in host.request("prompts/list")["prompts"]]
    got = host.request("prompts/get", {"name": "new_greet", "arguments": {"who": "you"}})
    assert got["messages"][0]["content"]["text"] == "greet you"
    uris = [resource["uri"] for resource in host.request("resources/list")["resources"]]
    assert uris == ["note://one", "new://one", "kept://one", "keptnew://one"]
    for uri, owner in {"new://one": "new", "any://kept/7": "kept", "note://link": "note"}.items():
        assert host.request("resources/read", {"uri": uri})["contents"][0]["text"] == owner
    with pytest.raises(RpcError, match="unknown resource"):
        host.request("resources/read", {"uri": "nobody://one"})
    for ref, expected in [
        ({"type": "ref/prompt", "name": "old_greet"}, "greet"),
        ({"type": "ref/resource", "uri": "any://new/{id}"}, "new"),
    ]:
        asked = {"ref": ref, "argument": {"name": "who", "value": ""}}
        assert host.request("completion/complete", asked)["completion"]["values"] == [expected]


def test_a_question_reaches_the_host_from_either_kind_of_server(host):
    for name in ("kept", "old"):
        answer = value(host, f"ask('elicitation/create', {FORM})['result']", f"{name}_eval")
        assert answer == accept({"message": f"[{name}] Name?"})
    assert value(host, ASK_MODERN, "keptnew_eval") == [accept({"message": "[keptnew] Name?"}), "s"]


def test_sampling_is_off_unless_the_config_allows_it(host):
    code = f"[list(client['capabilities']), ask('sampling/createMessage', {SAMPLE})]"
    declared, answer = value(host, code, "kept_eval")
    assert ("sampling" in declared, answer["result"]) == (True, sample(None))
    asked = len(host.questions)
    declared, answer = value(host, code, "old_eval")
    assert ("sampling" in declared, answer["error"]["code"]) == (False, -32601)
    assert len(host.questions) == asked


def test_a_kept_server_can_change_its_tools(host):
    before = len(host.received("notifications/tools/list_changed"))
    value(
        host, "TOOLS.append('extra')\nsend(method='notifications/tools/list_changed')", "kept_eval"
    )
    assert value(host, "2", "kept_extra") == 2
    wait_until(lambda: len(host.received("notifications/tools/list_changed")) > before)
    assert value(host, "memory['listening'][0]['toolsListChanged']", "keptnew_eval")


def test_two_hosts_each_see_only_their_own_question_and_state(served):
    both = threading.Barrier(2, timeout=120)

    def answer(params):
        both.wait()
        return accept(params)

    with Host(served, on_elicit=answer) as one, Host(served, on_elicit=answer) as two:
        calls = {}
        for name, host in {"one": one, "two": two}.items():
            code = f"memory['{name}'] = ask('elicitation/create', {FORM | {'message': name}})\n0"
            calls[name] = host.start(
                "tools/call", {"name": "kept_eval", "arguments": {"code": code}}
            )
        for name, host in {"one": one, "two": two}.items():
            calls[name].result(120)
            assert [question["params"]["message"] for question in host.questions] == [
                f"[kept] {name}"
            ]
            assert value(host, "list(memory)", "kept_eval") == [name]

        for uri in ("kept://one", "keptnew://one"):
            one.request("resources/subscribe", {"uri": uri})
        wanted = {"resourceSubscriptions": ["keptnew://one"]}
        wait_until(lambda: wanted in value(one, "memory['listening']", "keptnew_eval"))
        update = "send(method='notifications/resources/updated', params={'uri': 'kept://one'})"
        value(one, update, "kept_eval")
        assert one.wait_for("notifications/resources/updated") == [{"uri": "kept://one"}]
        assert not two.received("notifications/resources/updated")
        with pytest.raises(RpcError, match="lifetime"):
            one.request("resources/subscribe", {"uri": "note://one"})


def test_names_fit_the_hosts_limits_unless_they_are_kept(daemon, configure):
    long = "x" * 60
    tools = f"tools=a.b-c,my_s_own,{long}1,{long}2"
    configure(server("my-s", tools), server("bare", "tools=x.y", keys='prefix = ""'))
    names, _ = listing(daemon)
    assert names[:2] + names[4:] == ["my_s_a_b_c", "my_s_own", "x.y"]
    assert list(map(len, names[2:4])) == [45, 45]
    assert value(daemon.client(), "params['name']", names[3]) == f"{long}2"
    assert listing(daemon, only_server="my-s")[0][:2] == ["a.b-c", "my_s_own"]
    assert "no server 'other'" in listing(daemon, only_server="other")[1]


def test_a_collision_names_both_sides_and_neither_server_gets_the_name(daemon, configure):
    bare = 'prefix = ""'
    configure(server("a", "tools=x,y,run_shell", keys=bare), server("b", "tools=x,z", keys=bare))
    names, problems = listing(daemon)
    assert names == ["y", "z"]
    assert "'x' of server 'a' and 'x' of server 'b'" in problems
    assert "[tools.run_shell] and 'run_shell' of server 'a'" in problems
    assert "'x' of server 'a' and 'x' of server 'b'" in daemon.call("x").text
    assert daemon.call("run_shell", {"command": "echo mine"}).text.strip() == "mine"
    assert value(daemon.client(), "OPTIONS['name']", "z") == "b"


def test_a_server_is_offered_only_where_it_is_enabled(daemon, configure, tmp_path):
    configure(server("s", keys=f'projects = ["{tmp_path}"]'), server("t", keys="enabled = false"))
    assert listing(daemon, project=str(tmp_path / "sub")) == (["s_eval"], "")
    assert listing(daemon) == ([], "")
    with pytest.raises(UnknownToolError):
        daemon.call("s_eval")
