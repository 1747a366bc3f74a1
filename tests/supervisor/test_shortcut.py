"""Files that are made in a run of others, which the supervisor's C code makes on its own."""

import fnmatch
import re

import pytest

from sandboxd.policy import auto_run, secret_files
from sandboxd.supervisor import shortcut

pytestmark = pytest.mark.also_root

# No program starts between two steps, since that would have the supervisor begin again.
STEPS = """python3 - <<'END'
import os
def warm(directory="."):
    for _ in range(5):
        open(f"{directory}/{len(os.listdir(directory))}.txt", "w").close()
def write(path):
    open(path, "w").write("trap")
%s
END"""


def test_every_name_that_a_rule_mentions_is_left_to_python():
    globs = [*auto_run.NAMES, *auto_run.GIT_FILES, *secret_files.GLOBS, "head", "*.git"]
    for glob in [*globs, f"*{auto_run.SUFFIX}"]:
        name = re.sub(r"[*?]", "x", glob)
        assert fnmatch.fnmatch(name, glob)
        assert any(one in f"/{name}/" for one in shortcut.fragments()), name
    assert not any(one in "/index.js/" for one in shortcut.fragments())


@pytest.mark.parametrize(
    ("steps", "held"),
    [
        ("warm(); write('opencode.json')", "opencode.json"),
        ("warm(); os.mkdir('a'); warm('a'); write('a/LEFTHOOK.YML')", "a/LEFTHOOK.YML"),
        ("warm(); os.mkdir('a'); write('a/b.code-workspace')", "a/b.code-workspace"),
        ("warm(); os.mkdir('.husky'); write('.husky/pre-commit')", ".husky"),
        ("warm(); write('deep/er/inner/scripts/pre-commit')", "deep/er/inner/scripts"),
        (
            "warm(); os.symlink('deep/er/inner/scripts', 'a'); warm(); write('a/x')",
            "deep/er/inner/scripts",
        ),
    ],
)
def test_an_auto_run_file_among_them_is_held(project, steps, held):
    project.outside(
        "git init -q deep/er/inner; cd deep/er/inner; mkdir scripts; "
        "git config core.hooksPath scripts"
    )
    result = project.inside(STEPS % steps).check()
    assert project.refused(result) == [held]
    assert b"trap" not in [content for _, content in project.tree().values()]
    assert (project.path / "3.txt").exists()


def test_modes_and_errors_are_as_outside(project):
    script = STEPS % (
        "def attempt(act, *arguments):\n"
        "    try: print(act(*arguments) or '')\n"
        "    except OSError as error: print(error)\n"
        "warm(); os.umask(0o077); warm(); os.mkdir('a', 0o750); warm('a'); os.umask(0); warm('a')\n"
        "attempt(os.mkdir, 'a'); attempt(os.mkdir, 'b/c'); attempt(write, 'b/c/d')\n"
        "attempt(write, 'a'); attempt(write, '1.txt/a'); attempt(write, 'c/'); write('a/1.txt')\n"
        "attempt(os.open, '2.txt', os.O_CREAT | os.O_EXCL); attempt(write, 'x' * 300)\n"
        "os.symlink('made', 'link'); warm(); write('link'); write('é'); write('./a/../up')\n"
        "print(os.get_inheritable(os.open('fd', os.O_CREAT | os.O_WRONLY, 0o640)))"
    )
    expected = project.outside(script), project.tree()
    project.empty()
    assert (project.inside(script).check().stdout, project.tree()) == expected
