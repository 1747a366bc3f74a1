import pytest

from sandboxd.servers.recipes import recipe_for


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
    assert getattr(recipe_for(command.split()), "name", None) == name


def test_an_image_is_recognised_only_when_its_entry_point_runs():
    assert recipe_for([""], "localhost:5000/mcp/git:1@sha256:ab").name == "git"
    assert recipe_for(["sh"], "mcp/git") is None
    assert recipe_for(["", "mcp/git"], "other") is None
