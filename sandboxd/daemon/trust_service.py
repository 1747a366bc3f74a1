"""TrustService: the RPCs with which the user manages tokens, approvals and pins."""

import math
from itertools import groupby
from typing import Any

from anyio.to_thread import run_sync

from sandboxd.base.errors import DeniedError, RequestError, SandboxdError
from sandboxd.base.events import event
from sandboxd.base.text import shorten
from sandboxd.call.request import Caller
from sandboxd.config.config import Config
from sandboxd.config.sections.clients import DEFAULT
from sandboxd.daemon.admission import admit
from sandboxd.daemon.config_check import review
from sandboxd.daemon.daemon import Daemon
from sandboxd.daemon.replies import encode
from sandboxd.daemon.requests import Exchange
from sandboxd.gate import access
from sandboxd.gate.approval.question import Answer
from sandboxd.gate.identity import oauth
from sandboxd.gate.pins.pin_changes import Change
from sandboxd.parsing.suggestions import suggest
from sandboxd.rpc.convert import wire_text
from sandboxd.rpc.v1 import trust_pb2 as wire
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.servers.launch import is_offered


class TrustService:
    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        self._gate = daemon.gate
        self._tokens = daemon.gate.identities.tokens

    async def Authenticate(self, request: wire.AuthenticateRequest, _: Exchange) -> Any:
        config = await self._config()
        try:
            client, principal = await self._gate.identities.authenticate(request.token, config)
            access.check_known(config.settings.clients, client)
        except DeniedError as error:
            event("token_refused", reason=shorten(str(error), 200))
            raise
        return wire.AuthenticateResponse(client=client, principal=principal)

    async def GetResourceMetadata(self, request: object, _: Exchange) -> Any:
        if not (settings := (await self._config()).settings.trust.oauth):
            return wire.GetResourceMetadataResponse()
        url, metadata = oauth.metadata(settings)
        return wire.GetResourceMetadataResponse(
            metadata_json=encode(metadata), metadata_url=url, scope=settings.scope
        )

    async def CreateToken(self, request: wire.CreateTokenRequest, _: Exchange) -> Any:
        client = request.client or DEFAULT
        clients = (await self._config()).settings.clients
        if client not in clients and (clients or client != DEFAULT):
            hint = suggest(client, clients) or "; add that table first"
            raise RequestError(f"the config has no [clients.{shorten(client, 64)}]{hint}")
        lifetime = request.lifetime_seconds if request.HasField("lifetime_seconds") else None
        if lifetime is not None and not 0 < lifetime < math.inf:
            raise RequestError("a token's lifetime must be more than zero")
        token, secret = await run_sync(self._tokens.create, client, lifetime)
        event("token_created", token_id=token.id, client=client)
        return wire.CreateTokenResponse(token=wire.Token(**token._asdict()), secret=secret)

    async def ListTokens(self, request: object, _: Exchange) -> Any:
        return wire.ListTokensResponse(
            tokens=[wire.Token(**t._asdict()) for t in await run_sync(self._tokens.all)]
        )

    async def RevokeToken(self, request: wire.RevokeTokenRequest, _: Exchange) -> Any:
        if not await run_sync(self._tokens.revoke, request.id):
            raise RequestError("no token has that id; `sandboxd tokens` lists them")
        event("token_revoked", token_id=request.id)
        return wire.RevokeTokenResponse()

    async def ListApprovals(self, request: object, _: Exchange) -> Any:
        return wire.ListApprovalsResponse(
            approvals=[
                wire.Approval(
                    id=one.id,
                    client=one.client,
                    tool=wire_text(one.tool),
                    arguments_json=one.arguments_json.encode(),
                    reach=map(wire_text, one.reach),
                    reason=wire_text(one.reason),
                    expires=one.expires,
                    can_remember=one.can_remember,
                    action=wire_text(one.action),
                    saves_to=wire_text(one.saves_to),
                )
                for one in self._gate.approvals.listed()
            ]
        )

    async def AnswerApproval(self, request: wire.AnswerApprovalRequest, _: Exchange) -> Any:
        yes = Answer.CONNECTION if request.remember else Answer.ONCE
        yes = Answer.ALWAYS if request.always else yes
        lifetime = self.daemon.live_config.snapshot.config.settings.trust.approval_expires
        await self._gate.approvals.answer(
            request.id, yes if request.approve else Answer.NO, lifetime
        )
        return wire.AnswerApprovalResponse()

    async def ListPins(self, request: wire.ListPinsRequest, exchange: Exchange) -> Any:
        snapshot, caller = await admit(self.daemon, exchange, request.caller)
        settings = snapshot.config.settings
        names = [
            name
            for name, server in settings.servers.items()
            if server.enabled and name not in settings.trust.unpinned
        ]
        if request.server and request.server not in names:
            name = shorten(request.server, 64)
            raise RequestError(f"no pinned server is named {name!r}{suggest(name, names)}")
        response = wire.ListPinsResponse()
        here = [name for name in names if is_offered(settings.servers[name], caller)]
        for name in [request.server] if request.server else here:
            server = response.servers.add(name=name)
            try:
                server.changes.extend(
                    _change(name, one) for one in await self._diff(snapshot, caller, name)
                )
            except SandboxdError as error:
                server.problem = wire_text(str(error))
            server.pinned_tools = len(await self._gate.pins.tools(name))
        return response

    async def AcceptPins(self, request: wire.AcceptPinsRequest, exchange: Exchange) -> Any:
        snapshot, caller = await admit(self.daemon, exchange, request.caller)
        accepted = []
        for server, shown in groupby(request.changes, lambda change: change.server):
            current = [
                (one, _change(server, one)) for one in await self._diff(snapshot, caller, server)
            ]
            wanted = list(shown)
            changes = [one for one, on_wire in current if on_wire in wanted]
            if len(changes) != len(wanted):
                raise RequestError(f"{server} has changed again; see `sandboxd pins diff {server}`")
            accepted.append((server, changes))
        for server, changes in accepted:
            await self._gate.pins.accept(server, changes)
        self.daemon.connections.announce_new_lists()
        return wire.AcceptPinsResponse()

    async def Review(self, request: wire.ReviewRequest, exchange: Exchange) -> Any:
        snapshot, caller = await admit(self.daemon, exchange, request.caller)
        findings, tools, tokens = await review(self.daemon, snapshot, caller)
        on_wire = [wire.Finding(**{k: wire_text(v) for k, v in vars(f).items()}) for f in findings]
        return wire.ReviewResponse(findings=on_wire, tools=tools, tokens=tokens)

    async def _config(self) -> Config:
        return (await self.daemon.live_config.require()).config

    async def _diff(self, snapshot: ConfigSnapshot, caller: Caller, server: str) -> list[Change]:
        return await self._gate.pins.diff(snapshot, self.daemon.catalog, caller, server)


def _change(server: str, change: Change) -> wire.PinChange:
    return wire.PinChange(
        server=server,
        name=wire_text(change.name),
        pinned_json=change.pinned.encode(),
        offered_json=change.offered.encode(),
        breaks=map(wire_text, change.breaks()),
    )
