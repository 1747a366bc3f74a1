"""With `ask_paths`, a server's grants follow the paths that a call names."""

import re
import subprocess
import tomllib
from pathlib import Path

import pytest

from sandboxd.servers import named_paths
from tests.gate.scenes import Person, fresh
from tests.servers import fixtures
from tests.support import need
from tests.support.mcp_host import Host, RpcError, report, text

pytestmark = [pytest.mark.also_root, pytest.mark.usefixtures("warm_shim")]
REFUSED = "Read-only", "Permission denied"


@pytest.fixture(params=["process", pytest.param("landlock", marks=pytest.mark.slow)])
def start(request, daemon):
    def starting(*answers, keys="state = true", grants="", first=""):
        name, grants = fresh("s"), f'backend = "{request.param}"\n{grants}'
        options = ["tools=eval,look", f"first={first}"]
        daemon.configure(
            fixtures.server(name, *options, keys=f"ask_paths = true\n{keys}", grants=grants)
        )
        host = Host(daemon, "--only", name, on_elicit=(person := Person(*answers)))
        host.person, host.server = person, name
        return host

    return starting


def use(host, path, code="read(P)", tool="eval"):
    code = f"P = os.path.expanduser(params['arguments']['path'])\n{code}"
    return text(host.call(tool, {"path": str(path), "code": code}))


def put(path, content="content"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return path


@pytest.mark.parametrize("keys", ["", "state = true", 'state = true\nlifetime = "connection"'])
def test_a_path_in_the_project_is_there_and_nothing_beside_it(daemon, start, keys):
    file, _ = put(daemon.project / "src/a.txt"), put(daemon.project / "src/b.txt")
    with start(keys=keys) as host:
        assert use(host, "src/a.txt", "write(P, 'x')", "look").startswith(REFUSED)
        assert use(host, "src/a.txt", "[read(P), read('src/b.txt')]").startswith(
            '["content", "No such'
        )
        use(host, file, "write(P, 'changed')")
        assert file.read_text() == "changed"
        assert use(host, "./src/new.txt", "write(P, 'new')") == "null"
        assert (daemon.project / "src/new.txt").read_text() == "new"
        assert use(host, "src", "sorted(os.listdir(P))", "look").startswith(
            '["a.txt", "b.txt", "new.txt"]'
        )


def test_a_path_elsewhere_needs_a_yes_that_lasts_as_long_as_it_says(daemon, start):
    put(daemon.home / "notes/a.txt")
    with start("no", "once", "remember", "always") as host:
        assert "did not allow" in use(host, "~/notes/a.txt", tool="look")
        assert [use(host, "~/notes/a.txt", tool="look") for _ in range(3)] == ['"content"'] * 3
        use(host, "~/note.txt", "write(P, 'made')")
    assert f"read {daemon.home}/notes/a.txt?" in host.person.asked[0]
    assert (daemon.home / "note.txt").read_text() == "made"
    assert tomllib.loads(daemon.dirs.config.read_text())["servers"][host.server]["may_write"] == [
        "~/note.txt"
    ]
    with Host(daemon, "--only", host.server) as again:
        assert use(again, "~/note.txt") == '"made"'
        assert "sandboxd approve" in use(again, "~/notes/a.txt")


def test_one_question_names_at_most_sixteen_paths(daemon, start):
    paths = [str(put(daemon.home / f"many/{number}.txt")) for number in range(17)]
    with start("once") as host:
        assert "name fewer" in text(host.call("look", {"paths": paths, "code": "1"}))
        assert not host.person.asked
        assert text(host.call("look", {"paths": paths[:16], "code": "1"})) == "1"


def test_naming_a_guarded_path_lifts_no_guard(daemon, start):
    need("git")
    project = daemon.project
    subprocess.run("git init -q; git config core.hooksPath ci", shell=True, cwd=project, check=True)
    for name in (".env", "app/.env", ".vscode/tasks.json", "ci/pre-commit"):
        put(project / name)
    (project / "link").symlink_to(put(daemon.home / ".ssh/id_rsa"))
    with start() as host:
        for path in (".env", "~/.ssh/id_rsa", "link"):
            assert "does not grant it" in (said := use(host, path))
            assert "content" not in said
        assert "content" not in use(host, "app", "read(P + '/.env')")
        for path in (".vscode/tasks.json", "ci/pre-commit"):
            assert use(host, path, "write(P, 'run')").startswith(REFUSED)
        made = "os.makedirs(P + '/.idea'); write(P + '/a', ''); write(P + '/.idea/b', '')\n1"
        assert "was not written" in use(host, "new", made)
        assert "not made" in use(host, ".envrc", "write(P, 'run')")
    assert [path.name for path in (project / "new").iterdir()] == ["a"]
    assert not (project / ".envrc").exists()


def test_a_kept_server_makes_files_without_losing_its_memory(daemon, start):
    with start(keys='state = true\nlifetime = "connection"') as host:
        own = text(fixtures.run(host, "ID", "eval"))
        assert [use(host, "./s.png", f"write(P, '{n}')\nID") for n in (1, 22)] == [own] * 2
        assert (daemon.project / "s.png").read_text() == "22"
        put(daemon.project / "s.png", "the user's")
        assert "started anew" in (said := use(host, "s.png"))
        assert "the user's" in said


def test_a_file_that_is_replaced_gets_its_directory_on_the_repeat(daemon, start):
    file = put(daemon.project / "src/a.txt")
    code = """
try: write(P + '~', 'new'); os.rename(P + '~', P); said = 1
except OSError as e: said = Reply(error={'code': 1, 'message': str(e)})
said"""
    with start() as host:
        with pytest.raises(RpcError, match="repeat the call"):
            use(host, file, code)
        assert (use(host, file, code), file.read_text()) == ("1", "new")


@pytest.mark.parametrize("path", ["/tmp/page.md", "page.md"])
def test_a_file_that_the_result_names_can_be_had(daemon, start, path):
    with start() as host:
        said = text(fixtures.run(host, f"write('{path}', 'page')\n'saved in {path}'", "eval"))
    assert Path(re.search(r"a copy at (\S+)", said)[1]).read_text() == "page"
    assert not list(daemon.project.iterdir())


def test_only_the_cause_of_a_failure_is_named(daemon, start, tmp_path):
    file = put(tmp_path / "settings.json")
    check = "import socket\ntry: socket.gethostbyname('latest.test')\nexcept OSError: pass"
    with start("no", first=check) as host:
        said = f"Error: ENOENT: no such file or directory, open '{file}'"
        result = fixtures.run(
            host, f"Reply(result={{'content': [{{'type': 'text', 'text': {said!r}}}]}})", "eval"
        )
    assert (f"refused file {file}" in text(result), "latest.test" in text(result)) == (True, False)
    assert "latest.test" in str(report(result)["denials"])


def test_a_file_that_no_argument_names_is_asked_about_afterwards(daemon, start):
    file = put(daemon.home / "data/a.txt")
    code = f"""
try: said = open('{file}').read()
except OSError as e: failed = {{'type': 'text', 'text': 'Error: ' + str(e)}}; said = None
said or Reply(result={{'content': [failed]}})"""
    with start("once", "no") as host:
        said = [text(fixtures.run(host, code, "eval")) for _ in range(3)]
    assert ("repeat the call" in said[0], said[1], "did not allow" in said[2]) == (
        True,
        '"content"',
        True,
    )


def test_what_counts_as_a_path(tmp_path):
    for name in ("data.csv", "src"):
        put(tmp_path / name)
    arguments = {
        "query": "select * from 'data.csv' where a = 'src'",
        "title": "src",
        "content": f"see {tmp_path}/src",
        "xpath": "/html",
        "edits": [{"filePath": "new.txt"}, {"to": "~/x"}],
        "uri": f"file://{tmp_path}/src",
        "path": "https://a.test/",
    }
    found = [one.path for one in named_paths.find(arguments, {}, "/h", str(tmp_path), None)]
    assert found == [f"{tmp_path}/data.csv", f"{tmp_path}/new.txt", "/h/x", f"{tmp_path}/src"]
