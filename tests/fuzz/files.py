"""Targets for files: a repository's, an MCP host's, a package manager's and our own config."""

import json
import os
import struct
import subprocess
import tomllib
from contextlib import suppress
from os import fsdecode
from pathlib import Path
from types import SimpleNamespace

from sandboxd.admin.importing import env_file, jsonc
from sandboxd.admin.importing.host_config import HostConfig
from sandboxd.admin.importing.launch import read_launch
from sandboxd.base.errors import SandboxdError
from sandboxd.config import config, toml_writer
from sandboxd.policy import deny_patterns, git_config, git_index
from sandboxd.sandbox.mounts import agents, harmless, python_sources, user_files
from sandboxd.sandbox.secrets import contents, dotenv, git_tokens
from tests.fuzz.target import saved, target

_GIT_CONFIG = (
    '[core]\n\tbare\n\thooksPath = "a b"\\\n c # d\n[remote "o\\"x"] url = https://me:pw@a.test/r\n'
    "[http.x]\r\nextraheader = a\\n\\tb ; c\n[alias]\nst = status -s\n[credential]\nhelper = !f\n"
)
_JSONC = (
    '\ufeff{ // one\r\n "mcpServers": {"a": {"command": "npx", /* two */ "args": ["-y", "//",],'
    ' "env": {"K": "${env:K:-x}"}, "cwd": "~"}, "b": {"url": "https://a.test"}},\n "projects": {}}'
)
_SETTINGS = (
    "[global]\nindex-url = https://me:pw@a.test/simple # c\n//a.test/:_authToken=abc\n  more\n"
    "- ssh://git:pw@a.test\nkey: 'v'\n"
)


@target(_GIT_CONFIG, errors=(ValueError,))
def git_configs(data):
    git_config.parse(fsdecode(data), strict=False)
    settings = git_config.parse(fsdecode(data))
    verdicts = [one.is_harmless for one in settings]
    yield
    command = ["git", "config", "--file=-", "--no-includes", "--list", "--null"]
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    git = subprocess.run(command, input=data, capture_output=True, cwd="/", env=env)
    if not git.returncode:
        listed = [one.partition("\n") for one in fsdecode(git.stdout).split("\0")[:-1]]
        assert len(listed) == len(verdicts)
        for (name, has_value, value), ours in zip(listed, settings, strict=True):
            # Git before 2.45 turns a tab between words into a space. Quotes can split a character.
            assert os.fsencode(ours.value.replace("\t", " ")) == os.fsencode(
                value.replace("\t", " ") if has_value else "true"
            )
            assert list(filter(None, ours.name.split("."))) == list(filter(None, name.split(".")))


@target(_GIT_CONFIG)
def git_credentials(data):
    shown = git_tokens.redact(text := fsdecode(data))
    yield
    assert shown.count("\n") == text.count("\n")
    with suppress(ValueError):
        assert git_tokens.restore(text, shown) == text


def _index(version, names):
    entries = (bytes(60) + struct.pack(">H", 5) + name for name in names)
    return b"DIRC" + struct.pack(">II", version, len(names)) + b"".join(entries) + b"\1" * 20


@target(
    _index(2, [b"a.txt" + bytes(5), b"b.txt" + bytes(5)]),
    _index(4, [b"\0a.txt\0", b"\3py\0"]),
    errors=(ValueError,),
)
def git_indexes(data):
    names = [entry.name for entry in git_index.entries(data)]
    marked, _ = git_index.assume_unchanged(data, set(names), True)
    yield
    assert len(marked) == len(data)
    assert [entry.name for entry in git_index.entries(marked)] == names
    assert not git_index.assume_unchanged(marked, set(names), True)[1]


@target(
    _JSONC, '{"a": {}, "b": [1, {"a": "\\""}]}', "// nothing", errors=(ValueError, RecursionError)
)
def json_with_comments(data):
    value = jsonc.loads(text := data.decode())
    yield
    with suppress(ValueError):
        assert repr(value) == repr(json.loads(text))
    if isinstance(value, dict) and value == json.loads(json.dumps(value)):  # no NaN
        for key in ("new", *list(value)[:2]):
            assert jsonc.loads(jsonc.put(text, [key], [1])) == value | {key: [1]}
            if value:
                assert jsonc.loads(jsonc.update(text, [], {key: [1]})) == value | {key: [1]}
            if key in value and text.count(json.dumps(key)) == 1 and "\\" not in text:
                rest = {name: item for name, item in value.items() if name != key}
                assert jsonc.loads(jsonc.put(text, [key], None)) == rest


def _host_config(name, data):
    file = HostConfig(saved(name, data), Path("/home/me"))
    entries = [entry for entry in file.entries.values() if not entry.skip_reason]
    for entry in entries:
        if not entry.url:
            with suppress(SandboxdError):
                read_launch(file, entry, "/home/me")
    shim = {"command": "sandboxd", "args": ["mcp"]}
    changed = file.changed({entry.location: shim for entry in entries})
    yield
    after = HostConfig(saved(name, os.fsencode(changed)), Path("/home/me"))
    assert all(after.entries[entry.location].is_sandboxed for entry in entries)


@target(_JSONC, errors=(SandboxdError,))
def host_configs(data):
    yield from _host_config("mcp.json", data)


@target(
    '[mcp_servers.a]\ncommand = "uvx"\nargs = [ # c\n "x",\n]\nenv = { K = "v" }\n'
    '[mcp_servers."b"]\nurl = "https://a.test"\n',
    errors=(SandboxdError,),
)
def host_configs_in_toml(data):
    yield from _host_config("config.toml", data)


@target(
    "\ufeffexport A=1 # c\r\nB=\"x\\n\ny\"\n\nC='z'\n", "A=b c\n# d\nE\n", errors=(SandboxdError,)
)
def env_files(data):
    path = str(saved(".env", data))
    with suppress(SandboxdError):
        env_file.read_docker_env(path)
    # python-dotenv takes quadratic time over spaces in a value. The file is the user's own.
    variables = env_file.read_dotenv(str(saved(".env", data[:4096])))
    yield
    assert all(name.isascii() and "=" not in name for name in variables)


@target(
    '[profiles.a]\nextends = "project"\nread = ["~/x", "{project}/y"]\nnetwork = ["*.a.test:443"]\n'
    'deny_paths = ["*.pem"]\nlimits = { time = "1m", memory = "1G" }\nenv.A = "b"\n'
    'requests."b.a.test" = ["GET /**"]\n',
    '[tools.t]\ncommand = ["sh", "-c", "echo $1", "sh", "{w}"]\narguments.w = { type = "string" }\n'
    '[servers.s]\ncommand = ["x"]\n[clients.c]\nask = ["t"]\nrate = "5/m"\n[daemon]\nparked = 1\n',
    errors=(SandboxdError,),
)
def own_config(data):
    config.parse(data.decode(errors="replace"), "sandboxd.toml", ())
    yield


@target('a "b" \\ \x7f\u2028 \U0001f600')
def toml_values(data):
    text = data.decode(errors="replace")
    table = toml_writer.toml_table("[t]", values := {text: [text, {text: 1}]})
    yield
    assert tomllib.loads(table) == {"t": values}


@target("*.pem\n!a/**/[b-c]?.pem\n/x\\ y/", errors=(ValueError,))
def deny_paths(data):
    patterns = [deny_patterns.Pattern("", line) for line in fsdecode(data).split("\n")[:8] if line]
    matches = deny_patterns.matcher(deny_patterns.from_root(patterns, ["/p[1]"]))
    found = [matches(path) for path in ("/p[1]/a/b1.pem", "/p[1]/x y/", "/p1/a.pem")]
    yield
    assert not found[-1]


@target(_SETTINGS, "-----BEGIN PRIVATE KEY-----\n", 'export TOKEN="abc"\n', _GIT_CONFIG)
def secret_files(data):
    shown = [contents.shown(kind, data) for kind in ("key", "script", "settings", "git")]
    yield
    assert shown[0] in (None, data)
    assert b"PRIVATE KEY" not in (shown[1] or b"")


@target(
    _SETTINGS,
    '[a]\ntoken = "x"\n"https://u:p@h" = [1, {b = "c"}, 2020-01-01]\n[[d]]\ne = 1.5\n',
    '<?xml version="1.0"?><s xmlns="u"><servers><p>x</p></servers><m a="b">http://u:p@h</m></s>',
)
def user_settings(data):
    # tomllib takes quadratic time over a dotted key. The file is the user's own.
    forms = {"lines": data, "toml": data[:4096], "xml": data}
    shown = [harmless.settings(fsdecode(text), form, ".*") for form, text in forms.items()]
    yield
    if not shown[1].startswith("sandboxd could not"):
        tomllib.loads(shown[1])


@target('Host a\n  User = me # c\n  IdentityFile "~/.ssh/k"\nMatch all\n  ProxyCommand nc %h\n')
def ssh_configs(data):
    text = fsdecode(data).lower().replace("include", "")  # which would list the machine's files
    files = SimpleNamespace(home="/home/me", read=lambda _: text, read_public=lambda _: "key")
    generated = agents.SshSettings(files).generated
    yield
    assert "Match all\n" in generated["/etc/ssh/ssh_config"]


@target(
    "/a/b  \nimport x\nMAPPING = {'m': '/a/m/__init__.py'}\n",
    "-----BEGIN CERTIFICATE-----\nAA==\n-----END CERTIFICATE-----\n",
    "bash ./run.sh; python3 -m app b'x.py' require('dotenv')",
)
def project_files(data):
    named = [python_sources._named_by(str(saved(name, data))) for name in ("a.pth", "a.py")]
    certificates = user_files.certificates(fsdecode(data))
    dotenv.may_load(str(saved("package.json", data).with_name(".env")), fsdecode(data[: 16 << 10]))
    yield
    assert all(path.startswith("/") for paths in named for path in paths)
    assert "PRIVATE KEY-" not in certificates
