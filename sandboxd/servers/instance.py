"""One running copy of a server in its sandbox, from its start to its end."""

import json
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial

import anyio
from anyio.abc import TaskGroup

from sandboxd.audit.format import BETWEEN_CALLS, START
from sandboxd.base.errors import HostError, SandboxdError
from sandboxd.base.json_values import strings_in
from sandboxd.base.report import Denial, Outcome
from sandboxd.base.tasks import background_tasks
from sandboxd.call.connection import Connection, Json
from sandboxd.call.request import Call, Permit, new_id
from sandboxd.call.result import Result, explained
from sandboxd.sandbox.hints.failure import Failure
from sandboxd.sandbox.mounts.masks import Masks
from sandboxd.sandbox.pipes import TAIL_BYTES
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.syscalls.startup_watch import StartupWatch
from sandboxd.sandbox.usage.call_meter import CallMeter
from sandboxd.servers import false_leads, shutdown
from sandboxd.servers.activity import ActivityLog
from sandboxd.servers.between_calls import BetweenCalls
from sandboxd.servers.failure import ProtocolError, ServerError, Tail
from sandboxd.servers.listing import ALWAYS_LISTED, KINDS, Listing, pass_on_notice
from sandboxd.servers.outputs import Outputs
from sandboxd.servers.program import Program
from sandboxd.servers.protocol.session import CallerChannel, ServerExited, Session
from sandboxd.servers.protocol.stdio import StdioTransport
from sandboxd.servers.written_files import WrittenFiles

_NOTICE_SECONDS = 0.1
_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, which stamps files
_KILLED = "had to be killed, as it ignored the end of its input and SIGTERM; it may not have saved"

log = logging.getLogger(__name__)


class StartedFor(Enum):
    CALL = auto()  # one that is waiting
    LISTING = auto()
    SPARE = auto()  # a call that may come


class Instance:
    """It exists while `run` runs, in a task of its own."""

    listing: Listing
    release: Callable[[], None]  # set by whoever takes it from the pool

    def __init__(
        self, program: Program, sandbox: Sandbox, started_for: StartedFor, lists_resources: bool
    ) -> None:
        self.program, self.launch, self.sandbox = program, program.launch, sandbox
        self.started_for, self.lists_resources = started_for, lists_resources
        self.stamp = self.launch.stamp()
        self.error: SandboxdError | None = None
        self.outdated: set[str] = set()  # the lists that it says have changed
        self.denials: tuple[Denial, ...] = ()  # from outside calls, until a call reports them
        self.ready = anyio.Event()  # it has started, or failed to
        self.settled = anyio.Event()  # it is ready, or its start waits for its call
        self.gone = anyio.Event()
        self.masks: Masks | None = None
        self._connection: Connection | None = None
        self._transport = StdioTransport(self.launch.name, sandbox.stdin, sandbox.stdout)
        declared = json.loads(self.launch.declared)
        roots = self.launch.roots if "roots" in declared else None
        self._session = Session(self._transport, declared, self._notice, roots)
        self._stderr = Tail()
        self.outputs = Outputs(self.launch, sandbox)
        self._written = WrittenFiles(self.launch, sandbox, self.outputs)
        self._starting = anyio.CancelScope()
        self._claimed, self._done = anyio.Event(), anyio.Event()
        self._ending = self._received = self._interrupted = False
        self._calls = 0
        self.has_served = False
        self._last_reply = -math.inf
        self._paused_seconds = 0.0
        self.start_cpu_ms = 0.0
        self._startup_ms: float | None = None
        self._watch: StartupWatch | None = None
        if program.watched:
            self._watch = StartupWatch(program.spec, hold=started_for is StartedFor.SPARE)
            sandbox.syscalls.observer = self._watch.observe

    async def run(self, activity: ActivityLog, started: Callable[["Instance"], None]) -> None:
        """Only `end` ends it. `started` is called before `ready` is set, unless it was ended."""
        try:
            with self.sandbox, anyio.CancelScope(shield=True):
                async with anyio.create_task_group() as records, background_tasks() as tasks:
                    self._between = BetweenCalls(self.launch, self.sandbox, activity, records)
                    await self._start(activity, tasks)
                    if not self._starting.cancel_called:
                        started(self)
                    self._set_ready()
                    if not self.error:
                        await self._done.wait()
                    await self._stop()
        except Exception as error:
            self.error = self.error or explained(error)
        finally:
            self._set_ready()
            self.gone.set()
            if self.masks:
                self.masks.close()

    def end(self) -> None:
        """Once the calls in progress have ended."""
        self._ending = True
        if not self.ready.is_set():
            self._starting.cancel()
        if not self._calls:
            self._done.set()

    @property
    def is_alive(self) -> bool:
        """Also true while it starts."""
        return not (self.error or self._ending or self._session.peer.ended.is_set())

    @property
    def may_still_write(self) -> bool:
        """It is being ended, and the next reader of its files must wait until it is `gone`."""
        return not self.is_alive and bool(self.launch.writes) and not self._is_untouched

    @property
    def can_wait_for_a_call(self) -> bool:
        """Of one that was started to list: whether it is still as good as a spare."""
        return (
            self.is_alive and self.program.may_park and not (self._watch and self._watch.had_effect)
        )

    def park(self) -> None:
        if self._watch:
            self._watch.hold = True

    def sees_files_as_they_are(self) -> bool:
        unchanged = self.stamp == self.launch.stamp() and self.sandbox.is_current()
        return self.is_alive and unchanged and (not self._watch or self._watch.is_current())

    async def claim(self) -> bool:
        """For a call. False if one that was started now could differ. Raises SandboxdError."""
        if self.started_for is not StartedFor.CALL and not (
            await self.sandbox.has_current_secrets() and self.sees_files_as_they_are()
        ):
            return False
        self._claimed.set()
        self.sandbox.syscalls.observer = None
        self.sandbox.syscalls.resume()
        await self.ready.wait()
        if self.error:
            raise self.error
        return True

    def attach(self, connection: Connection) -> None:
        self._connection, self.masks = connection, Masks(self.sandbox.plan.mount_plan.table)
        self._session.follow_lists()

    async def relist(self) -> None:
        """Raises ProtocolError and ServerExited."""
        outdated, self.outdated = self.outdated, set()
        try:
            listing = await self._session.list_all(KINDS if self.lists_resources else ALWAYS_LISTED)
        except BaseException:
            self.outdated |= outdated
            raise
        if listing != getattr(self, "listing", None):
            self.listing = listing

    async def serve(self, call: Call, permit: Permit, params: Json) -> Result:
        await self.sandbox.show_held()
        self._carry_to_next_call(self._between.end())
        self._between.redact = permit.redact
        self._calls += 1
        self.has_served = True
        self.sandbox.stderr.tail = b""
        self.sandbox.sockets.drain()
        if permit.outputs:
            self.outputs.expect(permit.outputs)
        began_ns = time.clock_gettime_ns(_FILE_CLOCK)
        try:
            with self.sandbox.meter() as meter, self.sandbox.asking(permit.consent, meter):
                call.live.follow(self.sandbox, meter, permit.redact)
                if self.sandbox.gateway.has_cut:  # or it would reuse that connection, and fail
                    await anyio.sleep(_NOTICE_SECONDS)
                result = await self._exchange(call, meter, params)
                if not self._connection and (self.launch.profile.overlay or self._can_be_killed):
                    await self._stop_before_replying(meter)
        finally:
            self._calls -= 1
            self._last_reply = anyio.current_time()
            if not self._calls:
                self._between.begin()
                if not self.is_alive:
                    self.end()
        result = replace(result, denials=self.denials, draft=self.sandbox.claim_draft())
        result = result.measured(self.sandbox, meter).with_usage(startup_ms=self._startup_ms)
        if result.exit_code is None:  # one that exits may have died of what it was refused earlier
            unrelated = false_leads.unrelated(result, self.denials, result.denials)
            result = replace(result, unrelated=frozenset(unrelated))
        self.denials, self._startup_ms = (), None
        result = result.with_held(await self.sandbox.collect_held(call.id, call.name))
        if result.outcome is not Outcome.OK:
            said = false_leads.said(result)
            result = result.with_hints(await self._diagnose(said, strings_in(params)))
        elif complaint := false_leads.complaint(result):
            failure = Failure([complaint], strings_in(params), is_partial=True)
            result = result.with_hints(await self.sandbox.diagnose(failure))
        failed = result.outcome is not Outcome.OK
        result = result.with_hints(self.sandbox.hidden_files(params, failed=failed))
        is_kept = self._connection is not None
        if notes := await self._written.hand_over(result, call.id, began_ns, is_kept=is_kept):
            reason = "; ".join(filter(None, [result.reason, *notes]))
            if not (failed or result.annotate):  # a note is no reason to list what was refused
                result = replace(result, unrelated=frozenset(result.denials))
            result = replace(result, reason=reason, annotate=True)
        return replace(result, received=result.received or self._received)

    async def _start(self, activity: ActivityLog, tasks: TaskGroup) -> None:
        """Sets `error` if it fails. Raises HostError, with nothing started, if it is unrecorded."""
        launch, sandbox = self.launch, self.sandbox
        if self._ending:
            return
        entry = await activity.begin(launch, START)
        result = Result(Outcome.CANCELLED, reason="it was no longer needed")
        with sandbox.meter(launch.settings.startup_time) as meter, self._starting:
            try:
                sandbox.start(self.program.argv, launch.environment)
                for task in (self._read, self._transport.write):
                    tasks.start_soon(task)
                tasks.start_soon(self._stderr.read, sandbox.stderr)
                tasks.start_soon(self._pause_until_claimed, meter)
                await self._session.open(launch.settings.revision)
                await self.relist()
                if self.outdated:  # some add tools once they know what the client can do
                    await self.relist()
                result, self._last_reply = Result(Outcome.OK), anyio.current_time()
            except (ProtocolError, ServerExited) as error:
                self.error = await self._kill_and_explain(error, "did not start: it ")
            except SandboxdError as error:
                self.error = error
        if isinstance(failed := self.error, ServerError):
            reason = failed.reason
            if meter.outcome is Outcome.TIMEOUT:
                reason = f"server {launch.name!r} did not start within its `startup_time`"
            result = Result(failed.outcome, exit_code=failed.exit_code, reason=reason)
            hints = await self._diagnose([], self.program.argv[1:])
            denials = replace(result, denials=meter.denials).with_hints(hints).denials
            self.error = ServerError(
                reason, failed.stderr, denials, failed.outcome, failed.exit_code
            )
        elif failed:
            result = Result.of_error(failed)
        self._carry_to_next_call(result := result.measured(sandbox, meter))
        self.start_cpu_ms = meter.usage.cpu_ms or 0
        self._startup_ms = round((meter.usage.wall_ms or 0) - 1000 * self._paused_seconds, 3)
        self._between.begin()
        await activity.end(entry, launch, result)

    async def _read(self) -> None:
        await self._session.peer.read()
        if self.ready.is_set():
            self.end()

    async def _pause_until_claimed(self, meter: CallMeter) -> None:
        if self._watch:
            await self._watch.held.wait()
            self.settled.set()
            began = anyio.current_time()
            with meter.paused():
                await self._claimed.wait()
            self._paused_seconds = anyio.current_time() - began

    def _set_ready(self) -> None:
        if self._starting.cancel_called or not hasattr(self, "listing"):
            stopped = HostError(f"server {self.launch.name!r} was stopped while it started")
            self.error = self.error or stopped
        self.ready.set()
        self.settled.set()

    async def _exchange(self, call: Call, meter: CallMeter, params: Json) -> Result:
        channel = CallerChannel(call.notify, partial(_ask, call, self.launch.name, meter))
        try:
            with call.cancellation.interrupts():
                reply = await self._session.call(call.method, params, call.meta, channel)
        except (ProtocolError, ServerExited) as error:
            return (await self._kill_and_explain(error)).result(call.method)
        except Exception as error:
            self._interrupted = True  # it may be in the middle of a write
            return Result.of_error(error)
        return Result.of_reply(reply)

    @property
    def _is_untouched(self) -> bool:
        watch = self._watch
        return bool(watch and watch.hold and not watch.had_effect and not self._claimed.is_set())

    @property
    def _can_be_killed(self) -> bool:
        """Whether killing it now loses nothing."""
        saved = self.launch.saves_before_reply and not self._interrupted
        return saved or self._is_untouched or not self.launch.has_effects

    async def _stop_before_replying(self, meter: CallMeter) -> None:
        """A change set is part of the reply, so under `overlay` the last save comes first."""
        if not self._can_be_killed:
            with meter.paused():
                await shutdown.shut_down(self.sandbox, anyio.current_time())
        elif self.launch.writes or self.launch.profile.overlay:
            await shutdown.kill(self.sandbox)

    async def _stop(self) -> None:
        failure = None
        if not self.sandbox.monitor.started:
            return
        if self._can_be_killed:
            await shutdown.kill(self.sandbox)
        elif not await shutdown.shut_down(self.sandbox, self._last_reply):
            log.warning("%s", failure := f"server {self.launch.name!r} {_KILLED}")
        if self.outputs.awaited:  # it may have saved after its reply
            problems = await anyio.to_thread.run_sync(self.outputs.deliver)
            failure = "; ".join(filter(None, [failure, *problems])) or None
            self.outputs.close()
        held = await self.sandbox.collect_held(new_id(), f"{BETWEEN_CALLS} {self.launch.name}")
        self._between.end(failure, held.denials)

    async def _kill_and_explain(self, error: Exception, when: str = "") -> ServerError:
        """Kills what is left of a server that failed, and says what happened."""
        what, exit_code = str(error) or "closed its output", None
        outcome = Outcome.FAILED
        if isinstance(error, ServerExited):
            try:
                with anyio.move_on_after(shutdown.EXIT_SECONDS):
                    exit_code = await self.sandbox.wait()
                    what = f"exited with code {exit_code}"
            except HostError as lost:
                what, outcome = f"ended, because {lost}", Outcome.SANDBOX_ERROR
        await shutdown.kill(self.sandbox)
        with anyio.move_on_after(shutdown.EXIT_SECONDS):
            await self._stderr.ended.wait()
        self._session.peer.close()
        (monitor := self.sandbox.monitor).mark()
        reason = f"server {self.launch.name!r} {when}"
        reason += f"was {monitor.reason}" if monitor.outcome else what
        if self._connection:
            reason += "; the next call starts it anew, without what it held in memory"
        return ServerError(reason, str(self._stderr), (), monitor.outcome or outcome, exit_code)

    async def _diagnose(self, said: list[str], arguments: Sequence[str]) -> tuple[Denial, ...]:
        text = "\n".join(one[-TAIL_BYTES:] for one in said[-16:])[-TAIL_BYTES:]
        texts = [text, os.fsdecode(self.sandbox.stderr.tail)]
        return await self.sandbox.diagnose(Failure(texts, arguments))

    def _carry_to_next_call(self, outside_calls: Result) -> None:
        self.denials += outside_calls.denials
        self._received |= outside_calls.received

    def _notice(self, method: str, params: Json) -> None:
        pass_on_notice(self._connection, self.outdated, method, params)


async def _ask(call: Call, server: str, meter: CallMeter, method: str, params: Json) -> Json:
    """The time that a person takes is not the server's."""
    with meter.paused():
        return await call.ask_for(server, method, params)
