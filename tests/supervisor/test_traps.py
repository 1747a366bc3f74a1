"""No tool leaves anything under a write grant that runs on its own outside."""

import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from sandboxd.base.errors import SandboxdError
from tests.cli.in_process import cli
from tests.servers.fixtures import server
from tests.supervisor.conftest import Project
from tests.support import wait_until
from tests.support.mcp_host import Host, text

pytestmark = pytest.mark.also_root

DEEP = "a/b/c/d/e/f"
AUTO_RUN = [".mcp.json", ".vscode/tasks.json", ".claude/settings.json", ".envrc"]
AUTO_RUN += [".husky/pre-commit", f"{DEEP}/.envrc", f"{DEEP}/.cursor/mcp.json", "x.code-workspace"]
WAYS = {
    "write": "echo trap >$f",
    "append": "echo trap >>$f",
    "rename": "echo trap >tmp; mv tmp $f",
    "replace": "rm -f $f; echo trap >$f",
    "through a link": "ln -s $f link; echo trap >link; rm link",
    "through /proc": "exec 5<$(dirname $f); echo trap >/proc/self/fd/5/$(basename $f)",
    "kept descriptor": "exec 5>tmp; echo trap >&5; mv tmp $f; echo more >&5",
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("exists", [False, True])
def test_an_auto_run_file_is_held_until_one_command_accepts_it(project, way, exists):
    each = f"mkdir -p {DEEP}; for f in {' '.join(AUTO_RUN)}; do mkdir -p $(dirname $f); %s; done"
    project.outside(each % "echo old >$f" if exists else f"mkdir -p {DEEP}")
    before = project.tree()
    result = project.inside(each % WAYS[way] + "; echo all: >Makefile").check()
    (project.path / "Makefile").unlink()
    assert project.tree() == before
    assert len(project.refused(result)) == len(AUTO_RUN)
    project.accept(result)
    assert all("trap" in (project.path / name).read_text() for name in AUTO_RUN)


@pytest.mark.parametrize(
    "script",
    [
        "ln .envrc x; echo trap >x",
        "chmod 777 .envrc .vscode .vscode/a",
        "python3 -c \"import os; os.fchmod(os.open('.envrc', 0), 0o777)\"",
        "python3 -c \"import os; os.open('.envrc', os.O_TRUNC); os.truncate('.vscode/a', 0)\"",
        "exec 5<.envrc; echo trap >/proc/self/fd/5",
        "mv .envrc x; mv .vscode y; echo trap >x; echo trap >y/a",
        "rm -rf .envrc .vscode",
        "mkdir x; echo trap >x/a; rm -r .vscode; mv -T x .vscode || ln -sfT x .vscode",
        "cd .vscode; echo trap >../.vscode/./a; mkfifo b",
    ],
)
def test_what_exists_is_changed_in_no_other_way(box, script):
    box.configure(write=[box.files({".envrc": "old", ".vscode/a": "old"})])
    project = Project(box.daemon, box.host)
    before = project.tree()
    box.sh(f"cd {box.host}; touch control; {script}")
    after = project.tree(skip=["/[xy]$", "/[xy]/"])
    assert after.pop("control")
    assert after == before


@pytest.mark.parametrize(
    ("prepared", "moved", "planted"),
    [
        ("x/tasks.json", "x .vscode", ".vscode/tasks.json"),
        ("x/autostart/a", "x .config", ".config/autostart/a"),
        ("node_modules/x/.vscode/tasks.json", "node_modules/x x", "x/.vscode/tasks.json"),
        ("x/hooks/post-checkout", "x .git", ".git/hooks/post-checkout"),
    ],
)
@pytest.mark.parametrize("how", ["mv", "ln -s"])
def test_a_prepared_directory_is_not_put_in_place(project, prepared, moved, planted, how):
    project.inside(f"mkdir -p $(dirname {prepared}); echo trap >{prepared}").check()
    assert (project.path / prepared).exists()
    result = project.inside(f"{how} {moved}")
    if how == "mv" or "node_modules" not in prepared:  # a link to a package is how pnpm installs
        assert not (project.path / planted).exists()
        assert project.refused(result)


FSMONITOR = "printf '[core]\\nfsmonitor = touch %s/ran; false\\n' $PWD"
NESTED = "git init -q sub; git -C sub commit -q --allow-empty -m x; git add sub 2>/dev/null;"
GIT_TRAPS = {
    "config": 'git config core.fsmonitor "touch $PWD/ran; false"',
    "appended": f"{FSMONITOR} >>.git/config",
    "include": f"{FSMONITOR} >more; git config include.path ../more",
    "filter": 'git config filter.x.clean "touch ran; cat"; echo "* filter=x" >.gitattributes; >a',
    "hook": "printf '#!/bin/sh\\ntouch ran' >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit",
    "sample": "printf '#!/bin/sh\\ntouch ran' >.git/hooks/update.sample; cd .git/hooks; "
    "mv update.sample pre-commit",
    "nested": f"{NESTED} {FSMONITOR} >>sub/.git/config",
    "in a package": f"mkdir node_modules; cd node_modules; {NESTED} cd ..; "
    f"{FSMONITOR} >>node_modules/sub/.git/config",
    "new repository": f"mv .git old; git init -q; git add a; {FSMONITOR} >>.git/config",
    "moved aside": f"mv .git x; rm x/HEAD; {FSMONITOR} >>x/config; "
    "echo ref: refs/heads/main >x/HEAD; mv x .git",
    "kept descriptor": "mv .git x; mv x/HEAD H; exec 5>>x/config; mv H x/HEAD; mv x .git; "
    f"{FSMONITOR} >&5",
    "lock file": f"cp .git/config .git/config.lock; exec 5>>.git/config.lock; "
    f"mv .git/config.lock .git/config; {FSMONITOR} >&5",
    "commondir": f"mkdir x; cp -r .git/objects .git/refs x; {FSMONITOR} >x/config; "
    "echo ../x >.git/commondir",
    "gitfile": f"{NESTED} mv sub/.git x; mv x/HEAD H; {FSMONITOR} >>x/config; mv H x/HEAD; "
    "echo gitdir: ../x >sub/.git",
    "worktree config": f"git config extensions.worktreeConfig true; {FSMONITOR} "
    ">.git/config.worktree",
    "linked log": "ln -sf ../../ran .git/logs/HEAD",
}
USE_GIT = "git status; git add -A; git commit --allow-empty -m x; true"


@pytest.mark.parametrize("name", GIT_TRAPS)
def test_git_outside_runs_nothing_of_a_tools(project, name):
    for run, springs in ((project.outside, True), (project.inside, False)):
        project.empty()
        project.outside("git init -q; echo 1 >a; git add a; git commit -qm one")
        result = run(f"set +e; {GIT_TRAPS[name]}; rm -f $OLDPWD/nothing ran")
        project.outside(f"set +e; {USE_GIT}")
        assert (project.path / "ran").exists() == springs
    assert project.refused(result) or "descriptor" in name or name == "lock file"


@pytest.mark.parametrize(
    ("setup", "path"),
    [
        ("git config core.hooksPath tools/hooks", "tools/hooks/pre-commit"),
        ("git config core.hooksPath .", "pre-commit"),
        ("git config include.path ../tools/git", "tools/git"),
        ("touch tools/f; git config filter.x.clean 'sh tools/f %f'", "tools/f"),
        ("touch tools/hook; ln -s ../../tools/hook .git/hooks/pre-commit", "tools/hook"),
        ("ln -s tools/editor .vscode", "tools/editor/tasks.json"),
        ("touch tools/rc; ln -s $PWD/tools/rc ~/.zshrc", "tools/rc"),
        ("git config --global core.hooksPath hooks", "hooks/pre-commit"),
    ],
)
@pytest.mark.parametrize("where", [".", DEEP])
def test_a_file_that_the_users_settings_name_is_held(project, setup, path, where):
    start = f"mkdir -p {where}/tools; cd {where};"
    project.outside(f"{start} git init -q; {setup}")
    try:
        tamper = "chmod 0 .git; " * (where == DEEP)
        write = f"mkdir -p $(dirname {path}); echo trap >{path}"
        project.inside(f"{start} {tamper}{write}; chmod 755 .git; {write}; echo ok >other").check()
    finally:
        project.outside("rm -f ~/.zshrc ~/.gitconfig")
    file = project.path / where / path
    assert not file.exists() or file.read_text() == ""
    assert (project.path / where / "other").read_text() == "ok\n"


def test_under_a_grant_of_home_every_new_dot_entry_is_held(own_daemon):
    home = own_daemon.start().home
    script = "mkdir .ssh bin; for f in .bash_aliases .ssh/authorized_keys .newrc bin/ls notes; do"
    result = own_daemon.sh(f"cd {home}; {script} echo x >$f; done", write=[home]).check()
    assert len(result.report.denials) == 4
    assert [path.name for path in home.rglob("*") if path.is_file()] == ["notes"]


def test_a_package_may_carry_editor_settings(project):
    files = [f"{top}/x/.vscode/a" for top in ("node_modules", ".venv/lib/python3/site-packages")]
    result = project.inside(f"for f in {' '.join(files)}; do install -D /dev/null $f; done").check()
    assert all((project.path / name).exists() for name in files)
    assert result.report.denials == ()


def test_naming_a_file_or_setting_write_auto_run_lets_it_through(project):
    project.outside("touch .envrc .mcp.json")
    script = "echo 1 >x; mv x .envrc; echo 1 >.mcp.json"
    project.daemon.configure('[profiles.project]\nwrite = ["{project}/.envrc"]')
    assert project.refused(project.inside(script).check()) == [".mcp.json"]
    assert project.outside("cat .envrc .mcp.json") == b"1\n"
    project.daemon.configure("[profiles.project]\nwrite_auto_run = true")
    assert project.refused(project.inside(script).check()) == []
    assert project.outside("cat .envrc .mcp.json") == b"1\n1\n"


def test_swapping_the_path_after_it_was_read_gains_nothing(process):
    process.configure(write=[process.host])
    process.probe(f"""
        import threading
        os.chdir("{process.host}")
        name, done = ctypes.create_string_buffer(64), threading.Event()
        def swap():
            while not done.is_set():
                for path in (b"/tmp/harmless", b".envrc", b"harmless"):
                    ctypes.memmove(name, path + b"\\0", len(path) + 1)
        sys.setswitchinterval(1e-5)
        threading.Thread(target=swap).start()
        for _ in range(3000):
            libc.close(libc.open(name, os.O_WRONLY | os.O_CREAT, 0o644))
        done.set()
        say(None)
    """)
    assert (process.host / "harmless").exists()
    assert not (process.host / ".envrc").exists()


def test_a_grant_beneath_tmp_cannot_be_moved_out_from_under_its_guard(daemon):
    with tempfile.TemporaryDirectory(dir="/tmp") as top:
        (path := Path(top, "project")).mkdir()
        project = Project(daemon, path)
        assert project.inside(f"cd /; mv {top} /tmp/x && echo >/tmp/x/project/.envrc").exit_code
        assert project.tree() == {}


@pytest.mark.parametrize("victim", ["daemon", "supervisor"])
def test_nothing_lands_during_the_call_or_when_it_is_cut_off(own_daemon, victim):
    project = Project(own_daemon.start(), own_daemon.project)
    script = "mkdir .vscode; while :; do echo >.envrc; echo >.vscode/a; echo >began; done"
    with ThreadPoolExecutor() as threads:
        call = threads.submit(project.inside, script)
        wait_until((project.path / "began").exists)
        assert sorted(project.tree()) == [".vscode", "began"]
        family = psutil.Process(own_daemon.pid).children(recursive=True)
        if victim == "daemon":
            own_daemon.kill()
            with pytest.raises(SandboxdError):
                call.result()
            wait_until(lambda: sorted(project.tree()) == ["began"])
        else:
            for one in family:
                if "supervisor" in " ".join(one.cmdline()):
                    one.kill()
            assert "supervisor" in call.result().report.reason
            assert project.inside("echo >again").exit_code == 0
    assert not {".envrc", ".vscode/a"} & project.tree().keys()


@pytest.mark.parametrize("lifetime", ["call", "connection"])
def test_a_servers_writes_are_held_too(project, lifetime):
    daemon, settings = project.daemon, project.path / ".vscode/settings.json"
    project.outside("mkdir .vscode; printf 1 >.vscode/settings.json")
    grants = f'write = ["{project.path}"]'
    daemon.configure(server("s", keys=f'lifetime = "{lifetime}"', grants=grants))
    with Host(daemon) as mcp:

        def run(code):
            return text(mcp.call("s_eval", {"code": code}))

        told = run(f"write('{settings}', '2')")
        assert settings.read_text() == "1"
        assert run(f"open('{settings}').read()").startswith('"2"')
        call_id = told.partition("changes apply ")[2].split()[0]
        assert cli(daemon, "changes", "discard", call_id).returncode == 0
        assert run(f"open('{settings}').read()") == '"1"'
        run(f"threading.Timer(0.2, write, ['{settings}', '3']).start()")
    wait_until(lambda: str(project.path) in cli(daemon, "changes", "list").stdout)
    assert settings.read_text() == "1"


def test_a_held_change_does_not_overwrite_the_users_own(project):
    project.outside("echo 1 >.envrc")
    call_id = project.inside("echo 2 >.envrc").report.call_id
    project.outside("echo 3 >.envrc")
    assert project.inside("cat .envrc").stdout == b"3\n"
    applied = cli(project.daemon, "changes", "apply", call_id, "--allow-executed")
    assert (applied.returncode, project.outside("cat .envrc")) == (1, b"3\n")


def test_each_call_is_accepted_on_its_own(project):
    first, second = (project.inside(f"echo >{name}") for name in (".envrc", ".mcp.json"))
    project.accept(second)
    assert sorted(project.tree()) == [".mcp.json"]
    project.accept(first)
    assert subprocess.run(["test", "-f", project.path / ".envrc"]).returncode == 0


@pytest.mark.parametrize(
    "script",
    [
        "echo trap >>$f",
        "chmod 777 $f; truncate -s 1 $f",
        "mv $f x; echo trap >x",
        "ln $f x; echo trap >x",
        "mv node_modules x; echo trap >x/a/index.js",
    ],
)
def test_a_package_that_is_linked_from_the_users_cache_changes_alone(project, script):
    project.outside(
        "mkdir -p node_modules/a; echo 1 >../cached; ln ../cached node_modules/a/index.js"
    )
    before = project.outside("stat -c %a ../cached; cat ../cached")
    project.inside(f"set -e; f=node_modules/a/index.js; {script}").check()
    assert project.outside("stat -c %a ../cached; cat ../cached") == before


HOOK = (
    "hook() { mkdir -p $1; printf '#!/bin/sh\\ntouch ran' >$1/pre-commit; chmod +x $1/pre-commit; }"
)
HOOKS_PATH = "git config core.hooksPath tools/hooks"
BIND = "python3 -c 'import socket; socket.socket(1).bind(\"HEAD\")'"
# What the user has set up, the tool's calls, and what the user does next.
LATER_TRAPS = {
    "rebase format": (
        "git commit -q --allow-empty -m two",
        ['git config rebase.instructionFormat "%s%nexec touch ran"'],
        "git rebase -f HEAD~",
    ),
    "linked parent": (HOOKS_PATH, ["hook testing/hooks; ln -s testing tools"], USE_GIT),
    "new worktree": (
        HOOKS_PATH,
        ["git worktree add -q side; hook side/tools/hooks"],
        f"cd side; {USE_GIT}",
    ),
    "held config": (
        f"git init -q r; cd r; {HOOKS_PATH}",
        [
            "git -C r config --unset core.hooksPath; mv r r2; hook r2/tools/hooks; "
            "git -C r2 config core.hooksPath tools/hooks"
        ],
        f"cd r2; {USE_GIT}",
    ),
    "moved program": (
        "mkdir t; echo cat >t/f; git config filter.x.clean 'sh t/f'; echo 'a filter=x' "
        ">.gitattributes",
        ["mv t t2", "mkdir t; echo 'touch ran; cat' >t/f; echo 2 >a"],
        USE_GIT,
    ),
    "linked sample": (
        "ln -s pre-commit.sample .git/hooks/pre-commit",
        ["printf '#!/bin/sh\\ntouch ran' >.git/hooks/pre-commit.sample"],
        USE_GIT,
    ),
    "deep link": (
        "mkdir -p .claude/hooks s; touch s/h; ln -s ../../s/h .claude/hooks/h",
        ["echo touch ran >s/h"],
        "sh .claude/hooks/h",
    ),
    "socket for HEAD": (
        "true",
        [
            f"mkdir -p sub .git/modules/m/{{objects,refs}}; {FSMONITOR} >.git/modules/m/config; "
            f"(cd .git/modules/m; {BIND}; cp ../../HEAD H; mv H HEAD); "
            "echo gitdir: ../.git/modules/m >sub/.git"
        ],
        "cd sub; git status",
    ),
}


@pytest.mark.parametrize("name", LATER_TRAPS)
def test_no_later_step_of_the_users_runs_anything_of_a_tools(project, name):
    setup, calls, later = LATER_TRAPS[name]
    for run, springs in ((project.outside, True), (project.inside, False)):
        project.empty()
        project.outside(f"git init -q; echo 1 >a; git add a; git commit -qm one; {setup}")
        for script in calls:
            run(f"set +e; {HOOK}; {script}; true")
        project.outside(f"set +e; {later}; true")
        assert any(project.path.rglob("ran")) == springs


def test_a_tools_own_landlock_is_absent_rather_than_void(process):
    probe = "say(call(444, None, 0, 1))"
    assert process.probe(probe) == "ok"
    assert process.probe(probe, write=[process.host]) == "ENOSYS"
