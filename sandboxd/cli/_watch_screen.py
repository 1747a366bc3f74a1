"""The screen of `sandboxd watch`. Tools choose much of its text, so none is read as markup."""

import asyncio
import json
import time
from datetime import datetime
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.widgets import DataTable, Footer, Static

from sandboxd.audit.reader import RUNNING, Call
from sandboxd.base.errors import SandboxdError
from sandboxd.base.text import printable, shorten
from sandboxd.cli._activity import Activity, Snapshot
from sandboxd.cli._output import duration, size
from sandboxd.cli.audit import arguments_of
from sandboxd.rpc.v1.trust_pb2 import AnswerApprovalRequest, Approval

_POLL_SECONDS = 0.4
# A key that comes sooner was meant for the question before.
_READING_SECONDS = 0.5
_MAX_SHOWN = 20_000
_COLUMNS = ("STARTED", "TOOL", "OUTCOME", "TIME", "CPU", "MEMORY", "HOSTS", "REFUSED", "ARGUMENTS")
_COLOURS = {RUNNING: "cyan", "ok": "green", "approval_required": "yellow"}


class WatchScreen(App[None]):
    ENABLE_COMMAND_PALETTE = False
    CSS = """
        #summary { height: 1; text-style: bold; }
        #asking { height: auto; max-height: 60%; border: round $warning; display: none; }
        DataTable { height: 1fr; }
        #details { height: auto; max-height: 30%; border-top: solid $primary; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "answer('once')", "Allow once"),
        Binding("c", "answer('connection')", "For this connection"),
        Binding("a", "answer('always')", "Always"),
        Binding("n", "answer('no')", "Deny"),
        Binding("s", "skip", "Next question"),
        Binding("q,ctrl+c", "quit", "Quit", key_display="q", priority=True),
    ]

    def __init__(self, activity: Activity) -> None:
        super().__init__()
        self._activity, self._snapshot = activity, Snapshot("")
        self._asked: Approval | None = None
        self._asked_at = 0.0
        self._answered: set[str] = set()
        self._table: DataTable[Text] = DataTable(cursor_type="row")

    def compose(self) -> ComposeResult:
        yield Static(id="summary")
        yield VerticalScroll(Static(id="question"), id="asking")
        yield self._table
        yield VerticalScroll(Static(id="call"), id="details")
        yield Footer()

    def on_mount(self) -> None:
        self._table.add_columns(*_COLUMNS)
        self._table.focus()
        self.run_worker(self._poll())

    def on_data_table_row_highlighted(self) -> None:
        if call := self._selected:
            self._show("#call", _details(call))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "answer":
            asked = self._asked or Approval()
            can = {"connection": asked.can_remember, "always": asked.saves_to}
            return bool(can.get(str(parameters[0]), asked.id))
        return action != "skip" or len(self._waiting) > 1

    async def action_answer(self, answer: str) -> None:
        if not (asked := self._asked) or time.monotonic() - self._asked_at < _READING_SECONDS:
            return
        request = AnswerApprovalRequest(
            id=asked.id,
            approve=answer != "no",
            remember=answer == "connection",
            always=answer == "always",
        )
        try:
            await asyncio.to_thread(self._activity.answer, request)
        except (SandboxdError, TimeoutError) as error:
            self.notify(printable(str(error)), severity="error", markup=False)
        else:
            self._answered.add(asked.id)
            done = "Denied" if answer == "no" else "Allowed"
            self.notify(printable(f"{done}: {asked.action}"), markup=False)
            self._ask()

    def action_skip(self) -> None:
        ids = [one.id for one in self._waiting]
        if self._asked and self._asked.id in ids:
            self._ask(ids[(ids.index(self._asked.id) + 1) % len(ids)])

    @property
    def _waiting(self) -> list[Approval]:
        return [one for one in self._snapshot.approvals if one.id not in self._answered]

    @property
    def _selected(self) -> Call | None:
        calls, row = self._snapshot.calls, self._table.cursor_row
        return calls[row] if 0 <= row < len(calls) else None

    async def _poll(self) -> None:
        while True:
            if (snapshot := await asyncio.to_thread(self._activity.read)) != self._snapshot:
                self._update(snapshot)
            await asyncio.sleep(_POLL_SECONDS)

    def _update(self, snapshot: Snapshot) -> None:
        # At the top, the cursor follows the newest call. Further down it stays with its own.
        followed = self._selected if self._table.cursor_row else None
        old, self._snapshot, table = self._snapshot, snapshot, self._table
        self._show("#summary", [f"sandboxd: {snapshot.summary}"])
        ids = [call["call_id"] for call in snapshot.calls]
        if snapshot.calls != old.calls:
            x, y = table.scroll_offset
            table.clear().add_rows(map(_row, snapshot.calls))
            if followed and followed["call_id"] in ids:
                table.move_cursor(row=ids.index(followed["call_id"]), scroll=False)
            table.scroll_to(x, y, animate=False)
            self.on_data_table_row_highlighted()
        self._ask()

    def _ask(self, wanted: str = "") -> None:
        """The question on the screen stays for as long as it waits."""
        waiting, shown = self._waiting, self._asked.id if self._asked else ""
        asked = next((one for one in waiting if one.id == (wanted or shown)), None)
        self._asked = asked = asked or next(iter(waiting), None)
        (box := self.query_one("#asking")).display = asked is not None
        box.border_title = f"Waiting for you: {len(waiting)}"
        if asked and asked.id != shown:
            self._asked_at = time.monotonic()
            self._show("#question", _question(asked))
            box.scroll_home(animate=False)
            self.bell()
        self.refresh_bindings()

    def _show(self, widget: str, lines: list[str]) -> None:
        self.query_one(widget, Static).update(Text("\n".join(map(printable, lines))))


def _question(asked: Approval) -> list[str]:
    arguments = json.dumps(json.loads(asked.arguments_json), ensure_ascii=False)
    lines = [
        f"Allow {asked.client or 'the MCP host'} to {asked.action}?",
        f"Why it asks: {asked.reason}",
        f"Its sandbox: {'; '.join(asked.reach)}",
    ]
    if asked.saves_to:
        lines.append(f"Always adds to {asked.saves_to} in the config.")
    if len(arguments) > _MAX_SHOWN:
        lines.append(f"NOT ALL IS SHOWN. `sandboxd approvals {asked.id}` prints the rest.")
    scrolling = f" ({len(arguments)} characters; Tab and arrows scroll)" * (len(arguments) > 200)
    return [*lines, f"Arguments{scrolling}: {arguments[:_MAX_SHOWN]}"]


def _row(call: Call) -> list[Text]:
    usage = call["usage"]
    wall, cpu, memory = map(usage.get, ("wall_ms", "cpu_ms", "peak_memory_bytes"))
    cells = [
        (f"{datetime.fromisoformat(call['started']).astimezone():%H:%M:%S}", ""),
        (shorten(call["tool"], 24), ""),
        (call["outcome"], _COLOURS.get(call["outcome"], "red")),
        ("" if wall is None else duration(wall / 1000), ""),
        ("" if cpu is None else duration(cpu / 1000), ""),
        ("" if memory is None else size(memory), ""),
        (_first([one["host"] for one in call["hosts"]]), ""),
        (_first([one["target"] for one in call["denials"]]), "red"),
        (_arguments(call)[:120], ""),
    ]
    return [Text(printable(text), style) for text, style in cells]


def _details(call: Call) -> list[str]:
    about = [f"call {call['call_id']}", call["client"], call["profile"], call["project"]]
    lines = [", ".join(filter(None, about)), shorten(_arguments(call), 400)]
    if hosts := ", ".join(dict.fromkeys(one["host"] for one in call["hosts"])):
        sent, received = (call["usage"].get(f"net_{way}_bytes", 0) for way in ("sent", "received"))
        lines.append(f"reached {hosts}; sent {size(sent)}, received {size(received)}")
    lines += [f"refused {one['target']}; {one['hint']}" for one in call["denials"]]
    return [*filter(None, [*lines, call.get("reason")])]


def _arguments(call: Call) -> str:
    match call["arguments"]:
        case None:
            return ""
        case {"command": str(command)}:
            return command
    return arguments_of(call)


def _first(names: list[str]) -> str:
    first, *others = list(dict.fromkeys(names)) or [""]
    return shorten(first, 24) + (f" +{len(others)}" if others else "")
