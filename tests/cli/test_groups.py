"""What the groups of commands have in common."""

import json

import pytest


@pytest.mark.parametrize("group", ["changes", "image", "pins", "profile", "tokens"])
def test_a_group_lists_when_no_command_is_named(daemon, group):
    listed = json.loads(daemon.cli(group, "list", "--json").stdout)
    assert isinstance(listed, list)
    assert json.loads(daemon.cli(group, "--json").stdout) == listed


def test_the_profiles_are_listed_with_what_runs_under_them(daemon):
    daemon.configure('[profiles.p]\n[tools.t]\ncommand = ["true"]\nprofile = "p"')
    listed = json.loads(daemon.cli("profile", "list", "--json").stdout)
    assert {"profile": "p", "used_by": ["tools.t"]} in listed


def test_a_mistyped_command_exits_with_2_and_a_refused_one_with_1(daemon):
    assert daemon.cli("profile", "lsit").returncode == 2
    assert daemon.cli("profile", "--json", "list").returncode == 1
