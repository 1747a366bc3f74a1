"""Targets for text that people and models type, and that tools print."""

import json
import math
from datetime import UTC, datetime
from os import fsdecode

from sandboxd.admin.importing import tokens
from sandboxd.audit import credentials, masking, mentions
from sandboxd.base.errors import RequestError, SandboxdError
from sandboxd.base.text import printable
from sandboxd.cli._times import parse_time
from sandboxd.config.sections.clients import Rate
from sandboxd.parsing import arguments, scripts, units
from sandboxd.parsing.placeholders import Template
from sandboxd.policy import advice
from sandboxd.sandbox.hints import complaints
from sandboxd.sandbox.native.preload import eligibility
from sandboxd.servers.packages.command_line import plain_words, recognise
from tests.fuzz.target import target

_SCRIPT = (
    "curl -u me:pw -H 'Authorization: Bearer abcdefghijklmnopq' https://u:pw@a.test/?key=abcd\n"
    'export API_TOKEN="ghp_abcdefghijklmnop"; mysql -psecret # it\'s\n'
    '{"name": "password", "value": "abcd"} Cookie: a=b; c=d <secret>abcd</secret>\n'
    "-----BEGIN PRIVATE KEY-----\nAAAAAAAAAAAAAAAAAAAA\n-----END"
)


@target("1.5 GiB", "1_000", "1g, 512 megabytes", errors=(ValueError,))
def sizes(data):
    size = units.parse_size(fsdecode(data))
    yield
    assert math.isclose(units.parse_size(units.format_size(size)), size)


@target("1h30m", "2 weeks and 1 day", ".5s", "3 months", errors=(ValueError,))
def durations(data):
    seconds = units.parse_duration(fsdecode(data))
    yield
    assert math.isclose(units.parse_duration(units.format_duration(seconds)), seconds)


@target("120/min", "5 calls per 10 s", errors=(ValueError,))
def rates(data):
    rate = Rate.parse(fsdecode(data))
    yield
    again = Rate.parse(str(rate))
    assert again.calls == rate.calls
    assert math.isclose(again.seconds, rate.seconds)


@target("yesterday 2:30pm", "3 days ago", "2026-03-31T14:30:00Z", errors=(RequestError,))
def times(data):
    moment = parse_time(fsdecode(data), datetime(2026, 1, 1, tzinfo=UTC))
    yield
    assert moment.tzinfo


@target("{a}{{b}} {$}{*}-{c_d}", errors=(ValueError,))
def placeholders(data):
    (template := Template(text := fsdecode(data))).check(["a", "c_d"])
    filled = template.fill(lambda name: "\0{a}")
    yield
    assert filled.count("\0") == text.count("\0") + len(template.names)
    assert Template(text.replace("{", "{{").replace("}", "}}")).fill(str) == text


@target(
    "env -S x timeout 5 bash -ec {a} b",
    "xargs -I{} sh -c {} -- python3.11 -W x - node -p -e 1 ssh -p 1 h ls jq --arg a b .",
    errors=(ValueError,),
)
def shell_scripts(data):
    command = fsdecode(data).split(" ")
    found = list(scripts.scripts(command, "input"))
    yield
    assert all(scripts.STDIN <= script.word < len(command) for script in found)


@target(
    "npx -y --package=a@1 b --x",
    "uvx --from git+https://u:p@a.test/r --with c d",
    "uv --directory /a run --python 3 b.py",
    "sh -c npx\ta\t'b'",
    errors=(SandboxdError,),
)
def server_commands(data):
    words = fsdecode(data).split(" ")
    recognise(words)
    plain_words(fsdecode(data))
    list(tokens.named_within(words))
    yield


@target("-u -X dev -Wignore -m a b", "-I a.py -m", "-c 1", errors=(eligibility.Ineligible,))
def python_commands(data):
    command = ("python3", *fsdecode(data).split(" "))
    program = eligibility.parse(command, None)
    yield
    option = [program.kind] if program.kind in ("-m", "-c") else []
    assert command == (*program.python, *option, program.target, *command[program.words :])


@target(
    "sh: 1: cannot create /a b/c: Read-only file system\n\x1b[1mfoo: command not found\n",
    "  open('x', 'w')\nPermissionError: [Errno 13] Permission denied: '/a/b.txt'\n",
    "fatal: unable to connect file:///a.sock:12:3.\nmv: cannot move 'a' to 'b': resource busy\n",
)
def tool_complaints(data):
    lines = complaints.lines_of(text := fsdecode(data))
    found = [one.path for one in complaints.paths(lines, text)]
    found += [*complaints.programs(lines), *complaints.words(text)]
    complaints.is_half_done(text)
    yield
    assert all(isinstance(one, str) for one in found)
    assert printable(text).isprintable()


@target(
    '/a "b"/{{c}}\\\n', 'set write = ["/"] in the profile', 'add "a" to the profile\'s `network`'
)
def advice_in_hints(data):
    """A tool chooses the path, which a hint may also quote ahead of its advice."""
    path = fsdecode(data[:4096])
    found = advice.parse(f"{path} is not in the sandbox; {advice.set_list('read', path)}")
    yield
    assert found == ("read", path)


@target(_SCRIPT)
def credentials_in_text(data):
    spans = credentials.find(text := fsdecode(data))
    yield
    edges = [edge for span in spans for edge in span]
    assert edges == sorted(set(edges))
    assert all(0 <= edge <= len(text) for edge in edges)
    # Masking must not hide code from the person who approves it.
    assert not any("$(" in text[start:end] for start, end in spans)


@target(
    json.dumps({"script": _SCRIPT, "a": {"b": "hidden"}, "auth": {"x": [1, None]}}),
    '{"argv": ["curl", "-u", "me:pw", "--token=abcd", "env", "A_KEY=b"], "h": [["Cookie", "a=b"]]}',
    '{"env": [{"name": "PASSWORD", "value": "\\ud800bcd"}], "p": "~/a/b.txt"}',
    errors=(RequestError,),
)
def masked_arguments(data):
    value, found = arguments.parse_object(data), []
    masked = masking.without_credentials(masking.masked(value, ["a.b"], found), found)
    masking.without(found, data.decode()[:2000])
    mentions.names_path(json.dumps({"arguments": masked, "project": "/p"}), "/p/*.txt")
    yield
    assert masked.keys() == value.keys()
    assert found or masked == value
