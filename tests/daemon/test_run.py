import random
import signal

import psutil
import pytest

from sandboxd.rpc.v1 import sandboxd_pb2 as pb
from tests.daemon.wire import NAP, Run, outcomes, refused, running
from tests.support import wait_until


def test_bytes_and_the_exit_code_pass_through(wire):
    data = random.Random(0).randbytes(3 << 20)  # more than limits.output
    run = wire.start([b"sh", b"-c", b'cat; printf %s "$0$A" >&2; exit 7', b"\xff"], env={"A": "a"})
    for start in range(0, len(data), 65536):
        run.send(stdin=data[start : start + 65536])
    run.send(close_stdin=True)
    run.finish()
    assert (run.stdout == data, run.stderr) == (True, b"\xffa")
    assert run.taken >= len(data) - 65536
    assert (run.report.outcome, run.report.exit_code) == ("failed", 7)
    assert outcomes(wire.daemon)[run.report.call_id] == "failed"


def test_a_command_ends_although_its_input_is_still_open(wire):
    run = wire.start("head -c 1")
    for _ in range(64):
        run.send(stdin=bytes(65536))
    assert run.finish().report.outcome == "ok"


def test_with_no_input_the_request_stream_need_not_be_closed(wire):
    run = wire.start("cat; echo a; echo b >&2", no_input=True).finish()
    assert (run.stdout, run.stderr, run.report.outcome) == (b"a\n", b"b\n", "ok")


def test_a_timeout_cannot_lengthen_the_profiles_limit(wire):
    wire.daemon.configure('[profiles.default]\nlimits.time = "0.1s"')
    assert "limits.time" in wire.run("sleep 600", timeout_seconds=float("inf")).report.reason


def test_a_signal_gets_through_a_full_input_pipe(wire):
    run = wire.start("echo ready; exec sleep 600")
    run.next("stdout")
    for _ in range(16):
        run.send(stdin=bytes(1 << 20))
    run.send(signal=signal.SIGINT)
    assert run.finish().report.exit_code == 128 + signal.SIGINT


def test_closing_an_output_raises_sigpipe(wire):
    run = wire.start([b"yes"])
    run.next("stdout")
    run.send(close_output=pb.OUTPUT_STREAM_STDOUT)
    assert run.finish().report.exit_code == 128 + signal.SIGPIPE


def test_a_slow_reader_holds_the_command_back(wire):
    process = psutil.Process(wire.daemon.pid)
    before = process.memory_info().rss
    run = wire.start([b"yes", NAP.encode()], timeout_seconds=1)
    run.next("stdout")
    wait_until(lambda: not running())
    assert process.memory_info().rss - before < 50 << 20
    assert run.finish().report.outcome == "timeout"


def test_files_go_in_and_come_back(wire):
    files = [pb.File(path="in/a.txt", content=b"\xffa")]
    script = "mkdir out/d && cat in/a.txt in/a.txt > out/d/b"
    assert wire.run(script, files=files, return_files=True).files == {"d/b": b"\xffa\xffa"}
    assert wire.run(script, files=files).files == {}


def test_grants_add_to_the_profile(wire):
    path = wire.daemon.project / "granted"
    assert wire.run(f"echo 1 > {path}").report.outcome == "failed"
    assert wire.run(f"echo 1 > {path}", write=["{project}"]).report.outcome == "ok"
    assert wire.run(f"cat {path}; rm {path}", read=[str(path)]).stdout == b"1\n"
    path.unlink()


@pytest.mark.parametrize(
    ("argv", "fields", "cause"),
    [
        ([], {}, "name a command"),
        ([b"a\0"], {}, "NUL"),
        ([b"true"], {"profile": "defualt"}, "did you mean 'default'"),
        ([b"true"], {"read": ["relative"]}, "absolute"),
        ([b"true"], {"read": ["/no/such/path"]}, "/no/such/path"),
        ([b"true"], {"network": ["not a host"]}, "not a host"),
        ([b"true"], {"timeout_seconds": float("nan")}, "timeout"),
        ([b"true"], {"files": [pb.File(path="../up")]}, "../up"),
        ([b"true"], {"files": [pb.File(path="/etc/up")]}, "/etc/up"),
    ],
)
def test_a_wrong_command_is_refused_with_its_cause(wire, argv, fields, cause):
    with refused("INVALID_ARGUMENT", cause):
        wire.run(argv, **fields)


def test_a_request_that_is_not_protobuf_is_refused(wire):
    raw = wire.channel.stream_stream("/sandboxd.v1.SandboxService/Run")
    with refused("INVALID_ARGUMENT", "cannot be read"):
        list(raw(iter([b"\xff\xff"])))


def test_requests_out_of_order_are_refused(wire):
    run = Run(wire.stub.Run, pb.RunRequest)
    run.send(stdin=b"early")
    with refused("INVALID_ARGUMENT", "first request"):
        run.finish()
    for event in ({"signal": 4000}, {"command": pb.Command()}):
        run = wire.hold()
        run.send(**event)
        with refused("INVALID_ARGUMENT", "cannot take"):
            run.finish()


@pytest.mark.parametrize("way", ["run", "tool"])
def test_a_cancellation_kills_the_sandbox_and_is_audited(wire, way):
    script = f"sleep {NAP} & setsid sleep {NAP}"
    rpc = (
        wire.start(script).responses
        if way == "run"
        else wire.begin("run_shell", {"command": script})
    )
    wait_until(lambda: len(running()) == 2)
    (call,) = wire.status().calls
    rpc.cancel()
    wait_until(lambda: outcomes(wire.daemon)[call.call_id] == "cancelled")
    wait_until(lambda: not running())


def test_a_deadline_kills_the_sandbox(wire):
    with refused("DEADLINE_EXCEEDED"):
        wire.start([b"sleep", NAP.encode()], deadline=0.5).finish()
    wire.until_idle()
    wait_until(lambda: not running())
