"""Holding a change loses nothing, and gets in the way of nothing else."""

import pytest

from tests.cli.in_process import cli
from tests.supervisor.conftest import also_without_namespaces


@pytest.mark.parametrize("script", ["mv data .claude/", "cp -r data .claude/ && rm -r data"])
def test_files_moved_into_a_directory_too_large_to_hold_are_not_lost(project, script):
    project.outside("mkdir data .claude; truncate -s 6M data/{a,b,c}")
    result = project.inside(script)
    assert result.exit_code
    assert project.refused(result) == [".claude"]
    project.accept(result)
    assert {path.name for path in project.path.rglob("?")} == {"a", "b", "c"}


@also_without_namespaces
def test_edits_from_inside_an_auto_run_directory_build_on_each_other(project):
    project.outside("mkdir .vscode; echo ab >.vscode/s")
    result = project.inside("cd .vscode; sed -i s/a/A/ s; sed -i s/b/B/ s; echo n >n; cat s n")
    assert result.check().stdout == b"AB\nn\n"
    project.accept(result)
    assert project.outside("cat .vscode/s .vscode/n") == b"AB\nn\n"
    assert project.inside("cd .vscode; ls").check().report.denials == ()


def test_a_change_replaces_only_those_that_its_call_saw(project):
    project.outside("mkdir .vscode; echo 1 >.vscode/s")
    first = project.inside("echo 2 >.vscode/s; echo work >.vscode/new").report.call_id
    project.outside("echo 3 >.vscode/s")
    project.inside("echo >.vscode/c").check()
    assert "+work" in cli(project.daemon, "changes", "show", first).stdout


def test_a_directory_with_an_invisible_held_file_is_not_removed(project):
    held = project.inside("mkdir d; echo x >d/.envrc")
    assert project.refused(project.inside("rmdir d")) == ["d/.envrc"]
    project.accept(held)
    assert project.outside("cat d/.envrc") == b"x\n"


def test_a_move_that_cannot_be_held_says_why(project):
    project.outside("git init -q; mkdir .vscode; touch .vscode/s; git add -A")
    result = project.inside("git mv .vscode v")
    assert (result.exit_code, project.refused(result)) == (128, [".vscode"])


@pytest.mark.parametrize(
    ("setup", "script"),
    [
        ("true", "git switch -qc update/mise.toml; git commit -q --allow-empty -m two"),
        ("echo >m; git config commit.template m", "echo 2 >m"),
        ("for n in {1..9}; do echo '[include]path=config' >>.git/config; done", "echo >x"),
        ("mkdir .idea; chmod 0 .idea", "echo >x; chmod 755 .idea || true"),
        ("mkdir d; touch d/HEAD; truncate -s 20M d/config", "echo >d/x"),
        ("true", "exec 5>f; echo 1 >/proc/$$/fd/5; rm f; echo 2 >/dev/fd/5; grep -q 2 /dev/fd/5"),
    ],
)
def test_odd_but_harmless_work_goes_through(project, setup, script):
    project.outside(f"git init -q; git commit -q --allow-empty -m one; {setup}")
    result = project.inside(f"set -e; {script}").check()
    assert set(project.refused(result)) <= {".idea"}


@also_without_namespaces
def test_a_tool_reads_lists_enters_and_runs_what_is_held(project):
    script = """mkdir -p a/.vscode; cd a; echo old >.vscode/x; echo 1 >../.envrc; cd .."""
    work = """echo 2 >>.envrc; cat .envrc; cd a; echo new >.vscode/x; mkdir -p .vscode/d/e
        printf '#!/bin/sh\\necho ran\\n' >.vscode/d/run; chmod +x .vscode/d/run; .vscode/d/run
        (cd .vscode/d/e; pwd -P; cat ../../x ../../../../.envrc; touch f); find .vscode | sort
        rm -r .vscode/d; cd ..; mv a b; cat b/.vscode/x; ls b/.vscode; stat -c %s .envrc"""
    project.outside(script)
    inside = project.inside(f"set -e; {work}").check()
    assert (project.path / "b/.vscode/x").read_text() == "old\n"
    assert project.inside("cat .envrc b/.vscode/x").stdout == b"1\n2\nnew\n"
    project.empty()
    project.outside(script)
    assert inside.stdout == project.outside(work)
