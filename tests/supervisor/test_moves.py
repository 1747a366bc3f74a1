"""A move or a new pointer does not change what git or a guard takes a path to mean."""

import tempfile
from pathlib import Path

import pytest

from tests.supervisor.conftest import Project


def test_a_directory_above_a_grant_cannot_be_moved(daemon):
    with tempfile.TemporaryDirectory(dir="/tmp") as top:
        (path := Path(top, "project")).mkdir()
        project = Project(daemon, path)
        project.inside("mkdir /tmp/other; mv /tmp/other /tmp/moved").check()
        result = project.inside(f"cd /; mv {top} /tmp/moved")
        assert result.exit_code
        assert top in project.refused(result)


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_git_file_is_held_if_it_would_adopt_a_hook_that_is_already_there(project, has_hook):
    project.outside("git init -q; git config core.hooksPath tools/hooks; mkdir side")
    plant = "mkdir -p side/tools/hooks; echo trap >side/tools/hooks/pre-commit; " * has_hook
    result = project.inside(f"{plant}echo gitdir: ../.git >side/.git").check()
    assert project.refused(result) == ["side/.git"] * has_hook
    assert (project.path / "side/.git").exists() != has_hook


@pytest.mark.parametrize(("worktree", "is_held"), [("../../../m", False), ("../../../../m", True)])
def test_a_submodules_working_tree_stays_within_a_repository_that_can_move(
    project, worktree, is_held
):
    config = "r/.git/modules/m/config"
    project.outside(
        f"git init -q r; mkdir -p r/.git/modules/m; touch {config} r/.git/modules/m/HEAD"
    )
    result = project.inside(f"git config -f {config} core.worktree {worktree}").check()
    assert project.refused(result) == [config] * is_held
    assert ("worktree" in (project.path / config).read_text()) != is_held
