"""With `toolchains`, the home directory has its real path and is the sandbox's own."""

import hashlib

import pytest

pytestmark = pytest.mark.also_root

SETTINGS = {
    ".npmrc": (
        "save-exact=true\n//npm.example.org/:_authToken=canary\n; old canary\n"
        "registry=https://me:canary@npm.example.org/\n",
        "save-exact=true\nregistry=https://npm.example.org/\n",
    ),
    ".config/pip/pip.conf": (
        "[global]\nextra-index-url =\n  https://canary@a.example.org/x\nproxy = canary:80\n",
        "[global]\nextra-index-url =\n  https://a.example.org/x\n",
    ),
    ".cargo/config.toml": (
        '[build]\njobs = 1\n[registries.own]\ntoken = "canary"\n',
        "[build]\njobs = 1\n\n[registries.own]\n",
    ),
    ".m2/settings.xml": (
        "<settings><offline>true</offline><servers><server>canary</server></servers></settings>",
        "<settings><offline>true</offline></settings>",
    ),
    ".gradle/gradle.properties": (
        "org.gradle.daemon=false\nanything=canary\n",
        "org.gradle.daemon=false\n",
    ),
}


def test_the_home_has_its_real_path_and_none_of_the_users_files(user):
    user.write({"notes": "canary", ".ssh/key": "canary", "src/other/file": "canary"})
    assert user.inside('echo ~; getent passwd "$(id -u)" | cut -d: -f6') == f"{user.home}\n" * 2
    assert user.attempt("grep -rs canary ~").stdout == ""


def test_the_home_lasts_for_one_project_and_is_not_the_users(user):
    user.inside("echo kept >~/.bashrc")
    assert user.inside("cat ~/.bashrc") == "kept\n"
    assert not (user.home / ".bashrc").exists()
    user.write({"src/other/file": ""})
    assert user.attempt("cat ~/.bashrc", cwd=user.home / "src/other").returncode


def test_with_no_project_and_no_cache_the_home_ends_with_the_call(user):
    user.daemon.configure("[profiles.default]\ntoolchains = true")
    user.write({".npmrc": "fund=false\n"})
    script = "cat ~/.npmrc; test ! -e ~/made; touch ~/made"
    assert [user.inside(script, profile="default") for _ in range(2)] == ["fund=false\n"] * 2


def test_a_profile_that_grants_the_home_sees_the_real_one(user):
    user.write({"notes": "real"})
    assert user.inside(f"cat {user.home}/notes", "--read", user.home) == "real"


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_come_without_their_credentials(user, name):
    own, harmless = SETTINGS[name]
    user.write({name: own})
    assert user.inside(f"cat ~/{name}") == harmless
    assert user.inside(f"cat ~/{name}", "--read", user.home / name) == own


def test_a_copy_follows_the_users_file(user):
    user.write({".npmrc": "fund=false\n"})
    user.inside("echo fund=true >~/.npmrc")
    assert user.inside("cat ~/.npmrc") == "fund=false\n"
    user.write({".npmrc": "audit=false\n"})
    assert user.inside("cat ~/.npmrc") == "audit=false\n"
    (user.home / ".npmrc").unlink()
    assert user.attempt("cat ~/.npmrc").returncode


def test_deny_paths_keeps_settings_and_caches_out(user):
    user.write({".npmrc": "fund=false\n", ".m2/repository/a": "a", ".m2/repository/own/b": "b"})
    script = "cat ~/.npmrc ~/.m2/repository/a ~/.m2/repository/own/b"
    assert user.inside(script) == "fund=false\nab"
    user.daemon.configure('[profiles.project]\ndeny_paths = ["~/.npmrc", "~/.m2/repository/own"]')
    assert user.attempt(script).stdout == "a"


def test_links_left_in_the_home_lead_the_daemon_nowhere(user):
    user.write({".config/pip/pip.conf": "[global]\n", "private/pip/pip.conf": "canary"})
    user.inside("rm -r ~/.config; ln -s ~/private ~/.config; ln -s ~/private ~/.m2; chmod 0 ~")
    user.write({".m2/repository/a": "a"})
    assert user.inside("cat ~/.config/pip/pip.conf ~/.m2/repository/a") == "[global]\na"
    assert sorted(path.name for path in (user.home / "private").rglob("*")) == ["pip", "pip.conf"]
    assert (user.home / "private/pip/pip.conf").read_text() == "canary"


def test_a_file_that_is_no_longer_granted_does_not_read_as_empty(user):
    user.write({"notes": "real"})
    assert user.inside("cat ~/notes", "--read", user.home / "notes") == "real"
    assert user.attempt("cat ~/notes").returncode


@pytest.mark.parametrize("profile", ["project", "project-review"])
@pytest.mark.parametrize("cache", [".m2/repository", ".cache/uv", "../elsewhere/pip"])
def test_the_users_cache_is_used_and_never_changed(user, cache, profile):
    user.env["PIP_CACHE_DIR"] = str((user.home / "../elsewhere/pip").resolve())
    user.write({f"{cache}/a/old": "old\n", f"{cache}/a/gone": "gone\n"})
    go = f"cd {(user.home / cache).resolve()}; "
    script = "echo more >>a/old; rm a/gone; mkdir b; echo new >b/new; chmod 555 b"
    user.inside(go + script, profile=profile)
    assert user.inside(go + "cat a/old b/new", profile=profile) == "old\nmore\nnew\n"
    assert user.outside(go + "cat a/*; ls") == "gone\nold\na\n"


def test_each_call_sees_what_the_last_wrote_to_a_cache(user):
    user.write({".npm/_cacache/log": ""})
    client = user.daemon.client(project=user.project)
    script = ["sh", "-c", "cd ~/.npm/_cacache; echo >>log; wc -l <log"]
    counts = [int(client.run(script, profile="project").stdout) for _ in range(8)]
    assert counts == list(range(1, 9))


def test_what_the_user_installs_later_replaces_the_private_copy(user):
    user.write({".m2/repository/lib/snapshot.jar": "first\n"})
    user.inside("echo inside >~/.m2/repository/lib/snapshot.jar")
    assert user.inside("cat ~/.m2/repository/lib/snapshot.jar") == "inside\n"
    user.write({".m2/repository/lib/snapshot.jar": "outside\n"})
    assert user.inside("cat ~/.m2/repository/lib/snapshot.jar") == "outside\n"


def test_a_cache_from_before_the_private_home_is_still_used(user):
    owner = hashlib.sha256(repr(("", "project", str(user.project))).encode()).hexdigest()[:32]
    old = {"npm/a": "a", "cargo/registry/b": "b", "go-modules/c": "c", "pip/d": "d"}
    user.write(old, user.daemon.dirs.state / "caches" / owner)
    user.write({".cargo/registry/users": "e"})
    paths = "~/.npm/a ~/.cargo/registry/b ~/go/pkg/mod/c $XDG_CACHE_HOME/pip/d"
    assert (
        user.inside(f"cat {paths} ~/.cargo/registry/users /cache/npm/a /cache/pip/d") == "abcdead"
    )


def test_the_cache_still_works_for_a_call_that_has_no_private_home(user):
    script = "mkdir -p $CARGO_HOME/registry"
    user.inside(script, "--read", user.home)
    user.inside("test -d ~/.cargo/registry")
    user.inside(script, "--read", user.home)


def test_a_path_that_a_tool_put_in_a_settings_file_opens_nothing(user):
    user.write({"mirror/index": "mirror", "private/key": "canary"})
    line = '[source.own]\nregistry = "file://{}"\n'
    user.write({"src/.cargo/config.toml": line.format(user.home / "mirror")})
    assert user.inside("cat ~/mirror/index") == "mirror"
    user.inside("true", cwd=user.home / "src")
    user.write({"src/.cargo/config.toml": line.format(user.home / "private")})
    assert user.attempt("cat ~/private/key").returncode


def test_explain_takes_no_private_write_for_a_refusal(user):
    user.write({".m2/repository/a": "", "notes": ""})
    done = user.attempt("touch ~/made ~/.m2/repository/b; cat ~/notes", "--explain")
    assert [
        line.split()[3]
        for line in done.stderr.splitlines()
        if "refused" in line and str(user.home) in line
    ] == [f"{user.home}/notes;"]


def test_a_file_is_absent_once_its_grant_is_gone(user):
    user.write({"notes": "mine\n"})
    for _ in range(2):
        assert user.inside("cat ~/notes", "--read", user.home / "notes") == "mine\n"
        said = user.attempt("test ! -e ~/notes && cat ~/notes").stderr
        assert "No such file" in said
        assert f"--read {user.home}/notes" in said
