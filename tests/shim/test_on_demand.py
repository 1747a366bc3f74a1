"""`sandboxd mcp --on-demand`."""

import json
import re

import pytest

from sandboxd.tools.tool_index import ToolIndex
from tests.servers.remote.beds import McpMock, configure
from tests.support.mcp_host import MODERN, Host, RpcError, report, text

pytestmark = pytest.mark.usefixtures("warm_shim")
LONG = "".join(f"línea {number}\n" for number in range(9000))


def tool(name, description="", **hints):
    schema = {"type": "object", "properties": {"id": {"type": "string"}}}
    return {"name": name, "description": description, "inputSchema": schema, "annotations": hints}


@pytest.fixture
def mock():
    with McpMock() as server:
        server.tools = [
            tool("get_order", "Get one order.", readOnlyHint=True),
            tool("cancel_order", "Cancel an order."),
            tool("purge_orders", "Delete every order."),
        ]
        yield server


def found(host, query):
    lines = text(host.call("search_tools", {"query": query})).splitlines()
    return {one["name"]: one for one in map(json.loads, filter(lambda line: line[0] == "{", lines))}


def test_the_gate_and_the_record_see_the_real_tool(daemon, mock):
    rules = '[clients.a]\nallow = ["*"]\nask = ["cancel_*"]\ndeny = ["purge_*"]'
    configure(daemon, mock.mcp(), rest=rules)
    with Host(daemon, "--on-demand", "--client", "a") as host:
        hints = {one["name"]: one["annotations"]["readOnlyHint"] for one in host.tools()}
        assert [name for name, reads in hints.items() if not reads] == ["call_write_tool"]
        assert len(hints) == 4
        matches = found(host, "orders")
        assert {name: one["call_with"] for name, one in matches.items()} == {
            "get_order": "call_read_tool",
            "cancel_order": "call_write_tool",
        }
        assert matches["get_order"]["inputSchema"] == mock.tools[0]["inputSchema"]

        read = host.call("call_read_tool", {"name": "get_order", "arguments": '{"id": "7"}'})
        assert (text(read), mock.calls[0]["params"]["arguments"]) == ("done", {"id": "7"})
        entry = json.loads(daemon.cli("audit", "show", report(read)["call_id"], "--json").stdout)
        assert (entry["tool"], entry["arguments"]) == ("get_order", {"id": "7"})

        refused = host.call("call_read_tool", {"name": "cancel_order"})
        assert (report(refused)["outcome"], "call_write_tool" in text(refused)) == ("denied", True)
        asked = report(host.call("call_write_tool", {"name": "cancel_order"}))
        assert asked["outcome"] == "approval_required"
        with pytest.raises(RpcError, match="unknown tool"):
            host.call("call_write_tool", {"name": "purge_orders"})
        assert "in `arguments`" in text(
            host.call("call_read_tool", {"name": "get_order", "id": "7"})
        )
        assert len(mock.calls) == 1
        daemon.cli("approve", asked["approval_id"], "--yes")
        assert text(host.call("call_write_tool", {"name": "cancel_order"})) == "done"


def test_a_long_result_is_kept_and_paged(daemon, mock):
    def answer(exchange, message):
        result = {"content": [{"type": "text", "text": LONG}], "structuredContent": {"all": LONG}}
        body = {"jsonrpc": "2.0", "id": message["id"], "result": result}
        exchange.reply(json.dumps(body).encode(), 200, mock.JSON)

    mock.on_call = answer
    name = configure(daemon, mock.mcp())
    with Host(daemon, "--on-demand", "--only", name, revision=MODERN) as host:
        result = host.call("call_read_tool", {"name": "get_order"})
        assert len(json.dumps(result, ensure_ascii=False).encode()) < 33_000
        kept, whole, offset = re.search(r"with id (\w+)", text(result))[1], "", 0
        while offset is not None:
            page = host.call("read_result", {"id": kept, "offset": offset})
            head, _, body = text(page).partition("\n")
            whole += body
            offset = int(more[1]) if (more := re.search(r"and offset (\d+)", head)) else None
    assert (whole, len(mock.calls)) == (LONG, 1)


@pytest.mark.parametrize(
    ("query", "first"),
    [
        ("remove a customer", "deleteCustomer"),
        ("custmer details", "get_customer"),
        ("GitHub issues", "list_issues"),
        ("use get_customer to delete", "get_customer"),
        ('"issues" AND (name:* NEAR -^', "list_issues"),
        ("天气", "forecast"),
        ("zzzz \ud800", None),
    ],
)
def test_a_query_is_plain_words(query, first):
    tools = [
        (tool("get_customer", "Fetch a customer."), "shop"),
        (tool("deleteCustomer"), "shop"),
        (tool("list_issues", None), "github"),
        ({"name": "forecast", "description": "查询城市天气预报", "inputSchema": []}, ""),
    ]
    assert next((tools[n][0]["name"] for n in ToolIndex(tools).search(query, 5)), None) == first
