"""One running copy of a server, in its sandbox."""

import json
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

import anyio

from sandboxd.errors import HostError, SandboxdError
from sandboxd.policy.servers import STATE_DIRECTORY
from sandboxd.report import Denial, Outcome
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.span import Span
from sandboxd.sandbox.spec import Mount, Preload, Spec
from sandboxd.tools.caller import Connection, Json, NoAnswerError
from sandboxd.tools.servers import downloads
from sandboxd.tools.servers.downloads import Package, Progress
from sandboxd.tools.servers.failure import Fault, ServerError, Tail
from sandboxd.tools.servers.launch import Launch
from sandboxd.tools.servers.runners import PACKAGES
from sandboxd.tools.servers.session import Audience, Gone, Session
from sandboxd.tools.servers.surface import KINDS, LIST_TOOLS, Surface
from sandboxd.tools.tool import Call, Result

LIST_CHANGES = sorted({f"notifications/{kind.capability}/list_changed" for kind in KINDS.values()})
_GRACE_SECONDS = 2.0
_ANSWER_SECONDS = 600.0
_DISCARDED = "the files that this call left in the sandbox were discarded"
_TO_KEEP = 'to keep them, give the server `write`, `state = true` or `lifetime = "connection"`'

log = logging.getLogger(__name__)


class Instance:
    """It exists while `live` runs, in a task of its own. `whole` lists more than its tools."""

    sandbox: Sandbox
    surface: Surface

    def __init__(self, launch: Launch, *, whole: bool, package: Package | None = None) -> None:
        self.launch = launch
        self.whole = whole
        self.package = package
        self.ready = anyio.Event()  # started, or failed to
        self.gone = anyio.Event()
        self.error: SandboxdError | None = None
        self.scope = anyio.CancelScope()
        self.stamp = ""
        self.stale = False  # a call has written where it may have read
        self.outdated: set[str] = set()  # the lists that it says have changed
        self.connection: Connection | None = None
        self.startup_ms: float | None = None
        self.denials: tuple[Denial, ...] = ()  # of its start, until a call has reported them
        self._session = Session(launch.name, json.loads(launch.declared), self._notice)
        self._stderr = Tail()
        self._scratch_bytes = 0
        self._received_at_startup = False
        self._calls = 0

    async def live(
        self, sandboxes: Sandboxes, progress: Progress, started: Callable[[], None]
    ) -> None:
        """Raises nothing. `started` is called just before `ready` is set, unless it was ended."""
        try:
            with self.scope:
                async with AsyncExitStack() as stack:
                    try:
                        await self._start(stack, sandboxes, progress)
                    except SandboxdError as error:
                        self.error = error
                    started()
                    self.ready.set()
                    if not self.error:
                        await self._outlast()
        except Exception:
            log.exception("server %r could not be run", self.launch.name)
        finally:
            if not self.ready.is_set():
                self.error = HostError(f"server {self.launch.name!r} was stopped while it started")
                self.ready.set()
            self.gone.set()

    async def _outlast(self) -> None:
        """Until the server ends by itself. A call in progress deals with that instead."""
        await self._session.peer.ended.wait()
        if not self._calls:
            self.end()
        await anyio.sleep_forever()

    async def _start(self, stack: AsyncExitStack, sandboxes: Sandboxes, progress: Progress) -> None:
        launch, session = self.launch, self._session
        launch.admit()
        spec, argv = await self._spec(sandboxes, progress)
        self.sandbox = sandbox = await stack.enter_async_context(sandboxes.take(spec, refill=False))
        self.stamp = launch.stamp()
        tasks = await stack.enter_async_context(anyio.create_task_group())
        stack.callback(tasks.cancel_scope.cancel)
        trouble = None
        with sandbox.span(launch.settings.startup_time) as span:
            sandbox.start(argv, launch.environment)
            tasks.start_soon(session.peer.read, sandbox.stdout)
            tasks.start_soon(session.peer.write, sandbox.stdin)
            tasks.start_soon(self._stderr.read, sandbox.stderr)
            try:
                await session.open(launch.settings.revision)
                await self.relist()
                if self.outdated:  # some add tools once they know what the client can do
                    await self.relist()
            except (Fault, Gone) as error:
                trouble = await self._post_mortem(error)
        if trouble:
            if span.outcome is Outcome.TIMEOUT:
                what = "did not start within its `startup_time`"
                raise ServerError(self._say(what), str(self._stderr), span.denials, Outcome.TIMEOUT)
            raise self._failure(span, *trouble, "did not start: it ", span.denials)
        self.startup_ms, self.denials = span.usage.wall_ms, span.denials
        self._scratch_bytes = span.usage.scratch_bytes or 0
        self._received_at_startup = bool(span.usage.net_received_bytes)

    async def _spec(self, sandboxes: Sandboxes, progress: Progress) -> tuple[Spec, list[str]]:
        launch, mounts = self.launch, []
        program, argv = launch.argv[0], list(launch.argv)
        if (runner := launch.runner) and (record := launch.package_record):
            self.package = self.package or await downloads.ensure(
                sandboxes, launch, record, progress
            )
            mounts.append(Mount(str(record.parent / self.package.directory), PACKAGES, False))
            # The installer's runtime is the one that the package was installed for.
            program = runner.installer
            argv = [f"{PACKAGES}/{self.package.program}", *runner.arguments]
        if launch.state:
            try:
                launch.state.mkdir(0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise HostError(f"cannot use {launch.state}: {error.strerror}") from error
            mounts.append(Mount(str(launch.state), STATE_DIRECTORY, writable=True))
        spec = Spec(launch.profile, program, launch.search_path, launch.client, tuple(mounts))
        preload = Preload(launch.name, tuple(argv)) if launch.settings.preload else None
        return replace(spec, explain=launch.explain, preload=preload), argv

    async def relist(self) -> None:
        """Raises Fault and Gone."""
        outdated, self.outdated = self.outdated, set()
        try:
            surface = await self._session.survey(KINDS if self.whole else [LIST_TOOLS])
        except BaseException:
            self.outdated |= outdated
            raise
        if surface != getattr(self, "surface", None):
            self.surface = surface

    @property
    def is_alive(self) -> bool:
        """Also true while it starts."""
        return not (self.error or self._session.peer.ended.is_set() or self.scope.cancel_called)

    def is_current(self) -> bool:
        """Whether a new one would be no different."""
        if self.stale or not self.is_alive:
            return False
        return self.stamp == self.launch.stamp() and self.sandbox.is_current()

    def memory_bytes(self) -> int:
        return self.sandbox.memory_bytes() or 0 if hasattr(self, "sandbox") else 0

    def attach(self, connection: Connection) -> None:
        self.connection = connection
        self._session.follow_lists()

    def end(self) -> None:
        """A call in progress sees the server die, and still gets its measurements."""
        if self._calls:
            self._session.peer.close(Fault("was stopped, since its config or connection is gone"))
            self.sandbox.kill()
        else:
            self.scope.cancel()

    async def serve(self, call: Call, params: Json) -> Result:
        """One call, in its own span. Unless the instance is kept, no process of it is left."""
        call.denials += self.denials
        call.received_at_startup = self._received_at_startup
        call.usage = replace(call.usage, startup_ms=self.startup_ms)
        self.denials, self.startup_ms = (), None
        trouble = None
        self._calls += 1
        try:
            with call.span(self.sandbox) as span:
                audience = Audience(call.notify, partial(_ask, call, span))
                try:
                    reply = await self._session.call(call.method, params, call.meta, audience)
                    if self.launch.state and not self.connection:
                        await self.wind_down()
                except (Fault, Gone) as error:
                    trouble = await self._post_mortem(error)
                finally:
                    if (self.launch.writes or call.draft) and not self.connection:
                        await self._kill()
        finally:
            self._calls -= 1
            if not self._calls and self._session.peer.ended.is_set():
                self.end()
        if trouble:
            return self._failure(span, *trouble).result(call)
        body = reply.get("result")
        outcome = Outcome.FAILED if body is None or body.get("isError") is True else Outcome.OK
        left_files = not self.connection and (call.usage.scratch_bytes or 0) > self._scratch_bytes
        advice = (
            "only an MCP host's connection keeps a sandbox" if self.launch.is_kept else _TO_KEEP
        )
        reason = f"{_DISCARDED}; {advice}" if left_files else None
        return Result(outcome, body, reply.get("error"), reason=reason)

    async def wind_down(self) -> None:
        """Gives a server that saves its work on the way out the time to do so."""
        self._session.peer.end_input()
        with anyio.move_on_after(_GRACE_SECONDS):
            await self.sandbox.wait()

    async def _kill(self) -> None:
        self.sandbox.kill()
        with anyio.move_on_after(_GRACE_SECONDS, shield=True):
            await self.sandbox.wait()

    async def _post_mortem(self, error: Exception) -> tuple[str, int | None]:
        """What happened, and the exit code if the server chose it."""
        what, exit_code = str(error) or "closed its output", None
        if isinstance(error, Gone):
            with anyio.move_on_after(_GRACE_SECONDS):
                exit_code = await self.sandbox.wait()
                what = f"exited with code {exit_code}"
        await self._kill()
        with anyio.move_on_after(_GRACE_SECONDS):
            await self._stderr.ended.wait()
        self._session.peer.close()
        return what, exit_code

    def _failure(
        self,
        span: Span,
        what: str,
        exit_code: int | None,
        when: str = "",
        denials: tuple[Denial, ...] = (),
    ) -> ServerError:
        reason = self._say(when + (f"was {span.reason}" if span.outcome else what))
        if self.connection:
            reason += "; the next call starts it anew, without what it held in memory"
        outcome = span.outcome or Outcome.FAILED
        return ServerError(reason, str(self._stderr), denials, outcome, exit_code)

    def _say(self, what: str) -> str:
        return f"server {self.launch.name!r} {what}"

    def _notice(self, method: str, params: Json) -> None:
        if method in LIST_CHANGES and method not in self.outdated:
            self.outdated.add(method)
            if self.connection:
                self.connection.notify(method)
        elif method == "notifications/resources/updated" and self.connection:
            self.connection.notify(method, {"uri": str(params.get("uri"))[:8192]})


async def _ask(call: Call, span: Span, method: str, params: Json) -> Json:
    """The time that a person takes is not the server's."""
    with span.paused(), anyio.move_on_after(_ANSWER_SECONDS):
        return await call.ask(method, params)
    raise NoAnswerError.because("nobody answered in 10 minutes")
