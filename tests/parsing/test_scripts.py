"""A tool's template cannot put a value where an interpreter would run it."""

import json
import shlex
import subprocess

import pytest

from sandboxd.base.errors import ConfigError
from sandboxd.config.config import parse


def tool(line, kind="string"):
    command, _, stdin = line.partition(" <<< ")
    return of(json.dumps(shlex.split(command)), stdin, kind)


def of(command, stdin="", kind="string"):
    text = f"command = {command}\nstdin = {json.dumps(stdin)}\narguments.a.type = '{kind}'"
    return parse(f"[tools.t]\n{text}", "test").tools["t"]


@pytest.mark.parametrize(
    "line",
    [
        "sh -c 'echo {a}'",
        "sh -c '{a}{a}'",
        "/bin/bash -lc 'echo {a}'",
        "bash -euo pipefail -c -- 'echo {a}'",
        "bash -c -e 'echo {a}'",
        "zsh +o nomatch -ec 'cd {project} && make'",
        "sh -c {project}",
        "fish --command='echo {a}'",
        "python3.12 -W ignore -uc 'print({a})'",
        "python '-cprint({a})'",
        "node --max-old-space-size 64 --eval 'f({a})'",
        "node -pe 'f({a})'",
        "node -p -e 'f({a})'",
        "deno eval 'f({a})'",
        "perl -Mstrict -lne 'print {a}'",
        "ruby -e 1 -e 'puts {a}'",
        "php -r 'echo {a};'",
        "awk -F : -v x=1 '/{a}/' file",
        "sed -n 's/x/{a}/p'",
        "sed file -i -e 's/x/{a}/'",
        "jq --arg k v .{a}",
        "sqlite3 db 'select {a}'",
        "ssh -p 22 host cat {a}",
        "env -i A=1 timeout -s KILL 5 nice -n 1 busybox sh -c 'echo {a}'",
        "timeout 5 awk /{a}/",
        "env -S 'echo {a}'",
        "flock /tmp/lock -c 'echo {a}'",
        "unknown-wrapper --flag bash -c 'echo {a}'",
        "xargs -n 1 sh -c 'echo {a}'",
        "xargs -I % sh -c 'echo %' <<< {a}",
        "sh <<< echo {a}",
        "bash -s one <<< echo {a}",
        "uv run python - <<< print({a})",
        "env node <<< f('{project}')",
        "python3 /dev/stdin <<< print({a})",
        "awk -f - file <<< /{a}/",
    ],
)
def test_a_value_inside_a_script_is_refused(line):
    with pytest.raises(ConfigError, match=r"inside a script.*pass it as data"):
        tool(line)


def test_a_command_may_name_a_hundred_interpreters():
    assert len(tool("sh " * 100).command) == 100
    with pytest.raises(ConfigError, match="names more than 100 shells and interpreters"):
        tool("sh " * 101)


@pytest.mark.parametrize(
    "line",
    [
        "bash -c -- {a}",
        "node --eval={a}",
        "sed -e {a} file",
        "python3 -u - <<< {a}\n",
        "sh -c 'echo \"$1\"' sh x{a} {project}",
        "sh -c cat <<< text {a}",
        "sh {project}/run.sh -c x{a} <<< text {a}",
        "python3 script.py -c x{a}",
        "python3 -m pytest -c {project}/a.ini <<< text {a}",
        "python3 -c pass -c x{a}",
        "perl -I{project}/lib -ne print <<< text {a}",
        "awk -v x={a} 'END {{ print x }}' {project}/file",
        "sed -f script {project}/file",
        "jq --arg k x{a} .",
        "sqlite3 {project}/db {a}",
        "grep -c sed x{a}",
        "env A={a} timeout 5 grep -e x{a} <<< text {a}",
        "xargs sh -c 'echo \"$@\"' sh <<< text {a}",
        "ssh user@{a} uptime",
    ],
)
def test_a_value_that_is_data_or_the_whole_script_is_accepted(line):
    assert tool(line).command


def test_a_number_cannot_be_code():
    assert tool("sh -c 'sleep {a}'", "integer").command


@pytest.mark.parametrize("line", ["sh -c x{a}", "python -c x{a}", "perl -e x{a}", "awk x{a}"])
def test_the_advised_spelling_keeps_a_value_as_text(line):
    with pytest.raises(ConfigError) as refusal:
        tool(line)
    advised = of(str(refusal.value).partition("pass it as data: ")[2].splitlines()[0])
    value = "'\"$(echo run)`echo run`; exit 3"
    argv = advised.render({"a": value}, home="/", project=None).argv
    assert subprocess.check_output(argv, text=True).strip() == value
