"""`npx` and `uvx` commands, with the real npm and uv and an index that the test serves."""

import json
import os

import pytest

from sandboxd.base.errors import RequestError
from sandboxd.servers.packages.command_line import recognise
from tests.servers.fixtures import run, value
from tests.servers.index import Index
from tests.support.toolbox import tool


@pytest.fixture
def index():
    with Index() as index:
        yield index


def config(command, keys=""):
    return f'[servers.s]\ncommand = {json.dumps(command)}\nstartup_time = "2m"\n{keys}\n'


@pytest.mark.slow
@pytest.mark.also_root
def test_uvx_downloads_once_and_stays_at_its_version_until_update(own_daemon, index):
    daemon = own_daemon
    (pip := daemon.home / ".config/pip").mkdir(parents=True)
    (pip / "pip.conf").write_text(f"[global]\nindex-url = {index.url('localhost', '/simple')}\n")
    index.publish_wheel("1.0")
    daemon.configure(config([tool("uvx"), "acme-server@latest", "flag=--with"]))
    daemon.start()
    assert value(daemon.client(), "[VERSION, OPTIONS]") == ["1.0", {"flag": "--with"}]
    assert "Read-only" in run(daemon.client(), "write('/packages/planted', '')").text

    index.publish_wheel("2.0")
    index.requests.clear()
    daemon.stop()
    daemon.start()
    assert value(daemon.client(), "VERSION") == "1.0"
    assert not index.requests

    updated = daemon.cli("update", "s", "--json")
    assert json.loads(updated.stdout) == {"server": "s", "old_version": "1.0", "version": "2.0"}
    assert "downloading acme-server" in updated.stderr
    assert value(daemon.client(), "VERSION") == "2.0"
    assert os.listdir(daemon.home) == [".config"]


@pytest.mark.slow
@pytest.mark.also_root
def test_npx_installs_with_none_of_the_users_files_and_a_bad_update_is_undone(own_daemon, index):
    daemon = own_daemon
    (canary := daemon.project / "canary").write_text("private")
    (daemon.home / ".npmrc").write_text(f"@acme:registry={index.url('localhost')}\n")
    index.publish_npm("1.0.0", on_install=f"(echo ran $TOKEN; cat {canary}) >seen; true")
    daemon.configure(
        config([tool("npx"), "-y", "@acme/server", "--port"])
        + '[profiles.default]\nread = ["{project}"]\nenv = { TOKEN = "private" }'
    )
    daemon.start()
    client = daemon.client()
    look = f"[__dirname + '/seen', '{canary}'].map((path) => fs.readFileSync(path, 'utf8'))"
    assert value(client, look) == ["ran\n", "private"]
    index.requests.clear()
    assert value(client, "process.argv.slice(2)") == ["--port"]
    assert not index.requests

    index.publish_npm("2.0.0", script="#!/bin/sh\necho cannot start >&2")
    refused = daemon.cli("update", "s")
    assert (refused.returncode, "cannot start" in refused.stderr) == (1, True)
    assert value(client, "require('./package.json').version") == "1.0.0"
    assert os.listdir(daemon.home) == [".npmrc"]


@pytest.mark.slow
def test_a_failed_download_says_why_and_leaves_nothing(daemon, configure, index):
    address = index.url("localhost", "/simple").replace("://", "://me:hunter2@")
    configure(config([tool("uvx"), "acme-missing"], f'registry = "{address}"'))
    result = daemon.call("s_eval")
    assert "could not be downloaded" in result.text
    assert "acme-missing" in result.text
    assert "hunter2" not in result.text + daemon.log()
    assert index.requests
    assert not list(daemon.dirs.state.glob("packages/s/*/download-*"))


def test_update_needs_a_server_with_a_version(daemon, configure):
    configure(config(["cat"]))
    assert "fixes no version" in daemon.cli("update", "s").stderr
    assert "did you mean 's'" in daemon.cli("update", "ss").stderr


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("npx -y a@1 -y x", ("npm", (), ("a@1",), "", ("-y", "x"))),
        ("/n/npx --yes --package=a -p b c d", ("/n/npm", (), ("a", "b"), "c", ("d",))),
        ("npx --registry http://r -- a", ("npm", ("--registry=http://r",), ("a",), "", ())),
        ("uvx a-b[c]==1 -v", ("uv", (), ("a-b[c]==1",), "a-b", ("-v",))),
        (
            "uvx -q -p 3.12 --from git+https://h/r c",
            ("uv", ("-p=3.12",), ("git+https://h/r",), "c", ()),
        ),
        ("uv tool run --with=x a.b@2", ("uv", ("--with=x",), ("a.b@2",), "a.b", ())),
        ("npx --tag latest a", ("npm", ("--tag=latest",), ("a",), "", ())),
        ("npx --cache c --@s:registry r a", ("npm", ("--@s:registry=r",), ("a",), "", ())),
        ("uvx --color never a", ("uv", ("--color=never",), ("a",), "a", ())),
        ("uv run a", None),
    ],
)
def test_a_command_is_split_as_its_runner_would(line, expected):
    runner = recognise(line.split())
    assert (runner and tuple(vars(runner).values())[:5]) == expected


@pytest.mark.parametrize(
    "line",
    [
        "npx",
        "npx -y",
        "uvx --from",
        "uvx --env-file .env a",
        "npx --new b a",
        "npx --userconfig=f a",
        "npx --tag -y a",
        "uvx --new b a",
    ],
)
def test_a_command_that_cannot_work_is_refused(line):
    with pytest.raises(RequestError):
        recognise(line.split())


@pytest.mark.slow
def test_an_index_may_keep_its_files_on_another_host(daemon, configure, index):
    with Index() as files:
        files.publish_wheel("1.0")
        link = files.url(path=f"/{(name := 'acme_server-1.0-py3-none-any.whl')}")
        page, kind = f'<a href="{link}">{name}</a>'.encode(), {"Content-Type": "text/html"}
        index.routes["/simple/acme-server/"] = lambda exchange: exchange.reply(page, headers=kind)
        keys = f'registry = "{index.url("localhost", "/simple")}"\ndownload_network = []'
        configure(
            config([tool("uvx"), "acme-server", "flag=linked"], keys).replace(".s]", ".linked]")
        )
        assert value(daemon.client(), "VERSION", "linked_eval") == "1.0"


@pytest.mark.slow
@pytest.mark.also_root
def test_a_server_can_keep_a_log_in_its_package_and_nothing_else(own_daemon, index):
    daemon = own_daemon
    index.publish_wheel("1.0")
    first = "first=LOG = sys.prefix + os.sep + 'lib' + os.sep + 'own.log'; write(LOG, 'started')"
    command = [tool("uvx"), "--default-index", index.url("localhost", "/simple"), "acme-server"]
    added = daemon.cli("add", "s", "--", *command, first)
    assert added.returncode == 0, added.stderr
    daemon.start()
    assert value(daemon.client(), "read(LOG)") == "started"
    assert "Read-only" in run(daemon.client(), "write(LOG + '.py', '')").text
