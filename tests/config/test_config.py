import json
import runpy
import textwrap
import tomllib

import jsonschema
import pytest

from sandboxd.base.errors import ConfigError, RequestError
from sandboxd.base.pathnames import literal
from sandboxd.config.config import ConfigSettings, built_in, parse
from sandboxd.config.document import Document
from tests.support import ROOT

HOME, PROJECT = "/home/user", "/home/user/app"


def config(text, *supplied):
    documents = [Document(textwrap.dedent(one), f"etc{n}.toml") for n, one in enumerate(supplied)]
    return parse(textwrap.dedent(text), "my.toml", documents)


def profile(text, name="p", project=PROJECT, **extra):
    return config(text).profile(name, home=HOME, project=project, extra=extra)


def test_the_default_profile_grants_nothing():
    default = profile("", "default")
    assert (default.read, default.write, default.overlay, default.network.allow) == ((),) * 4
    assert (default.limits.time, default.limits.memory) == (30, 512 * 1024**2)


def test_lists_add_tables_merge_and_scalars_replace():
    child = profile("""
        [profiles.base]
        read = ["/a"]
        workdir = "/a"
        env = { A = "1", B = "1" }
        limits = { time = "1m", memory = "1G" }
        [profiles.p]
        extends = "base"
        read = ["~/b", "/a/"]
        workdir = "{project}"
        env = { B = 2 }
        limits.time = "2m"
    """)
    assert child.read == ("/a", f"{HOME}/b")
    assert child.workdir == PROJECT
    assert dict(child.env) == {"A": "1", "B": "2"}
    assert (child.limits.time, child.limits.memory, child.limits.processes) == (120, 1024**3, 256)


def test_a_secret_never_inherits_anothers_hosts():
    (secret,) = profile("""
        profiles.base.secrets.TOKEN = { file = "/a", hosts = ["a.test"] }
        profiles.p = { extends = "base", secrets.TOKEN = { env = "B", hosts = ["b.test"] } }
    """).network.secrets
    assert (secret.source, [str(host) for host in secret.hosts]) == ("env", ["b.test"])


def test_a_table_for_default_reaches_every_profile():
    assert profile('profiles.default.deny_paths = ["~/x"]', "project").deny_paths == (f"{HOME}/x",)


def test_a_profile_with_a_built_in_name_does_not_inherit_its_grants():
    assert [str(rule) for rule in profile("", "public-web").network.allow] == ["*"]
    own = profile('profiles.public-web.network = ["a.test"]', "public-web")
    assert [str(rule) for rule in own.network.allow] == ["a.test"]


def test_a_built_in_tool_can_be_adjusted_or_switched_off():
    tools = config('tools.run_shell.enabled = false\ntools.run_python.profile = "project"').tools
    assert list(tools) == ["run_python"]
    assert (tools["run_python"].profile, tools["run_python"].command[0]) == ("project", "python3")


@pytest.mark.parametrize("project", [None, "/", "/home", HOME, f"{HOME}/app/..", "relative"])
def test_the_project_is_never_the_home_directory_or_above(project):
    assert profile("", "default", project).project is None
    with pytest.raises(RequestError, match="--project"):
        profile("", "project", project)


@pytest.mark.parametrize("path", ["/a/{project}", "/a/$HOME", "/a/*", "/a/}{", "/a/{$}"])
def test_a_real_path_can_be_spelt_whatever_is_in_it(path):
    assert profile("", "default", read=[literal(path)]).read == (path,)


def test_a_process_profile_can_extend_a_container_profile():
    text = """
        profiles.base = { backend = "container", image = "python:3" }
        profiles.p = { extends = "base", backend = "process" }
    """
    assert (profile(text, "base").image, profile(text).image) == ("python:3", None)


@pytest.mark.parametrize(
    "extra", [{"backend": "container"}, {"image": "x"}, {"extends": "project"}]
)
def test_a_callers_layer_is_checked_like_the_config(extra):
    with pytest.raises(RequestError, match=next(iter(extra))):
        profile("", "default", **extra)


SUPPLIED = """
    profiles.acme = { extends = "project", network = ["acme.test"] }
    servers.acme = { command = ["acme-server"], profile = "acme" }
"""


def test_a_supplied_profile_takes_nothing_from_the_users_tables():
    text = """
        profiles.default.read = ["~"]
        profiles.project.read = ["/srv"]
        profiles.mine = { extends = "acme", read = ["/mine"] }
    """
    both = config(text, SUPPLIED)
    reads = {n: both.profile(n, home=HOME, project=PROJECT).read for n in both.profile_names}
    assert (reads["acme"], reads["mine"], reads["project"]) == ((), ("/mine",), (HOME, "/srv"))
    assert both.settings.servers["acme"].command == ["acme-server"]


@pytest.mark.parametrize(
    ("text", "more", "message"),
    [
        ('profiles.acme.read = ["/"]', "", "my.toml:1: profiles.acme: etc0.toml supplies"),
        ("servers.acme.enabled = false", "", "my.toml:1: servers.acme: etc0.toml supplies"),
        ("", "[profiles.acme]", "etc1.toml:1: profiles.acme: etc0.toml supplies"),
        ("[profiles.mine]", 'profiles.x.extends = "mine"', "etc1.toml:1: .* a user's profile"),
        ("", 'servers.x.command = ["x"]', "etc1.toml:1: .* users can change 'default'"),
        ("", "[clients.x]", "etc1.toml:1: clients: unknown key"),
    ],
)
def test_what_is_supplied_cannot_be_redefined(text, more, message):
    with pytest.raises(ConfigError, match=message):
        config(text, SUPPLIED, more)


def test_the_schema_for_editors_agrees_with_the_models():
    generator = runpy.run_path(str(ROOT / "scripts/generate-config-reference"))
    validator = jsonschema.Draft202012Validator(json.loads(generator["schema"](ConfigSettings)))
    validator.validate(built_in().data)
    validator.validate(tomllib.loads('tools.run_shell.enabled = false\nclients.a.ask = ["x"]'))
    assert not validator.is_valid(tomllib.loads("profiles.p.netwrok = []"))
    assert "| `limits.memory` | size |" in generator["reference"]()
