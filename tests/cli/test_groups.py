"""What the groups of commands have in common."""

import json
import subprocess

import pytest

from tests.cli.in_process import cli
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
        cli(daemon, "tokens", "create").check_returncode()
        yield daemon


@pytest.mark.parametrize("group", ["changes", "pins", "profile", "tokens"])
def test_a_group_lists_when_no_command_is_named(used, group):
    listed = json.loads(cli(used, group, "list", "--json").stdout)
    assert isinstance(listed, list)
    assert listed
    assert json.loads(cli(used, group, "--json").stdout) == listed


def test_images_are_listed_when_no_command_is_named(used):
    """To list an image takes an engine, so the table's heading stands for it."""
    assert cli(used, "image").stdout.startswith("IMAGE")
    assert json.loads(cli(used, "image", "--json").stdout) == []


def test_a_configured_image_is_listed_when_no_command_is_named(daemon, engine):
    daemon.configure(engine.config + engine.profile("boxed", engine.bare_image))
    listed = json.loads(cli(daemon, "image", "--json").stdout)
    assert [(one["image"], one["profiles"]) for one in listed] == [(engine.bare_image, ["boxed"])]
    assert json.loads(cli(daemon, "image", "list", "--json").stdout) == listed


def test_the_profiles_are_listed_with_what_runs_under_them(daemon):
    daemon.configure('[profiles.p]\n[tools.t]\ncommand = ["true"]\nprofile = "p"')
    listed = json.loads(cli(daemon, "profile", "list", "--json").stdout)
    assert {"profile": "p", "used_by": ["tools.t"]} in listed


def test_a_mistyped_command_exits_with_2_and_a_refused_one_with_1(daemon):
    assert cli(daemon, "profile", "lsit").returncode == 2
    refused = cli(daemon, "profile", "--json", "list")
    # A crash exits with 1 too.
    assert (refused.returncode, refused.stderr) == (1, "sandboxd: put options after `list`\n")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("sandboxd service unit >/dev/full", 1, "No space left on device"),
        ("sandboxd call run_python - <&-", 1, "the arguments are not JSON"),
        ('rmdir "$PWD"; sandboxd import', 1, "the current directory has been deleted"),
        ('rmdir "$PWD"; sandboxd run --input a true', 125, "--input: cannot use the current"),
    ],
)
def test_an_unusable_stream_or_directory_gets_one_line(own_daemon, line, status, message):
    options = {"env": own_daemon.env, "cwd": own_daemon.project, "capture_output": True}
    done = subprocess.run(["bash", "-c", line], text=True, **options)
    (said,) = done.stderr.splitlines()
    assert (done.returncode, said.startswith(f"sandboxd: {message}")) == (status, True), said
