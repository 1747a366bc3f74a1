import base64

import psutil
import pytest

from tests.daemon.wire import Wire, outcomes, refused

PNG = b"\x89PNG\r\n\x1a\n" + bytes(16)
CONFIG = """
    [profiles.terse]
    limits = { output = "1KiB" }
    [profiles.brief]
    limits = { time = "0.2s" }
    [profiles.here]
    write = ["{project}"]

    [tools.count]
    description = "Count words."
    command = ["sh", "-c", 'wc -w; echo "$GREETING $1"', "--", "{name}"]
    stdin = "{text}"
    arguments = { text = { type = "string" }, name = { type = "string", default = "you" } }
    env = { GREETING = "hello" }

    [tools.typed]
    command = ["printf", "--", "%s", "{out}"]
    arguments.out = { type = "string" }
    output_schema = { type = "object", properties.n.type = "integer", required = ["n"] }

    [tools.missing]
    command = ["no-such-program"]
"""
SHELL = """
    [tools.{0}]
    command = ["sh", "-c", "--", "{{s}}"]
    arguments.s = {{ type = "string" }}
    profile = "{0}"
"""


@pytest.fixture
def wire(daemon):
    daemon.configure(CONFIG + "".join(map(SHELL.format, ["terse", "brief", "here"])))
    with Wire(daemon) as connected:
        yield connected


def test_tools_are_listed_with_their_schemas(wire):
    tools = wire.tools()
    assert list(tools)[:3] == ["run_shell", "run_python", "count"]
    assert tools["count"]["description"] == "Count words."
    assert tools["count"]["inputSchema"]["required"] == ["text"]
    assert tools["typed"]["outputSchema"]["required"] == ["n"]


def test_a_call_returns_its_output_and_its_usage_and_is_audited(wire):
    reply = wire.call("count", {"text": "a b c " * 100_000, "name": "$(id) é"})
    text = "300000\nhello $(id) é\n"
    assert reply.result == {"content": [{"type": "text", "text": text}], "isError": False}
    report, usage = reply.report, reply.report.usage
    assert (report.outcome, report.exit_code, report.enforced.profile) == ("ok", 0, "default")
    assert usage.wall_ms > 0
    assert None not in (usage.cpu_ms, usage.queue_ms, usage.setup_ms)
    assert outcomes(wire.daemon)[report.call_id] == "ok"


def test_the_built_in_tools_need_no_config(wire):
    wire.daemon.configure("")
    assert wire.call("run_python", {"code": "print(6 * 7)"}).text == "42\n"
    assert wire.shell("true").text == "[no output]"


def test_a_tool_can_preload_modules(wire):
    code = {"code": "import sys; print('fractions' in sys.modules)"}
    assert wire.call("run_python", code).text == "False\n"
    wire.daemon.configure('[tools.run_python]\npreload = ["fractions"]')
    reply = wire.call("run_python", code)
    assert (reply.text, "preload" in reply.report.enforced.layers) == ("True\n", True)
    assert wire.status().templates == {"run_python": ""}


def test_a_failure_shows_both_streams_and_the_exit_code(wire):
    reply = wire.shell(r"printf 'out\377'; printf err >&2; exit 3")
    assert reply.text == "out\ufffd\n[stderr]\nerr\n[exit code 3]"
    assert reply.result["isError"]
    assert (reply.report.outcome, reply.report.exit_code) == ("failed", 3)


def test_a_pattern_that_backtracks_cannot_hold_the_daemon(wire):
    wire.daemon.configure("""
        [tools.greet]
        command = ["echo", "hello", "{name}"]
        arguments.name = { type = "string", pattern = '^(\\w+ ?)*$' }
    """)
    reply = wire.call("greet", {"name": "a" * 100 + "!"})
    assert (reply.report.outcome, reply.report.exit_code) == ("failed", None)
    assert "took over 1 s" in reply.text
    assert wire.call("greet", {"name": "a b"}).text == "hello a b\n"


def test_a_missing_program_is_named(wire):
    reply = wire.call("missing")
    assert reply.report.exit_code == 127
    assert "no-such-program" in reply.text


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"txet": "a"}, "did you mean 'text'?"),
        ({"text": 1}, "text: 1 is not of type 'string'"),
        (b"{text: 1}", "not valid JSON"),
        (b'{"text": "\xff"}', "not UTF-8"),
    ],
)
def test_bad_arguments_are_a_result_that_says_what_to_change(wire, arguments, advice):
    reply = wire.call("count", arguments)
    assert reply.result["isError"]
    assert advice in reply.text
    assert reply.report.enforced is None
    assert outcomes(wire.daemon)[reply.report.call_id] == "failed"


def test_unknown_tools_and_oversized_arguments_are_refused(wire):
    with refused("NOT_FOUND", "cuont"):
        wire.call("cuont")
    with refused("NOT_FOUND"):
        wire.call("\U0001f600" * 100_000)
    with refused("INVALID_ARGUMENT", "8 MiB"):
        wire.call("count", {"text": "x" * (8 << 20)})
    with refused("INVALID_ARGUMENT", "128 deep"):
        wire.call("count", b"[" * 1_000_000)
    assert wire.call("count", {"text": "x" * (7 << 20)}).text.startswith("1\n")


def test_a_tool_that_needs_a_project_says_so(wire):
    wire.caller.project = ""
    assert "--project" in wire.call("here", {"s": "true"}).text


def test_long_output_is_cut_to_its_head_and_tail_and_says_so(wire):
    reply = wire.call("terse", {"s": "seq 100000"})
    text = reply.result["content"][0]["text"]
    assert text.startswith("1\n2\n")
    assert text.endswith("99999\n100000\n")
    assert "[... 587871 bytes cut ...]" in text
    assert "limits.output" in reply.text
    assert reply.report.outcome == "ok"
    assert [(d.kind, d.target) for d in reply.report.denials] == [("limit", "output")]


def test_a_flood_of_output_is_not_held_in_memory(wire):
    process = psutil.Process(wire.daemon.pid)
    wire.shell("true")
    before = process.memory_info().rss
    assert "cut ..." in wire.shell("head -c 300M /dev/zero").text
    assert process.memory_info().rss - before < 100 << 20


def test_a_limit_is_named_with_its_setting(wire):
    reply = wire.call("brief", {"s": "sleep 60"})
    assert reply.report.outcome == "timeout"
    assert reply.result["isError"]
    assert "time" in reply.result["content"][-1]["text"]
    assert "limits" in reply.result["content"][-1]["text"]


def test_a_detached_child_that_holds_the_output_does_not_delay_the_result(wire):
    reply = wire.shell("setsid sleep 600 & echo done")
    assert (reply.text, reply.report.outcome) == ("done\n", "ok")


def test_an_output_schema_gives_structured_content(wire):
    reply = wire.call("typed", {"out": '{"n": 18446744073709551617}'})
    assert reply.result["structuredContent"] == {"n": 2**64 + 1}
    for out, cause in [('{"n": "1"}', "integer"), ("n=1", "not valid JSON"), ("", "JSON object")]:
        reply = wire.call("typed", {"out": out})
        assert reply.result["isError"]
        assert "structuredContent" not in reply.result
        assert cause in reply.text


@pytest.mark.also_root
def test_files_left_in_out_come_back_as_content(wire):
    files = {
        b"plot.PNG": PNG,
        b"fake.png": b"text",
        b"beep.wav": b"RIFF",
        b"a b.csv": "é,1".encode(),
        b"\xff.dat": b"\xff\x00",
    }
    code = f"for n, c in {files}.items(): open(b'/scratch/out/' + n, 'wb').write(c)"
    content = wire.call("run_python", {"code": code}).result["content"]

    def resource(name, kind, **body):
        uri = f"file:///scratch/out/{name}"
        return {"type": "resource", "resource": {"uri": uri, "mimeType": kind, **body}}

    expected = [
        {"type": "image", "mimeType": "image/png", "data": base64.b64encode(PNG).decode()},
        {"type": "audio", "mimeType": "audio/wav", "data": "UklGRg=="},
        resource("fake.png", "image/png", text="text"),
        resource("a%20b.csv", "text/csv", text="é,1"),
        resource("%FF.dat", "application/octet-stream", blob="/wA="),
    ]
    assert len(content) == len(expected)
    assert all(block in content for block in expected)


@pytest.mark.also_root
def test_a_write_lasts_under_a_grant_and_is_otherwise_said_to_be_discarded(wire):
    assert "discarded" in wire.shell("echo note > note").text
    assert wire.shell("cat note").result["isError"]
    path = wire.daemon.project / "note"
    assert "discarded" not in wire.call("here", {"s": f"echo note > {path}"}).text
    assert wire.call("here", {"s": f"cat {path}; rm {path}"}).text == "note\n"


def test_a_result_too_large_for_a_reply_is_an_error_that_says_so(wire):
    wire.daemon.configure('[profiles.default]\nlimits.output = "1GiB"')
    reply = wire.shell("head -c 12M /dev/zero")  # six bytes each in JSON
    assert reply.result["isError"]
    assert "ask for less" in reply.text
