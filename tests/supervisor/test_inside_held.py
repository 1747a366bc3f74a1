"""A program whose working directory is held gets the same result as outside."""

import pytest

from tests.supervisor.conftest import also_without_namespaces

SETUP = """git init -q; mkdir -p .vscode/s; echo old >.vscode/x; echo top >README
    git add -A; git commit -qm one"""


def assert_same(project, work):
    project.outside(SETUP)
    inside = project.inside(f"set -e; {work}").check()
    project.empty()
    project.outside(SETUP)
    assert inside.stdout == project.outside(work)


@also_without_namespaces
def test_a_directory_that_was_entered_before_it_was_held_lists_what_is_new(project):
    assert_same(
        project, "(cd .vscode; echo >new; ls; find . | sort); mkdir .idea; cd .idea; :>a; ls"
    )


@also_without_namespaces
def test_the_parent_of_a_held_directory_is_the_projects(project):
    code = "import os; print(sorted(os.listdir('..'))); os.chdir('..'); print(os.getcwd())"
    assert_same(project, f'echo >.vscode/new; cd .vscode; cat ../README; python3 -c "{code}"')


@also_without_namespaces
def test_git_finds_its_repository_from_a_held_directory(project):
    assert_same(project, "cd .vscode; echo >new; git status --short; git add -A; git status -s")


@pytest.mark.slow
def test_without_namespaces_a_held_copy_counts_as_scratch_space(project):
    project.daemon.configure('[profiles.project]\nbackend = "landlock"\nlimits.scratch = "1MiB"')
    project.inside("head -c 2M /dev/zero >plain; sleep 1").check()
    report = project.inside("mkdir .vscode; head -c 2M /dev/zero >.vscode/a; sleep 20").report
    assert "limits.scratch" in report.reason
