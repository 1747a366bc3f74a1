"""Tools and a real MCP server from an image, through the shim."""

import json
from pathlib import Path

import pytest

from tests.support.mcp_host import Host, report, text
from tests.support.toolbox import tool

pytestmark = pytest.mark.also_root


@pytest.fixture(scope="module")
def time_server(engine):
    """An image whose entry point is mcp-server-time, as its published image is made."""
    (packages,) = Path(tool("mcp-server-time")).parents[1].glob("lib/python*/site-packages")
    name = f"localhost/sandboxd-test/time:{packages.parents[3].name}"
    if not engine.api.images(name):
        dockerfile = f"""FROM {engine.image}
            COPY app /app
            WORKDIR /app
            ENTRYPOINT ["python3", "-m", "mcp_server_time"]"""
        engine.build(name, dockerfile, {"app": packages})
    return name


@pytest.mark.slow
def test_an_images_entry_point_is_a_server_with_either_lifetime(daemon, engine, time_server):
    daemon.configure(f"""{engine.config}parked = 0\n{engine.profile("box", time_server)}
        [servers.fresh]
        profile = "box"
        [servers.kept]
        profile = "box"
        command = ["", "--local-timezone", "Etc/UTC"]
        lifetime = "connection"
        [tools.list_app]
        description = "Lists what only the image has."
        command = ["ls", "-d", "/app/{{name}}"]
        arguments = {{ name = {{ type = "string" }} }}
        profile = "box"
    """)
    question = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    with Host(daemon) as host:
        for server in ("fresh", "kept", "kept"):
            result = host.call(f"{server}_convert_time", question)
            assert json.loads(text(result))["time_difference"] == "+9.0h"
            assert report(result)["enforced"]["backend"] == "container"
            assert report(result)["usage"]["peak_memory_bytes"] > 10e6
        assert text(host.call("list_app", {"name": "mcp"})).strip() == "/app/mcp"
