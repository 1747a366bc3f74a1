"""SandboxService: reads each request off the wire, and hands it on."""

from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from sandboxd.base.errors import HostError, RequestError
from sandboxd.base.report import Outcome
from sandboxd.call.connection import Json
from sandboxd.call.lost_sandboxes import kept_for
from sandboxd.call.request import CALL_TOOL, RUN, Call
from sandboxd.daemon import on_demand
from sandboxd.daemon.admission import admit, identify
from sandboxd.daemon.call import perform, refuse
from sandboxd.daemon.daemon import Daemon
from sandboxd.daemon.replies import encode, notification, reply
from sandboxd.daemon.requests import Exchange, understood
from sandboxd.daemon.run import AdHocCommand
from sandboxd.daemon.status import status
from sandboxd.daemon.structured_notes import allowing_notes
from sandboxd.parsing.arguments import ArgumentError, as_object, parse_object
from sandboxd.rpc.convert import report_to_wire, wire_text
from sandboxd.rpc.v1 import sandboxd_pb2 as wire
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


class Service:
    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon

    async def ListTools(self, request: wire.ListToolsRequest, exchange: Exchange) -> Any:
        snapshot, caller = await admit(self.daemon, exchange, request.caller)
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

    async def CallTool(self, request: wire.CallToolRequest, exchange: Exchange) -> None:
        snapshot, caller = await admit(self.daemon, exchange, request.caller, request.name)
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

    async def Forward(self, request: wire.ForwardRequest, exchange: Exchange) -> None:
        wanted = None if request.method in LISTS else request.method
        snapshot, caller = await admit(self.daemon, exchange, request.caller, wanted)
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

    async def Run(self, exchange: Exchange) -> None:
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

    async def Connect(self, exchange: Exchange) -> None:
        # It needs no config: a host that stays connected hears when a broken one is mended.
        described = await _first(exchange, "caller")
        caller = await identify(self.daemon, exchange, self.daemon.live_config.snapshot, described)
        await self.daemon.connections.hold(caller, exchange)

    async def GetStatus(self, request: wire.GetStatusRequest, _: Exchange) -> Any:
        await self.daemon.live_config.refresh()
        return wire.GetStatusResponse(status=status(self.daemon))

    async def Stop(self, request: wire.StopRequest, _: Exchange) -> Any:
        self.daemon.stopping.set()
        return wire.StopResponse()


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
