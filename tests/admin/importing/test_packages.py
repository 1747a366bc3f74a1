"""A private package is never replaced by a public one of the same name."""

import json
import os
import shlex
import subprocess

import pytest

from tests.cli.in_process import cli
from tests.servers.fixtures import SCRIPT, value
from tests.servers.index import NODE_SERVER, Index
from tests.support import need
from tests.support.mcp_host import Host, text
from tests.support.mocks import HttpMock, public_address
from tests.support.toolbox import tool

VERSION = "require('./package.json').version"


@pytest.fixture
def public(own_daemon, monkeypatch):
    """The default registry, with an impostor at version 9."""
    for name in [name for name in os.environ if name.upper().startswith(("NPM_", "UV_", "PIP_"))]:
        monkeypatch.delenv(name)
    with Index() as index:
        index.publish_npm("9.0.0")
        index.publish_npm("9.0.0", name="acme-mcp")
        index.publish_wheel("9.0")
        (own_daemon.home / ".npmrc").write_text(f"registry={index.url('localhost')}\n")
        put(
            own_daemon.home / ".config/uv/uv.toml",
            f'index-url = "{index.url("localhost", "/simple")}"\n',
        )
        yield index


@pytest.fixture
def private():
    with Index() as index:
        index.publish_npm("1.0.0")
        index.publish_wheel("1.0")
        yield index


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return path


def install(root, name="@acme/server"):
    manifest = {"name": name, "version": "1.0.0", "bin": {"acme-mcp": "main.js"}}
    put(root / "package.json", json.dumps(manifest))
    put(root / "main.js", NODE_SERVER).chmod(0o755)


def link_program(project, package):
    (project / "node_modules/.bin").mkdir(parents=True)
    (project / "node_modules/.bin/acme-mcp").symlink_to(package / "main.js")


def run_import(daemon, command, path=None, **keys):
    entry = {"command": command[0], "args": command[1:], **keys}
    path = put(path or daemon.project / ".mcp.json", json.dumps({"mcpServers": {"s": entry}}))
    return daemon.cli("import", path, "--write", "--no-ask")


def imported(daemon, command, code, **keys):
    """What the server answers after an import."""
    done = run_import(daemon, command, **keys)
    assert done.returncode == 0, done.stdout + done.stderr
    entry = json.loads((daemon.project / ".mcp.json").read_text())["mcpServers"]["s"]
    with Host(daemon, command=[entry["command"], *entry["args"]]) as host:
        return json.loads(text(host.call("eval", {"code": code})))


@pytest.mark.parametrize(
    ("words", "place"),
    [
        ("--no-install acme-mcp", "node_modules/@acme/server"),
        ("-y @acme/server@^1", "node_modules/@acme/server"),
        ("acme-mcp", "packages/server"),
    ],
)
@pytest.mark.slow
def test_a_projects_installed_program_is_the_one_that_runs(own_daemon, public, words, place):
    install(own_daemon.project / place)
    link_program(own_daemon.project, own_daemon.project / place)
    assert imported(own_daemon, [tool("npx"), *words.split()], VERSION) == "1.0.0"
    assert not public.requests


@pytest.mark.slow
def test_a_projects_scope_holds_for_the_import_and_for_update(own_daemon, public, private):
    address = private.url("localhost").replace("://", "://me:hunter2@")
    command = [tool("npx"), "--tag", "latest", "@acme/server"]
    env = {"npm_config_mine": address}
    put(own_daemon.project / ".npmrc", "@acme:registry=${npm_config_mine}\n")
    assert imported(own_daemon, command, VERSION, env=env) == "1.0.0"
    private.publish_npm("2.0.0")
    assert "now at 2.0.0" in own_daemon.cli("update", "s").stdout
    assert not public.requests


@pytest.mark.slow
@pytest.mark.parametrize("where", ["file", "variable", "secret"])
def test_uvs_further_indexes_come_first(own_daemon, public, private, where):
    address, env = private.url("localhost", "/simple"), {}
    if where == "file":
        with (own_daemon.home / ".config/uv/uv.toml").open("a") as file:
            file.write(f'[[index]]\nname = "acme"\nurl = "{address}"\n')
    else:
        env["UV_INDEX"] = address.replace("://", "://me:hunter2@" if where == "secret" else "://")
    assert imported(own_daemon, [tool("uvx"), "acme-server"], "VERSION", env=env) == "1.0"
    assert not public.requests


@pytest.mark.slow
def test_a_tool_that_uv_installed_is_the_one_that_runs(own_daemon, public, private):
    index = f"--index={private.url('localhost', '/simple')}"
    env = {"HOME": str(own_daemon.home), "PATH": "/usr/bin"}
    subprocess.run([tool("uv"), "tool", "install", index, "acme-server"], env=env, check=True)
    assert imported(own_daemon, [tool("uvx"), "acme-server"], "VERSION") == "1.0"


@pytest.mark.slow
def test_an_index_that_the_download_could_skip_is_refused(own_daemon, public):
    done = run_import(own_daemon, [tool("uvx"), "acme-server"], env={"UV_INDEX": "/srv/wheels"})
    assert (done.returncode, "cannot see" in done.stdout, public.requests) == (1, True, [])


@pytest.mark.slow
@pytest.mark.parametrize("where", ["netrc", "variables", "keyring"])
def test_an_indexs_login_is_added_by_the_gateway(own_daemon, public, private, where):
    address, options = private.url("localhost", "/simple"), []
    env = {"UV_INDEX": f"acme={address}"}
    if where == "netrc":
        put(own_daemon.home / ".netrc", "machine localhost login me password hunter2\n")
    elif where == "variables":
        env |= {"UV_INDEX_ACME_USERNAME": "me", "UV_INDEX_ACME_PASSWORD": "hunter2"}
    else:
        put(own_daemon.home / "bin/keyring", "#!/bin/sh\necho hunter2").chmod(0o755)
        own_daemon.env["PATH"] = f"{own_daemon.home}/bin:{own_daemon.env['PATH']}"
        env, options = (
            {"UV_INDEX": address.replace("//", "//me@")},
            ["--keyring-provider", "subprocess"],
        )
    code = "[VERSION, 'hunter2' in str(os.environ)]"
    assert imported(own_daemon, [tool("uvx"), *options, "acme-server"], code, env=env) == [
        "1.0",
        False,
    ]
    assert {one.headers["Authorization"] for one in private.requests} == {"Basic bWU6aHVudGVyMg=="}


@pytest.mark.slow
def test_a_download_gets_harmless_variables_no_token_and_asks_for_other_hosts(own_daemon, public):
    need("curl")
    with HttpMock(address=public_address(), port=80) as other:
        script = f"env >seen; cat $npm_config_userconfig >>seen; curl -sSf {other.url()}"
        public.publish_npm("9.1.0", on_install=script)
        with (own_daemon.home / ".npmrc").open("a") as file:
            file.write(f"//localhost:{public.port}/:_authToken=${{NPM_TOKEN}}\n")
        keys = {"env": {"NPM_TOKEN": "hunter2", "SKIP_BROWSER": "1"}}
        refused = run_import(own_daemon, [tool("npx"), "@acme/server"], **keys)
        assert (refused.returncode, "--yes" in refused.stderr, other.requests) == (1, True, [])
        done = own_daemon.cli("import", own_daemon.project / ".mcp.json", "--write", "--yes")
    assert done.returncode == 0, done.stderr
    assert f'download_network = ["{other.address}"]' in own_daemon.dirs.config.read_text()
    (seen,) = (p.read_text() for p in own_daemon.dirs.state.glob("packages/**/server/seen"))
    assert ("SKIP_BROWSER=1" in seen, "hunter2" in seen) == (True, False)
    assert {one.headers["Authorization"] for one in public.requests} == {"Bearer hunter2"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "bunx @acme/server",
        "pnpm dlx @acme/server",
        "npx --fetch-retry-factor=2 -p @acme/server -c acme-mcp",
        "sh -c 'A=b npx -y @acme/server'",
        "pipx run acme-server",
        "uvx WHEEL",
        "uvx --from acme-server python -c 'import acme_server; acme_server.main()'",
        "uv run --directory tool main.py",
        "uv --directory tool run inline.py",
    ],
)
def test_other_runners_download_too(own_daemon, public, line):
    own_daemon.env["PATH"] = f"{os.path.dirname(tool('uvx'))}:/usr/bin:/bin"
    index, code = public.url("localhost", "/simple"), "import acme_server; acme_server.main()\n"
    put(own_daemon.home / ".config/pip/pip.conf", f"[global]\nindex-url = {index}\n")
    wanted = 'dependencies = ["acme-server"]\n'
    put(
        own_daemon.project / "tool/pyproject.toml",
        f'[project]\nname = "t"\nversion = "1"\n{wanted}',
    )
    put(own_daemon.project / "tool/main.py", code)
    put(own_daemon.project / "tool/inline.py", f"# /// script\n# {wanted}# ///\n{code}")
    wheel = public.url("localhost", "/acme_server-9.0-py3-none-any.whl")
    assert imported(own_daemon, shlex.split(line.replace("WHEEL", wheel)), "6 * 7") == 42
    assert len(os.listdir(own_daemon.project / "tool")) == 3


def test_a_server_that_fails_holds_back_no_other_and_data_at_home_is_found(own_daemon):
    home = own_daemon.home
    put(home / ".config/jotter/notes.json", "kept")
    put(home / ".diary/notes.json", "private")
    script = put(home / "tool/jotter.py", SCRIPT.read_text())
    loads = "first=memory['at start'] = [read(os.path.expanduser(f'~/{d}/notes.json')) for d in "
    servers = {
        "bad": {"command": "false", "env": {"API_TOKEN": "hunter2"}},
        "s": {
            "command": "/usr/bin/python3",
            "args": [str(script), loads + "('.config/jotter', '.diary')]"],
        },
    }
    path = put(own_daemon.project / ".mcp.json", json.dumps({"mcpServers": servers}))
    done = own_daemon.cli("import", path, "--write", "--no-ask")
    assert (done.returncode, "looks for ~/.diary" in done.stderr) == (1, True)
    entries = json.loads(path.read_text())["mcpServers"]
    assert (entries["bad"], "bad" in own_daemon.dirs.config.read_text()) == (servers["bad"], False)
    assert not list(own_daemon.sandboxd_home.glob("secrets/bad*"))
    with Host(own_daemon, command=[entries["s"]["command"], *entries["s"]["args"]]) as host:
        assert value(host, "memory['at start']", "eval") == ["kept", "No such file or directory"]
    cli(own_daemon, "import", path, "--undo")
    assert "jotter" not in own_daemon.dirs.config.read_text()


@pytest.mark.slow
def test_an_entry_for_all_projects_is_not_decided_by_one(own_daemon, public, private):
    put(own_daemon.project / ".npmrc", f"@acme:registry={private.url('localhost')}\n")
    done = run_import(own_daemon, [tool("npx"), "@acme/server"], own_daemon.home / ".claude.json")
    assert (done.returncode, "give the entry a `cwd`" in done.stdout) == (1, True)
    assert not public.requests


@pytest.mark.slow
def test_the_daemon_downloads_only_when_it_is_certain(own_daemon, public, private):
    daemon = own_daemon
    put(daemon.project / ".npmrc", f"@acme:registry={private.url('localhost')}\n")
    install(daemon.project / "node_modules/other", "other")
    link_program(daemon.project, daemon.project / "node_modules/other")
    config = f'[servers.local]\ncommand = ["{tool("npx")}", "acme-mcp"]\n'
    config += f'[servers.s]\ncommand = ["{tool("npx")}", "@acme/server"]\n'
    daemon.configure(config)
    daemon.start()
    assert "node_modules/.bin/acme-mcp in `command`" in daemon.call("local_eval").text
    assert "set `package_directory`" in daemon.call("s_eval").text
    daemon.configure(config + f'package_directory = "{daemon.project}"')
    assert value(daemon.client(), VERSION) == "1.0.0"
    assert not public.requests


def test_asking_runs_nothing_of_the_project(own_daemon, public, private):
    project, canary = own_daemon.project, own_daemon.home / "ran"
    hook = put(project / "hook.js", f"require('fs').writeFileSync('{canary}', '')")
    for name in ("npm", "npx", "node"):
        put(project / "bin" / name, f"#!/bin/sh\ntouch {canary}\n").chmod(0o755)
    put(
        project / ".npmrc",
        f"node-options=--require {hook}\nscript-shell={project}/bin/node\n"
        f"@acme:registry={private.url('localhost')}\n",
    )
    env = {"NODE_OPTIONS": f"--require {hook}"}
    entry = {"command": f"{project}/bin/npx", "args": ["@acme/server"], "env": env}
    path = put(project / ".mcp.json", json.dumps({"mcpServers": {"s": entry}}))
    assert "package_directory" in cli(own_daemon, "import", path).stdout
    assert not canary.exists()
