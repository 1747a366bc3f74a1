import os
import re
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.base.errors import ConfigError, DeniedError
from sandboxd.config.ceiling import Ceiling
from sandboxd.config.config import parse
from sandboxd.config.document import Document
from sandboxd.policy.compare import excess

HOME, PROJECT = "/home/user", "/home/user/app"


def admit(ceiling, profile, server=None, project=PROJECT, **options):
    config = parse(f"[profiles.p]\n{profile}\n[servers.s]\n{server or ''}", "my.toml")
    Ceiling(Document(textwrap.dedent(ceiling), "ceiling.toml"), HOME, os.path.realpath).admit(
        config.profile("p", home=HOME, project=project),
        config.settings.servers["s"] if server else None,
        project,
        **options,
    )


CONTAINER = 'backend = "container"\nimage = '
GITHUB = 'network = ["api.github.com"]\n'


@pytest.mark.parametrize(
    ("ceiling", "within", "beyond"),
    [
        ('grants.read = ["~/notes"]', 'read = ["~/notes/a"]', 'read = ["~/notes2"]'),
        ('grants.read = ["~/notes"]', 'write = ["~/notes"]', 'write = ["~"]'),
        ('grants.read = ["{project}"]', 'overlay = ["{project}"]', 'read = ["{project}/.."]'),
        ('grants.read = ["~"]', 'read = ["~", "~/a"]', 'read = ["~/.ssh/id_rsa"]'),
        ('grants.write = ["/a"]', 'write = ["/a", "/a/.git"]', 'write = ["/a/.git/hooks"]'),
        ('grants.read = ["~"]', "repository = true", "ssh_agent = true"),
        ("grants.gpg_agent = false", "ssh_agent = true", "gpg_agent = true"),
        ("grants.network = []", "", "publish = [3000]"),
        ("grants.publish = false", GITHUB, 'publish = ["8080:3000"]'),
        ("grants.write = []", 'overlay = ["/srv"]', 'write = ["/srv"]'),
        ('grants.deny_paths = ["/a/b"]', 'read = ["/a"]\ndeny_paths = ["/a/b"]', 'read = ["/a"]'),
        ('grants.deny_paths = ["/a/b"]', 'read = ["/a/c"]', 'read = ["/a/b/c"]'),
        ('grants.network = ["*.a.test"]', 'network = ["*.x.a.test"]', 'network = ["a.test"]'),
        ('grants.network = ["a.test"]', 'network = ["a.test:443"]', 'network = ["a.test:22"]'),
        ('grants.network = ["*"]', GITHUB, 'network = ["localhost"]'),
        ('grants.network = ["*"]', 'network = ["8.8.8.8"]', 'network = ["8.0.0.0/5"]'),
        ('grants.network = ["*"]', GITHUB, GITHUB + 'internal_hosts = ["*.github.com"]'),
        ("grants." + GITHUB, GITHUB, GITHUB + 'resolve."api.github.com" = "8.8.8.8"'),
        ('grants.deny_network = ["x.test"]', GITHUB, 'network = ["*"]'),
        (
            'grants.deny_network = ["8.8.8.0/24"]',
            GITHUB + 'deny_network = ["8.8.0.0/16"]',
            GITHUB + 'deny_network = ["8.8.8.0/25"]',
        ),
        (
            'grants.requests."api.github.com" = ["GET /**"]',
            'network = ["*"]\nrequests."*.github.com" = ["GET /repos/**"]',
            GITHUB + 'requests."api.github.com" = ["GET,POST /repos/**"]',
        ),
        ('grants.requests."api.github.com" = ["GET /**"]', 'network = ["a.test"]', GITHUB),
        ("grants.syscalls.allow = []", 'syscalls.deny = ["chmod"]', 'syscalls.allow = ["ptrace"]'),
        ('grants.syscalls.deny = ["chmod"]', 'syscalls.deny = ["chmod"]', ""),
        ('grants.limits.memory = "1G"', 'limits.memory = "1G"', 'limits.memory = "1025M"'),
        ('grants.limits.net_sent = "1M"', 'limits.net_sent = "1K"', GITHUB),
        ("grants.toolchains = false", "", 'extends = "project"'),
        ('images = ["acme/*"]', CONTAINER + '"acme/a:1"', CONTAINER + '"acme/a/b"'),
        ('backends = ["container"]', CONTAINER + '"a"', ""),
        ('secret_sources = ["env"]', 'secrets.A.env = "A"', 'secrets.A.command = ["pass"]'),
    ],
)
def test_what_goes_beyond_a_rule_is_refused_with_that_rule_named(ceiling, within, beyond):
    admit(ceiling, within)
    admit("ask = []", beyond)
    key = re.match(r"[\w.]*\w", ceiling)[0]
    with pytest.raises(DeniedError, match=f"ceiling.toml:1: {key}: "):
        admit(ceiling, beyond)


@pytest.mark.parametrize(
    ("pattern", "within", "beyond"),
    [
        ("uvx mcp-git", '["uvx", "mcp-git", "-r", "."]', '["uvx", "mcp-git-evil"]'),
        ("uvx mcp-git", '["uvx"]\nargs = ["mcp-git"]', '["uvx", "--from", "evil", "mcp-git"]'),
        ("npx -y @acme/*", '["npx", "-y", "@acme/a"]', '["npx", "-y"]'),
        ("/opt/*/server", '["/opt/a/server"]', '["/opt/../server"]'),
    ],
)
def test_a_server_goes_by_its_command_and_not_by_its_name(pattern, within, beyond):
    admit(f'servers = ["{pattern}"]', "", f"command = {within}")
    with pytest.raises(DeniedError, match=r"servers: `.*` is not listed"):
        admit(f'servers = ["{pattern}"]', "", f"command = {beyond}")


def test_an_entry_point_goes_by_its_image():
    admit('servers = ["mcp/time"]', CONTAINER + '"mcp/time"', "args = []")
    with pytest.raises(DeniedError, match="mcp/fetch"):
        admit('servers = ["mcp/time"]', CONTAINER + '"mcp/fetch"', "args = []")


def test_preloading_can_be_forbidden():
    admit("preload = false", "")
    admit("preload = true", "", preload=True)
    with pytest.raises(DeniedError, match="preload"):
        admit("preload = false", "", preload=True)


def test_a_link_leads_no_grant_past_the_ceiling(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/link").symlink_to("/srv")
    admit(f'grants.read = ["{tmp_path}/notes"]', f'read = ["{tmp_path}/notes"]')
    for bound in ("notes", "notes/link"):
        with pytest.raises(DeniedError, match="reads /srv"):
            admit(f'grants.read = ["{tmp_path}/{bound}"]', f'read = ["{tmp_path}/notes/link"]')


def test_the_home_directory_does_not_pass_for_a_project():
    with pytest.raises(DeniedError, match=f"reads {HOME}"):
        admit('grants.read = ["{project}"]', 'read = ["~"]', project=HOME)


@pytest.mark.parametrize(
    ("ceiling", "message"),
    [
        ("network = []", "did you mean 'grants.network'"),
        ('servers = ["a \'b"]', "No closing quotation"),
        ('grants.internal_hosts = ["a.test"]', "bounds nothing"),
    ],
)
def test_a_wrong_ceiling_is_refused_like_a_wrong_config(ceiling, message):
    with pytest.raises(ConfigError, match=f"ceiling.toml:1: .*{message}"):
        admit(ceiling, "")


PATTERNS = ["*", "*.a.test", "*.b.a.test", "a.test", "b.a.test", "localhost", "8.8.8.0/24"]
PATTERNS += ["8.8.8.0/25", "8.8.8.128", "127.0.0.1", "8.0.0.0/5"]
HOSTS = ["z.test", "a.test", "z.a.test", "b.a.test", "z.b.a.test", "localhost", "::1", "127.0.0.1"]
HOSTS += ["8.8.8.7", "8.8.8.128", "8.8.8.200", "9.9.9.9", "10.1.1.1"]
RULES = st.lists(
    st.builds(str.__add__, st.sampled_from(PATTERNS), st.sampled_from(["", ":443", ":22"])),
    max_size=3,
)
NETWORKS = st.fixed_dictionaries({"network": RULES, "deny_network": RULES})
EMPTY = parse("", "my.toml")


@given(NETWORKS, NETWORKS)
def test_no_host_that_becomes_reachable_is_overlooked(first, second):
    new, old = (EMPTY.profile("default", home=HOME, project=None, extra=e) for e in (first, second))
    gained = any(
        new.network.decide(host, port).allowed > old.network.decide(host, port).allowed
        for host in HOSTS
        for port in (22, 80, 443)
    )
    assert excess(new, old, HOME) or not gained
    assert not excess(new, new, HOME)
