"""`sandboxd tools`."""

import json

import typer

from sandboxd.cli._options import ClientName, Json, Project, with_remote_options
from sandboxd.cli._output import print_json, print_table, warn
from sandboxd.cli._without_typer import remote_daemon

app = typer.Typer()


@app.command()
@with_remote_options
def tools(
    client: ClientName = None,
    project: Project = None,
    as_json: Json = False,
    **remote: str | None,
) -> None:
    """List the tools on offer. --json prints their MCP definitions."""
    target = remote_daemon(remote)  # before gRPC is imported, and reads its variables
    from sandboxd.client.connector import daemon_channel
    from sandboxd.client.requests import caller
    from sandboxd.rpc.v1.sandboxd_pb2 import ListToolsRequest
    from sandboxd.rpc.v1.sandboxd_pb2_grpc import SandboxServiceStub

    request = ListToolsRequest(caller=caller(client, project, is_remote=bool(target)))
    with daemon_channel(target) as channel:
        listing = SandboxServiceStub(channel).ListTools(request)
    definitions = [json.loads(tool) for tool in listing.tools_json]
    if as_json:
        print_json(definitions)
    else:
        print_table(
            ("TOOL", "ARGUMENTS", "DESCRIPTION"),
            (
                (tool["name"], _arguments(tool.get("inputSchema")), _summary(tool))
                for tool in definitions
            ),
        )
    for problem in listing.problems:
        warn(problem)


def _arguments(schema: object) -> str | None:
    """Lists the required arguments, with an ellipsis if there are others."""
    match schema:
        case {"properties": dict(properties), "required": list(required)}:
            names = [name for name in properties if name in required]
            return ", ".join(names + ["..."] * (len(names) < len(properties))) or None
        case {"properties": dict(properties)} if properties:
            return "..."
    return None


def _summary(tool: dict[str, object]) -> str:
    return str(tool.get("description") or "").strip().partition("\n")[0]
