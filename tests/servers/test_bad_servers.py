"""A server that misbehaves fails its own call, says why, and harms no other."""

import json

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.servers.protocol.messages import parse
from tests.servers.fixtures import listing, run, server, value
from tests.support import wait_until
from tests.support.mcp_host import Host

LAST_WORDS = "print('last \\x1b[2Jwords', file=sys.stderr, flush=True)"
DIAL = "import _socket\ntry: _socket.gethostbyname('unlisted.test')\nexcept OSError: pass"


def test_noise_on_stdout_is_logged_and_does_no_harm(daemon, configure):
    configure(
        server("s", "first=raw('Listening on stdio\\r\\n{\"level\": 30}\\n[1]\\nLoading...')")
    )
    assert value(daemon.client(), "raw('{\"jsonrpc\": broken\\n\\n' + 'y\\n' * 2000)\n7") == 7
    assert "Listening on stdio" in daemon.log()
    assert "Loading..." in daemon.log()


@pytest.mark.parametrize(
    ("code", "outcome", "said"),
    [
        ("os._exit(3)", "failed", "exited with code 3"),
        ("os.fork() and os._exit(4)\ntime.sleep(600)", "failed", "exited with code 4"),
        ("time.sleep(600)", "timeout", "limits.time"),
        pytest.param(
            "while True: raw('y\\n' * 9999)\n0", "timeout", "limits.time", marks=pytest.mark.slow
        ),
        ("while True: raw('x' * 65536)\n0", "failed", "over 32 MiB"),
        ("Reply(result={'a': [[]] * 1_100_000})", "failed", "2,000,000 values"),
        ("Reply(result={'a': json.loads('[' * 200 + ']' * 200)})", "failed", "nested"),
        ("Reply(result=5)", "failed", "neither a result nor an error"),
        (
            "Reply(result={'resultType': 'input_required', 'requestState': ''})",
            "failed",
            "32 times",
        ),
    ],
)
def test_a_bad_call_fails_with_stderr_and_denials(daemon, configure, code, outcome, said):
    configure(server("s", grants='limits.time = "2s"' if outcome == "timeout" else ""))
    client = daemon.client()
    result = run(client, f"{LAST_WORDS}\n{DIAL}\n{code}")
    assert (result.is_error, result.report.outcome) == (True, outcome)
    assert said in result.text
    assert "last \\x1b[2Jwords" in result.text
    assert "refused network unlisted.test" in result.text
    assert "words" not in result.report.reason
    assert value(client, "1") == 1
    assert psutil.Process(daemon.pid).memory_info().rss < 512 << 20


def test_a_large_result_within_the_limit_arrives(daemon, configure):
    configure(server("s"))
    assert len(value(daemon.client(), "'a,' * (15 << 20)")) == 30 << 20


@pytest.mark.parametrize(
    ("option", "said"),
    [
        (f"first={LAST_WORDS}; sys.exit(1)", "did not start: it exited with code 1"),
        (f"first={LAST_WORDS}; time.sleep(600)", "did not start within its `startup_time`"),
        ("endless", "more than 1,000 pages"),
    ],
)
def test_a_server_that_cannot_start_leaves_the_others_usable(daemon, configure, option, said):
    keys = 'startup_time = "1s"' if "sleep" in option else ""
    configure(server("bad", option, keys=keys), server("s"))
    assert said in run(daemon.client(), "1", "bad_eval").text
    assert value(daemon.client(), "1") == 1

    def is_explained():
        """On a busy machine, a start may run out of time before its first words."""
        names, problems = listing(daemon)
        return said in problems and ("words" in problems) == (option != "endless") and names

    assert wait_until(is_explained) == ["s_eval"]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ('command = ["no-such-program"]', "no-such-program"),
        ("", "needs a `command`"),
        ('command = ["npx", "-c", "x"]', "`npx -c` needs `-p`"),
        ('command = ["cat"]\nprofile = "p"\n[profiles.p]\nread = ["/no/such"]', "/no/such"),
    ],
)
def test_a_wrong_command_is_explained(daemon, configure, keys, said):
    configure(f"[servers.s]\n{keys}")
    assert said in listing(daemon)[1]
    assert said in daemon.call("s_anything").text


@pytest.mark.slow
def test_a_slow_server_is_left_out_until_it_is_ready(daemon, configure, tmp_path):
    waits = f"first=while not os.listdir('{tmp_path}'): time.sleep(0.05)"
    slow = server("slow", waits, keys='startup_time = "3m"', grants=f'read = ["{tmp_path}"]')
    configure(slow, server("s"))
    assert listing(daemon) == (["s_eval"], "server 'slow' is still starting")
    with Host(daemon) as host:
        assert value(host, "1") == 1
        host.tools()
        (tmp_path / "go").touch()
        host.wait_for("notifications/tools/list_changed")
        assert value(host, "1", "slow_eval") == 1


@pytest.mark.slow
def test_restarts_back_off_and_a_mended_server_returns(daemon, configure, tmp_path):
    (starts := tmp_path / "starts").mkdir()
    fails = f"first=write('{starts}/' + ID, str(BORN)); os.stat('{tmp_path}/mended')"
    configure(server("s", fails, grants=f'write = ["{tmp_path}"]'))
    client = daemon.client()
    wait_until(lambda: run(client, "1").is_error and len(list(starts.iterdir())) == 2)
    (tmp_path / "mended").touch()
    wait_until(lambda: not run(client, "1").is_error)
    first, second, third, *_ = sorted(float(path.read_text() or "inf") for path in starts.iterdir())
    assert second - first >= 1
    assert third - second >= 2


def test_explain_names_the_file_that_kept_a_server_from_starting(daemon, configure, tmp_path):
    (needed := tmp_path / "needed").touch()
    configure(server("s", f"first=open('{needed}')"), server("t", f"load={needed}"))
    for tool, failed in (("s_eval", True), ("t_eval", False)):
        result = run(daemon.client(), "1", tool, explain=True)
        assert result.is_error == failed
        assert str(needed) in [denial.target for denial in result.report.denials]


@given(
    st.binary(max_size=40),
    st.dictionaries(
        st.sampled_from(["id", "method", "params", "result"]),
        st.none() | st.floats() | st.integers() | st.text(max_size=5) | st.lists(st.integers()),
    ),
)
def test_any_line_is_noise_or_a_sound_message(before, fields):
    _, message = parse(before + json.dumps({"jsonrpc": "2.0", **fields}).encode())
    if message is not None:
        json.dumps(message, allow_nan=False)
        assert isinstance(message.get("id", 0), int | str)
        assert "method" not in message or isinstance(message["params"], dict)
