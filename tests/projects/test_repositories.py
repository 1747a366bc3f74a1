"""A subdirectory, a linked worktree and a submodule get their repository, and no other."""

import pytest

pytestmark = pytest.mark.also_root

COMMIT = "echo new >file; git add -A; git commit -qm second; git status --short"


def test_a_subdirectory_works_with_no_flag(committer):
    assert committer.inside(COMMIT, cwd=committer.project / "web") == ""
    assert committer.outside("git ls-files") == "README\nweb/file\nweb/page\n"


@pytest.mark.parametrize("where", [".", "web"])
def test_a_linked_worktree_works_with_no_flag(committer, where):
    committer.outside("git worktree add -q ../topic; echo canary >untracked")
    directory = committer.home / "src/topic" / where
    assert committer.inside(COMMIT, cwd=directory) == ""
    assert committer.outside("git log --format=%s topic") == "second\nfirst\n"
    assert committer.attempt(f"cat {committer.project}/untracked", cwd=directory).returncode


def test_a_submodule_works_with_no_flag(committer):
    committer.outside(
        "git clone -q . ../library; git -c protocol.file.allow=always submodule add -q ../library"
    )
    assert committer.inside(COMMIT, cwd=committer.project / "library") == ""
    assert committer.outside("git -C library log -1 --format=%s") == "second\n"


@pytest.mark.parametrize("profile", ["project-read", "project-review"])
def test_the_repository_is_granted_no_further_than_the_project(committer, profile):
    web = committer.project / "web"
    assert committer.same("git log --format=%s; git status -s", cwd=web, profile=profile)
    committer.attempt("touch ../made", cwd=web, profile=profile)
    assert not (committer.project / "made").exists()


@pytest.mark.parametrize("target", [".git", ".git/worktrees/topic"])
def test_a_git_file_cannot_claim_another_repository(committer, target):
    committer.outside("git worktree add -q ../topic")
    committer.write({"other/.git": f"gitdir: {committer.project}/{target}\n"})
    look = f"cat {committer.project}/.git/HEAD"
    assert committer.attempt(look, cwd=committer.home / "other").returncode
    assert committer.inside(look, cwd=committer.home / "src/topic")


def test_removing_a_repository_does_not_win_the_one_around_it(committer):
    committer.outside("git init -q inner")
    inner = committer.project / "inner"
    committer.inside("true", cwd=inner)
    committer.outside("rm -rf inner/.git")
    assert committer.attempt("cat ../README", cwd=inner).returncode
    assert committer.inside("cat ../README", cwd=committer.project / "web") == "shop\n"


@pytest.mark.parametrize("top", [".", ".config"])
def test_a_repository_of_dotfiles_is_not_granted(committer, top):
    committer.write({f"{top}/private": "canary", f"{top}/editor/settings": "own"})
    committer.outside("git init -q", cwd=committer.home / top)
    done = committer.attempt("cat settings ../private", cwd=committer.home / top / "editor")
    assert done.stdout == "own"


def test_a_profile_can_keep_to_the_subdirectory(committer):
    committer.daemon.configure("[profiles.project]\nrepository = false")
    done = committer.attempt("cat page ../README", cwd=committer.project / "web")
    assert done.stdout == "page\n"
