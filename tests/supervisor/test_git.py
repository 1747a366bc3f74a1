"""Git gives the same results inside as outside, and leaves no tree that lies."""

import pytest

from tests.cli.in_process import cli
from tests.supervisor.conftest import also_without_namespaces
from tests.support import wait_until

pytestmark = also_without_namespaces

# These hold inode numbers or times.
UNSTABLE = ("/index$", r"\.pack$", r"\.idx$", r"\.rev$", "/info/packs$", "/commit-graph$")
START = "git init -q work; cd work; echo 1 >a; git add a; git commit -qm one\n"
SCRIPTS = {
    "edit": """mkdir d; git mv a d/b; git commit -qm two; echo 2 >>d/b; git stash -q; git stash pop
        git commit -qa --amend -m three; git tag -a v1 -m v1; git revert --no-edit HEAD; git gc -q
        touch junk; git clean -fd; git reset --hard v1; git fsck""",
    "branches": """git switch -c config; echo 2 >b; git add b; git commit -qm b; git switch main
        echo 3 >c; git add c; git commit -qm c; git switch config; git rebase -q main
        git branch hooks/x; git switch main; git merge config; git branch -m main trunk
        git branch -d config""",
    "remotes": """git init -q --bare ../bare; git remote add origin ../bare; git push -u origin main
        git push origin main:config main:hooks/x; git branch -m main trunk; git fetch --prune
        git clone -q ../bare ../clone; git -C ../clone pull; git remote rename origin up
        git remote set-url up https://example.test/a.git; cat .git/config ../clone/.git/config""",
    "config": """git config user.name 'A "B" #c'; git config pull.rebase true; git config a.b.c d
        git config alias.st 'status -sb'; git config --unset pull.rebase; git st
        git config core.autocrlf input; echo '[color] ui = never' >>.git/config
        git config -l --local; git sparse-checkout set d; git sparse-checkout disable""",
    "submodules": """git init -q ../top; cd ../top; git submodule -q add "$PWD/../work" lib/work
        git commit -qm sub; git clone -q . ../copy; cd ../copy; git submodule update --init
        git submodule status; git submodule deinit -f lib/work
        git clone -q --recursive ../top ../r""",
    "worktrees": """git worktree add -q ../side; git worktree add -q inner -b inner
        (cd ../side; echo 2 >b; git add b; git commit -qm b); git worktree move ../side ../moved
        git worktree list; git worktree remove inner; git worktree prune""",
    "copies": "cp -a . ../copy; git -C ../copy status -s; mv ../copy ../c; rm -rf ../c/.git",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_everyday_commands_give_the_same_output_and_tree(project, name):
    script = f"set -e; exec 2>&1; {START}{SCRIPTS[name]}\ngit status -sb; git log --all --oneline"
    expected, tree = project.outside(script), project.tree(UNSTABLE)
    project.empty()
    result = project.inside(script)
    assert (result.stdout.decode(), result.exit_code) == (expected.decode(), 0)
    assert project.tree(UNSTABLE) == tree
    assert result.report.denials == ()


def two_branches(project, path, one, two):
    def write(text):
        return f'mkdir -p "$(dirname {path})"; echo {text} >{path}' if text else f"rm -f {path}"

    project.outside(f"""git init -q; echo 1 >a; {write(one)}; git add -A; git commit -qm one
        git switch -qc two; echo 2 >a; {write(two)}; git add -A; git commit -qm two
        git switch -q main""")


@pytest.mark.parametrize("path", [".vscode/settings.json", ".envrc", "a.d/b/c/.husky/x/pre-commit"])
@pytest.mark.parametrize(("one", "two"), [("1", "2"), ("", "2"), ("1", "")])
def test_switching_to_a_branch_that_differs_in_an_auto_run_file(project, path, one, two):
    two_branches(project, path, one, two)
    file, status = project.path / path, "git status --porcelain"
    switched = project.inside(f"git switch -q two && {status}").check()
    assert (switched.stdout, switched.stderr) == (b"", b"")
    assert (file.read_text().strip() if file.exists() else "") == one
    assert project.outside(f"{status} -uno") == b""
    later = project.inside(f"{status}; echo 3 >a; git add -A; git commit -qam three").check()
    assert later.stdout == b""
    assert "still held" in later.report.reason
    assert project.outside("git show --format= --name-only") == b"a\n"
    project.accept(switched)
    assert (file.read_text().strip() if file.exists() else "") == two
    assert project.outside(f"{status}; git ls-files -v | grep -v ^H || true") == b""
    assert project.inside(status).report.reason is None


@pytest.mark.parametrize("path", [".vscode/settings.json", ".envrc"])
@pytest.mark.parametrize(("one", "two"), [("1", "2"), ("1", "")])
def test_switching_back_leaves_nothing_held(project, path, one, two):
    two_branches(project, path, one, two)
    project.inside("git switch -q two").check()
    assert project.inside("git switch -q main; git status --porcelain").check().stdout == b""
    assert str(project.path) not in cli(project.daemon, "changes", "list").stdout
    assert project.outside("git status --porcelain") == b""


@pytest.mark.parametrize("path", [".vscode/settings.json", ".envrc"])
def test_git_outside_reverts_no_held_file_and_git_inside_sees_later_edits(project, path):
    two_branches(project, path, "1", "2")
    project.inside("git switch -q two").check()
    last_commit = "git commit -qam more; git show --format= --name-only"
    assert project.outside(f"echo 3 >a; {last_commit}") == b"a\n"
    edited = project.inside(f"echo 4 >{path}; git status -s; {last_commit}; git status -s").check()
    assert edited.stdout.decode() == f" M {path}\n{path}\n"
    assert project.outside("git status -s") == b""
    project.accept(edited)
    assert project.outside(f"git status -s; echo 5 >{path}; {last_commit}").decode() == f"{path}\n"


def test_git_sees_the_users_own_edit_and_keeps_the_users_own_mark(project):
    two_branches(project, ".envrc", "1", "2")
    project.outside("echo 1 >.mcp.json; git add .mcp.json")
    project.outside("git update-index --assume-unchanged .mcp.json")
    script = "git switch -q two; echo 2 >.mcp.json; git add -A; git diff --name-only"
    assert project.inside(f"{script}; git show :.mcp.json").check().stdout == b"1\n"
    project.outside("echo own >.envrc")
    assert project.inside("git diff --name-only").stdout == b".envrc\n"
    assert project.outside("git diff --name-only") == b".envrc\n"


@pytest.mark.parametrize("path", [".envrc", ".vscode/settings.json"])
def test_git_outside_sees_the_users_own_edit_with_no_further_call(project, path):
    two_branches(project, path, "1", "2")
    project.inside("git switch -q two").check()
    assert project.outside("git status -s") == b""
    project.outside(f"echo own >{path}")
    wait_until(lambda: project.outside("git diff --name-only") == f"{path}\n".encode())


def test_a_repository_with_a_held_file_can_be_copied_and_removed(project):
    two_branches(project, ".envrc", "1", "2")
    project.inside("git switch -q two; cp -r .git copy; rm -r .git").check()
    assert not (project.path / ".git").exists()


@pytest.mark.parametrize("command", ["switch -q two", "merge -q two"])
@pytest.mark.parametrize("path", [".envrc", ".claude", ".vscode/settings.json"])
def test_a_branch_may_add_an_auto_run_link(project, path, command):
    project.outside(f"""git init -q; echo 1 >a; git add a; git commit -qm one; git switch -qc two
        mkdir -p "$(dirname {path})"; ln -s a {path}; git add -A; git commit -qm two
        git switch -q main""")
    done = project.inside(f"git {command} && git status -s").check()
    assert (done.stdout, done.stderr) == (b"", b"")
    assert not (project.path / path).is_symlink()
    assert project.outside("git status -s") == b""
    project.accept(done)
    assert project.outside(f"git status -s; readlink {path}") == b"a\n"


def test_discarding_a_new_file_lets_git_miss_it_again(project):
    two_branches(project, ".envrc", "", "2")
    call_id = project.inside("git switch -q two").check().report.call_id
    assert project.outside("git status --porcelain") == b""
    assert cli(project.daemon, "changes", "discard", call_id).returncode == 0
    assert project.outside("git status --porcelain") == b" D .envrc\n"


@pytest.mark.parametrize("options", ["", "-c index.version=4"])
def test_a_clone_with_auto_run_files_is_clean_and_whole_once_accepted(project, options):
    project.outside("""git init -q from; cd from; mkdir -p .vscode x/.claude/a; echo 1 >.envrc
        echo 2 >.vscode/tasks.json; echo 3 >x/.claude/a/b; echo 4 >x/.mcp.json
        git add -A; git commit -qm one""")
    cloned = project.inside(f"git {options} clone -q from tmp; mv tmp to; git -C to status -s")
    assert (cloned.check().stdout, cloned.stderr) == (b"", b"")
    assert project.outside("cd to; ls -A . x") == b".:\n.git\nx\n\nx:\n"
    project.accept(cloned)
    assert project.outside("diff -r -x .git from to; git -C to status -s") == b""
    assert b"h " not in project.outside("git -C to ls-files -v")


def test_git_fails_whole_where_a_change_cannot_be_held(project):
    two_branches(project, ".vscode/settings.json", "1", "2")
    project.outside("truncate -s 20M .vscode/large")
    result = project.inside("git switch -q two")
    assert result.exit_code
    assert "name it under `write`" in result.report.denials[0].hint
    assert project.outside("git branch --show-current; git checkout -q a") == b"main\n"
    project.daemon.configure('[profiles.project]\nwrite = ["{project}/.vscode"]')
    project.inside("git switch -q two").check()
    assert (project.path / ".vscode/settings.json").read_text() == "2\n"


def test_prune_keeps_a_worktree_that_the_sandbox_cannot_see(project):
    project.outside("""git init -q; git commit -q --allow-empty -m one; git worktree add -q ../away
        git worktree add -q gone; rm -r gone""")
    result = project.inside("git worktree prune; git gc -q")
    assert project.refused(result) == [".git/worktrees/away"]
    assert project.outside("ls .git/worktrees; git -C ../away status -s") == b"away\n"
