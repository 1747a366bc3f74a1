"""A cache of the user's that cannot be overlaid is named, and used again once it can be."""

import shutil
import subprocess
import time

import pytest

from sandboxd.base.errors import HostError
from sandboxd.config.config import parse
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.native.builder import Builder
from sandboxd.sandbox.spec import Spec
from tests.support import need

pytestmark = pytest.mark.also_root


@pytest.mark.root
@pytest.mark.usefixtures("own_daemon")
def test_where_no_overlay_can_be_made_the_private_cache_serves_alone(user):
    user.write({".m2/repository/users": ""})
    (changes := user.daemon.dirs.state / "changes").mkdir(exist_ok=True)
    layers = {name: user.home.parent / name for name in ("lowerdir", "upperdir", "workdir")}
    for directory in layers.values():
        directory.mkdir()
    options = ",".join(f"{name}={path}" for name, path in layers.items())
    subprocess.run(["mount", "-t", "overlay", "-o", options, "none", changes], check=True)
    try:  # an overlay cannot be another's top layer, as when sandboxd runs in a container
        user.inside("touch ~/.m2/repository/own")
        assert user.inside("ls ~/.m2/repository") == "own\n"
        said = user.attempt("cat ~/.m2/repository/users").stderr
        assert "the state directory cannot hold an overlay" in said
    finally:
        subprocess.run(["umount", "-l", changes], check=True)
    user.daemon.stop()
    assert user.inside("ls ~/.m2/repository") == "own\nusers\n"


@pytest.mark.unprivileged
def test_the_users_cache_is_back_once_nothing_is_mounted_beneath_it(own_daemon):
    """In a mount namespace of the test's own, which the daemon shares."""
    (cache := own_daemon.home / ".m2/repository").joinpath("inner").mkdir(parents=True)
    (cache / "users").touch()
    (project := own_daemon.home / "shop").mkdir()
    run = f"setpriv --inh-caps=-all sandboxd run --profile project -- ls {cache}/users"
    script = f"""
        mount -t tmpfs none {cache}/inner; {run}; echo then
        umount {cache}/inner; {run}
        sandboxd stop >&2
    """
    command = [need("unshare"), "--map-current-user", "--keep-caps", "--mount", "sh", "-c", script]
    done = subprocess.run(command, env=own_daemon.env, cwd=project, capture_output=True, text=True)
    assert done.stdout.split() == ["then", f"{cache}/users"], done.stderr
    assert done.stderr.count(f"with {cache}/inner mounted beneath it; unmount that") == 1


def test_a_cache_that_is_not_in_the_sandbox_is_named_if_a_failure_is_for_want_of_it(user):
    user.write({".m2/repository/lib/users": ""})
    user.daemon.configure('[profiles.bare]\nextends = "project"\nbackend = "landlock"')

    def is_named(script):
        done = user.attempt(script, profile="bare")
        assert done.returncode
        return "your cache is not in the sandbox" in done.stderr

    assert is_named("cat ~/.m2/repository/lib/users")
    assert is_named("touch ~/.m2/repository/lib/new")
    assert is_named("echo cannot download in offline mode >&2; false")
    assert not is_named("cat ~/.m2/repository/lib/absent")
    assert not is_named("echo 1 test failed >&2; false")
    user.inside("cat ~/.m2/repository/lib/users; touch ~/.m2/repository/lib/new")


def test_a_cache_that_was_cleared_while_a_spare_was_built_is_used_again(user):
    client = user.daemon.client(project=user.project)
    for number in range(30):
        user.write({".m2/repository/a": str(number)})
        done = client.run(["cat", f"{user.home}/.m2/repository/a"], profile="project")
        assert done.stdout == b"%d" % number
        time.sleep(0.005 + number / 2000)  # to meet the next spare at each step of its build
        shutil.rmtree(user.home / ".m2")
        time.sleep(0.003)


@pytest.mark.root
@pytest.mark.usefixtures("own_daemon")
def test_a_root_daemon_says_that_a_cache_has_no_idmapped_mounts(user):
    (cache := user.home / ".m2/repository").mkdir(parents=True)
    subprocess.run(["mount", "-t", "ramfs", "none", cache], check=True)
    try:
        (cache / "users").touch()
        assert "without idmapped mounts" in user.attempt(f"cat {cache}/users").stderr
    finally:
        subprocess.run(["umount", "-l", cache], check=True)
    user.inside(f"ls {cache}")


@pytest.mark.anyio
@pytest.mark.parametrize("failures", [1, 2])
async def test_a_cache_is_left_out_only_if_its_overlay_fails_twice(
    own_daemon, monkeypatch, failures
):
    (cache := own_daemon.home / ".m2/repository").mkdir(parents=True)
    errors, build = [HostError(f"{cache}: cannot be overlaid")] * failures, Builder.build

    def fail_at_first(*arguments):
        if errors:
            raise errors.pop()
        return build(*arguments)

    monkeypatch.setattr(Builder, "build", fail_at_first)
    monkeypatch.setenv("HOME", str(own_daemon.home))
    own_daemon.dirs.create()
    config = parse('[daemon]\ncgroups = "off"\n[profiles.default]\ntoolchains = true', "a.toml")
    snapshot = ConfigSnapshot.of(own_daemon.dirs, config)
    profile = config.profile("default", home=str(own_daemon.home), project=None)
    async with Sandboxes.open(snapshot) as sandboxes:
        with await sandboxes.take(Spec(snapshot, profile, "sh"), refill=False) as sandbox:
            assert list(sandbox.handles.missing_caches) == [str(cache)] * (failures - 1)
