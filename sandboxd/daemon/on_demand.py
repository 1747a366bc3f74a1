"""`sandboxd mcp --on-demand`: a search tool and two call tools stand in for all definitions."""

import json
from collections import Counter
from dataclasses import dataclass, field, replace

from anyio.to_thread import run_sync

from sandboxd.base.report import Outcome, Report
from sandboxd.base.text import shorten
from sandboxd.call.connection import Json
from sandboxd.call.request import Call, Permit
from sandboxd.call.result import Result, text_block
from sandboxd.daemon.call import perform, refuse
from sandboxd.daemon.daemon import Daemon
from sandboxd.gate.gate import READS_ONLY, Gate, VisibleListing
from sandboxd.parsing.arguments import ArgumentError, as_object, parse_object
from sandboxd.policy.subjects import Subject
from sandboxd.servers.listing import LIST_TOOLS
from sandboxd.tools.follow_up import FollowUp, input_schema
from sandboxd.tools.paging import READ_RESULT, Pages, ReadResult
from sandboxd.tools.tool_index import ToolIndex

CALL_READ_TOOL, CALL_WRITE_TOOL = "call_read_tool", "call_write_tool"

_ANY_TOOL = ("*",)
# Past this, a search names the remaining matches without their schemas.
_SCHEMA_BYTES = 8000
_CALL_ARGUMENTS: dict[str, Json] = {
    "name": {"type": "string", "description": "The tool's name, as search_tools gave it."},
    "arguments": {"type": "object", "default": {}, "additionalProperties": True},
}
_CALL_TOOLS = {
    CALL_READ_TOOL: "Call a tool that search_tools found and that only reads. Others are refused.",
    CALL_WRITE_TOOL: "Call a tool that search_tools found and that may change or send something.",
}


@dataclass
class _Searched:
    """What one connection's searches have in common."""

    tools: list[tuple[Json, str]] = field(default_factory=list)
    index: ToolIndex | None = None
    instructed: set[str] = field(default_factory=set)  # the servers' instructions so far


class SearchTools(FollowUp):
    name = "search_tools"
    description = (
        "Find tools by what they do, and get their input schemas. Search before you conclude that "
        "something cannot be done."
    )
    arguments = {  # noqa: RUF012
        "query": {
            "type": "string",
            "description": "A few words, such as the service, the action and its object; or a "
            "tool's name. Empty lists all names.",
        },
        "limit": {"type": "integer", "minimum": 1, "maximum": 50, "default": 5},
    }

    def __init__(self, gate: Gate) -> None:
        super().__init__(_ANY_TOOL)
        self._gate = gate

    async def run(self, call: Call, permit: Permit) -> Result:
        with call.cancellation.interrupts():
            offered = await self._gate.offered(call.snapshot, call.caller, LIST_TOOLS)
        found = [one for one in _paired(offered) if _is_searched(one[1])]
        if query := call.arguments["query"].strip():
            connection = call.caller.connection
            searched = (connection.state if connection else {}).setdefault(SearchTools, _Searched())
            tools = [(definition, subject.server or "") for definition, subject in found]
            if not (index := searched.index) or searched.tools != tools:
                index = await run_sync(ToolIndex, tools)
                searched.tools, searched.index = tools, index
            best = await run_sync(index.search, query, int(call.arguments.get("limit", 5)))
            matches = [found[number] for number in best]
            lines = _described(matches) or ["No tool matches. Try other words, or an empty query."]
            for server in dict.fromkeys(subject.server or "" for _, subject in matches[:1]):
                if (
                    text := offered.instructions_of.get(server)
                ) and text not in searched.instructed:
                    searched.instructed.add(text)
                    lines.append(f"Instructions of server {server}: {text}")
        else:
            lines = [", ".join(definition["name"] for definition, _ in found) or "There are none."]
        lines += [f"sandboxd: {shorten(problem, 400)}" for problem in offered.problems[:8]]
        return Result(Outcome.OK, {"content": [text_block("\n".join(lines))], "isError": False})


def stand_ins(gate: Gate, offered: VisibleListing) -> VisibleListing:
    """What the host is shown. A server's instructions come with its first match instead."""
    search = SearchTools(gate).definition
    counts = Counter(one.server or one.name for one in offered.subjects if _is_searched(one))
    sources = ", ".join(name if n == 1 else f"{name} ({n})" for name, n in counts.items())
    search["description"] += f" There are {counts.total()} tools: {shorten(sources, 1500)}."
    calls = [
        {
            "name": name,
            "description": description,
            "inputSchema": input_schema(_CALL_ARGUMENTS),
            "annotations": {
                "readOnlyHint": name == CALL_READ_TOOL,
                "destructiveHint": name != CALL_READ_TOOL,
            },
        }
        for name, description in _CALL_TOOLS.items()
    ]
    definitions = [search, *calls, ReadResult(_ANY_TOOL).definition]
    return VisibleListing(definitions, problems=offered.problems)


async def perform_on_demand(daemon: Daemon, call: Call) -> tuple[Result, Report]:
    """A call tool is unwrapped first, so the gate and the record see only the real tool."""
    if call.name == READ_RESULT and call.caller.connection:
        return await perform(daemon, call, ReadResult(_ANY_TOOL))
    tool = SearchTools(daemon.gate) if call.name == SearchTools.name else None
    if call.name in _CALL_TOOLS:
        try:
            call = _unwrapped(call)
        except ArgumentError as error:
            return await refuse(daemon, call, error)
    result, report = await perform(daemon, call, tool)
    if call.caller.connection and result.body and not result.has_notes:
        result = replace(result, body=_paged(result.body, Pages.of(call.caller.connection)))
    return result, report


def _unwrapped(call: Call) -> Call:
    name, arguments = call.arguments.get("name"), call.arguments.get("arguments")
    if isinstance(arguments, str):  # models often quote an object that has no schema
        arguments = parse_object(arguments.encode(errors="replace"))
    is_sound = isinstance(name, str) and isinstance(arguments, dict | None)
    if not is_sound or call.arguments.keys() - _CALL_ARGUMENTS.keys():
        raise ArgumentError(
            f"{call.name} takes `name`, and the tool's own arguments in `arguments`"
        )
    meta = call.meta | ({READS_ONLY: True} if call.name == CALL_READ_TOOL else {})
    return replace(call, name=str(name), arguments=arguments or {}, meta=meta)


def _paired(offered: VisibleListing) -> list[tuple[Json, Subject]]:
    return list(zip(offered.definitions, offered.subjects, strict=True))


def _is_searched(subject: Subject) -> bool:
    return subject.server is not None or subject.name != READ_RESULT


def _described(matches: list[tuple[Json, Subject]]) -> list[str]:
    """A line of JSON for each. The first is always whole."""
    lines: list[str] = []
    size = 0
    for definition, subject in matches:
        schema = as_object(definition.get("inputSchema"))
        description = str(definition.get("description") or "")
        head = {
            "name": definition["name"],
            "call_with": CALL_READ_TOOL if subject.read_only else CALL_WRITE_TOOL,
        }
        whole = {"inputSchema": {key: one for key, one in schema.items() if key != "$schema"}}
        line = _json(head | {"description": description} | whole)
        if lines and size + len(line) > _SCHEMA_BYTES:
            more = {"inputSchema": "search for its name to get it"}
            line = _json(head | {"description": description[:200]} | more)
        lines.append(line)
        size += len(line)
    return lines


def _paged(body: Json, pages: Pages) -> Json:
    """Past the budget, all its text becomes one block, of which the middle is kept for later."""
    content = body["content"] if isinstance(body.get("content"), list) else []
    texts, others = [], []
    for block in content:
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"resource": {"uri": uri, "text": str(text)}}:
                texts.append(f"[{uri}]\n{text}")
            case _:
                others.append(block)
    text, structured = "\n".join(texts), body.get("structuredContent")
    as_text = "" if structured is None else _json(structured)
    if max(len(one.encode(errors="replace")) for one in (text, as_text)) <= pages.page_bytes:
        return body
    if as_text and not _repeats(structured, texts):
        text = f"{text}\n{as_text}" if text else as_text
    rest = {key: value for key, value in body.items() if key != "structuredContent"}
    return rest | {"content": [*map(text_block, pages.fit([text])), *others]}


def _repeats(structured: object, texts: list[str]) -> bool:
    """Whether the text says it all already, as JSON or as the one string that it wraps."""
    if isinstance(structured, dict) and list(structured.values()) == texts:
        return True
    try:
        return len(texts) == 1 and bool(json.loads(texts[0]) == structured)
    except (ValueError, RecursionError):
        return False


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
