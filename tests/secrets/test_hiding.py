"""Secrets in a project, as a tool meets them."""

import pytest

from sandboxd.policy import advice
from tests.cli.in_process import cli
from tests.servers.fixtures import server, value
from tests.support.mcp_host import Host

PROFILES = ["project", "project-read", "project-review"]
KEY = "-----BEGIN PRIVATE KEY-----\nhunter2\n-----END PRIVATE KEY-----\n"
URL = "https://me:hunter2@git.example.test/shop.git"


def write(project, files):
    for name, text in files.items():
        (path := project.path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def readable(project, *names, profile="project"):
    script = f"for f in {' '.join(names)}; do cat $f >/dev/null 2>&1 && echo $f; done; true"
    result = project.inside(script, profile)
    assert result.exit_code == 0, result.report
    return text(result).split()


def text(result):
    return result.stdout.decode()


def succeeds(project, script, profile="project"):
    result = project.inside(f"set -e; {script}", profile)
    assert result.exit_code == 0, (result.stderr, result.report.notes())
    return text(result)


@pytest.mark.also_root
@pytest.mark.parametrize("profile", PROFILES)
def test_secrets_are_hidden_at_any_depth_and_the_rest_is_not(project, profile):
    hidden = {".env": "A=1", "a/b/c/d/e/.env.local": "A=1", "tls/server.key": KEY, ".netrc": "x"}
    hidden |= {"infra/terraform.tfstate.backup": "{}", "deploy/id_ed25519": KEY}
    shown = {".env.example": "A=", "tls/ca.pem": "CERTIFICATE", ".env.test": "A=2"}
    shown |= {"node_modules/p/.env": "A=1", "venv/.env/bin/python": "x", ".npmrc": "fund=false"}
    write(project, hidden | shown)
    project.outside("git init -q; git add .env.test; git commit -qm first")
    assert readable(project, *hidden, *shown, profile=profile) == list(shown)


def test_a_file_made_or_moved_just_before_the_call_is_hidden(project):
    for number in range(4):
        write(project, {f"new/{number}/.env": "A=1", f"new/{number}/plain": "x"})
        (project.path / "new").rename(project.path / f"d{number}")
        names = [f"d{number}/{number}/.env", f"d{number}/{number}/plain"]
        assert readable(project, *names) == names[1:]


def test_a_hidden_file_stays_as_it_is_and_the_advice_shows_it(project):
    write(project, {"app/.env": "A=1"})
    for script in ("echo x > app/.env", "rm -f app/.env", "mv app/.env x", "mv app node_modules"):
        assert project.inside(script).exit_code
    assert (project.path / "app/.env").read_text() == "A=1"
    assert project.refused(project.inside("ls -a app")) == []
    assert project.refused(project.inside("false")) == ["app/.env"]
    assert project.refused(project.inside("grep -r A . || true")) == ["app/.env"]
    (denial,) = project.inside("cat app/.env 2>/dev/null; true").report.denials
    key, entry = advice.parse(denial.hint)
    project.daemon.configure(f'[profiles.project]\n{key} = ["{entry}"]')
    assert succeeds(project, "cat app/.env") == "A=1"


def test_show_secrets_turns_it_off(project):
    write(project, {f"{number}/.env": "A=1" for number in range(501)})
    with pytest.raises(Exception, match="show_secrets = true"):
        succeeds(project, "true")
    project.daemon.configure("[profiles.project]\nshow_secrets = true")
    assert readable(project, "7/.env") == ["7/.env"]


@pytest.mark.parametrize(
    "trick",
    [
        "git update-index --add --cacheinfo 100644,$(git hash-object -w /dev/null),d/.env",
        "GIT_INDEX_FILE=/tmp/i git update-index --add --cacheinfo "
        "100644,$(git hash-object -w /dev/null),d/.env; cat /tmp/i > .git/index",
        "git add -f d/.env",
        "chmod 100 d",
        "rm -rf .git",
    ],
)
def test_a_tool_cannot_show_a_file_to_a_later_call(project, trick):
    write(project, {"d/.env": "A=1", "plain": "x"})
    project.outside("git init -q")
    project.inside(trick)
    for profile in ("project", "project-read"):
        assert readable(project, "d/.env", "plain", profile=profile) == ["plain"]
    (project.path / "d").chmod(0o755)


def test_a_tracked_file_stays_shown_when_the_user_edits_it(project):
    write(project, {".env": "A=1"})
    project.outside("git init -q")
    assert readable(project, ".env") == []
    project.outside("git add .env; git commit -qm first")
    assert readable(project, ".env") == [".env"]
    write(project, {".env": "A=2"})
    assert readable(project, ".env") == [".env"]
    project.outside("git rm -q --cached .env")
    assert readable(project, ".env") == []


def test_a_tools_own_file_is_shown_until_the_user_fills_it_in(project):
    write(project, {".env.example": "A=\n"})
    succeeds(project, "cp .env.example .env")
    succeeds(project, "sed -i s/A=/A=test/ .env")
    assert succeeds(project, "cat .env") == "A=test\n"
    write(project, {".env": "A=hunter2"})
    assert readable(project, ".env") == []


@pytest.mark.also_root
def test_settings_apply_without_credentials_and_git_never_commits_a_mask(project):
    npmrc = "save-exact=true\n//npm.example.test/:_authToken=hunter2\n"
    write(project, {".npmrc": npmrc, ".env": "A=1", ".gitignore": ".env\n", "file": "1"})
    project.outside("git init -q; git add file .gitignore; git commit -qm first")
    assert succeeds(project, "cat .npmrc") == "save-exact=true\n"
    assert succeeds(project, "git status -s") == "?? .npmrc\n"
    result = project.inside("git add -A")
    assert result.exit_code
    assert ".gitignore" in " ".join(result.report.notes())
    succeeds(project, "echo .npmrc >> .gitignore; git stash -q; git stash pop -q; git add -A")
    assert project.outside("git ls-files").decode().split() == [".gitignore", "file"]
    assert (project.path / ".npmrc").read_text() == npmrc


@pytest.fixture
def clone(project):
    project.outside(
        f"git init -q; git commit -qm first --allow-empty; git remote add origin {URL}; "
        "git config http.https://git.example.test/.extraheader 'Authorization: Basic hunter2'"
    )
    return project


@pytest.mark.parametrize("profile", PROFILES)
def test_git_sees_its_config_without_tokens(clone, profile):
    seen = succeeds(clone, "cat .git/config; git remote -v", profile)
    assert "hunter2" not in seen
    assert "https://git.example.test/shop.git (push)" in seen


def test_only_a_failure_that_may_need_the_tokens_is_told_of_them(clone):
    assert clone.refused(clone.inside("false")) == []
    assert clone.refused(clone.inside("git fetch ./nowhere")) == [".git/config"]


@pytest.mark.also_root
def test_git_changes_its_config_and_the_tokens_stay(clone):
    seen = succeeds(
        clone,
        "git init -q --bare /tmp/b; git remote add other /tmp/b; git push -qu other main; "
        "git branch -m trunk; git remote rename origin old; cat .git/config",
    )
    assert "hunter2" not in seen + succeeds(clone, "cat .git/config")
    assert clone.outside(
        "git config branch.trunk.remote; git remote get-url old"
    ).decode().split() == [
        "other",
        URL,
    ]
    assert "extraheader = Authorization: Basic hunter2" in clone.outside("cat .git/config").decode()


@pytest.mark.parametrize(
    "script",
    [
        "sed -i s/git.example.test/other.example.test/ .git/config",
        "git remote set-url origin https://other.example.test/shop.git",
        "git config core.fsmonitor other.example.test",
    ],
)
def test_a_token_never_goes_to_another_hostname(clone, script):
    clone.inside(script)
    settings = clone.outside("git config --local --list").decode().splitlines()
    assert not [one for one in settings if "other" in one and "remote.origin.url" not in one]
    assert not [one for one in settings if "other" in one and "hunter2" in one]
    assert [one for one in settings if "hunter2" in one]


def test_deny_paths_takes_patterns(project):
    hidden = ["a/b/x.sqlite", "data/1.csv", "node_modules/p/y.sqlite", "x/private/f", "top.log"]
    shown = ["a/keep.sqlite", "a/data/1.csv", "a/top.log", "private"]
    write(project, dict.fromkeys(hidden + shown, "x"))
    assert readable(project, *hidden) == hidden
    project.daemon.configure(
        "[profiles.project]\n"
        'deny_paths = ["*.sqlite", "!keep.sqlite", "data/*.csv", "private/", "{project}/*.log"]'
    )
    assert readable(project, *hidden, *shown) == shown
    why = cli(project.daemon, "profile", "why", "project", "./top.log", cwd=project.path)
    assert "pattern" in why.stdout
    diff = cli(project.daemon, "profile", "diff", "project", "project-review", cwd=project.path)
    assert "*.sqlite" in diff.stdout


def test_under_review_git_leaves_out_a_mask_that_it_can_read(project):
    write(project, {".npmrc": "_authToken=hunter2\n", "web/.npmrc": "fund=false\n"})
    project.outside("git init -q")
    result = project.inside("git add -A; git ls-files", "project-review")
    assert cli(project.daemon, "changes", "discard", result.report.call_id).returncode == 0
    assert text(result) == "web/.npmrc\n"


def test_a_link_marks_what_it_leads_to_and_cannot_be_removed(project):
    write(project, {"settings/live": "A=1", "settings/plain": "x"})
    (project.path / ".env").symlink_to("settings/live")
    project.inside("rm .env")
    assert readable(project, ".env", "settings/*") == ["settings/plain"]


def test_a_kept_server_does_not_see_a_new_secret(project):
    project.outside("git init -q")
    kept = server("s", keys='lifetime = "connection"', grants=f'write = ["{project.path}"]')
    project.daemon.configure(f'[trust]\nunpinned = ["s"]\n{kept}')
    with Host(project.daemon) as mcp_host:
        for name, is_shown in (("plain", True), ("d/.env", False), ("other", True)):
            write(project, {name: "hunter2"})
            assert value(mcp_host, f"'hunter' in read('{project.path / name}')") is is_shown


@pytest.mark.also_root
def test_a_container_hides_them_too(project, engine):
    config = f'[remote "origin"]\n\turl = {URL}\n'
    write(project, {"a/.env": "hunter2", ".git/config": config, "plain": "shown"})
    write(project, {".git/HEAD": "ref: refs/heads/main\n", ".npmrc": "_auth=hunter2\nfund=false"})
    grant = f'write = ["{project.path}"]\nworkdir = "{project.path}"'
    project.daemon.configure(f"{engine.config}{engine.profile()}{grant}")
    result = project.daemon.sh("cat plain .npmrc .git/config a/.env")
    assert text(result) == "shownfund=false\n" + config.replace("me:hunter2@", "")
    assert "a/.env" in project.refused(result)
    for script in ("rm -f a/.env", "mv a/.env b", "mv plain a/.env", "mv a b", "echo >a/.env"):
        assert project.daemon.sh(script).exit_code
    assert (project.path / "a/.env").read_text() == "hunter2"
    add = "{ cat .git/config; echo [$s]; } >.git/config.lock; mv .git/config.lock .git/config"
    result = project.daemon.sh(f"for s in one two; do {add}; done; cat .git/config")
    assert text(result) == config.replace("me:hunter2@", "") + "[one]\n[two]\n"
    assert (project.path / ".git/config").read_text() == config + "[one]\n[two]\n"
