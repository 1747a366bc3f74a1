"""Changes that come in a run of others, which the supervisor's C code makes on its own."""

import fnmatch
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandboxd.launcher import linux
from sandboxd.policy import auto_run, secret_files
from sandboxd.supervisor import shortcut

pytestmark = pytest.mark.also_root

RENAME_EXCHANGE = 2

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
    for glob in [*globs, f"*{auto_run.SUFFIX}", "", ".", ".."]:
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
        "import ctypes; print(ctypes.CDLL(None).unlinkat(-100, b'8.txt', 1))  # no such flag\n"
        "for name in ('a', '8.txt', 'a/.'): attempt(os.rmdir, name)\n"
        "for name in ('b', '8.txt/', ''): attempt(os.chmod, name, 0o600)"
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


def test_a_directory_that_has_just_become_a_working_tree_is_guarded(project):
    project.outside("git init -q; git config core.hooksPath scripts; mkdir a")
    steps = (
        "gone = os.open('gone', os.O_CREAT | os.O_RDWR); os.remove('gone')\n"
        "open('a/pointer', 'w').write('gitdir: ../.git\\n'); os.rename('a/pointer', 'a/.git')\n"
        "open(f'/proc/self/fd/{gone}', 'w').close()  # has the umask read, and no path\n"
        "os.mkdir('a/scripts'); write('a/scripts/pre-commit')"
    )
    result = project.inside(STEPS % steps).check()
    assert (project.path / "a/.git").is_file()
    assert not (project.path / "a/scripts/pre-commit").exists()
    assert project.refused(result) == ["a/scripts"]


@pytest.mark.slow
def test_fchmod_changes_the_open_file_while_another_takes_its_name(project):
    project.outside("touch b")
    steps = (
        "mine = os.open('mine', os.O_CREAT | os.O_RDWR); os.rename('mine', 'a'); write('started')\n"
        "import time; end, mode = time.monotonic() + 3, 0o600\n"
        "while time.monotonic() < end and (mode := mode ^ 0o100):\n"
        "    os.fchmod(mine, mode); assert os.fstat(mine).st_mode & 0o777 == mode"
    )
    with ThreadPoolExecutor() as pool, (project.path / "b").open() as other:
        call = pool.submit(project.inside, STEPS % steps)
        directory = os.open(project.path, os.O_PATH)
        while not (call.done() or (project.path / "started").exists()):
            time.sleep(0.001)
        while not call.done():
            linux.renameat2(directory, "a", directory, "b", RENAME_EXCHANGE)
        os.close(directory)
        call.result().check()
        assert os.fstat(other.fileno()).st_mode & 0o777 == 0o644


def test_hidden_and_read_only_files_among_them_stay(project):
    project.outside("mkdir kept; touch plain hidden kept/a; chmod 644 hidden kept/a")
    project.daemon.configure(
        f'[profiles.project]\ndeny_paths = ["{project.path}/hidden"]\n'
        f'read = ["{project.path}/kept"]'
    )
    steps = (
        "for name in ('hidden', 'kept/a', 'kept', 'plain'):\n"
        "    for act in (lambda: os.chmod(name, 0o700), lambda: os.remove(name)):\n"
        "        try: warm(); act(); print(name)\n"
        "        except OSError: pass"
    )
    before = project.tree()
    assert project.inside(STEPS % steps).check().stdout == b"plain\nplain\n"
    assert project.tree(skip=[r"\.txt$"]) == {n: e for n, e in before.items() if n != "plain"}


def test_threads_and_processes_with_their_own_directories_and_umasks_are_as_outside(project):
    script = STEPS % (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "def work(name):\n"
        "    os.mkdir(name); at = os.open(name, os.O_RDONLY)\n"
        "    for one in 'abcd': file = os.open(one, os.O_CREAT | os.O_WRONLY, dir_fd=at)\n"
        "    os.fchmod(file, 0o604); os.chmod('c', 0o640, dir_fd=at); os.remove('b', dir_fd=at)\n"
        "for mask in (0, 0o27, 0o77):\n"
        "    if not os.fork():\n"
        "        os.mkdir(str(mask)); os.chdir(str(mask)); os.umask(mask)\n"
        "        list(ThreadPoolExecutor(8).map(work, map(str, range(30)))); os._exit(0)\n"
        "print([os.wait()[1] for _ in range(3)])"
    )
    expected = project.outside(script), project.tree()
    project.empty()
    assert (project.inside(script).check().stdout, project.tree()) == expected


@pytest.mark.parametrize(("mebibytes", "is_kept"), [(1, False), (17, True)])
def test_a_file_stays_if_its_held_copy_would_be_discarded(project, mebibytes, is_kept):
    project.outside("mkdir a .vscode; touch a/source")
    copy = f"open('.vscode/copy', 'wb').write(bytes({mebibytes} << 20))"
    result = project.inside(STEPS % f"{copy}; warm('a'); os.remove('a/source')")
    assert (project.path / "a/source").exists() == is_kept
    assert bool(result.exit_code) == is_kept
