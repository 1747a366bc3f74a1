"""`sandboxd run` behaves as the bare command would."""

import json
import signal
import subprocess
import sys

import pytest

from sandboxd.cli import _run, run
from sandboxd.client import control
from tests.support import wait_until
from tests.support.daemon import BIN


def shell(daemon, script):
    command = ["bash", "-c", script]
    return subprocess.run(command, env=daemon.env, capture_output=True, text=True, timeout=120)


def started(daemon, script):
    """Once the script has printed its first line. Its input is full, and nobody reads it."""
    with open("/dev/zero") as endless:
        process = subprocess.Popen(
            ["env", "--default-signal", BIN / "sandboxd", "run", "sh", "-c", script],
            env=daemon.env,
            stdin=endless,
            stdout=subprocess.PIPE,
        )
    process.stdout.readline()
    return process


def test_bytes_and_the_status_pass_through(daemon):
    data = bytes(range(256)) * 12_000
    script = 'cat; printf %s "$1" >&2; exit 7'
    done = daemon.cli("run", "--", "sh", "-c", script, "-", "\udcff--json", input=data)
    assert (done.stdout, done.stderr, done.returncode) == (data, b"\xff--json", 7)


def test_a_closed_pipe_ends_the_command_quietly(daemon):
    done = shell(daemon, "sandboxd run -- yes | head -1; echo ${PIPESTATUS[0]}")
    assert (done.stdout, done.stderr) == ("y\n141\n", "")


def test_a_closed_pipe_ends_a_command_that_writes_its_stderr_there(daemon):
    done = shell(daemon, "sandboxd run -- sh -c 'yes >&2' 2>&1 | head -1; echo ${PIPESTATUS[0]}")
    assert done.stdout == "y\n141\n"


def test_json_keeps_the_streams_apart_wherever_it_is_printed(daemon):
    printed = json.loads(
        shell(daemon, "sandboxd run --json sh -c 'echo a; echo b >&2' 2>&1").stdout
    )
    assert (printed["stdout"], printed["stderr"]) == ("a\n", "b\n")


def test_closed_streams_are_empty(daemon):
    assert shell(daemon, "sandboxd run -- sh -c 'cat; echo; exit 4' <&- >&- 2>&-").returncode == 4


def test_output_that_cannot_be_written_is_a_failure(daemon):
    done = shell(daemon, "sandboxd run -- echo >/dev/full")
    assert (done.returncode, "No space left" in done.stderr) == (125, True)


def test_ctrl_c_ends_the_command_and_is_passed_on_to_the_shell(daemon):
    with started(daemon, "echo; exec sleep 999") as process:
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT


def test_a_command_may_handle_a_signal(daemon):
    script = "trap 'echo tidied; exit 9' TERM; echo; while :; do sleep 0.1; done"
    with started(daemon, script) as process:
        process.terminate()
        assert (process.stdout.read(), process.wait(60)) == (b"tidied\n", 9)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_is_left_running_behind_a_reader_that_stalled(daemon, number):
    with started(daemon, "yes") as process:
        wait_until(lambda: process.send_signal(number) or process.poll() is not None)
        assert process.returncode == -number
    wait_until(lambda: not control.status(daemon.dirs)["running_calls"])


def test_json_holds_both_streams_and_the_report(daemon, tmp_path):
    (tmp_path / "note").write_text("granted")
    script = f"cat {tmp_path}/note; printf '\\377'; printf $A$B >&2; exit 2"
    options = ["--json", "--read", "note", "--env=A=1=", "--env", "B"]
    done = daemon.cli("run", *options, "sh", "-c", script, env={"B": "2"}, cwd=tmp_path)
    shown = json.loads(done.stdout)
    assert (shown["stdout"], shown["stderr"]) == ("granted\ufffd", "1=2")
    assert done.returncode == shown["report"]["exit_code"] == 2


def test_a_limit_is_named(daemon):
    done = daemon.cli("run", "--timeout", "200ms", "sleep", "999")
    assert (done.returncode, "time" in done.stderr) == (137, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--profile", "projet", "true"], "project"),
        (["--red", "x", "true"], "--read"),
        (["--client", "viewer", "true"], "run = true"),
        ([], "COMMAND"),
    ],
)
def test_sandboxds_own_failures_exit_with_125(daemon, words, message):
    daemon.configure("[clients.viewer]")
    done = daemon.cli("run", *words)
    assert (done.returncode, done.stdout) == (125, "")
    assert message in done.stderr


@pytest.mark.parametrize(
    "line",
    [
        "ls -l --json",
        "--read a --read b --write c --network d --env e --json -- --explain -- x",
        "--profile -- --timeout 1s --client c --project p --explain --profile q x",
    ],
)
def test_the_quick_reading_of_options_agrees_with_the_declared_one(line, monkeypatch):
    declared = []
    monkeypatch.setattr(_run, "run", declared.append)
    run.app(line.split(), standalone_mode=False)
    assert declared == [_run.parse(line.split())]


def test_run_imports_nothing_heavy(daemon):
    command = [sys.executable, "-X", "importtime", "-m", "sandboxd", "run", "true"]
    done = subprocess.run(command, env=daemon.env, input="", capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "sandboxd.client.attached" in loaded
    assert not loaded & {
        "grpc",
        "google.protobuf",
        "dataclasses",
        "typer",
        "pydantic",
        "rich",
        "mcp",
        "anyio",
        "psutil",
        "importlib.metadata",
    }
