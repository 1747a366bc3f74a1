"""The shim over stdio, as a host sees it on the wire."""

import json

import pytest

from sandboxd.client import control
from tests.servers.fixtures import run, server, value
from tests.support import wait_until
from tests.support.mcp_host import LEGACY, MODERN, REVISIONS, Host, RpcError, report, text

AUDIO = {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}
LINK = {"type": "resource_link", "uri": "note://one", "name": "one"}
TOOLS_CHANGED = "notifications/tools/list_changed"
NO_FIELDS = {"type": "object", "properties": {}}


def replying(**body):
    return f"Reply(json.loads({json.dumps(body)!r}))"


def asking(message, **more):
    params = {"message": message, "requestedSchema": NO_FIELDS} | more
    return f"ask('elicitation/create', {params!r})"


@pytest.mark.parametrize("revision", REVISIONS)
def test_each_revision_gets_what_it_can_carry(serving, revision):
    with Host(serving, revision=revision) as host:
        result = run(host, replying(result={"content": [AUDIO, LINK], "structuredContent": [1]}))
        unasked = value(host, asking("?"))
    if revision != MODERN:
        assert host.opening["protocolVersion"] == revision
    assert host.opening["capabilities"]["tools"] == {"listChanged": True}
    kinds = {"2024-11-05": ["text", "text"], "2025-03-26": ["audio", "text"]}
    assert [b["type"] for b in result["content"]] == kinds.get(revision, ["audio", "resource_link"])
    assert "note://one" in str(result["content"][1])
    assert result.get("structuredContent") == ([1] if revision == MODERN else None)
    assert result.get("resultType") == ("complete" if revision == MODERN else None)
    assert "error" in unasked
    assert not host.questions  # it declared no capability


def test_definitions_and_results_pass_unchanged_but_for_the_report(host):
    (tool,) = [tool for tool in host.tools() if tool["name"] == "s_eval"]
    assert tool["x-unknown"] == [1, 2**70]
    sent = {
        "content": [{"type": "text", "text": "é", "x-new": None}, {"type": "hologram"}],
        "structuredContent": {"big": 2**70, "none": None},
        "x-top": {"a": []},
    }
    meta = {"theirs": 1, "sandboxd/report": "forged"}
    result = run(host, replying(result=sent | {"_meta": meta}))
    assert {key: result[key] for key in sent} == sent
    assert (result["_meta"]["theirs"], report(result)["outcome"]) == (1, "ok")


def test_arguments_and_meta_reach_the_server(host):
    arguments = {"code": "params", "big": 2**70, "none": None}
    seen = json.loads(text(host.call("s_eval", arguments, meta={"traceparent": "x"})))
    assert (seen["arguments"], seen["_meta"]["traceparent"]) == (arguments, "x")


def test_errors_have_the_codes_of_the_spec(host):
    theirs = {"code": 7, "message": "no", "data": [None]}
    for method, params, code in [
        ("tools/call", {"name": "nothing"}, -32602),
        ("tools/call", {"name": 1}, -32602),
        ("tools/call", {"name": "s_eval", "arguments": {"code": "x" * (9 << 20)}}, -32602),
        ("prompts/get", {"name": "nothing"}, -32602),
        ("tasks/invent", {}, -32601),
        ("tools/call", {"name": "s_eval", "arguments": {"code": replying(error=theirs)}}, 7),
    ]:
        with pytest.raises(RpcError) as caught:
            host.request(method, params)
        assert caught.value.code == code, method
    assert caught.value.args[0] == theirs
    assert host.call("run_shell", {"command": 1})["isError"]


def test_bad_text_from_either_side_does_not_end_the_connection(host):
    host.send_line(b"\xff not json")
    half_a_pair = replying(result={"content": [{"type": "text", "text": "a\ud800b😀"}]})
    assert text(run(host, half_a_pair)) == "a\ufffdb😀"


@pytest.mark.parametrize(
    ("line", "code", "request_id"),
    [
        (b"{not json", -32700, None),
        (b"\xff", -32700, None),
        (b"[" * 100_000, -32700, None),
        (b"7", -32600, None),
        (b"{}", -32600, None),
        (b'{"id": "x", "method": "ping"}', -32600, "x"),
        (b'{"jsonrpc": "2.0", "id": "x"}', -32600, "x"),
        (b'{"jsonrpc": "2.0", "id": null, "method": "ping"}', -32600, None),
        (b'{"jsonrpc": "2.0", "id": "x", "method": "ping", "params": 1}', -32600, "x"),
        (b'[{"jsonrpc": "2.0", "id": "x", "method": "ping"}]', -32600, None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_invalid_line_gets_one_error(host, line, code, request_id):
    host.send_line(line)
    assert host.tools()
    (reply,) = host.received("(stray reply)")
    assert (reply["id"], reply["error"]["code"]) == (request_id, code)


def test_a_byte_order_mark_is_skipped(host, monkeypatch):
    send_line = host.send_line
    monkeypatch.setattr(host, "send_line", lambda line: send_line(b"\xef\xbb\xbf" + line + b"\r"))
    assert host.start("tools/list").result(120)["tools"]


def test_half_a_surrogate_pair_reaches_the_tool(host, serving):
    odd = {"k\udc80": ["a\ud83d", "\\ud83d", "\\\ude00", "😀"]}
    result = host.call("s_eval", {"code": "ascii(params['arguments']['odd'])", "odd": odd})
    assert json.loads(text(result)) == ascii(odd)
    shown = serving.cli("audit", "show", report(result)["call_id"])
    assert (shown.returncode, "ud83d" in shown.stdout) == (0, True)
    assert text(host.call("run_shell", {"command": "echo a\ud83db\udc80"})) == "a\ufffdb\ufffd\n"
    assert "\ufffd" in text(host.call("run_python", {"code": "print('\ud83d')"}))
    assert host.call("run_shell", {"command": "true", "\ud83d": "\ud83d"})["isError"]
    assert host.request("resources/read", {"uri": "note://\ud83d"})["contents"]


@pytest.mark.usefixtures("warm_shim")
def test_an_approval_shows_half_a_surrogate_pair_and_no_credential(daemon):
    daemon.configure('[clients.asked]\nallow = ["*"]\nask = ["*"]')
    with Host(daemon, "--client", "asked", on_elicit=lambda _: {"action": "accept"}) as host:
        result = host.call("run_shell", {"command": "TOKEN=hunter2$(echo \ud83d); echo $TOKEN"})
    assert text(result) == "hunter2\ufffd\n"
    assert "TOKEN=[sensitive]$(echo \\ud83d)" in host.questions[0]["params"]["message"]


class BatchingHost(Host):
    def _settle(self, message):
        if isinstance(message, list):
            self.notifications.append({"method": "(batch)", "params": message})
        else:
            super()._settle(message)


def test_a_batch_is_served_in_the_revision_that_has_them(serving):
    def message(method, **more):
        return {"jsonrpc": "2.0", "method": method} | more

    def shell(request_id, command):
        call = {"name": "run_shell", "arguments": {"command": command}}
        return message("tools/call", id=request_id, params=call)

    cancel = message("notifications/cancelled", params={"requestId": "slow"})
    with BatchingHost(serving, revision="2025-03-26") as host:
        host.send_line(json.dumps([cancel]).encode())  # gets no reply
        batch = [shell("a", "echo hi"), shell("slow", "sleep 999"), 1, message("ping", id="b")]
        host.send_line(json.dumps(batch).encode())
        host.send(cancel)
        (replies,) = host.wait_for("(batch)")
    by_id = {reply["id"]: reply for reply in replies}
    assert by_id.keys() == {"a", "b", None}
    assert (text(by_id["a"]["result"]), by_id[None]["error"]["code"]) == ("hi\n", -32600)


def test_prompts_resources_and_completions_are_forwarded(host):
    assert host.request("prompts/list")["prompts"] == [{"name": "s_greet"}]
    prompt = host.request("prompts/get", {"name": "s_greet", "arguments": {"who": "you"}})
    assert prompt["messages"][0]["content"]["text"] == "greet you"
    assert host.request("resources/templates/list")["resourceTemplates"]
    (resource,) = host.request("resources/list")["resources"]
    read = host.request("resources/read", {"uri": resource["uri"]})
    assert (read["contents"][0]["text"], report(read)["outcome"]) == ("note", "ok")
    assert read.get("cacheScope") == ("private" if host.revision == MODERN else None)
    ref = {"type": "ref/prompt", "name": "s_greet"}
    asked = {"ref": ref, "argument": {"name": "who", "value": ""}}
    assert host.request("completion/complete", asked)["completion"]["values"] == ["greet"]


def test_progress_and_logs_reach_only_a_host_that_wants_them(host):
    code = """
token = params.get('_meta', {}).get('progressToken')
send(method='notifications/progress', params={'progressToken': token, 'progress': 1, 'x': 2})
for level in 'info', 'error':
    send(method='notifications/message', params={'level': level, 'data': 0})
0"""
    meta = {"progressToken": "mine"}
    if host.revision == MODERN:
        run(host, code)
        assert not host.notifications
        meta["io.modelcontextprotocol/logLevel"] = "warning"
    else:
        host.request("logging/setLevel", {"level": "warning"})
    run(host, code, meta=meta)
    assert host.received("notifications/progress") == [
        {"progressToken": "mine", "progress": 1, "x": 2}
    ]
    assert [log["level"] for log in host.wait_for("notifications/message")] == ["error"]


def test_cancelling_kills_the_call_and_nothing_answers_it(host, serving):
    call = host.start("tools/call", {"name": "run_shell", "arguments": {"command": "sleep 999"}})
    wait_until(lambda: control.status(serving.dirs)["running_calls"])
    host.cancel(call)
    wait_until(lambda: not control.status(serving.dirs)["running_calls"], timeout=20)
    assert host.tools()
    assert not call.done()


def test_a_servers_questions_reach_the_host_one_after_another(host):
    answers = value(host, f"[{asking('first', x=1)}['result'], {asking('second')}['result']]")
    assert [answer["content"]["echo"] for answer in answers] == ["[s] first", "[s] second"]
    assert host.questions[0]["params"]["x"] == 1
    assert "error" in value(host, asking("?", mode="url", url="https://example.com"))
    assert len(host.questions) == 2


@pytest.mark.parametrize("_host", [MODERN], indirect=True)
def test_a_request_state_works_once_and_only_for_its_own_request(host):
    call = {"name": "s_eval", "arguments": {"code": asking("?")}}
    yes = {"inputResponses": {"question": {"action": "accept"}}}
    first = host.request("tools/call", call | yes)  # an answer to no question
    assert first["resultType"] == "input_required"
    again = host.request("tools/call", call | {"requestState": first["requestState"]})
    assert again["inputRequests"] == first["inputRequests"]  # and a question without its answer
    state = {"requestState": again["requestState"]}

    def refused(params):
        with pytest.raises(RpcError, match="requestState"):
            host.request("tools/call", call | yes | params)

    refused({"requestState": first["requestState"]})
    refused({"requestState": "made up"})
    refused(state | {"arguments": {"code": "1"}})
    refused(state | {"name": "run_python"})
    assert "accept" in text(host.request("tools/call", call | yes | state))
    refused(state)


def test_a_resource_update_reaches_its_subscriber(host):
    host.listen(resourceSubscriptions=["note://one"])
    if host.revision != MODERN:
        host.request("resources/subscribe", {"uri": "note://one"})
    run(host, "send(method='notifications/resources/updated', params={'uri': 'note://one'})")
    assert host.wait_for("notifications/resources/updated")[0]["uri"] == "note://one"


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
@pytest.mark.slow
def test_the_shim_outlives_a_broken_config_and_the_daemon(own_daemon, revision):
    own_daemon.configure("[tools")
    with Host(own_daemon, revision=revision) as host:
        host.listen()
        refused = host.call("run_shell", {"command": "true"})
        assert (refused["isError"], "sandboxd.toml" in text(refused)) == (True, True)
        own_daemon.configure('[tools.new]\ncommand = ["true"]')
        host.wait_for(TOOLS_CHANGED)
        assert "new" in [tool["name"] for tool in host.tools()]
        with pytest.raises(RpcError, match="-32602" if revision == MODERN else "-32002"):
            host.request("resources/read", {"uri": "nowhere://x"})

        call = {"name": "run_shell", "arguments": {"command": "sleep 999"}}
        interrupted = host.start("tools/call", call)
        wait_until(lambda: control.status(own_daemon.dirs)["running_calls"])
        own_daemon.kill()
        assert "went away" in text(interrupted.result(60))  # and it is not run again
        host.notifications.clear()
        if revision == MODERN:  # another client starts the next daemon
            own_daemon.start()
        else:  # this call does
            assert not host.call("new")["isError"]
        host.wait_for(TOOLS_CHANGED)
        assert not host.call("new")["isError"]


@pytest.mark.usefixtures("warm_shim")
def test_only_serves_one_server_with_its_own_names_and_instructions(daemon):
    # Not "s", which other tests of this daemon have pinned without instructions.
    daemon.configure(server("instructing", "instructions=Be brief."))
    with Host(daemon, "--only", "instructing") as host:
        assert [tool["name"] for tool in host.tools()] == ["eval"]
        assert "Be brief." in host.opening["instructions"]
        assert control.status(daemon.dirs)["connections"]
        host.kill()
    wait_until(lambda: not control.status(daemon.dirs)["connections"])


def test_a_listing_that_is_given_up_leaves_the_shim_running(own_daemon):
    """`server/discover` stops waiting for a slow server, and a host may cancel a listing."""
    own_daemon.configure(server("never", "first=time.sleep(999)"))
    with Host(own_daemon.start(), revision=MODERN) as host:
        assert "instructions" not in host.opening
        listing = host.start("tools/list")
        assert text(host.call("run_shell", {"command": "echo one"})) == "one\n"
        host.cancel(listing)
        assert text(host.call("run_shell", {"command": "echo two"})) == "two\n"
