import json
import textwrap

import pytest

from sandboxd.admin.tuning import why
from sandboxd.admin.tuning.difference import between_configs
from sandboxd.admin.tuning.origins import origins
from sandboxd.base.paths import Dirs
from sandboxd.config import loading
from sandboxd.config.config import parse
from sandboxd.config.paths import PathVariables
from tests.cli.in_process import cli
from tests.support.mocks import HttpMock

CONFIG = """\
[profiles.base]
read = ["~"]
limits.time = "1m"
[profiles.p]
extends = "base"
write = ["{project}"]
deny_paths = ["{project}/.env"]
limits.time = "2m"
"""


def test_show_says_where_each_setting_came_from(daemon):
    daemon.configure(CONFIG)
    shown = json.loads(cli(daemon, "profile", "show", "p", "--json").stdout)["settings"]
    found = {one["key"]: (one["value"], one["profile"], one["source"]) for one in shown}
    assert found["read"] == (str(daemon.home), "base", f"{daemon.dirs.config}:2")
    assert found["limits.time"] == ("2m", "p", f"{daemon.dirs.config}:8")
    assert found["limits.memory"] == ("512MiB", "default", "built-in")
    assert "did you mean 'base'" in cli(daemon, "profile", "show", "bsae").stderr


def test_show_needs_no_project():
    shown = origins(parse(CONFIG, "my.toml"), "p", PathVariables("/home/me", "/home/me"))
    assert [one.value for one in shown if one.key == ("write",)] == ["{project}"]


def test_why_agrees_with_a_real_sandbox_about_paths(own_daemon, monkeypatch):
    daemon = own_daemon.start()
    daemon.configure(CONFIG)
    monkeypatch.setenv("HOME", str(daemon.home))
    expected = {
        daemon.home / "notes": "read-only",
        daemon.home / ".ssh/id": "hidden",
        daemon.project / "code": "writable",
        daemon.project / ".env": "hidden",
        daemon.project / ".git/hooks/pre-commit": "held for review",
        daemon.home.parent / "elsewhere": "hidden",
    }
    for path in expected:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text")
    config = loading.load(daemon.dirs.config)
    profile = config.profile("p", home=str(daemon.home), project=str(daemon.project))
    probe = """
        grep -q text "$1" || { echo hidden; exit; }
        echo >>"$1" && echo writable || echo read-only
    """
    for path, access in expected.items():
        tried = daemon.run(["sh", "-c", probe, "sh", path], profile="p").stdout.decode().strip()
        if tried == "writable" and path.read_text() == "text":
            tried = "held for review"
        assert why.of_path(profile, str(path), config, Dirs.find()).access == tried == access
    said = cli(daemon, "profile", "why", "p", "./.env").stdout
    assert "hidden by `deny_paths` (sandboxd.toml:7)" in said


def test_why_agrees_with_the_gateway_about_hosts(daemon):
    with HttpMock() as listed, HttpMock() as other:
        daemon.configure(
            f'[profiles.p]\n{listed.allow("a.test")}requests."a.test" = ["GET /open/**"]\n'
        )
        policy = loading.load(daemon.dirs.config).profile("p", home="/h", project=None).network
        urls = [listed.url("a.test", "/open/x"), listed.url("a.test", "/open/../shut")]
        urls += [other.url("a.test", "/open/x"), listed.url("b.test"), listed.url("localhost")]
        said = [why.of_hostname(policy, url, "GET").allowed for url in urls]
        tried = [daemon.run(["curl", "-sf", url], profile="p").exit_code == 0 for url in urls]
    assert said == tried == [True, False, False, False, False]


@pytest.mark.parametrize(
    ("name", "access"),
    [
        ("read", "allowed"),
        ("ptrace", "allowed"),
        ("mount", "refused"),
        ("mkdir", "refused"),
        ("socket", "allowed in part"),
        ("io_uring_enter", "absent (ENOSYS)"),
    ],
)
def test_why_answers_for_a_syscall(name, access):
    config = parse('profiles.p.syscalls = { allow = ["ptrace"], deny = ["mkdir"] }', "my.toml")
    assert why.of_syscall(config.profile("p", home="/h", project=None), name).access == access


def changes(old, new):
    configs = (parse(textwrap.dedent(text), "my.toml") for text in (old, new))
    return [(one.direction, one.subject, one.key) for one in between_configs(*configs)]


@pytest.mark.parametrize(
    ("less", "more", "key"),
    [
        ('read = ["~/a/b"]', 'read = ["~/a"]', "read"),
        ('read = ["~"]', 'read = ["~", "~/.aws"]', "read"),
        ('overlay = ["{project}"]', 'write = ["{project}"]', "write"),
        ('write = ["/a"]\nread = ["/a/b"]', 'write = ["/a"]', "write"),
        ('write = ["/a"]', 'write = ["/a", "/a/.git/hooks"]', "write"),
        ('read = ["/a"]\ndeny_paths = ["/a/b"]', 'read = ["/a"]', "deny_paths"),
        ('network = ["a.test:443"]', 'network = ["a.test"]', "network"),
        ('network = ["*"]\nrequests."a.test" = ["GET /"]', 'network = ["*"]', "requests"),
        ('secrets.A = { env = "A", hosts = ["a.test"] }', 'secrets.A.env = "A"', "secrets"),
        ("", 'authorities = ["/ca.pem"]', "authorities"),
        ('syscalls.deny = ["mkdir"]', "", "syscalls.deny"),
        ('limits.net_sent = "1M"', "", "limits.net_sent"),
        ('inputs = ["/a/b"]', 'inputs = ["/a"]', "inputs"),
        ("", "toolchains = true", "toolchains"),
    ],
)
def test_diff_tells_wider_from_narrower(less, more, key):
    less, more = f"[profiles.p]\n{less}", f"[profiles.p]\n{more}"
    assert set(changes(less, more)) == {("wider", "profiles.p", key)}
    assert set(changes(more, less)) == {("narrower", "profiles.p", key)}


def test_diff_ignores_another_spelling():
    old = 'profiles.p = { read = ["/a"], network = ["*.a.test"], limits.time = 60 }'
    new = """
        [profiles.p]
        read = ["/a/", "/a/b"]
        network = ["*.A.test", "x.a.test"]
        limits.time = "1m"
    """
    assert changes(old, new) == []


@pytest.mark.parametrize(
    ("before", "after", "subject"),
    [
        ("", 'profile = "public-web"', "servers.s"),
        ("", 'secrets.A.file = "/key"', "servers.s"),
        ("", 'tools."x*".profile = "public-web"', "servers.s.tools.x*"),
        (
            'profile = "public-web"\ntools.x.profile = "default"',
            'profile = "public-web"',
            "servers.s.tools.x",
        ),
    ],
)
def test_diff_sees_a_server_gain_rights_while_no_profile_changes(before, after, subject):
    found = changes(*(f'[servers.s]\ncommand = ["s"]\n{one}' for one in (before, after)))
    assert {one[:2] for one in found} == {("wider", subject)}


def test_diff_says_once_what_a_profile_gains_and_names_who_moves_to_it():
    new = 'profiles.p.read = ["/a"]\ntools.run_shell.profile = "p"'
    assert changes("", new) == [
        ("wider", "profiles.p", "read"),
        ("wider", "tools.run_shell", "profile"),
    ]


def test_diff_fails_on_wider_alone(own_daemon, tmp_path):
    old, new = tmp_path / "old.toml", tmp_path / "new.toml"
    old.write_text(CONFIG)
    new.write_text(CONFIG.replace('deny_paths = ["{project}/.env"]', ""))
    wider, narrower = (cli(own_daemon, "profile", "diff", *two) for two in ((old, new), (new, old)))
    assert (wider.returncode, wider.stdout) == (
        1,
        "wider     profiles.p: now writes {project}/.env\n",
    )
    assert narrower.returncode == 0
    missing = cli(own_daemon, "profile", "diff", old, tmp_path / "absent.toml")
    assert (missing.returncode, "cannot be read" in missing.stderr) == (1, True)
