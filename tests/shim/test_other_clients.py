"""Clients that others wrote: the official Python SDK, the Inspector and the conformance suite."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.daemon import BIN
from tests.support.mcp_host import LEGACY, MODERN, http_shim, report, text
from tests.support.toolbox import node_tool

ECHO = {"command": "echo hi"}


@pytest.fixture(scope="module")
def url(serving):
    with http_shim(serving, "--no-auth") as url:
        yield url


@pytest.mark.anyio
@pytest.mark.parametrize(("mode", "revision"), [("legacy", LEGACY), ("auto", MODERN)])
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_the_official_python_client_calls_a_tool_that_asks(
    serving, url, transport, mode, revision
):
    import mcp
    from mcp_types import ElicitResult

    async def elicit(_, params):
        return ElicitResult(action="accept", content={"echo": params.message})

    # Its probe gives up after ten seconds, which a shim on a busy machine may take to start.
    if (transport, mode) == ("stdio", "auto"):
        mode = MODERN
    stdio = mcp.StdioServerParameters(command=str(BIN / "sandboxd"), args=["mcp"], env=serving.env)
    form = {"message": "marco", "requestedSchema": {"type": "object", "properties": {}}}
    target = stdio if transport == "stdio" else url
    async with mcp.Client(target, mode=mode, elicitation_callback=elicit) as client:
        assert client.protocol_version == revision
        assert "run_shell" in [tool.name for tool in (await client.list_tools()).tools]
        result = await client.call_tool("run_shell", ECHO)
        asked = await client.call_tool("s_eval", {"code": f"ask('elicitation/create', {form!r})"})
    assert (text(result.model_dump()), result.meta["sandboxd/report"]["outcome"]) == ("hi\n", "ok")
    assert "marco" in asked.content[0].text


@pytest.mark.parametrize(("transport", "era"), [("stdio", "legacy"), ("http", "modern")])
@pytest.mark.slow
def test_the_inspector_calls_a_tool(serving, url, transport, era):
    home = f"SANDBOXD_HOME={serving.sandboxd_home}"
    target = [BIN / "sandboxd", "mcp", "-e", home] if transport == "stdio" else [url]
    call = ["--method", "tools/call", "--tool-name", "run_shell", "--tool-arg", "command=echo hi"]
    options = ["--transport", transport, "--protocol-era", era, "--format", "json"]
    command = [*node_tool("mcp-inspector"), "--cli", *target, *call, *options]
    said = subprocess.check_output(command, env=serving.env, cwd=serving.project)
    result = json.loads(said)["result"]
    assert (text(result), report(result)["outcome"]) == ("hi\n", "ok")


@pytest.mark.slow
def test_the_conformance_suite_gives_the_score_in_the_docs(daemon):
    source = Path(__file__).with_name("conformance_server.py").read_text()
    daemon.configure(f"""
        [servers.fixture]
        command = {json.dumps(["/usr/bin/python3", "-IS", "-c", source])}
        lifetime = "connection"
        sampling = true
    """)
    with http_shim(daemon, "--no-auth", "--only", "fixture") as url:
        command = [*node_tool("conformance"), "server", "--url", url]
        done = subprocess.run(command, cwd=daemon.project, capture_output=True, text=True)
    marks = [line[0] for line in done.stdout.splitlines() if line.startswith(("✓", "✗"))]
    assert done.returncode == 0, done.stdout + done.stderr
    score = f"{marks.count('✓')} of its {len(marks)} "
    assert score in (ROOT / "docs/hosts.md").read_text(), done.stdout[-2500:]
