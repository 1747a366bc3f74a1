"""What the groups of commands have in common."""

import json

import pytest

from tests.servers.fixtures import server
from tests.support.daemon import Daemon


@pytest.fixture(scope="module")
def used():
    """A daemon with something to list, since any two empty lists are equal."""
    with Daemon() as daemon:
        draft = '[profiles.draft]\noverlay = ["{project}"]\nworkdir = "{project}"\n'
        daemon.configure(draft + server("s"))
        daemon.sh("touch new", profile="draft").check()
        daemon.call("s_eval")
        daemon.cli("tokens", "create").check_returncode()
        yield daemon


@pytest.mark.parametrize("group", ["changes", "pins", "profile", "tokens"])
def test_a_group_lists_when_no_command_is_named(used, group):
    listed = json.loads(used.cli(group, "list", "--json").stdout)
    assert isinstance(listed, list)
    assert listed
    assert json.loads(used.cli(group, "--json").stdout) == listed


def test_images_are_listed_when_no_command_is_named(used):
    """To list an image takes an engine, so the table's heading stands for it."""
    assert used.cli("image").stdout.startswith("IMAGE")
    assert json.loads(used.cli("image", "--json").stdout) == []


def test_a_configured_image_is_listed_when_no_command_is_named(daemon, engine):
    daemon.configure(engine.config + engine.profile("boxed", engine.bare_image))
    listed = json.loads(daemon.cli("image", "--json").stdout)
    assert [(one["image"], one["profiles"]) for one in listed] == [(engine.bare_image, ["boxed"])]
    assert json.loads(daemon.cli("image", "list", "--json").stdout) == listed


def test_the_profiles_are_listed_with_what_runs_under_them(daemon):
    daemon.configure('[profiles.p]\n[tools.t]\ncommand = ["true"]\nprofile = "p"')
    listed = json.loads(daemon.cli("profile", "list", "--json").stdout)
    assert {"profile": "p", "used_by": ["tools.t"]} in listed


def test_a_mistyped_command_exits_with_2_and_a_refused_one_with_1(daemon):
    assert daemon.cli("profile", "lsit").returncode == 2
    refused = daemon.cli("profile", "--json", "list")
    # A crash exits with 1 too.
    assert (refused.returncode, refused.stderr) == (1, "sandboxd: put options after `list`\n")
