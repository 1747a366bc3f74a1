import json

import pytest

from tests.cli.in_process import cli


@pytest.fixture
def put(own_daemon):
    def put(path, servers, **others):
        (path := own_daemon.home / path).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"mcpServers": servers} | others))
        return path

    return put


def test_it_finds_other_hosts_other_projects_and_remote_servers(own_daemon, put, tmp_path):
    put(
        ".codeium/windsurf/mcp_config.json",
        {"wind": {"command": "w", "args": ["--token", "abc123"]}},
    )
    put(
        "src/other/.mcp.json", {"near": {"command": "n"}, "off": {"command": "o", "disabled": True}}
    )
    put(tmp_path / "far/.mcp.json", {"far": {"command": "f"}})
    put("a/b/c/d/e/.mcp.json", {"deep": {"command": "d"}})
    servers = {
        "web": {"url": "https://a.test/abc123"},
        "typo": {"url": "me:abc123@b.test/abc123"},
        "hash": {"url": "https://me:abc123#x@c.test/"},
        "safe": {"command": "sandboxd", "args": ["mcp"]},
    }
    put(".claude.json", servers, projects={str(tmp_path / "far"): {}})
    put("src/z/.zed/settings.json", {}, context_servers={"ext": {"settings": {}}})
    done = own_daemon.cli("inventory", "--json")
    found = json.loads(done.stdout)
    expected = dict.fromkeys(("wind", "near", "far", "web", "typo", "hash", "ext"), "unsandboxed")
    statuses = {one["name"]: one["status"] for one in found["servers"]}
    assert (done.returncode, statuses) == (10, expected | {"off": "disabled", "safe": "sandboxed"})
    assert "more than 4 deep" in found["not_searched"][0]
    assert "abc123" not in done.stdout
    assert (
        " deep " in cli(own_daemon, "inventory", "--depth", "5").stdout.partition("Not searched")[0]
    )


def test_the_exit_code_tells_clean_from_unknown(own_daemon, put):
    path = put(".cursor/mcp.json", {"safe": {"command": "sandboxd", "args": ["mcp"]}})
    assert cli(own_daemon, "inventory").returncode == 0
    path.write_text("{")
    done = cli(own_daemon, "inventory")
    assert (done.returncode, f"Not read: {path}" in done.stdout) == (11, True)
