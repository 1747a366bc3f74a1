"""What changes a commit outside does so inside, or stops the commit and is named."""

import re

import pytest

pytestmark = pytest.mark.also_root

COMMIT = "git add -A; git commit -qm second"
SHOW = "git log -1 --format='%an %ae%n%B' -p"
UPPER = "#!/bin/sh\ntr a-z A-Z\n"
SIGN_OFF = '#!/bin/sh\necho checked >>"$1"\n'
# For each: the user's files, with `+` for more of ~/.gitconfig, and what then shows in the commit.
CASES = {
    "default ignore file": ({".config/git/ignore": "*.log"}, "!debug.log"),
    "named ignore file": (
        {"+": "[core]\nexcludesFile=~/.ignore", ".ignore": "*.log"},
        "!debug.log",
    ),
    "attributes and a filter": (
        {
            "+": '[filter "upper"]\nclean = ~/tools/upper',
            "tools/upper": UPPER,
            ".config/git/attributes": "*.txt filter=upper",
        },
        "+NEW",
    ),
    "conditional include": (
        {
            "+": '[includeIf "gitdir:~/src/"]\npath = .work',
            ".work": "[user]\nemail = work@example.org\n[core]\nexcludesFile = ~/.ignore",
            ".ignore": "*.txt",
        },
        "work@example.org",
    ),
    "hooks": ({"+": "[core]\nhooksPath = ~/.hooks", ".hooks/commit-msg": SIGN_OFF}, "checked"),
    "hooks beside the config": (
        {"+": "[core]\nhooksPath = ~/.config/git", ".config/git/commit-msg": SIGN_OFF},
        "checked",
    ),
    "second global file": ({".config/git/config": "[author]\nname = Other"}, "Other"),
}


def configure(user, files):
    with (user.home / ".gitconfig").open("a") as config:
        config.write(files.get("+", "") + "\n")
    user.write({name: text for name, text in files.items() if name != "+"})
    user.write({"file.txt": "new\n", "debug.log": "log\n"}, user.project)


def commit_both_ways(user):
    outside = user.outside(f"{COMMIT}; {SHOW}; git reset -q HEAD~")
    user.inside(COMMIT)
    assert user.outside(SHOW) == outside
    return outside


@pytest.mark.parametrize("case", CASES)
def test_the_commit_is_the_one_made_outside(committer, case):
    files, sign = CASES[case]
    configure(committer, files)
    assert (sign.lstrip("!") in commit_both_ways(committer)) != sign.startswith("!")


def test_the_callers_variables_and_the_system_config_apply(committer):
    configure(committer, {"system": "[core]\nexcludesFile = ~/.ignore", ".ignore": "*.log"})
    committer.env |= {"GIT_CONFIG_SYSTEM": f"{committer.home}/system", "GIT_AUTHOR_NAME": "Other"}
    committer.env |= {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "user.email"}
    committer.env |= {"GIT_CONFIG_VALUE_0": "other@example.org"}
    commit = commit_both_ways(committer)
    assert commit.startswith("Other other@example.org")
    assert "debug.log" not in commit


def test_a_file_that_the_repository_includes_applies(committer):
    configure(committer, {".work": "[user]\nemail = work@example.org"})
    committer.outside("git config include.path '~/.work'")
    assert "work@example.org" in commit_both_ways(committer)


def test_a_changed_setting_applies_to_the_next_call(committer):
    configure(committer, {".config/git/ignore": "*.log"})
    assert committer.same("git status --short") == "?? file.txt\n"
    committer.write({".config/git/ignore": "*.txt"})
    assert committer.same("git status --short") == "?? debug.log\n"


def test_the_global_ignore_file_is_at_a_fixed_path(committer):
    configure(committer, CASES["named ignore file"][0])
    assert committer.inside("git config core.excludesFile") == "/etc/gitignore\n"
    assert committer.inside("cat /etc/gitignore").startswith("*.log\n")


@pytest.mark.parametrize(
    ("key", "files"),
    [
        ("core.hooksPath", {"own/commit-msg": SIGN_OFF}),
        ("core.excludesFile", {"own": "*.log"}),
        ("core.attributesFile", {"own": "*.txt -diff"}),
    ],
)
def test_a_repositorys_setting_that_leads_outside_stops_the_commit(committer, key, files):
    configure(committer, files)
    committer.outside(f"git config {key} {committer.home}/own")
    outside = committer.outside(f"{COMMIT}; {SHOW}; git reset -q HEAD~")
    done = committer.attempt(COMMIT)
    assert done.returncode
    assert key.lower() in done.stderr.lower()
    committer.outside("git reset -q")
    grant = re.search(r'set read = \["(.*?)"\]', done.stderr)[1]
    assert committer.inside(f"{COMMIT}; {SHOW}", "--read", grant) == outside


def test_a_filter_that_cannot_run_stops_the_commit(committer):
    configure(committer, {"notes": ""})
    committer.write({".gitattributes": "*.txt filter=upper"}, committer.project)
    committer.outside("git config --global filter.upper.clean 'cat ~/notes && tr a-z A-Z'")
    assert "filter 'upper' failed" in committer.attempt(COMMIT).stderr
    assert "+NEW" in committer.inside(f"{COMMIT}; {SHOW}", "--read", committer.home / "notes")


def test_a_broken_config_stops_the_commit_and_nothing_else(committer):
    configure(committer, {"+": "[broken"})
    assert committer.inside("echo ran") == "ran\n"
    assert ".gitconfig" in committer.attempt(COMMIT).stderr


def test_credentials_stay_out(committer):
    secrets = """
        [alias]
        st = status
        up = !curl -H 'Authorization: Bearer canary0123456789abcdef' example.org
        [credential]
        helper = !echo password=canary
        [http "https://example.org"]
        extraHeader = canary
        [url "https://canary@example.org/"]
        insteadOf = work:
        [sendemail]
        smtpPass = canary
        [service]
        id = canary
        [includeIf "onbranch:other"]
        path = .other
    """
    configure(committer, {"+": secrets, ".other": "[github]\ntoken = canary"})
    assert committer.same("git st --short")
    assert committer.inside("git ls-remote --get-url work:a") == "https://example.org/a\n"
    seen = committer.attempt("env; git config -l; grep -rs canary ~ /etc/git* /.sandboxd").stdout
    assert "canary" not in seen


@pytest.mark.slow
def test_git_lfs(committer):
    committer.outside("git lfs install --skip-repo; git lfs track '*.txt'")
    configure(committer, {})
    assert "oid sha256:" in commit_both_ways(committer)


@pytest.mark.parametrize("key", ["core.excludesFile", "user.signingkey", "include.path"])
@pytest.mark.parametrize("name", ["hidden", "../../private"])
def test_a_repositorys_setting_brings_no_hidden_file_in(committer, key, name):
    committer.daemon.configure('[profiles.project]\ndeny_paths = ["{project}/hidden"]')
    path = (committer.project / name).resolve()
    committer.write({path: "sk-canary\n", ".config/git/ignore": "shown\n"})
    look = "env; grep -rsh -e canary -e shown /etc/git* /.sandboxd ~/.gitconfig || true"
    assert "shown" in committer.inside(look)
    committer.outside(f"git config {key} {path}")
    assert "canary" not in committer.attempt(look).stdout


def test_the_ignore_file_applies_when_the_real_config_is_granted(committer):
    configure(committer, CASES["named ignore file"][0])
    granted = ("--read", committer.home / ".gitconfig")
    assert committer.inside("git status --short", *granted) == "?? file.txt\n"


def test_a_denied_ignore_file_stops_the_commit(committer):
    configure(committer, CASES["default ignore file"][0])
    committer.daemon.configure('[profiles.project]\ndeny_paths = ["~/.config"]')
    assert "`deny_paths`" in committer.attempt(COMMIT).stderr
    committer.daemon.configure("")
    committer.inside(COMMIT)
