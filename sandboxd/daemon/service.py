"""SandboxService: reads each request off the wire, and hands it on."""

import os
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from sandboxd.base.errors import DeniedError, HostError, RequestError
from sandboxd.base.report import Outcome, Report
from sandboxd.call.cancellation import Cancellation
from sandboxd.call.connection import Json
from sandboxd.call.lost_sandboxes import kept_for
from sandboxd.call.request import CALL_TOOL, RUN, Call, Caller, ShellOptions
from sandboxd.config.config import Config
from sandboxd.config.system_config import policy_digest
from sandboxd.daemon import on_demand
from sandboxd.daemon.call import perform, refuse
from sandboxd.daemon.daemon import VERSION, Daemon
from sandboxd.daemon.replies import encode, notification, reply
from sandboxd.daemon.requests import Context, Exchange, NotRunError, understood
from sandboxd.daemon.run import AdHocCommand
from sandboxd.daemon.slots import Slot
from sandboxd.daemon.structured_notes import allowing_notes
from sandboxd.gate import remote_callers
from sandboxd.gate.access import Decision, check_known, decide, decide_remote_command
from sandboxd.parsing.arguments import ArgumentError, as_object, parse_object
from sandboxd.policy.subjects import Subject
from sandboxd.rpc.convert import report_to_wire, wire_text
from sandboxd.rpc.v1 import caller_pb2, sandboxd_pb2_grpc, status_pb2
from sandboxd.rpc.v1 import sandboxd_pb2 as wire
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.servers.listing import LIST_TOOLS
from sandboxd.tools.catalog import LISTS

# The requests that may be forwarded besides the lists, and where each names its subject.
_FORWARDED = {
    "resources/read": ("uri",),
    "resources/subscribe": ("uri",),
    "resources/unsubscribe": ("uri",),
    "prompts/get": ("name",),
    "completion/complete": ("name", "uri"),
}
_MAX_CALLER_BYTES = 128 * 1024


def rpc(
    handler: Callable[[Any, Any, Exchange], Awaitable[object]],
) -> Callable[..., Any]:
    """Makes a gRPC method of a method of any servicer that has a `daemon`."""

    async def method(self: Any, request: Any, context: Context) -> object:
        daemon: Daemon = self.daemon
        return await daemon.requests.handle(context, partial(handler, self, request))

    method.__wrapped__ = handler  # type: ignore[attr-defined]  # for the TCP listener
    return method


class Service(sandboxd_pb2_grpc.SandboxServiceServicer):
    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon

    @rpc
    async def ListTools(self, request: wire.ListToolsRequest, exchange: Exchange) -> Any:
        snapshot, caller = await admit(self.daemon, exchange, understood(request).caller)
        listing = await self.daemon.gate.offered(snapshot, caller, LIST_TOOLS)
        if request.caller.on_demand:
            listing = on_demand.stand_ins(self.daemon.gate, listing)
        tools = listing.definitions
        return wire.ListToolsResponse(
            tools_json=map(encode, map(allowing_notes, tools) if caller.connection else tools),
            instructions=wire_text("\n\n".join(listing.instructions)),
            problems=map(wire_text, listing.problems),
            capabilities_json=encode(listing.capabilities) if listing.capabilities else b"",
        )

    @rpc
    async def CallTool(self, request: wire.CallToolRequest, exchange: Exchange) -> None:
        snapshot, caller = await admit(
            self.daemon, exchange, understood(request).caller, request.name
        )
        meta, unreadable = parse_object(request.meta_json, "_meta"), None
        try:
            arguments = parse_object(request.arguments_json)
        except ArgumentError as error:
            arguments, unreadable = {}, error
        call = Call(
            snapshot,
            caller,
            CALL_TOOL,
            request.name,
            arguments,
            exchange.cancellation,
            meta=meta,
            tag=request.tag,
            explain=request.explain,
            notify=partial(_notify, exchange, wire.CallToolResponse),
        )
        run = on_demand.perform_on_demand if request.caller.on_demand else perform
        end = await (
            refuse(self.daemon, call, unreadable) if unreadable else run(self.daemon, call)
        )
        answer = reply(CALL_TOOL, *end, to_host=caller.connection is not None)
        await _add_history(self.daemon, call, answer)
        await exchange.send(wire.CallToolResponse(reply=answer))

    @rpc
    async def Forward(self, request: wire.ForwardRequest, exchange: Exchange) -> None:
        wanted = None if request.method in LISTS else request.method
        snapshot, caller = await admit(self.daemon, exchange, understood(request).caller, wanted)
        method, params = request.method, parse_object(request.params_json, "params")
        if method in LISTS:
            listing = await self.daemon.gate.offered(snapshot, caller, method)
            result = {LISTS[method]: listing.definitions}
            answer = wire.Reply(result_json=encode(result))
        else:
            meta = as_object(params.pop("_meta", None))
            call = Call(
                snapshot,
                caller,
                method,
                _subject(method, params),
                params,
                exchange.cancellation,
                meta=meta,
                tag=request.tag,
                notify=partial(_notify, exchange, wire.ForwardResponse),
            )
            answer = reply(method, *await perform(self.daemon, call))
            await _add_history(self.daemon, call, answer)
        await exchange.send(wire.ForwardResponse(reply=answer))

    @rpc
    async def Run(self, _: object, exchange: Exchange) -> None:
        command = understood(await _first(exchange, "command"))
        snapshot, caller = await admit(self.daemon, exchange, command.caller, RUN)
        tool = AdHocCommand(command, exchange, snapshot.config, self.daemon.sandboxes)
        call = Call(
            snapshot,
            caller,
            RUN,
            RUN,
            tool.arguments,
            exchange.cancellation,
            explain=command.explain,
            notify=partial(_note, exchange),
        )
        watching = tool.requests.watching(partial(self.daemon.slots.is_queued, call))
        with nullcontext() if command.no_input else watching:
            _, report = await perform(self.daemon, call, tool)
        if report.outcome is Outcome.FAILED and report.exit_code is None:
            raise RequestError(report.reason)
        await exchange.send(wire.RunResponse(report=report_to_wire(report)))

    @rpc
    async def Connect(self, _: object, exchange: Exchange) -> None:
        # It needs no config: a host that stays connected hears when a broken one is mended.
        described = await _first(exchange, "caller")
        caller = await _identify(self.daemon, exchange, self.daemon.live_config.snapshot, described)
        await self.daemon.connections.hold(caller, exchange)

    @rpc
    async def GetStatus(self, request: wire.GetStatusRequest, _: Exchange) -> Any:
        await self.daemon.live_config.refresh()
        return wire.GetStatusResponse(status=_status(self.daemon))

    @rpc
    async def Stop(self, request: wire.StopRequest, _: Exchange) -> Any:
        understood(request)
        self.daemon.stopping.set()
        return wire.StopResponse()


async def admit(
    daemon: Daemon, exchange: Exchange, caller: caller_pb2.Caller, wanted: str | None = None
) -> tuple[ConfigSnapshot, Caller]:
    """The config in force, and who is asking. A stranger's try at what is `wanted` is recorded."""
    snapshot = await daemon.live_config.require()
    try:
        found = await _identify(daemon, exchange, snapshot, caller)
        check_known(snapshot.config.settings.clients, found.client)
        _check_shell_options(snapshot.config, found)
    except DeniedError as error:
        if wanted is not None:
            name = "(token)" if caller.HasField("token") else caller.client
            stranger = Caller(daemon.home, exchange.peer.client if exchange.peer else name)
            call = Call(snapshot, stranger, CALL_TOOL, wanted, {}, Cancellation())
            await refuse(daemon, call, error)
        raise
    _take_secrets(snapshot, found)
    return snapshot, found


def _take_secrets(snapshot: ConfigSnapshot, caller: Caller) -> None:
    """The daemon may have been started by systemd, or by a host that has other variables."""
    sent = dict(caller.environment)
    for server in snapshot.config.settings.servers.values() if sent else ():
        for name in (secret.env for secret in server.secrets.values() if secret.env in sent):
            if name and sent[name] and f"{name}}}" not in sent[name]:  # unset, so left as ${NAME}
                snapshot.egress.secret_store.sent[name] = sent[name]


def _check_shell_options(config: Config, caller: Caller) -> None:
    """Choosing a profile is as much as `sandboxd run` can do."""
    if (clients := config.settings.clients) and (caller.shell.profile or caller.shell.grants):
        if caller.is_remote:
            remote_callers.check_profile_name(clients, caller.client, caller.shell.profile)
            verdict = decide_remote_command(clients, caller.client)
        else:
            verdict = decide(clients, caller.client, Subject("command", RUN), {})
        if verdict.decision is Decision.DENY:
            raise DeniedError(f"--profile and grants are refused, as {verdict.reason}")


async def _identify(
    daemon: Daemon, exchange: Exchange, snapshot: ConfigSnapshot, caller: caller_pb2.Caller
) -> Caller:
    found = _described(daemon, caller)
    if exchange.is_remote:
        assert exchange.peer
        found = remote_callers.identified(found, exchange.peer, snapshot.config)
    else:
        found = await daemon.gate.identities.identify(found, snapshot.config)
    found = daemon.connections.join(caller.connection_id, found) if caller.connection_id else found
    if found.connection:
        found.connection.host_name = caller.host_name
    return found


def _described(daemon: Daemon, caller: caller_pb2.Caller) -> Caller:
    if daemon.stopping.is_set():
        raise NotRunError("the daemon is stopping; try again")
    if understood(caller).ByteSize() > _MAX_CALLER_BYTES:
        raise RequestError("the description of the caller is over 128 KiB")
    if "\0" in caller.project + caller.search_path:
        raise RequestError("the project and the search path must not contain a NUL character")
    if caller.project and not caller.project.startswith("/"):
        raise RequestError(f"the project must be an absolute path, not {caller.project!r}")
    return Caller(
        home=daemon.home,
        client=caller.client,
        token=caller.token if caller.HasField("token") else None,
        project=os.path.realpath(caller.project) if caller.project else None,
        search_path=caller.search_path,
        only_server=caller.only_server,
        host_process=caller.host_process,
        capabilities=parse_object(caller.capabilities_json, "the capabilities"),
        environment=tuple(sorted(caller.environment.items())),
        shell=_shell_options(caller.shell) if caller.HasField("shell") else ShellOptions(),
        exposed_earlier=tuple(caller.history.exposures),
        kept_earlier=tuple(caller.history.kept),
    )


def _shell_options(given: caller_pb2.ShellOptions) -> ShellOptions:
    lists = {key: list(getattr(given, key)) for key in ("read", "write", "network", "publish")}
    grants = lists | {"env": dict(sorted(understood(given).env.items()))}
    return ShellOptions(given.profile, {key: one for key, one in grants.items() if one}, given.keep)


async def _add_history(daemon: Daemon, call: Call, answer: wire.Reply) -> None:
    answer.history.kept.extend(kept_for(call.caller))
    if call.caller.is_remote and call.caller.connection:
        with suppress(HostError):  # which has withheld the result, too
            history = await daemon.gate.exposures.history(call)
            answer.history.exposures.extend(history.seen if history else ())


async def _first(exchange: Exchange, event: str) -> Any:
    request = await exchange.receive()
    if request is None or request.WhichOneof("event") != event:
        raise RequestError(f"the first request must hold a `{event}`")
    return getattr(request, event)


async def _notify(exchange: Exchange, response: Any, method: str, params: Json) -> None:
    await exchange.send(response(notification=notification(method, params)))


async def _note(exchange: Exchange, method: str, params: Json) -> None:
    if method == "notifications/message":
        await exchange.send(wire.RunResponse(note=wire_text(params["data"])))


def _subject(method: str, params: Json) -> str:
    if method not in _FORWARDED:
        raise RequestError(f"only {', '.join([*LISTS, *_FORWARDED])} can be forwarded")
    holder = params.get("ref") if method == "completion/complete" else params
    names = [holder.get(key) for key in _FORWARDED[method]] if isinstance(holder, dict) else []
    match [name for name in names if name is not None]:
        case [str(name)]:
            return name
    raise RequestError(f"{method} needs one {' or '.join(_FORWARDED[method])}, as a string")


def _status(daemon: Daemon) -> status_pb2.Status:
    now, snapshot = time.monotonic(), daemon.live_config.snapshot
    slots = daemon.slots.calls.values()
    queued = sum(slot.queued for slot in slots)
    parked = daemon.sandboxes.parked
    return status_pb2.Status(
        version=VERSION,
        pid=os.getpid(),
        uptime_seconds=now - daemon.started,
        config_path=wire_text(str(daemon.dirs.config)),
        config_error=wire_text(daemon.live_config.error),
        running_calls=len(slots) - queued,
        queued_calls=queued,
        parked_sandboxes=sum(parked.values()) + daemon.catalog.instances.parked,
        connections=len(daemon.connections),
        calls=[_in_progress(slot, now) for slot in slots],
        pools=[status_pb2.Pool(profile=name, parked=n) for name, n in sorted(parked.items())],
        policy_sha256="" if daemon.live_config.error else policy_digest(snapshot.config),
        process_layers=daemon.sandboxes.layers(snapshot),
        templates={name: wire_text(why) for name, why in daemon.sandboxes.templates.items()},
        tools=daemon.stats.to_wire(),
    )


def _in_progress(slot: Slot, now: float) -> status_pb2.CallInProgress:
    usage, hosts, denials = (call := slot.call).live.read()
    so_far = report_to_wire(Report(call.id, Outcome.UNKNOWN, usage=usage, denials=tuple(denials)))
    return status_pb2.CallInProgress(
        call_id=call.id,
        client=call.caller.client,
        tool=call.name,
        seconds=now - slot.since,
        queued=slot.queued,
        usage=so_far.usage,
        hosts=map(wire_text, hosts),
        denials=so_far.denials,
    )
