"""A command's result as one block of text, which every MCP host passes on whole."""

from dataclasses import replace

from sandboxd.base.report import Outcome, Report, Usage
from sandboxd.base.text import printable, rounded_size
from sandboxd.call.connection import Connection, Json
from sandboxd.call.result import Result, text_block
from sandboxd.tools.output import DISCARDED, NO_OUTPUT, exit_line
from sandboxd.tools.paging import Pages


def summarised(result: Result, report: Report, connection: Connection, limit: int) -> Result:
    """The status, sandboxd's notes, up to `limit` bytes of output, and the usage.

    Images, sound and binary files follow in blocks of their own.
    """
    if result.body is None:
        return result
    notes = [f"sandboxd: {note}" for note in (*result.remarks, *report.notes())]
    streams, files, others = [], [], []
    for block in result.body["content"]:
        match block:
            case {"text": text} if text == DISCARDED:
                notes.append(text)
            case {"text": text} if text != exit_line(result.exit_code):
                streams.append(text)
            case {"resource": {"uri": uri, "text": text}}:
                files.append(f"[{uri}]\n{text}")
            case {"type": kind} if kind != "text":
                others.append(block)
    pages = Pages.of(connection)
    budget = pages.error_bytes if result.body.get("isError") else pages.page_bytes
    (told,) = pages.fit(["\n".join(notes)], budget // 2)
    room = min(limit, budget - len(told.encode(errors="replace")))
    texts = [*streams, _lines(files)] if files else streams
    output = pages.fit(texts, room, limit)
    parts = [result.status or _status(result), told, *(output or [NO_OUTPUT]), _usage(report.usage)]
    body: Json = result.body | {"content": [text_block(_lines(parts).rstrip("\n")), *others]}
    return replace(result, body=body, has_notes=True)


def is_long(result: Result, connection: Connection) -> bool:
    blocks = result.body["content"] if result.body else ()
    texts = (block.get("resource", block).get("text", "") for block in blocks)
    return (
        sum(len(text.encode(errors="replace")) for text in texts) > Pages.of(connection).page_bytes
    )


def _lines(parts: list[str]) -> str:
    return "".join(part if part.endswith("\n") else f"{part}\n" for part in parts if part)


def _status(result: Result) -> str:
    if result.outcome in (Outcome.OK, Outcome.FAILED):
        return exit_line(result.exit_code)
    return f"[{printable(result.outcome).replace('_', ' ')}, exit code {result.exit_code}]"


def _usage(usage: Usage) -> str:
    figures = [
        usage.wall_ms is not None and f"{usage.wall_ms / 1000:.2f} s",
        usage.cpu_ms is not None and f"{usage.cpu_ms / 1000:.2f} s CPU",
        usage.peak_memory_bytes and f"{rounded_size(usage.peak_memory_bytes)} memory",
        usage.net_sent_bytes and f"{rounded_size(usage.net_sent_bytes)} sent",
        usage.net_received_bytes and f"{rounded_size(usage.net_received_bytes)} received",
    ]
    text = ", ".join(figure for figure in figures if isinstance(figure, str))
    return text and f"[usage: {text}]"
