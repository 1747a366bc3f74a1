"""The tasks of 2025-11-25: tool calls that the MCP host polls for.

To the daemon a task is an ordinary call, so it has the same approval, limits and record.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS, INVALID_REQUEST

from sandboxd.rpc.v1 import sandboxd_pb2 as wire
from sandboxd.shim import questions
from sandboxd.shim.daemon_connection import DaemonConnection, PendingRequest
from sandboxd.shim.payloads import Json, error_object, load
from sandboxd.shim.questions import Context

REVISION = "2025-11-25"
CAPABILITY: Json = {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}
METHODS = ("tasks/get", "tasks/result", "tasks/list", "tasks/cancel")

_RELATED = "io.modelcontextprotocol/related-task"
_STATUS = "notifications/tasks/status"
_MAX_TASKS = 64
_MAX_TTL_MS = 3_600_000
_POLL_MS = 500

Notify = Callable[[wire.Notification], Awaitable[None]]
Finish = Callable[[wire.Reply | Exception], Json]  # raises MCPError


class _Task:
    def __init__(self, pending: PendingRequest, ttl: int) -> None:
        self.id, self.pending, self.ttl = secrets.token_hex(16), pending, ttl
        self.created = self.updated = _now()
        self.status, self.message = "working", ""
        self.outcome: Json | MCPError | None = None
        self.expires = float("inf")  # a running one never does
        self.questions: list[wire.Question] = []
        self.changed = asyncio.Event()
        self.runner: asyncio.Task[None] | None = None

    def update(self, status: str, outcome: Json | MCPError | None = None) -> None:
        if self.outcome is None:
            self.status, self.outcome, self.updated = status, outcome, _now()
            if outcome is not None:
                self.expires = time.monotonic() + self.ttl / 1000
            self.changed.set()
            self.changed = asyncio.Event()

    def cancel(self) -> None:
        self.update("cancelled", MCPError(INTERNAL_ERROR, "the task was cancelled"))
        self.pending.cancel()
        if self.runner:
            self.runner.cancel()

    def describe(self) -> Json:
        return {
            "taskId": self.id,
            "status": self.status,
            "createdAt": self.created,
            "lastUpdatedAt": self.updated,
            "ttl": self.ttl,
            "pollInterval": _POLL_MS,
        } | ({"statusMessage": self.message} if self.message else {})


class Tasks:
    """One host's. They end with its connection."""

    def __init__(self, connection: DaemonConnection) -> None:
        self._connection = connection
        self._tasks: dict[str, _Task] = {}

    def start(
        self, ctx: Context, begin: Callable[[], PendingRequest], notify: Notify, finish: Finish
    ) -> Json:
        self._forget_expired()
        if len(self._tasks) >= _MAX_TASKS:
            ended = (one for one in self._tasks.values() if one.outcome is not None)
            if not (oldest := next(ended, None)):
                raise MCPError(INVALID_REQUEST, f"{_MAX_TASKS} tasks are running; wait for one")
            del self._tasks[oldest.id]
        ttl = (ctx.params or {})["task"].get("ttl")
        task = _Task(begin(), ttl if type(ttl) is int and 0 < ttl < _MAX_TTL_MS else _MAX_TTL_MS)
        task.runner = asyncio.create_task(self._follow(ctx, task, notify, finish))
        self._tasks[task.id] = task
        return {"task": task.describe()}

    async def handle(self, ctx: Context) -> Json:
        """One of METHODS."""
        self._forget_expired()
        if ctx.method == "tasks/list":
            return {"tasks": [task.describe() for task in self._tasks.values()]}
        if not (task := self._tasks.get(str((ctx.params or {}).get("taskId")))):
            raise MCPError(INVALID_PARAMS, "there is no such task, or it has expired")
        if ctx.method == "tasks/result":
            return await self._result(ctx, task)
        if ctx.method == "tasks/cancel":
            if task.outcome is not None:
                raise MCPError(INVALID_PARAMS, f"the task is {task.status} already")
            task.cancel()
        return task.describe()

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _follow(self, ctx: Context, task: _Task, notify: Notify, finish: Finish) -> None:
        while isinstance(
            event := await task.pending.events.get(), wire.Notification | wire.Question
        ):
            if isinstance(event, wire.Notification) and event.method == _STATUS:
                task.message = str(load(event.params_json).get("statusMessage", ""))
            elif isinstance(event, wire.Notification):
                await notify(event)
            elif not questions.can_answer(ctx, event):
                self._connection.refuse(event, error_object("the host cannot answer this"))
            elif event.method == "roots/list":  # no input of the user's
                await questions.ask_during_call(ctx, self._connection, event, related=False)
            else:  # the host asks for the result, and gets the question with that request
                task.questions.append(event)
                task.update("input_required")
        try:
            result = finish(event)
            task.update("failed" if result.get("isError") else "completed", result)
        except MCPError as error:
            task.update("failed", error)

    async def _result(self, ctx: Context, task: _Task) -> Json:
        related = {_RELATED: {"taskId": task.id}}
        asking: set[asyncio.Task[None]] = set()
        try:
            while task.outcome is None:
                while task.questions:
                    asking.add(asyncio.create_task(self._ask(ctx, task, task.questions.pop(0))))
                await task.changed.wait()
        finally:
            for one in asking:
                one.cancel()
        if isinstance(task.outcome, MCPError):
            raise task.outcome
        return task.outcome | {"_meta": task.outcome.get("_meta", {}) | related}

    async def _ask(self, ctx: Context, task: _Task, question: wire.Question) -> None:
        meta = {_RELATED: {"taskId": task.id}}
        try:
            await questions.ask_during_call(ctx, self._connection, question, meta=meta)
        except asyncio.CancelledError:  # the host's next request for the result gets it again
            task.questions.append(question)
            raise
        task.update("input_required" if task.questions else "working")

    def _forget_expired(self) -> None:
        now = time.monotonic()
        self._tasks = {name: task for name, task in self._tasks.items() if task.expires > now}


def is_wanted(ctx: Context) -> bool:
    is_call = ctx.method == "tools/call" and ctx.protocol_version == REVISION
    return is_call and isinstance((ctx.params or {}).get("task"), dict)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
