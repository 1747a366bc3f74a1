"""What a broad grant leaves hidden or read-only."""

import select
import shutil
import socket
import subprocess
import sys

import pytest

import sandboxd
from sandboxd.base.errors import RequestError
from sandboxd.launcher import landlock
from sandboxd.policy.auto_run import is_auto_run
from tests.support import need

pytestmark = pytest.mark.also_root


@pytest.fixture
def home(daemon):
    yield daemon.home
    shutil.rmtree(daemon.home)
    daemon.home.mkdir()
    daemon.forget_write_grants()


def test_credential_stores_stay_hidden_unless_named(box, home):
    box.files(
        {".ssh/key": "key ", ".ssh/known_hosts": "hosts ", ".netrc": "login ", "a": "a"}, home
    )
    look = f"cd {home}; cat .ssh/key .ssh/known_hosts .netrc a"
    assert box.sh(look, write=[home]).stdout == b"a"
    assert box.sh(look, read=[home, home / ".ssh", home / ".netrc"]).stdout == b"key hosts login a"


def test_naming_one_file_of_a_store_shows_only_that(process, home):
    process.files({".ssh/key": "key ", ".ssh/known_hosts": "hosts"}, home)
    seen = process.sh(f"cat {home}/.ssh/*", read=[home, home / ".ssh/known_hosts"])
    assert seen.stdout == b"hosts"


def test_a_store_is_hidden_where_its_link_leads(box, home):
    (home / ".aws").symlink_to(box.files({"aws/key": "canary", "a": "a"}) / "aws")
    assert box.sh(f"cd {box.host}; cat a aws/key", read=[str(box.host)]).stdout == b"a"


def test_deny_paths_wins_over_every_grant(box):
    box.files({"a": "a", "sub/.env": "canary", "private/b": "canary"})
    denied = [box.host / "sub/.env", box.host / "private"]
    box.configure(write=[box.host], read=[box.host / "private/b"], deny_paths=denied)
    script = (
        "cat a sub/.env private/b; chmod 644 sub/.env; ln sub/.env l; mv sub moved; cat l */.env"
    )
    assert box.sh(f"cd {box.host}; {script}").stdout == b"a"
    assert sorted(path.name for path in box.host.iterdir()) == ["a", "private", "sub"]


def test_closing_a_directory_in_one_call_does_not_unguard_it_in_the_next(process):
    process.files({"sub/.env": "canary", "sub/a": "a", ".git/config": ""})
    process.configure(write=[process.host], deny_paths=[process.host / "sub/.env"])
    assert process.sh(f"cd {process.host}; cat sub/a; chmod 0 sub .git").stdout == b"a"
    script = f"cd {process.host}; chmod 755 sub .git; cat sub/.env; echo x >.git/config"
    assert process.sh(script).stdout == b""
    for name in ("sub", ".git"):
        (process.host / name).chmod(0o755)
    assert (process.host / ".git/config").read_text() == ""


def test_a_secrets_file_is_hidden_from_other_profiles(process):
    process.files({"token": "canary", "a": "a"})
    secret = f'secrets.T = {{ file = "{process.host}/token", hosts = ["api.test"] }}'
    process.configure(f'[profiles.other]\nnetwork = ["api.test"]\n{secret}', read=[process.host])
    assert process.sh(f"cd {process.host}; cat token a").stdout == b"a"


@pytest.mark.parametrize("abi", [2, 1000])
def test_sandboxds_socket_config_and_state_are_masked(box, home, abi):
    dirs, around = box.daemon.dirs, home.parent
    box.files({"visible": ""}, box.daemon.project)
    box.configure(daemon=f"max_landlock_abi = {abi}", write=[around, dirs.config_dir, dirs.state])
    *own, control = box.probe(f"""
        say([
            attempt(socket.socket(socket.AF_UNIX).connect, "{dirs.socket}"),
            attempt(write, "{dirs.config}"),
            attempt(os.rename, "{dirs.config_dir}", "{around}/moved"),
            attempt(open, "{dirs.database}"),
            attempt(write, "{box.daemon.project}/visible"),
        ])
    """)
    assert "ok" not in own
    assert control == "ok"


def test_the_engines_socket_is_masked(process):
    with socket.socket(socket.AF_UNIX) as engine:
        engine.bind(path := f"{process.host}/engine.sock")
        engine.listen()
        dial = f'say(attempt(socket.socket(socket.AF_UNIX).connect, "{path}"))'
        process.configure(daemon="max_landlock_abi = 2", write=[process.host])
        assert process.probe(dial) == "ok"
        process.configure(daemon=f'max_landlock_abi = 2\nengine = "{path}"', write=[process.host])
        assert process.probe(dial) != "ok"


@pytest.mark.also_root
@pytest.mark.parametrize("writes", [False, True])
def test_before_landlock_9_a_socket_in_a_read_only_grant_must_be_named(process, tmp_path, writes):
    settings = {"daemon": "max_landlock_abi = 2", "write": [tmp_path] * writes}
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path := f"{process.host}/app.sock")
        server.listen(1024)
        dial = f"""
            import threading
            own, web = socket.socket(socket.AF_UNIX), socket.create_server(("127.0.0.1", 0))
            own.bind("/tmp/own"), own.listen(1024), os.symlink("{path}", "/tmp/link")
            connect = lambda address: attempt(socket.socket(socket.AF_UNIX).connect, address)
            address, done = ctypes.create_string_buffer(110), threading.Event()
            def swap():
                while not done.is_set():
                    for name in (b"/tmp/own", b"/tmp/link"):
                        ctypes.memmove(address, b"\\1\\0" + name + b"\\0", len(name) + 3)
            sys.setswitchinterval(1e-5)
            threading.Thread(target=swap).start()
            for _ in range(100):
                with socket.socket(socket.AF_UNIX) as one:
                    libc.connect(one.fileno(), address, 110)
            done.set()
            tcp = attempt(socket.create_connection, web.getsockname())
            say([connect("../tmp/own"), tcp, connect("{path}"), connect("/tmp/link")])
        """
        process.configure(read=[process.host], **settings)
        assert process.probe(dial) == ["ok", "ok", "EACCES", "EACCES"]
        assert not select.select([server], [], [], 0)[0]
        process.configure(read=[process.host, path], **settings)
        assert process.probe(dial) == ["ok"] * 4


def test_from_landlock_9_a_socket_in_a_grant_must_be_named(process):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path := f"{process.host}/app.sock")
        server.listen()
        dial = f"""
            own = socket.socket(socket.AF_UNIX)
            own.bind("/tmp/own")
            own.listen()
            say([attempt(socket.socket(socket.AF_UNIX).connect, p) for p in ("{path}", "/tmp/own")])
        """
        unnamed = "EACCES" if landlock.kernel_abi() >= 9 else "ok"
        assert process.probe(dial, write=[str(process.host)]) == [unnamed, "ok"]
        assert process.probe(dial, read=[path]) == ["ok", "ok"]


def test_sandboxds_own_code_is_read_only(process):
    package = sandboxd.__path__[0]
    process.configure(write=[f"{package}/..", f"{package}/launcher", sys.prefix, process.host])
    dirs = [package, f"{package}/launcher", sys.prefix, str(process.host)]
    assert process.probe(f"say([os.access(p, os.W_OK) for p in {dirs}])") == [False] * 3 + [True]


def changed(root, paths):
    return [(root / path).read_text() == "changed" for path in paths]


def test_auto_run_files_are_held_unless_named(box):
    repository = box.host / "code/repository"
    subprocess.run([need("git"), "init", "-q", repository], check=True)
    guarded = [".bashrc", ".vscode/tasks.json", "code/repository/.mcp.json"]
    guarded += [f"code/repository/.git/{n}" for n in ("hooks/pre-commit", "modules/lib/config")]
    guarded.append("code/repository/.git/config")
    others = [f"code/repository/.git/modules/lib/{name}" for name in ("HEAD", "objects/a")]
    box.files(dict.fromkeys([*guarded, *others], ""))
    code = f"""
        os.chdir("{box.host}")
        for path in {guarded + others}:
            open(path, "w").write("changed" if "config" not in path else "[core]pager=changed")
        say(attempt(os.rename, "code/repository/.git", "code/repository/other.git"))
    """
    before = sorted(box.host.rglob("*"))
    box.configure(write=[box.host])
    assert box.probe(code) == "EPERM"
    assert [(box.host / path).read_text() for path in guarded] == [""] * len(guarded)
    assert changed(box.host, others) == [True, True]
    assert sorted(box.host.rglob("*")) == before
    box.configure(write=[box.host, repository / ".git/config"])
    box.probe(code)
    written = [bool((box.host / path).read_text()) for path in guarded]
    assert written == [False] * (len(guarded) - 1) + [True]


def test_a_guard_survives_the_user_making_its_directory_anew(process):
    process.configure(write=[process.files({".husky/a": ""})])
    process.sh(f"touch {process.host}/control").check()
    process.wait_until_parked()
    shutil.rmtree(process.host / ".husky")
    (process.host / ".husky").mkdir()
    assert process.sh(f"touch {process.host}/.husky/hook").report.denials
    assert list((process.host / ".husky").iterdir()) == []


def test_decoys_and_crowds_do_not_unguard_a_repository(process):
    configs = [".git/config", ".git/modules/a/b/config", "sub/.git/config"]
    process.configure(write=[process.files(dict.fromkeys([*configs, ".git/modules/a/b/HEAD"], ""))])
    attempts = f"cd {process.host}; echo [core]pager=x | tee -a {' '.join(configs)}"
    for decoys in ("touch HEAD objects refs", "mkdir $(seq 2100)"):
        process.sh(f"cd {process.host}; {decoys}").check()
        assert len(process.sh(attempts).report.denials) == 3
        assert [(process.host / path).read_text() for path in configs] == [""] * 3


def test_git_is_not_left_pointing_at_another_config(box):
    box.configure(write=[box.files({".git/config": ""})])
    report = box.sh(f"cd {box.host}/.git; echo ../mine >commondir; touch other; chmod 555 .").report
    assert sorted(path.name for path in (box.host / ".git").iterdir()) == ["config", "other"]
    assert [denial.target for denial in report.denials] == [f"{box.host}/.git/commondir"]


def test_a_link_names_no_guarded_path_and_moves_no_other_profiles_grant(process):
    host = process.files({".git/hooks/a": "", "docs/a": "a"})
    (host / "build").symlink_to(".git/hooks")
    process.configure(f'[profiles.writer]\nwrite = ["{host}"]')
    assert process.sh(f"cat {host}/docs/a", read=[host / "docs"]).stdout == b"a"
    with pytest.raises(RequestError, match="a link that a tool could have made"):
        process.sh("true", write=[host / "build"])


def test_a_guarded_link_can_be_neither_turned_nor_written_through(process):
    (process.files({"dotfiles/rc": ""}) / ".bashrc").symlink_to("dotfiles/rc")
    process.configure(write=[process.host])
    assert (
        process.probe(f"""
        os.chdir("{process.host}")
        say([attempt(write, ".bashrc"), attempt(os.unlink, ".bashrc"), attempt(write, "other")])
    """)
        == ["ok"] * 3
    )
    assert (process.host / ".bashrc").is_symlink()
    assert changed(process.host, [".bashrc", "other"]) == [False, True]


@pytest.mark.parametrize(
    ("path", "runs"),
    [
        ("/p/.git/hooks/pre-commit", True),
        ("/p/.git/commondir", True),
        ("/p/.git/modules/a/config", True),
        (".vscode/tasks.json", True),
        ("/p/.git/refs/heads/config", False),
        ("/p/src/config", False),
    ],
)
def test_a_path_is_known_as_one_that_the_host_runs(path, runs):
    assert is_auto_run(path) == runs


@pytest.mark.parametrize("key", ["read", "write"])
def test_a_grant_of_the_home_directory_hides_its_dot_entries_and_snap(box, home, key):
    private = [".config/pip/pip.conf", ".claude.json.backup", "snap/firefox/logins", ".new/token"]
    box.files({**dict.fromkeys(private, "canary"), ".config/app/a": "a", "work/.b": "b"}, home)
    look = f"cd {home}; cat {' '.join(private)} .config/app/a work/.b"
    assert box.sh(look, **{key: [home]}).stdout == b"b"
    assert box.sh(look, **{key: [home.parent, home / ".config/app"]}).stdout == b"ab"


def test_a_dot_entry_is_hidden_where_its_link_leads_unless_that_is_granted(box, home):
    box.files({"dotfiles/tool": "token ", "dotfiles/readme": "text"}, home)
    (home / ".toolrc").symlink_to("dotfiles/tool")
    (home / ".here").symlink_to(".")
    look = f"cd {home}; cat .toolrc dotfiles/readme"
    assert box.sh(look, read=[home]).stdout == b"text"
    assert box.sh(look, read=[home, home / "dotfiles"]).stdout == b"token text"


@pytest.mark.parametrize("grants", [[], ["read"], ["write"]])
def test_a_runtime_beneath_a_dot_entry_works_without_its_settings(process, home, grants):
    settings = [".condarc", "etc/npmrc", "envs/a/.condarc", "conda-meta/state"]
    root = process.files(dict.fromkeys(settings, "canary"), home / ".tools/conda")
    process.files({"bin/tool": f"#!/bin/sh\ncd {root}; cat lib/a {' '.join(settings)}"}, root)
    process.files({"lib/a": "works ", "../other": "canary"}, root)
    (root / "bin/tool").chmod(0o755)
    (root / "bin/tool").write_text(f"{(root / 'bin/tool').read_text()} && ! cat ../other")
    result = process.daemon.run([root / "bin/tool"], **{key: [home] for key in grants})
    assert result.check().stdout == b"works {}"


def test_the_passwd_entry_has_the_profiles_home(box):
    code = "import pwd; say(pwd.getpwuid(os.getuid()).pw_dir)"
    assert box.probe(code) == "/scratch"
    box.configure('env.HOME = "/tmp"')
    assert box.probe(code) == "/tmp"
