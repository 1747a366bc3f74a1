"""A server on the official Python SDK: `sdk_server.py KIND` prints its URL and serves."""

import socket
import sys
from typing import Annotated

import anyio
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from pydantic import BaseModel, Field

server = MCPServer("python", log_level="CRITICAL")
cancellations = []


class Name(BaseModel):
    name: str


@server.tool()
def echo(text: str) -> str:
    return text


@server.tool()
def route(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
    return region


@server.tool()
async def count(ctx: Context) -> str:
    for step in (1, 2):
        await ctx.report_progress(step, 2)
    return "counted"


@server.tool()
async def greet(ctx: Context) -> str:
    return f"hello {(await ctx.elicit('Who?', Name)).data.name}"


@server.tool()
async def hang(ctx: Context) -> str:
    try:
        await ctx.report_progress(1)
        await anyio.sleep_forever()
    finally:
        cancellations.append(True)


@server.tool()
def cancelled() -> int:
    return len(cancellations)


@server.tool()
async def grow(ctx: Context) -> str:
    server.add_tool(lambda: "new", name=f"new_{len(await server.list_tools())}")
    if ctx.protocol_version < "2026":
        await ctx.session.send_tool_list_changed()
    else:
        await ctx.notify_tools_changed()
    return "grown"


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    app = server.streamable_http_app(json_response="json" in sys.argv)
    app.router.routes += server.sse_app().routes
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
