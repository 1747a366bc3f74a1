"""The tool definitions of real servers, asked of their packages in the toolbox."""

import json
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from tests.support.mcp_host import Host
from tests.support.toolbox import find, installed

# Each program, with its arguments. None is called, so any credential will do.
SERVERS = {
    "bitwarden": ["mcp-server-bitwarden"],
    "calendar": ["google-calendar-mcp"],
    "chart": ["mcp-server-chart"],
    "devtools": ["chrome-devtools-mcp"],
    "files": ["mcp-server-filesystem", "."],
    "firecrawl": ["firecrawl-mcp"],
    "git": ["git-mcp-server"],
    "github": ["mcp-server-github"],
    "gitlab": ["mcp-gitlab"],
    "hubspot": ["mcp-hubspot"],
    "maps": ["mcp-server-google-maps"],
    "memory": ["mcp-server-memory"],
    "notion": ["notion-mcp-server"],
    "playwright": ["playwright-mcp"],
    "slack": ["mcp-server-slack"],
    "trello": ["mcp-server-trello"],
}
_CREDENTIALS = """
    BW_SESSION FIRECRAWL_API_KEY GITLAB_PERSONAL_ACCESS_TOKEN GOOGLE_MAPS_API_KEY NOTION_TOKEN
    PRIVATE_APP_ACCESS_TOKEN SLACK_BOT_TOKEN SLACK_TEAM_ID TRELLO_API_KEY TRELLO_TOKEN
"""
_COUNT = """
    const { encode } = require("gpt-tokenizer/encoding/o200k_base");
    const texts = JSON.parse(require("fs").readFileSync(0, "utf8"));
    console.log(JSON.stringify(texts.map((text) => encode(text).length)));
"""


def are_installed():
    return all(map(installed, ("conda", "npm", "tool-lists")))


def definitions(total):
    """{server: its tools}. GitLab's optional tools fill up what the default ones lack."""
    with tempfile.TemporaryDirectory() as home, ThreadPoolExecutor(2) as threads:
        keys = Path(home, "keys.json")
        client = {"client_id": "a", "client_secret": "b", "redirect_uris": ["http://localhost"]}
        keys.write_text(json.dumps({"installed": client}))
        env = dict.fromkeys(_CREDENTIALS.split(), "unused") | {"HOME": home, "PATH": "/usr/bin"}
        place = SimpleNamespace(env=env | {"GOOGLE_OAUTH_CREDENTIALS": str(keys)}, project=home)

        def tools_of(name, env=None):
            program, *arguments = SERVERS[name]
            with Host(place, command=[find("node"), find(program), *arguments], env=env) as server:
                tools = server.tools()
                server.kill()
                return tools

        found = dict(zip(SERVERS, threads.map(tools_of, SERVERS), strict=True))
        known = {tool["name"] for tool in found["gitlab"]}
        optional = tools_of("gitlab", {"GITLAB_TOOLSETS": "all"})
        lacking = total - sum(map(len, found.values()))
        found["gitlab"] += [tool for tool in optional if tool["name"] not in known][:lacking]
        assert sum(map(len, found.values())) == total
        return found


def count_tokens(texts):
    """With the o200k encoding."""
    command, given = [find("node"), "-e", _COUNT], json.dumps(texts).encode()
    return json.loads(subprocess.check_output(command, input=given, cwd=installed("tool-lists")))
