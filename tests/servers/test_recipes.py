import json

import pytest

from sandboxd.config.document import Document
from sandboxd.config.system_config import SystemConfig
from sandboxd.servers import recipe_files
from sandboxd.servers.recipes import locate
from tests.servers.fixtures import SCRIPT, listing, value
from tests.servers.recipe_jobs import JOBS
from tests.support import ROOT


def recipe_for(argv, image=None):
    """Its title."""
    titles = {name: title for title, one in recipe_files.built_in().items() for name in one.names}
    return locate(titles, argv, image)[0]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("npx -y @modelcontextprotocol/server-memory@1.2.0", "memory"),
        ("npx -p @modelcontextprotocol/server-memory mcp-server-memory", "memory"),
        ("uvx --python 3.12 mcp-server-git==1.0 --repository .", "git"),
        ("/opt/venv/bin/mcp-server-fetch", "fetch"),
        ("python3.12 -u -m mcp_server_time", "time"),
        ("uv --directory /src run mcp-server-git", "git"),
        ("env A=b pipx run mcp-server-git", "git"),
        ("node /x/node_modules/@playwright/mcp/cli.js", "playwright"),
        ("node /x/node_modules/.bin/mcp-server-memory", "memory"),
        ("python3 mine.py mcp-server-git", None),
        ("python3 -m mine mcp_server_git", None),
        ("mine --like mcp-server-fetch", None),
        ("uvx --with mcp-server-git mine", None),
        ("uv run --with mcp-server-git mine", None),
        ("npx -p @modelcontextprotocol/server-memory mine", None),
        ("npx @someone/mcp-server-git", None),
        ("npx someone/mcp-server-git", None),
        ("npx mcp-server-memory@npm:other", None),
    ],
)
def test_a_server_is_recognised_by_the_program_that_runs(command, name):
    assert recipe_for(command.split()) == name


def test_an_image_is_recognised_only_when_its_entry_point_runs():
    assert recipe_for([""], "localhost:5000/mcp/git:1@sha256:ab") == "git"
    assert recipe_for(["sh"], "mcp/git") is None
    assert recipe_for(["", "mcp/git"], "other") is None


def test_every_recipe_is_valid_and_has_a_job():
    text = (ROOT / "sandboxd/servers/recipes.toml").read_text()
    recipes = recipe_files.checked(Document(text, "recipes.toml"))
    assert recipes.keys() == JOBS.keys()
    names = [name for one in recipes.values() for name in one.names]
    assert len(names) == len(set(names))


def test_a_users_recipe_shapes_the_proposal_and_every_start(own_daemon):
    (directory := own_daemon.sandboxd_home / "recipes").mkdir()
    recipe = """\ufeff[crm]\r
        names = ["fixture_server.py"]\r
        env = { MODE = "%s" }\r
        tokens = ["CRM_TOKEN"]\r
        host_settings = ["CRM_HOST"]\r
        read_only = ["eval"]\r
        profile = { network = ["api.crm.test"] }\r
    """
    (directory / "crm.toml").write_text(recipe % "first")
    variables = ["--env", "CRM_TOKEN=abc123abc123", "--env", "CRM_HOST=crm.corp.test"]
    added = own_daemon.cli("add", "s", *variables, "--", "python3", SCRIPT)
    assert added.returncode == 0, added.stderr
    config = Document(own_daemon.dirs.config.read_text(), "").data
    assert config["profiles"]["s"]["network"] == ["crm.corp.test"]
    assert config["servers"]["s"]["secrets"]["CRM_TOKEN"]["hosts"] == ["crm.corp.test"]
    assert config["servers"]["s"]["tools"] == {"eval": {"labels": {"read_only": True}}}
    assert value(own_daemon.client(), "os.environ['MODE']") == "first"
    (directory / "crm.toml").write_text(recipe % "second")
    assert value(own_daemon.client(), "os.environ['MODE']") == "second"

    for old, new, said in [("tokens", "tokns", "4"), ("network", "netwerk", "7")]:
        (directory / "crm.toml").write_text(recipe.replace(old, new))
        (finding,) = json.loads(own_daemon.cli("check", "--json").stdout)["findings"]
        assert f"crm.toml:{said}" in finding["message"]
        assert old in finding["message"]


@pytest.mark.root
def test_the_administrators_recipes_come_between_ours_and_the_users(tmp_path, monkeypatch):
    monkeypatch.setattr(recipe_files, "SYSTEM_RECIPES", SystemConfig(tmp_path / "etc"))
    for directory in ("etc", "recipes"):
        (tmp_path / directory).mkdir(0o755)
        text = f'[t]\nnames = ["mcp-server-time"]\nflags = ["{directory}"]'
        (tmp_path / directory / "t.toml").write_text(text)
        assert recipe_files.by_name(tmp_path)["mcp-server-time"].flags == [directory]


@pytest.mark.slow
def test_a_server_that_writes_as_it_starts_is_listed_with_no_approval(own_daemon):
    own_daemon.start()
    (data := own_daemon.home / "data").mkdir()
    entries = {
        name: {"command": "python3", "args": [str(SCRIPT), f"first={code}", str(data)]}
        for name, code in {"writes": "write(sys.argv[-1] + os.sep + ID, ID)", "idle": "0"}.items()
    }
    (own_daemon.home / ".claude.json").write_text(json.dumps({"mcpServers": entries}))
    assert own_daemon.cli("import", "--write", "--yes").returncode == 0
    servers = Document(own_daemon.dirs.config.read_text(), "").data["servers"]
    assert [name for name in servers if servers[name].get("full_start")] == ["writes"]
    names, problems = listing(own_daemon, client="claude-code")
    assert names == ["writes_eval", "idle_eval"], problems
