"""A failure that the sandbox caused is explained without --explain, and the advice works."""

import json
import shlex
import socket
import subprocess

import pytest

from sandboxd.policy import advice
from tests.sandbox.conftest import Box
from tests.servers import fixtures
from tests.support import need
from tests.support.daemon import BIN

pytestmark = pytest.mark.also_root


def hints(result):
    return {denial.target: denial.hint for denial in result.report.denials}


def follow(box, script, **grants):
    """Adds what each failure advises until the script passes. Returns what was added."""
    added = []
    for _ in range(4):
        box.configure(**grants)
        if (result := box.sh(script)).exit_code == 0:
            assert not hints(result)
            return added
        advised = list(filter(None, map(advice.parse, hints(result).values())))
        assert advised, (result.stderr, hints(result))
        for key, path in advised:
            assert path not in map(str, grants.get(key, ()))
            grants[key] = [*grants.get(key, ()), path]
            added.append(f"{key} {path.removeprefix(f'{box.host}/')}")
    raise AssertionError(added)


@pytest.fixture
def files(host):
    for name in ("data/a", "data/two words", "work/b", "out/old"):
        (host / name).parent.mkdir(exist_ok=True)
        (host / name).write_text("text\n")
    (host / "link").symlink_to("data")
    return host


@pytest.mark.parametrize("supervised", [False, True], ids=["plain", "supervised"])
@pytest.mark.parametrize(
    ("script", "wanted"),
    [
        ("cat ../data/a", "read data/a"),
        ("cat '{0}/data/two words'", "read data/two words"),
        ("cat {0}/link/a", "read link/a"),
        ("ls {0}/data", "read data"),
        ("python3 -c 'open(\"{0}/data/a\")'", "read data/a"),
        ("echo >b", "write work/b"),
        ("touch new", "write work"),
        ("rm b", "write work"),
        ("sed -i s/t/x/ b", "write work"),
        ("cp b {0}/out/new", "write out"),
        ("bash -c 'echo > {0}/out/new'", "write out"),
        ('python3 -c \'open("{0}/out/new", "w")\'', "write out"),
        ("mkdir -p {0}/out/deep/er", "write out"),
    ],
)
def test_following_the_advice_makes_it_work(process, files, script, wanted, supervised):
    (own := files / "own").mkdir()
    script = f"cd {files}/work; {script.format(files)}"
    assert follow(process, script, read=[files / "work"], write=[own] * supervised) == [wanted]


def test_both_back_ends_name_a_missing_and_a_read_only_path(box, files):
    script = f"cat {files}/data/a && touch {files}/data/a"
    assert follow(box, script) == ["read data/a", "write data/a"]
    assert hints(box.sh("cat /usr/share/doc/nothing; touch /tmp/a/b")) == {}


def test_a_file_that_is_granted_alone_cannot_be_replaced(process, files):
    script = f"echo >/tmp/b; rm {files}/work/b"
    assert follow(process, script, write=[files / "work/b"]) == ["write work"]


def test_a_write_is_named_although_the_tool_names_no_path(process, files):
    script = f"echo 2>/dev/null >{files}/data/a || {{ echo could not save; exit 1; }}"
    grants = {"read": [files / "data"], "write": [files / "work"]}
    assert follow(process, script, **grants) == ["write data/a"]


@pytest.mark.parametrize(
    "script",
    [
        "cat {0}/data/typo",
        "cat {0}/work/typo",
        "touch {0}/nowhere/new",
        "no-such-program",
        "echo {0}/data/a; exit 1",
        "echo 'FAILED work/b::test_write - cannot create a user'; exit 1",
        "cat {0}/data/a 2>/dev/null; touch {0}/out/x 2>/dev/null; echo 2 tests failed; exit 1",
        "echo 'Warning: cannot write {0}/data/a: Read-only file system'; exit 1",
        "python3 -c 'import getpass, tempfile; getpass.getuser(); tempfile.mkstemp(); 1/0'",
        "cat {0}/data/a; true",
        "head -c 100000 /dev/urandom; printf 'error: /a\\0b /%05000d: not found' 1; exit 1",
    ],
)
def test_what_the_sandbox_did_not_cause_gets_no_hint(process, files, script):
    (own := files / "own").mkdir()
    process.configure(read=[files / "work"], write=[own])
    assert hints(process.sh(f"cd {files}; {script.format(files)}")) == {}
    assert hints(process.sh(f"cat {files}/data/a"))


def test_broad_and_risky_grants_are_avoided_or_called_so(own_daemon, files):
    process = Box(own_daemon.start(), files)
    home = process.daemon.home
    process.files({".aws/credentials": ""}, home)
    process.configure(read=[home], deny_paths=[files / "data"])
    (hint,) = hints(process.sh(f"touch {home}/new")).values()
    assert advice.parse(hint) == ("write", f"{home}/new")
    assert f"create {home}/new outside" in hint
    assert '"/"' not in str(hints(process.sh("touch /new; mkdir /new")))
    assert "holds credentials" in str(hints(process.sh(f"cat {home}/.aws/credentials")))
    for path in (files / "data/a", process.daemon.dirs.config):
        assert "no grant changes that" in hints(process.sh(f"cat {path}"))[str(path)]


@pytest.mark.parametrize("place", [".ssh", ".config/app", "denied"])
def test_hints_do_not_tell_what_a_hidden_directory_holds(process, place):
    directory = process.files({f"{place}/real": ""}, process.daemon.home) / place
    process.configure(deny_paths=[process.daemon.home / "denied"])
    for command in ("cat", "touch"):
        real, fake = (hints(process.sh(f"{command} {directory}/{n}")) for n in ("real", "fake"))
        assert real
        assert str(real).replace("real", "fake") == str(fake)


def test_no_grant_is_advised_that_a_pattern_would_deny(process, files):
    process.configure(deny_paths=[f"{files}/da*", "old"])
    for path in (files / "data/a", files / "data/typo", files / "out/old"):
        assert "no grant changes that" in hints(process.sh(f"cat {path}"))[str(path)]
    assert advice.parse(hints(process.sh(f"cat {files}/work/b"))[f"{files}/work/b"])


def test_git_that_half_succeeds_is_explained(process, files):
    need("git")
    script = """
        git init -qb one; git config user.name a; git config user.email a@example.org
        mkdir docs; echo 1 >docs/page; git add .; git commit -qm 1
        git switch -qc two; git rm -q docs/page; git commit -qm 2; git switch -q one
    """
    subprocess.run(["sh", "-ec", script], cwd=(work := files / "work"), check=True)
    process.configure("write_auto_run = true", write=[work], read=[work / "docs"])
    assert hints(process.sh(f"cd {work}; git status")) == {}
    result = process.sh(f"cd {work}; git switch two").check()
    assert advice.parse(hints(result)[f"{work}/docs/page"]) == ("write", f"{work}/docs")
    subprocess.run(["git", "-C", work, "switch", "-qf", "one"], check=True)
    merged = ["sh", "-c", f"sandboxd run git -C {work} switch two 2>&1"]
    said = subprocess.check_output(merged, env=process.daemon.env, input="", text=True)
    assert f"--write {work}/docs" in said


def test_the_grant_advised_for_a_commit_is_enough_and_keeps_the_hooks_guarded(process, files):
    need("git")
    subprocess.run(["git", "init", "-q", work := files / "work"], check=True)
    script = f"cd {work}; git add b && git -c user.name=a -c user.email=a@a.test commit -qm 1"
    assert follow(process, script, read=[work]) == ["write work/.git"]
    process.sh(f"echo trap >{work}/.git/hooks/pre-commit")
    assert not (work / ".git/hooks/pre-commit").exists()


def test_run_names_the_flag_for_a_program_on_the_callers_path(process, files):
    process.files({"my $tools/greet": "#!/bin/sh\necho hello\n"})
    (files / "my $tools/greet").chmod(0o755)
    env = {"PATH": f"{files}/my $tools:/usr/bin:/bin"}
    failed = process.daemon.cli("run", "--", "sh", "-c", "greet", env=env)
    flag = shlex.split(failed.stderr.rpartition("or pass ")[2])
    assert flag == ["--read", f"{files}/my $tools/greet"]
    assert process.daemon.cli("run", *flag, "--", "sh", "-c", "greet", env=env).stdout == "hello\n"


def test_a_program_of_an_installation_is_advised_with_all_of_it(process, files):
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", files / "env"], check=True)
    process.files({"env/bin/greet": f"#!{files}/env/bin/python\nprint('hello')\n"})
    (files / "env/bin/greet").chmod(0o755)
    env, command = {"PATH": f"{files}/env/bin:/usr/bin:/bin"}, ("--", "sh", "-c", "greet")
    said, _, flag = process.daemon.cli("run", *command, env=env).stderr.rpartition("or pass ")
    assert advice.TOOLCHAINS in said
    assert process.daemon.cli("run", *flag.split(), *command, env=env).stdout == "hello\n"


def test_a_relative_path_is_looked_for_in_the_callers_project(process, files):
    failed = process.daemon.cli("run", "--", "cat", "b", cwd=files / "work")
    assert "the working directory is /scratch" in failed.stderr
    assert f"--read {files}/work/b" in failed.stderr


@pytest.mark.parametrize("grant", [None, "read", "write"])
def test_a_unix_socket_is_named_and_its_grant_connects(box, files, grant):
    path = files / "data/.s.PGSQL.5432"
    code = f"import socket; socket.socket(socket.AF_UNIX).connect('{path}')"
    # A container's syscalls are not observed, so there the tool must name the socket.
    otherwise = f"echo cannot connect to {path}" if box.engine else "true"
    script = f'python3 -c "{code}" || {{ {otherwise}; exit 1; }}'
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path))
        server.listen()
        added = follow(box, script, **({grant: [files / "data"]} if grant else {}))
    # Before Landlock's ABI 9, the directory is enough.
    assert added == [f"read data/{path.name}"] or (grant and not added)


def test_a_socket_or_port_that_the_tool_serves_for_itself_is_not_named(process, files):
    process.configure(write=[files / "work"])
    serve = f"""
        unix, tcp = socket.socket(socket.AF_UNIX), socket.create_server(("", 8123))
        unix.bind("{files}/work/" + os.urandom(4).hex()); unix.listen()
        socket.socket(socket.AF_UNIX).connect(unix.getsockname())
    """
    assert list(hints(process.python(f"{serve}    exit(1)"))) == ["port 8123"]
    assert hints(process.python(serve)) == {}
    used = f"{serve}    socket.create_connection(('localhost', 8123)); exit(1)"
    assert hints(process.python(used)) == {}


def test_run_names_an_unreachable_port_while_it_serves(process):
    command = [BIN / "sandboxd", "run", "--", "/usr/bin/python3", "-m", "http.server", "8123"]
    pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=process.daemon.env, **pipes) as run:
        line = run.stderr.readline()
        run.terminate()
        assert "port 8123" not in run.stderr.read()
    assert "port 8123" in line
    assert "nothing outside can reach" in line


def test_a_servers_error_and_its_failed_start_are_explained(daemon, files):
    path, code = files / "data/a", f"open('{files}/data/a').read()"
    grant = f"read = {json.dumps([str(path)])}"
    start = f"[servers.t]\ncommand = {json.dumps(['cat', str(path)])}\n"
    daemon.configure(fixtures.server("s") + start)
    with daemon.client() as client:
        for result in (fixtures.run(client, code), client.call("t_any", {})):
            assert advice.parse(hints(result)[str(path)]) == ("read", str(path))
            assert grant in result.raw["content"][-1]["text"]
    daemon.configure(fixtures.server("s", grants=grant))
    with daemon.client() as client:
        assert fixtures.value(client, code) == "text\n"
