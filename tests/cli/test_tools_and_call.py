"""`sandboxd tools` and `sandboxd call`."""

import json

import pytest

from tests.cli.in_process import cli

TOOL = """
[tools.greet]
description = "Greets.\\u001b[2J\\nAt length."
command = ["echo", "hello", "{name}"]
arguments = { name = { type = "string" } }
"""


def test_tools_are_listed_for_people_and_for_programs(daemon):
    daemon.configure(TOOL)
    rows = [line.split() for line in daemon.cli("tools").stdout.splitlines()]
    assert ["greet", "name", "Greets.\\x1b[2J"] in rows
    assert "greet" in [tool["name"] for tool in json.loads(cli(daemon, "tools", "--json").stdout)]


def test_call_prints_the_text_or_the_whole_result(daemon):
    daemon.configure(TOOL)
    done = daemon.cli("call", "greet", '{"name": "you"}')
    assert (done.returncode, done.stdout, done.stderr) == (0, "hello you\n", "")
    result = json.loads(cli(daemon, "call", "--json", "greet", "-", input='{"name": "é"}').stdout)
    assert result["content"] == [{"type": "text", "text": "hello é\n"}]
    assert result["_meta"]["sandboxd/report"]["outcome"] == "ok"


def test_an_error_result_exits_with_1_and_files_are_summarised(daemon):
    command = "mkdir -p out; printf '\\377\\376\\375' > out/x; false"
    done = cli(daemon, "call", "run_shell", json.dumps({"command": command}))
    assert done.returncode == 1
    assert "[application/octet-stream, 3 B; --json prints it]" in done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run_shel"], "unknown tool"),
        (["run_shell", "{command: ls}"], "not JSON"),
        (["run_shell", "[]"], "JSON object"),
        (["run_shell", "[" * 100_000], "nested"),
        (["--timeout", "0.3s", "run_shell", '{"command": "sleep 999"}'], "--timeout"),
    ],
    ids=["tool", "syntax", "list", "deep", "timeout"],
)
def test_mistakes_are_named(daemon, words, message):
    done = cli(daemon, "call", *words)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
