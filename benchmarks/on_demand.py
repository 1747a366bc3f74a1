"""What 500 tools of real servers cost a model's context, and how well the search finds them."""

import json
import statistics
from contextlib import ExitStack
from pathlib import Path

from benchmarks import real_tools
from sandboxd.servers.names import qualify
from tests.servers.remote.beds import McpMock
from tests.support.mcp_host import Host, text

TOOLS = 500


def queries():
    """Each query, with the names of the tools that answer it."""
    lines = Path(__file__).with_name("tool_queries.txt").read_text().splitlines()
    for query, _, answers in (line.partition(" | ") for line in lines if line[0] != "#"):
        pairs = (answer.split("/") for answer in answers.split())
        yield query, {qualify(f"{server}_", tool) for server, tool in pairs}


def run(bench):
    if not real_tools.are_installed():
        bench.absent("the servers of tests/toolbox/tool-lists")
        return
    with ExitStack() as stack:
        config = "tools.run_shell.enabled = false\ntools.run_python.enabled = false\n"
        for name, tools in real_tools.definitions(TOOLS).items():
            mock = stack.enter_context(McpMock())
            mock.tools = tools
            config += f'[servers.{name}]\nurl = "{mock.mcp()}"\n'
        daemon = stack.enter_context(bench.daemon(config))
        plain = stack.enter_context(Host(daemon))
        searching = stack.enter_context(Host(daemon, "--on-demand"))
        labelled = list(queries())
        listed = [tool for tool in plain.tools() if tool["name"] != "read_result"]
        assert len(listed) == TOOLS
        assert set().union(*(right for _, right in labelled)) <= {one["name"] for one in listed}

        results = [text(searching.call("search_tools", {"query": query})) for query, _ in labelled]
        texts = [_as_a_model_sees(listed), _as_a_model_sees(searching.tools()), *results]
        every, stand_ins, *searches = real_tools.count_tokens(texts)
        print(f"\n{TOOLS} tools of {len(real_tools.SERVERS)} servers, in o200k tokens")
        bench.figure("all definitions", every)
        bench.figure("the definitions under --on-demand", stand_ins)
        bench.figure("one search's result, mean", search := statistics.mean(searches))
        bench.target("all definitions / those under --on-demand", every / stand_ins, at_least=40)
        bench.target("the same, with one search", every / (stand_ins + search), at_least=40)

        found = [
            {json.loads(line)["name"] for line in result.splitlines()[:5] if line[0] == "{"}
            for result in results
        ]
        hits = [bool(names & right) for names, (_, right) in zip(found, labelled, strict=True)]
        print(f"\nThe right tool among the first five, of {len(hits)} model-labelled queries")
        for what, part in (("tuning", hits[::2]), ("held-out", hits[1::2])):
            bench.target(f"the {len(part)} {what} queries", statistics.mean(part), at_least=0.9)
        search = {"sandboxd": lambda: searching.call("search_tools", {"query": "open an issue"})}
        bench.compare("A search, with each server asked for its tools", search, rounds=3, calls=5)


def _as_a_model_sees(tools):
    """Hosts pass on only these keys."""
    keys = ("name", "description", "inputSchema")
    shown = [{key: tool.get(key) for key in keys} for tool in tools]
    return json.dumps(shown, ensure_ascii=False, separators=(",", ":"))
