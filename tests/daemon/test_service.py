import json
import os
import stat
import subprocess

import pytest

from sandboxd.rpc.convert import NOT_RUN
from sandboxd.rpc.v1 import sandboxd_pb2 as pb
from tests.daemon.wire import events, refused
from tests.support import wait_until
from tests.support.toolbox import tool


def test_only_the_daemons_user_reaches_its_socket(daemon):
    directory = daemon.dirs.socket.parent.stat()
    assert (stat.S_IMODE(directory.st_mode), directory.st_uid) == (0o700, os.geteuid())


@pytest.mark.slow
def test_grpcurl_lists_checks_and_calls(daemon):
    def grpcurl(*words, data=None):
        argv = [tool("grpcurl"), "-plaintext", *(["-d", json.dumps(data)] if data else [])]
        argv += [f"unix://{daemon.dirs.socket}", *words]
        return subprocess.run(argv, capture_output=True, text=True, check=True).stdout

    assert "sandboxd.v1.SandboxService" in grpcurl("list").split()
    assert "rpc CallTool" in grpcurl("describe", "sandboxd.v1.SandboxService")
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    output = grpcurl("sandboxd.v1.SandboxService/Run", data={"command": {"argv": ["dHJ1ZQ=="]}})
    assert json.loads(output)["report"]["outcome"] == "OUTCOME_OK"


def test_calls_past_the_limit_wait_and_past_the_queue_are_refused(wire):
    wire.daemon.configure("[daemon]\nmax_calls = 1\nmax_queue = 1")
    first = wire.hold()
    given_up = wire.start("true")
    wait_until(lambda: wire.status().queued_calls == 1)
    with refused("RESOURCE_EXHAUSTED", "daemon.max_calls"):
        wire.shell("true")
    given_up.responses.cancel()
    wait_until(lambda: wire.status().queued_calls == 0)
    second = wire.start("true")
    wait_until(lambda: [call.queued for call in wire.status().calls] == [False, True])
    first.close()
    assert second.finish().report.usage.queue_ms > first.finish().report.usage.queue_ms


def test_status_shows_running_calls_pools_and_figures_for_each_tool(wire):
    wire.daemon.configure('[tools.counted]\ncommand = ["test", "{n}", "=", "1"]\narguments.n = {}')
    for number in (1, 1, 2):
        wire.call("counted", {"n": number})
    held = wire.hold()
    wait_until(lambda: [p for p in wire.status().pools if p.profile == "default" and p.parked])
    status = wire.status()
    assert (status.pid, status.running_calls) == (wire.daemon.pid, 1)
    assert [call.tool for call in status.calls] == ["(run)"]
    (figures,) = (figures for figures in status.tools if figures.name == "counted")
    assert (figures.calls, dict(figures.outcomes)) == (3, {"ok": 2, "failed": 1})
    assert 0 < figures.median_ms <= figures.p99_ms
    held.close()
    assert held.finish().report.call_id == status.calls[0].call_id
    assert set(status.process_layers) == set(held.report.enforced.layers)
    wire.daemon.configure("")
    assert wire.status().policy_sha256 not in ("", status.policy_sha256)


def test_each_call_is_one_event_in_the_log_without_its_arguments(wire):
    reports = [
        wire.shell("echo private-words").report,
        wire.run("echo private-words").report,
        wire.call("run_shell", {"private-words": 1}).report,
    ]
    ids = [report.call_id for report in reports]
    logged = [event for event in events(wire.daemon, "call") if event["call_id"] in ids]
    assert [(event["tool"], event["outcome"]) for event in logged] == [
        ("run_shell", "ok"),
        ("(run)", "ok"),
        ("run_shell", "failed"),
    ]
    assert "private-words" not in wire.daemon.log()
    assert wire.daemon.cli("audit", "verify", "--head", logged[0]["audit_head"]).returncode == 0


def test_a_connection_lasts_as_long_as_its_stream(wire):
    wait_until(lambda: wire.status().connections == 0)
    stream = wire.connect()
    wire.caller.connection_id = stream.id
    stream.send(answer=pb.Answer(question_id="never asked", result_json=b"not JSON"))
    assert wire.shell("true").report.outcome == "ok"
    assert wire.status().connections == 1
    stream.responses.cancel()
    wait_until(lambda: wire.status().connections == 0)
    with refused("UNAVAILABLE", "connect again") as refusal:
        wire.shell("true")
    assert NOT_RUN in dict(refusal.value.trailing_metadata())


def test_a_connection_serves_only_the_client_that_opened_it(wire):
    wire.daemon.configure('[clients.a]\nallow = ["*"]\n[clients.b]\nallow = ["*"]')
    wire.caller.client = "a"
    stream = wire.connect()
    wire.caller.connection_id = stream.id
    assert wire.tools()
    wire.caller.client = "b"
    with refused("UNAVAILABLE"):
        wire.tools()


def test_a_field_from_a_newer_client_is_refused_rather_than_ignored(wire):
    command = pb.Command(argv=[b"true"])
    assert list(wire.stub.Run(iter([pb.RunRequest(command=command)])))[-1].report.exit_code == 0
    command.MergeFromString(b"\xf8\x07\x01")  # field 127
    with refused("INVALID_ARGUMENT", "sandboxd stop"):
        list(wire.stub.Run(iter([pb.RunRequest(command=command)])))


@pytest.mark.parametrize("method", ["SandboxService/ListTools", "TrustService/ListTokens"])
@pytest.mark.parametrize(
    ("requests", "cause"),
    [([], "is missing"), ([b"\xff\xff"], "cannot be read"), ([b"\xf8\x07\x01"], "sandboxd stop")],
    ids=["missing", "not protobuf", "newer"],
)
def test_a_single_request_is_checked_like_one_of_a_stream(wire, method, requests, cause):
    raw = wire.channel.stream_unary(f"/sandboxd.v1.{method}")
    assert raw.with_call(iter([b""]))[1].code().name == "OK"
    with refused("INVALID_ARGUMENT", cause):
        raw(iter(requests))


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("project", "relative", "absolute"),
        ("project", "/a\0", "NUL"),
        ("search_path", "/a" * 100_000, "128 KiB"),
        ("capabilities_json", b"[", "capabilities"),
    ],
    ids=range(4),
)
def test_a_malformed_caller_is_refused(wire, field, value, cause):
    setattr(wire.caller, field, value)
    with refused("INVALID_ARGUMENT", cause):
        wire.tools()


def test_only_resources_prompts_and_completion_are_forwarded(wire):
    def forward(method, params=b""):
        return list(wire.stub.Forward(pb.ForwardRequest(method=method, params_json=params)))

    assert json.loads(forward("prompts/list")[0].reply.result_json) == {"prompts": []}
    with refused("INVALID_ARGUMENT", "can be forwarded"):
        forward("tools/call", b'{"name": "run_shell"}')
    with refused("INVALID_ARGUMENT", "uri"):
        forward("resources/read", b'{"uri": 1}')
    with refused("INVALID_ARGUMENT", "needs one"):
        forward("completion/complete", b'{"ref": {"name": "a", "uri": "b"}}')
