"""Writes under an `overlay` grant are held back, reviewed, and then applied or dropped."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from sandboxd.base.errors import HostError, RequestError
from sandboxd.changes import apply
from sandboxd.changes.store import ChangeStore, remove
from tests.cli.in_process import cli
from tests.support import need, wait_until
from tests.support.mcp_host import Host, report, text

pytestmark = pytest.mark.also_root

EDIT = "echo new >a; echo made >d/c; rm d/b; rm -r gone"


def snapshot(root):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.stat().st_mode & 0o777, path.is_file() and path.read_bytes()

    return {str(path.relative_to(root)): describe(path) for path in root.rglob("*")}


@pytest.fixture
def tree(process):
    files = {"tree/a": "old\n", "tree/d/b": "b\n", "tree/gone/deep/e": "e\n", "outside/a": "mine\n"}
    tree = process.files(files) / "tree"
    process.configure(f'workdir = "{tree}"', overlay=[tree])
    yield tree
    remove(*(process.daemon.dirs.state / "changes").glob("[0-9a-f]" * 16))


@pytest.fixture
def changes(daemon):
    return lambda *arguments: cli(daemon, "changes", *arguments)


@pytest.fixture
def store(daemon):
    return ChangeStore(daemon.dirs.state)


def test_writes_are_listed_shown_and_applied(process, tree, changes):
    before = snapshot(tree)
    result = process.sh(f"{EDIT}; touch untouched; rm untouched; cat a").check()
    assert (result.stdout, snapshot(tree)) == (b"new\n", before)
    held, call_id = result.report.changes, result.report.call_id
    assert (held.created, held.changed) == ((f"{tree}/d/c",), (f"{tree}/a",))
    assert set(held.deleted) == {f"{tree}/{n}" for n in ("d/b", "gone", "gone/deep", "gone/deep/e")}
    listed = json.loads(changes("list", "--json").stdout)
    assert [one["call_id"] for one in listed if one["trees"] == [str(tree)]] == [call_id]
    assert "-old\n+new\n" in changes("show", call_id).stdout
    assert changes("apply", call_id).returncode == 0
    assert {name: content for name, (_, content) in snapshot(tree).items()} == {
        "a": b"new\n",
        "d": False,
        "d/c": b"made\n",
    }
    assert "no pending changes" in changes("apply", call_id).stderr


def test_discarding_leaves_the_host_as_it_was(process, tree, changes, store):
    before = snapshot(tree)
    call_id = process.sh(EDIT).report.call_id
    assert changes("discard", call_id).returncode == 0
    assert (snapshot(tree), store.ids()) == (before, [])


def test_a_call_that_changes_nothing_leaves_no_change_set(process, tree, store):
    assert process.sh("cat a; : >>a; touch d/b").report.changes is None
    assert store.ids() == []


@pytest.mark.parametrize(
    "meanwhile",
    [
        "echo theirs >a",
        "echo theirs >d/c",
        "touch gone/deep/new",
        "rm -r d; ln -s ../outside d",
        "cd ..; mv tree moved; ln -s outside tree",
    ],
)
def test_apply_changes_nothing_if_the_host_changed_meanwhile(process, tree, store, meanwhile):
    call_id = process.sh(EDIT).report.call_id
    subprocess.run(meanwhile, shell=True, cwd=tree, check=True)
    before = snapshot(process.host)
    with pytest.raises(RequestError, match="nothing was applied"):
        apply.apply(store, call_id, False)
    assert snapshot(process.host) == before


@pytest.mark.parametrize("theirs", ["echo theirs >a", "mv ../outside gone/"])
def test_a_change_on_the_host_during_the_call_is_a_conflict(process, tree, store, theirs):
    (signals := process.host / "signals").mkdir()
    script = (
        f"echo tool >>a; rm -r gone; echo copied; until test -e {signals}/go; do sleep 0.02; done"
    )

    def interfere(_):
        subprocess.run(theirs, shell=True, cwd=tree, check=True)
        (signals / "go").touch()

    # File times are as coarse as the kernel's tick.
    result = process.sh(f"sleep 0.05; {script}", read=[str(signals)], on_stdout=interfere)
    with pytest.raises(RequestError, match="changed on disk"):
        apply.apply(store, result.report.call_id, False)


def test_apply_follows_no_link_out_of_the_tree(process, tree, store):
    outside = process.host / "outside"
    (tree / "out").symlink_to(outside)
    script = f"rm out; mkdir out; echo tool >out/a; rm -r d; ln -s {outside} d; chmod 4755 a"
    apply.apply(store, process.sh(script).report.call_id, False)
    assert snapshot(outside) == {"a": (0o644, b"mine\n")}
    assert ((tree / "out/a").read_text(), (tree / "d").readlink()) == ("tool\n", outside)
    assert not (tree / "a").stat().st_mode & 0o6000


def test_files_that_the_host_runs_are_flagged_and_need_consent(process, tree, changes):
    call_id = process.sh("mkdir -p .git/hooks; printf 'x\\033[2J' >.git/hooks/a").report.call_id
    shown = changes("show", call_id).stdout
    assert "! programs outside the sandbox run" in shown
    assert "\x1b" not in shown
    assert "--allow-executed" in changes("apply", call_id).stderr
    assert not (tree / ".git").exists()
    assert changes("apply", call_id, "--allow-executed").returncode == 0
    assert (tree / ".git/hooks/a").exists()


@pytest.mark.parametrize(
    "script", ["echo gitdir: g >.git", "mkdir g; touch g/HEAD g/config", "ln -s d .config"]
)
def test_a_redirection_of_what_the_host_runs_needs_consent_too(process, tree, store, script):
    with pytest.raises(RequestError, match="--allow-executed"):
        apply.apply(store, process.sh(script).report.call_id, False)


def test_an_interrupted_apply_can_be_completed(process, tree, store, monkeypatch):
    script = f"{EDIT}; mv a a2; mkdir a; echo in >a/x; rm -r d; echo file >d; chmod 500 a"
    original = shutil.copytree(tree, process.host / "original")
    expected = shutil.copytree(tree, process.host / "expected")
    subprocess.run(script, shell=True, cwd=expected, check=True, umask=0o022)
    parent = apply._parent
    for crash_at in range(1, 100):
        remove(tree)
        shutil.copytree(original, tree)
        call_id, steps = process.sh(script).report.call_id, iter(range(crash_at))

        def crashing(change, call_id=call_id, steps=steps):
            if (store.directory / call_id / "applying").exists() and next(steps, None) is None:
                raise OSError("the power failed")
            return parent(change)

        with monkeypatch.context() as patch:
            patch.setattr(apply, "_parent", crashing)
            try:
                apply.apply(store, call_id, False)
                break
            except HostError:
                pass
        apply.apply(store, call_id, False)
        assert snapshot(tree) == snapshot(expected), crash_at
    assert 10 < crash_at < 99


def test_a_connection_sees_its_own_pending_changes_and_no_others(process, tree, changes):
    def shell(host, command):
        return host.call("run_shell", {"command": command})

    with Host(process.daemon) as one:
        first = shell(one, "echo first >a; rm -r gone")
        assert "changes show" in text(first)
        second = shell(one, "echo second >>a; mkdir gone; cat a; ls gone")
        assert text(second).endswith("\nfirst\nsecond\n")
        assert process.sh("cat a").stdout == b"old\n"
        third = shell(one, "echo third >>a")
        assert changes("apply", report(second)["call_id"]).returncode == 0
        assert ((tree / "a").read_text(), os.listdir(tree / "gone")) == ("first\nsecond\n", [])
        assert text(shell(one, "cat a")) == "first\nsecond\nthird\n"
        fourth = shell(one, "echo fourth >>a")
        assert report(fourth)["call_id"] in changes("discard", report(third)["call_id"]).stdout
        assert text(shell(one, "cat a")) == "first\nsecond\n"


def test_masks_hold_over_the_merged_view(process, tree):
    process.configure(f'workdir = "{tree}"', overlay=[tree], deny_paths=[tree / "d/b"])
    assert process.sh("cat a d/b; mv d moved; cat moved/b; ls /.layers").stdout == b"old\n"


def test_a_change_set_is_capped(process, tree, store):
    process.configure(f'workdir = "{tree}"\nlimits.scratch = "1MiB"', overlay=[tree])
    assert process.sh("head -c 500000 /dev/zero >big").report.changes.count == 1
    for script in ("head -c 2000000 /dev/zero >big", "head -c 2000000 /dev/zero >big; sleep 600"):
        report = process.sh(script).report
        assert (report.outcome, report.changes) == ("failed", None)
        assert "limits.scratch" in report.reason
    assert len(store.ids()) == 1


def test_change_sets_survive_a_restart_and_expire(own_daemon):
    profile = '[profiles.default]\noverlay = ["{project}"]\nworkdir = "{project}"\n'
    own_daemon.configure(profile)
    store = ChangeStore(own_daemon.start().dirs.state)
    old, new = (own_daemon.sh(f"touch {name}").report.call_id for name in ("old", "new"))
    own_daemon.kill()
    os.utime(store.directory / old / "manifest.json", (0, 0))
    own_daemon.start()
    wait_until(lambda: store.ids() == [new])
    assert cli(own_daemon, "changes", "apply", new).returncode == 0
    assert os.listdir(own_daemon.project) == ["new"]
    wait_until(lambda: not os.listdir(store.directory / "drafts"))


def test_a_stored_change_set_of_format_1_still_applies(tmp_path):
    store, tree = ChangeStore(tmp_path), tmp_path / "tree"
    (tree / "d").mkdir(0o755, parents=True)
    (layer := store.directory / "0123456789abcdef/0/d").mkdir(parents=True)
    (layer / "a").write_text("kept\n")
    manifest = Path(__file__).with_name("format_1.json").read_text().replace("/TREE", str(tree))
    (layer.parents[1] / "manifest.json").write_text(manifest)
    apply.apply(store, "0123456789abcdef", False)
    assert (tree / "d/a").read_text() == "kept\n"


@pytest.mark.root
def test_a_tree_with_a_mount_beneath_it_is_refused(own_daemon, host):
    own_daemon.configure(f'[profiles.default]\noverlay = ["{host}"]')
    (host / "sub").mkdir()
    script = f"""
        sandboxd run -- echo plain; mount -t tmpfs none {host}/sub; sandboxd run -- echo mounted
        sandboxd stop >&2
    """
    command = [need("unshare"), "--mount", "sh", "-c", script]
    done = subprocess.run(command, env=own_daemon.env, capture_output=True, text=True)
    assert done.stdout == "plain\n"
    assert f"{host}/sub is mounted beneath it" in done.stderr
