"""The light client says and reads what protobuf and grpcio do."""

import os
import random
import signal
import subprocess

import pytest

from sandboxd.base import caller_environment as names
from sandboxd.client import running
from sandboxd.client.light import hpack, protobuf
from sandboxd.rpc.v1 import sandboxd_pb2 as wire
from sandboxd.rpc.v1.report_pb2 import Report
from tests.support import wait_until
from tests.support.daemon import BIN


def made_up(schema, descriptor, rng):
    def text():
        return "".join(rng.choices("aé\n😀", k=rng.choice([1, 127, 128, 20_000])))

    def value(field, entry):
        if isinstance(entry, tuple):
            message = made_up(entry[1], field.message_type, rng)
            return [message, message] if field.is_repeated else message
        if field.message_type:
            return {text(): rng.choice(["", text()])}
        if field.type in (field.TYPE_STRING, field.TYPE_BYTES):
            convert = str if field.type == field.TYPE_STRING else str.encode
            return [convert(text()), convert("")] if field.is_repeated else convert(text())
        kinds = {field.TYPE_BOOL: True, field.TYPE_DOUBLE: rng.choice([0.0, 1.5])}
        return kinds.get(field.type, rng.randrange(1, 1 << 31))

    return {name: value(descriptor.fields_by_name[name], entry) for name, entry in schema.items()}


@pytest.mark.parametrize("seed", range(5))
def test_every_request_is_read_as_it_was_meant(seed):
    events = made_up(protobuf.RUN_REQUEST, wire.RunRequest.DESCRIPTOR, random.Random(seed))
    for name, value in events.items():
        data = protobuf.run_request(**{name: value})
        assert wire.RunRequest.FromString(data) == wire.RunRequest(**{name: value})


def test_responses_have_the_numbers_of_the_protos():
    for schema, kind in (protobuf.RUN_RESPONSE, wire.RunResponse), (protobuf.QUIET_REPORT, Report):
        assert schema == {name: kind.DESCRIPTOR.fields_by_name[name].number for name in schema}
    data = Report(exit_code=300, reason="why").SerializeToString()
    assert protobuf.decode(protobuf.QUIET_REPORT, data) == {"exit_code": 300, "": b"why"}


def test_headers_may_refer_to_earlier_ones():
    first = b"\x3f\xe1\x1f\x88\x40\x01a\x01b"
    second = b"\x7e\x01c\x40\x01d\x7f\x01" + b"e" * 128
    assert hpack.decode(first + second)["a"] == "c"
    assert hpack.decode(first + second + b"\xc0") == {"": "", "a": "b", "d": "e" * 128}


def test_the_variables_that_are_sent_are_those_that_the_patterns_match():
    patterns = (*names.TOOLCHAINS, *names.GIT_IDENTITY, *names.GIT_SETTINGS, *names.AGENTS)
    tried = {one.replace("*", fill) + end for one in patterns for fill in ("", "X") for end in "Y_"}
    tried |= {one[:-1] for one in tried} | {"XDG_HOME"}
    sent = names.to_send(dict.fromkeys(tried, "1"))
    expected = filter(names.pattern(patterns).match, tried)
    assert set(sent) == {name for name in expected if not name.endswith("_KEY")}


def test_more_than_the_windows_hold_passes_both_ways(daemon):
    data = random.Random(0).randbytes(12 << 20)
    assert daemon.cli("run", "cat", input=data).stdout == data


def test_a_refusal_keeps_its_text(daemon):
    done = daemon.cli("run", "--profile", "é%41" * 50, "true")
    assert done.returncode == 125
    assert "é%41" * 10 in done.stderr


@pytest.mark.parametrize(("ending", "status"), [("kill", 125), ("stop", 7)])
def test_a_killed_daemon_is_reported_and_a_stopping_one_lets_the_call_end(
    own_daemon, ending, status
):
    command = [BIN / "sandboxd", "run", "sh", "-c", "echo started; read _; exit 7"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=own_daemon.env, cwd=own_daemon.project, **pipes) as run:
        assert run.stdout.readline() == b"started\n"
        if ending == "kill":
            own_daemon.kill()
        else:
            os.kill(own_daemon.pid, signal.SIGTERM)
            wait_until(lambda: not own_daemon.pid)
        _, errors = run.communicate(b"\n", 60)
    assert run.returncode == status
    assert (b"the daemon went away" in errors) == (ending == "kill")
    wait_until(lambda: not running.exists(own_daemon.dirs))
