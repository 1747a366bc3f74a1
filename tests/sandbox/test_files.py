"""What a sandbox sees of the host's files."""

import os
import subprocess

import pytest

from sandboxd.base.errors import RequestError
from tests.support import need

pytestmark = pytest.mark.also_root


def test_only_what_is_granted_is_there(box):
    box.files({"secret": "canary", "notes/a": "note", "out/b": ""})
    code = f"""
        os.chdir("/")
        paths = ["{box.host}/" + name for name in ("secret", "notes/a", "out/b")]
        say([[attempt(act, path) == "ok" for path in paths] for act in (read, write)])
    """
    assert box.probe(code) == [[False] * 3] * 2
    box.configure(read=[box.host / "notes"], write=[box.host / "out"])
    assert box.probe(code) == [[False, True, True], [False, False, True]]
    assert (box.host / "out/b").read_text() == "changed"


def test_the_system_is_read_only_and_the_scratch_space_is_not(box):
    dirs = ["/a", "/usr/a", "/etc/a", "/dev/a", "/scratch/a", "/tmp/a", "/dev/shm/a"]
    written = box.probe(f'say([attempt(write, path) == "ok" for path in {dirs}])')
    assert written == [False] * 4 + [True] * 3


def test_the_old_root_is_gone(process):
    root, mounts = process.probe('say([os.listdir("/../.."), read("/proc/mounts")])')
    assert {"home", "root", "run", "var", "boot"}.isdisjoint(root)
    assert "cgroup" not in mounts
    assert process.sh("cat /etc/passwd").stdout.count(b"\n") == 3


def test_a_narrower_grant_inside_another_holds(box):
    box.files({"open/a": "", "open/deep/fixed/b": "", "fixed/c": "", "fixed/open/d": ""})
    box.configure(
        read=[box.host / "fixed", box.host / "open/deep/fixed"],
        write=[box.host / "open", box.host / "fixed/open"],
    )
    assert box.probe(f"""
        os.chdir("{box.host}")
        paths = ["open/a", "open/deep/fixed/b", "fixed/c", "fixed/open/d"]
        say([attempt(write, p) for p in paths] + [attempt(os.rename, "open/deep", "open/moved")])
    """) == ["ok", "EROFS", "EROFS" if box.has_namespaces else "EACCES", "ok", "EBUSY"]


def test_a_link_in_a_grant_leads_nowhere_new(box):
    box.files({"secret": "canary", "granted/a": "note"})
    (box.host / "granted/out").symlink_to(box.host / "secret")
    (box.host / "granted/in").symlink_to("a")
    box.configure(read=[box.host / "granted"])
    assert box.sh(f"cd {box.host}/granted; cat in out").stdout == b"note"


def test_a_grant_may_be_spelt_through_a_link(box):
    box.files({"real/a": "note"})
    (box.host / "alias").symlink_to("real")
    box.configure(read=[box.host / "alias"])
    assert box.sh(f"cat {box.host}/alias/a {box.host}/real/a").stdout == b"notenote"


def test_a_link_that_a_tool_could_plant_does_not_move_a_grant(box):
    box.files({"secret/a": "canary", "work/data/a": "note"})
    box.configure(write=[box.host / "work"], read=[box.host / "work/data"])
    assert box.sh(f"cat {box.host}/work/data/a").stdout == b"note"
    (box.host / "work/data").rename(box.host / "work/old")
    (box.host / "work/data").symlink_to(box.host / "secret")
    with pytest.raises(RequestError, match="a link that a tool could have made"):
        box.sh(f"cat {box.host}/work/data/a")


@pytest.mark.parametrize(
    ("path", "cause"), [("/var/tmp/no/such", "does not exist"), ("/proc/1", "its own /proc")]
)
def test_a_grant_that_cannot_be_made_is_named_and_nothing_runs(box, path, cause):
    box.configure(read=[path])
    with pytest.raises(RequestError, match=f"{path}.*{cause}"):
        box.sh("true")


def test_any_name_can_be_granted(box):
    odd = box.files({"a b,c:d\\é/x": "note"}) / "a b,c:d\\é"
    assert box.daemon.run(["cat", odd / "x"], read=[str(odd)]).stdout == b"note"


def test_the_whole_host_can_be_read_around_the_sandboxs_own_files(process):
    process.host.chmod(0o755)
    process.files({"a": "note"})
    process.configure(read=["/"])
    result = process.sh(f"cat {process.host}/a /etc/resolv.conf /etc/shadow; ls /proc/1/task")
    assert result.stdout == b"notenameserver 127.0.0.53\n1\n"


def test_a_parked_sandbox_shows_files_as_they_are_when_the_call_starts(box):
    box.files({"single": "old", "tree/kept": "", "tree/.env": "canary", "tree/.bashrc": ""})
    tree = box.host / "tree"
    box.configure(
        daemon="parked = 1",
        read=[box.host / "single"],
        write=[tree],
        deny_paths=[tree / ".env", tree / "later"],
    )
    look = f"cd {box.host}; cat single tree/.env tree/later; echo x >>tree/.bashrc"
    assert box.sh(look).stdout == b"old"
    changes = {"single": "new", "tree/.env": "canary", "tree/later": "canary", "tree/.bashrc": ""}
    for name, text in changes.items() if not box.engine else [("single", "new")]:
        box.wait_until_parked()
        (box.files({"draft": text}) / "draft").rename(box.host / name)
        assert box.sh(look).stdout == b"new"
    assert (tree / ".bashrc").read_text() == ""


def test_a_parked_sandbox_follows_a_replaced_directory(process):
    process.configure(read=[process.files({"tree/a": "old"}) / "tree"])
    assert process.sh(f"cat {process.host}/tree/a").stdout == b"old"
    process.wait_until_parked()
    (process.host / "tree").rename(process.host / "gone")
    process.files({"tree/a": "new"})
    assert process.sh(f"cat {process.host}/tree/a").stdout == b"new"


@pytest.mark.root
def test_mounts_beneath_a_grant_are_current_and_read_only(own_daemon, host):
    """In a mount namespace of the test's own, which the daemon shares."""
    (host / "sub").mkdir()
    script = f"""
        mount --make-rshared /
        sandboxd run --read {host} -- true
        mount -t tmpfs none {host}/sub; echo mounted >{host}/sub/a
        before=$(cat /proc/self/mountinfo)
        sandboxd run --read {host} -- sh -c 'cd {host}/sub; cat a; touch b' 2>&1
        sandboxd run --write {host} -- touch {host}/sub/b && ls {host}/sub
        test "$before" = "$(cat /proc/self/mountinfo)" && echo nothing spread
        sandboxd stop >&2
    """
    command = [need("unshare"), "--mount", "sh", "-c", script]
    done = subprocess.run(command, env=own_daemon.env, cwd=host, capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert "Read-only" in lines.pop(1)
    assert f"--write {host}/sub" in lines.pop(1)
    assert lines == ["mounted", "a", "b", "nothing spread"]


def test_outputs_are_regular_files_reached_through_no_link(box):
    box.files({"secret": "canary"})
    script = f"""
        cd out; echo real >a; mkdir d; echo deep >d/b
        ln -s {box.host}/secret link; ln -s {box.host} folder; ln -s /etc/passwd users; mkfifo pipe
    """
    assert box.sh(script, return_files=True).files == {"a": b"real\n", "d/b": b"deep\n"}
    assert box.sh(f"rmdir out; ln -s {box.host} out", return_files=True).files == {}


def test_inputs_stay_inside_the_scratch_directory(box):
    assert box.sh("cat d/a; rm d/a", files={"d/a": b"given"}).check().stdout == b"given"
    for path in ("../a", "/etc/a"):
        with pytest.raises(RequestError, match="relative path"):
            box.sh("true", files={path: b""})


def test_files_written_to_a_grant_belong_to_the_user(box):
    box.configure(write=[box.host])
    box.sh(f"touch {box.host}/a").check()
    assert (box.host / "a").stat().st_uid == os.geteuid()


def test_the_cache_lasts_and_is_private_to_a_profile(box):
    box.configure('cache = true\n[profiles.other]\nextends = "default"')
    name = f"$XDG_CACHE_HOME/{box.host.name}"
    box.sh(f"echo kept >{name}").check()
    assert box.sh(f"cat {name}").stdout == b"kept\n"
    assert box.sh(f"cat {name}", profile="other").stdout == b""


def test_the_users_ignore_patterns_come_with_git_identity(box):
    box.configure("git_identity = true")
    ignore = box.files({".config/git/ignore": "*.log\n"}, box.daemon.home) / ".config/git/ignore"
    try:
        assert box.sh("cat /etc/gitignore").stdout.startswith(b"*.log\n")
    finally:
        ignore.unlink()


@pytest.mark.root
@pytest.mark.parametrize("option", ["noatime", "strictatime,nodiratime"])
def test_a_sandbox_starts_whatever_the_atime_options_of_proc(own_daemon, option):
    """As under WSL. In a mount namespace of the test's own, which the daemon shares."""
    script = f"mount -o remount,bind,{option} /proc && sandboxd run -- echo ran; sandboxd stop >&2"
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script], env=own_daemon.env, capture_output=True
    )
    assert done.stdout == b"ran\n", done.stderr
