"""The shim over Streamable HTTP: who gets in, and what is kept for whom."""

import json

import httpx
import pytest

from sandboxd.client import control
from tests.support import wait_until
from tests.support.mcp_host import LEGACY, MODERN, http_shim, text

SPEC = "io.modelcontextprotocol/"
ENVELOPE = {f"{SPEC}protocolVersion": MODERN, f"{SPEC}clientCapabilities": {"elicitation": {}}}
HELLO = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": {"name": "t", "version": ""}}
INSTANCE = {"name": "s_eval", "arguments": {"code": "ID"}}


@pytest.fixture(scope="module")
def url(serving):
    with http_shim(
        serving, "--allow-host", "tools.test", "--allow-origin", "https://app.test"
    ) as url:
        yield url


@pytest.fixture(scope="module")
def tokens(serving):
    return [serving.cli("tokens", "create").stdout.strip() for _ in range(2)]


def post(url, token, method, params, timeout=120, **more):
    headers = {"accept": "application/json, text/event-stream"}
    headers |= {"authorization": f"Bearer {token}"} if token else {}
    headers |= {name.replace("_", "-"): value for name, value in more.items()}
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return httpx.post(url, json=message, headers=headers, timeout=timeout)


def call(url, token, params=INSTANCE, **more):
    more |= {"mcp_protocol_version": MODERN, "mcp_method": "tools/call", "mcp_name": params["name"]}
    return post(url, token, "tools/call", params | {"_meta": ENVELOPE}, **more)


def result(response):
    events = [line[5:] for line in response.text.splitlines() if line.startswith("data:")]
    return json.loads(events[-1] if events else response.text)["result"]


def post_bytes(url, token, body, **headers):
    headers |= {"accept": "application/json, text/event-stream", "content-type": "application/json"}
    headers["authorization"] = f"Bearer {token}"
    return httpx.post(url, content=body, headers=headers, timeout=120)


def test_a_byte_order_mark_and_a_batch_are_served_and_invalid_text_is_refused(url, tokens):
    def send(body, **headers):
        return post_bytes(url, tokens[0], body, **headers)

    def message(method, **more):
        return {"jsonrpc": "2.0", "method": method} | more

    hello = message("initialize", id=0, params=HELLO | {"protocolVersion": "2025-03-26"})
    opened = send(b"\xef\xbb\xbf" + json.dumps(hello).encode())
    session = {"mcp-session-id": opened.headers["mcp-session-id"]}
    assert send(json.dumps([message("notifications/initialized")]), **session).status_code == 202
    echo = {"name": "run_shell", "arguments": {"command": "echo hi"}}
    batch = json.dumps([message("tools/call", id=1, params=echo), message("ping", id=2), 3])
    lines = send(batch, **session).text.splitlines()
    replies = {r["id"]: r for r in (json.loads(x[5:]) for x in lines if x.startswith("data:"))}
    assert (replies.keys(), text(replies[1]["result"])) == ({1, 2, None}, "hi\n")

    assert send(batch, **{"mcp-session-id": "unknown"}).status_code == 404
    later = send(batch, **session, **{"mcp-protocol-version": LEGACY})
    assert (later.status_code, "batches" in later.json()["error"]["message"]) == (400, True)
    assert send("{", **session).json()["error"]["code"] == -32700
    assert httpx.delete(url, headers=session | {"authorization": f"Bearer {tokens[0]}"}).is_success


def test_half_a_surrogate_pair_reaches_the_server(url, tokens):
    arguments = {"code": "ascii(params['arguments']['odd'])", "odd": "a\ud83d"}
    params = {"name": "s_eval", "arguments": arguments, "_meta": ENVELOPE}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    headers = {"mcp-protocol-version": MODERN, "mcp-method": "tools/call", "mcp-name": "s_eval"}
    seen = text(result(post_bytes(url, tokens[0], body, **headers)))
    assert json.loads(seen) == ascii("a\ud83d")


def test_a_token_is_needed(url, tokens):
    assert url.startswith("http://127.0.0.1:")
    absent, wrong = call(url, None), call(url, "wrong")
    assert (absent.status_code, absent.headers["www-authenticate"]) == (401, "Bearer")
    assert (wrong.status_code, "invalid_token" in wrong.headers["www-authenticate"]) == (401, True)
    assert httpx.get(f"{url}?access_token={tokens[0]}").status_code == 401
    assert text(result(call(url, tokens[0])))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "rebound.test"}, 421),
        ({"host": "tools.test:8443"}, 200),
        ({"origin": "https://other.test"}, 403),
        ({"origin": "http://localhost.other.test"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "https://app.test"}, 200),
        ({"origin": "http://localhost:6274"}, 200),
    ],
)
def test_host_and_origin_are_checked(url, tokens, headers, status):
    assert call(url, tokens[0], **headers).status_code == status


def test_without_sessions_the_token_stands_for_the_connection(url, tokens):
    first, again, other = (text(result(call(url, tokens[n]))) for n in (0, 0, 1))
    assert first == again != other


def test_one_token_cannot_answer_the_question_of_another(url, tokens):
    form = {"message": "?", "requestedSchema": {"type": "object", "properties": {}}}
    asking = {"name": "s_eval", "arguments": {"code": f"ask('elicitation/create', {form!r})"}}
    state = result(call(url, tokens[0], asking))["requestState"]
    answer = asking | {"requestState": state, "inputResponses": {"question": {"action": "decline"}}}
    assert call(url, tokens[1], answer).json()["error"]["code"] == -32602
    assert "decline" in text(result(call(url, tokens[0], answer)))


def test_a_session_is_a_connection_of_the_token_that_opened_it(serving, url, tokens):
    def connections():
        return control.status(serving.dirs)["connections"]

    sessions = [post(url, tokens[0], "initialize", HELLO).headers["mcp-session-id"] for _ in "ab"]
    first, second, stolen = (
        post(url, token, "tools/call", INSTANCE, mcp_session_id=session)
        for token, session in [(tokens[0], sessions[0]), *((t, sessions[1]) for t in tokens)]
    )
    assert text(result(first)) != text(result(second))
    assert stolen.status_code == 404
    before = connections()
    headers = {"authorization": f"Bearer {tokens[0]}", "mcp-session-id": sessions[0]}
    httpx.delete(url, headers=headers, timeout=120).raise_for_status()
    wait_until(lambda: connections() < before)


def test_hanging_up_cancels_a_call(serving, url, tokens):
    def cancelled():
        figures = control.status(serving.dirs)["tools"]
        return sum(tool["outcomes"].get("cancelled", 0) for tool in figures)

    def hang_up():
        with pytest.raises(httpx.ReadTimeout):
            call(
                url,
                tokens[0],
                {"name": "run_shell", "arguments": {"command": "sleep 99"}},
                timeout=0.5,
            )

    before = cancelled()
    wait_until(lambda: hang_up() or cancelled() > before)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--http", "0.0.0.0:0", "--no-auth"], "anyone"),
        (["--http", "0", "--client", "x"], "token names the client"),
        (["--http", "http://localhost:1"], "HOST:PORT"),
    ],
)
def test_unsafe_or_wrong_options_are_refused(serving, words, message):
    done = serving.cli("mcp", *words)
    assert (done.returncode, message in done.stderr) == (1, True), done.stderr
