"""Each target accepts its seeds, and the inputs with which fuzzing has found faults."""

import os
import subprocess

import pytest

from tests.fuzz import compiled, growth
from tests.fuzz.target import Target, targets
from tests.support import need

_ENTRY = b"DIRC\0\0\0\2\0\0\0\1" + bytes(60) + b"\0\5"
FOUND = [
    ("sniffing", b"M" * 33 + b" / HTTP/1.1\r\nHost: other.test\r\n\r\n"),
    ("sniffing", b"GET / \nHTTP/"),
    ("git_configs", b'[core]\nhooksPath = " hooks "\na = b\xc2\xa0\nc = d ""\n'),
    ("git_configs", b'[remote "a\\"b\\c"]\nurl = x\n'),
    ("git_configs", b'[a]\nb = \xdd""\x9a\n'),
    ("git_indexes", _ENTRY + b"a name that ends in the hash\0\1\1"),
    ("json_with_comments", b"/*"),
    ("deny_paths", b"[b-a]"),
    ("deny_paths", b"*" * 80 + b"r"),
    ("durations", b".05ms"),
    ("durations", b"." + b"0" * 96 + b"1ms"),
    ("dns_relay", b"\xff\xff\0\1after an empty datagram"),
    ("tcp_resets", b"\0P" + bytes(11) + b"\x14"),
    ("masked_arguments", b'{"password": "\\ud800bcd"}'),
    ("host_lines", rb'{"jsonrpc": "2.0", "method": "a", "params": {"b": "\u3d\ud9d8"}}'),
    ("host_configs_in_toml", b'[mcp_servers.a]\ncommand = "x"\nargs = { b = 1 }\n'),
    ("host_configs_in_toml", b'[mcp_servers.a]\ncommand = ["x"]\n[mcp_servers.a.args]\nb = 1\n'),
]
# The middle is repeated. Each took quadratic time, which at this size is past any test's limit.
SIZE = 1 << 20
SLOW = [
    ("hostname_rules", (b"[", b":", b"")),
    ("rates", (b"1", b" ", b"x")),
    ("shell_scripts", (b"", b"-", b"e")),
    ("own_config", (b"tools.t.command = [", b'"sh",', b"]")),
    ("server_commands", (b"uv --directory ", b"/aaa", b" run x")),
    ("git_configs", (b"[a]", b"\nb = c\\", b"")),
    ("git_configs", (b"[a]", b"\nb = c\\", b'\n"')),
    ("git_credentials", (b"", b" ", b"x")),
    ("user_settings", (b"a", b" ", b"= 1")),
    ("user_settings", (b"", b"://@", b"")),
    ("ssh_configs", (b"Host a", b" ", b"b")),
    ("tool_complaints", (b"a", b":", b"b")),
    ("tool_complaints", (b"a", b":1", b"b")),
]
FOUND_IN_C = {"c_paths": [b"\1b/two/\0\0/d\0"], "c_shortcut": [b"\5\0"]}


@pytest.mark.parametrize("name", targets())
def test_the_seeds_reach_the_checks(name):
    target = targets()[name]
    assert any(target.parse(seed) for seed in target.seeds)
    for seed in target.seeds:
        target.check(seed)


@pytest.mark.parametrize(("name", "data"), FOUND)
def test_an_input_that_found_a_fault(name, data):
    targets()[name].check(data)


@pytest.mark.parametrize(("name", "parts"), SLOW)
def test_an_input_that_took_quadratic_time(name, parts):
    targets()[name].parse(growth.stretched(parts, SIZE))


def test_the_search_finds_a_parser_that_never_ends(monkeypatch):
    def parser(data):
        while len(data) > growth.SIZE:
            pass
        yield

    monkeypatch.setattr(growth, "_ENDLESS_SECONDS", 0.1)
    assert growth.search(Target(parser, [b"a"], ()), [], 60)[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", compiled.SEEDS)
def test_the_c_code_under_sanitizers(name, tmp_path):
    program = compiled.build(name, tmp_path, [need("gcc"), compiled.SOURCES / "replay.c"])
    for number, data in enumerate([*compiled.SEEDS[name], *FOUND_IN_C.get(name, ())]):
        (tmp_path / f"input-{number}").write_bytes(data)
    env = os.environ | compiled.ENVIRONMENT | {"TMPDIR": str(tmp_path)}
    # It enters a directory of its own, so the paths are absolute.
    subprocess.run([program, *tmp_path.glob("input-*")], env=env, check=True)
