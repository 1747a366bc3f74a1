"""Changes that come in a run of others, which the supervisor's C code makes on its own."""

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


def test_removals_and_new_modes_are_as_outside(project):
    script = STEPS % (
        "def attempt(act, *arguments):\n"
        "    try: act(*arguments)\n"
        "    except OSError as error: print(error)\n"
        "os.mkdir('a'); os.mkdir('empty'); warm('a'); warm(); warm(); os.symlink('2.txt', 'link')\n"
        "os.remove('3.txt'); os.rmdir('empty'); os.chmod('4.txt', 0o751); os.chmod('link', 0o600)\n"
        "os.fchmod(os.open('5.txt', os.O_RDONLY), 0o640); os.chmod('a', 0o750); os.remove('link')\n"
        "attempt(os.fchmod, os.open('6.txt', os.O_PATH), 0o600); attempt(os.fchmod, 99, 0o600)\n"
        "gone = os.open('7.txt', os.O_RDONLY); os.remove('7.txt'); write('7.txt (deleted)')\n"
        "os.fchmod(gone, 0o400); print(oct(os.fstat(gone).st_mode))\n"
        "for name in ('a', 'b', 'a/1.txt/', 'a/b/c', '8.txt/a'): attempt(os.remove, name)\n"
        "for name in ('a', '8.txt', 'a/.'): attempt(os.rmdir, name)\n"
        "attempt(os.chmod, 'b', 0o600); attempt(os.chmod, '8.txt/', 0o600)"
    )
    expected = project.outside(script), project.tree()
    project.empty()
    assert (project.inside(script).check().stdout, project.tree()) == expected


def test_a_descriptor_that_is_used_again_names_its_new_directory(project):
    script = STEPS % (
        "os.mkdir('a'); os.mkdir('b'); warm('a'); warm('b')\n"
        "for number, name in enumerate('abab'):\n"
        "    at = os.open(name, os.O_RDONLY)\n"
        "    os.close(os.open(f'new{number}', os.O_CREAT | os.O_WRONLY, 0o644, dir_fd=at))\n"
        "    os.remove(f'{number}.txt', dir_fd=at); os.close(at)"
    )
    expected = project.outside(script), project.tree()
    project.empty()
    assert (project.inside(script).check().stdout, project.tree()) == expected


@pytest.mark.parametrize("step", ["os.remove(%r)", "os.chmod(%r, 0o755)"])
@pytest.mark.parametrize("path", ["opencode.json", "scripts/pre-commit"])
def test_a_removal_or_a_new_mode_of_an_auto_run_file_among_them_is_held(project, path, step):
    project.outside(
        f"git init -q; git config core.hooksPath scripts; mkdir scripts; touch plain {path}"
    )
    before = project.tree()
    result = project.inside(STEPS % f"warm(); {step % 'plain'}; {step % path}").check()
    assert project.refused(result) == [path.partition("/")[0]]
    assert project.tree()[path] == before[path]
    assert project.tree().get("plain") != before["plain"]


def test_a_new_mode_does_not_reach_the_cache_that_a_package_is_linked_from(project, tmp_path):
    (cached := tmp_path / "cached.js").touch(0o644)
    (package := project.path / "node_modules/a").mkdir(parents=True)
    (package / "index.js").hardlink_to(cached)
    project.inside(
        STEPS % "warm('node_modules/a'); os.chmod('node_modules/a/index.js', 0o755)"
    ).check()
    assert (package / "index.js").stat().st_mode & 0o777 == 0o755
    assert cached.stat().st_mode & 0o777 == 0o644
