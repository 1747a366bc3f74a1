"""The example servers, called as a host would call them."""

import base64
import sys

import pytest

from tests.support import ROOT, toolbox
from tests.support.mcp_host import Host, text


@pytest.mark.slow
def test_the_python_server(daemon, tmp_path):
    (tmp_path / "sales.csv").write_text("day,total\n1,2\n2,5\n")
    with Host(
        daemon, command=[sys.executable, ROOT / "examples/python_server.py"], cwd=tmp_path
    ) as host:
        assert text(host.call("calculate", {"expression": "sqrt(16)"})) == "4.0"
        failed = host.call("calculate", {"expression": "1/0"})
        assert (failed["isError"], "ZeroDivisionError" in text(failed)) == (True, True)
        assert "cpu_time" in text(host.call("calculate", {"expression": "9**9**9**9"}))

        assert text(host.call("mean", {"table": "sales.csv", "column": "total"})) == "3.5"
        assert "'day'" in text(host.call("mean", {"table": "sales.csv", "column": "sum"}))
        outside = host.call("mean", {"table": "/etc/passwd", "column": "total"})
        assert "not within the profile's `inputs`" in text(outside)

        (image,) = host.call("plot", {"values": [1, 4, 9]})["content"]
        assert image.get("mimeType") == "image/png", image
        assert base64.b64decode(image["data"]).startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_node_server(daemon, tmp_path):
    toolbox.tool("mcp-inspector")  # whose kit holds the example's dependencies too
    modules = {"NODE_PATH": str(toolbox.installed("npm") / "node_modules")}
    command = [toolbox.tool("node"), ROOT / "examples/node_server/server.cjs"]
    (tmp_path / "secret").write_text("hunter2")
    with Host(daemon, command=command, env=modules) as host:
        assert text(host.call("run_javascript", {"code": "console.log(6 * 7)"})) == "42\n"
        code = f"require('fs').readFileSync('{tmp_path}/secret')"
        refused = host.call("run_javascript", {"code": code})
        assert (refused["isError"], "ENOENT" in text(refused)) == (True, True)
