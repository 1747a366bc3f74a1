"""Writes the audit record from the event loop, which never waits for a lock on it."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import anyio

from sandboxd.audit.writer import AuditWriter, CallInfo
from sandboxd.base.database import LockedError
from sandboxd.base.report import Report

LOCK_SECONDS = 5.0  # how long a call waits for another program that has locked the record
_RETRY_SECONDS = 0.05
_SLOW_SECONDS, _WARY_SECONDS = 0.02, 30.0  # after one slow write, the thread is used for a while


class AuditThread:
    """Runs `AuditWriter`'s methods in order, on a thread whenever they might have to wait."""

    def __init__(self, writer: AuditWriter) -> None:
        self.writer = writer
        self._thread = ThreadPoolExecutor(1, "audit-writer")
        self._queued, self._slow_until = 0, 0.0

    @property
    def head(self) -> str:
        """The newest event's hash, as `audit verify --head` takes it."""
        return self.writer.head()[1]

    async def begun(self, call: CallInfo) -> None:
        await self._run_with_retries(partial(self.writer.begun, call))

    async def answered(self, call_id: str, details: Mapping[str, Any], *, approved: bool) -> None:
        await self._run_with_retries(
            partial(self.writer.answered, call_id, details, approved=approved)
        )

    async def ended(self, report: Report, hosts: Sequence[Mapping[str, Any]]) -> None:
        await self._run(partial(self.writer.ended, report, hosts))

    async def refused(self, call: CallInfo, report: Report) -> None:
        await self._run(partial(self.writer.refused, call, report))

    async def happened(
        self, call: CallInfo, report: Report, hosts: Sequence[Mapping[str, Any]]
    ) -> None:
        await self._run(partial(self.writer.happened, call, report, hosts))

    def close(self) -> None:
        self._thread.shutdown()
        self.writer.close()

    async def _run_with_retries(self, write: Callable[[], None]) -> None:
        """Retries while the file is locked. Waiting in the thread would make the waits add up."""
        deadline = anyio.current_time() + LOCK_SECONDS
        while True:
            try:
                return await self._run(write)
            except LockedError:
                if anyio.current_time() >= deadline:
                    raise
            await anyio.sleep(_RETRY_SECONDS)

    async def _run(self, write: Callable[[], None]) -> None:
        """The way to the thread and back takes longer than a write, while all is well."""
        if self._queued or self.writer.is_busy or time.monotonic() < self._slow_until:
            self._queued += 1
            try:
                with anyio.CancelScope(shield=True):
                    await asyncio.get_running_loop().run_in_executor(
                        self._thread, self._timed, write
                    )
            finally:
                self._queued -= 1
        else:
            self._timed(write)

    def _timed(self, write: Callable[[], None]) -> None:
        began = time.monotonic()
        write()
        if (now := time.monotonic()) - began > _SLOW_SECONDS:
            self._slow_until = now + _WARY_SECONDS
